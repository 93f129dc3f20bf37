#include "diagnostics/benchmark/peer.h"

#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <cstdlib>
#include <thread>

#include "absl/cleanup/cleanup.h"
#include "frontend/tensors/tensor_files.h"
#include "support/error.h"
#include "support/interrupt.h"
#include "support/json.h"
#include "support/option_spelling.h"

namespace opf {
namespace {

constexpr std::string_view kPeer = "onnxruntime";

void RunToEnd(std::vector<std::string> words) {
  std::vector<char*> arguments;
  arguments.reserve(words.size() + 1);
  for (std::string& word : words) arguments.push_back(word.data());
  arguments.push_back(nullptr);
  // Our stdout may be a report.
  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  posix_spawn_file_actions_adddup2(&actions, STDERR_FILENO, STDOUT_FILENO);
  pid_t child = 0;
  const int failure =
      posix_spawn(&child, arguments[0], &actions, nullptr, arguments.data(), environ);
  posix_spawn_file_actions_destroy(&actions);
  if (failure != 0) throw FileError("run", words[0], failure);
  absl::Cleanup stop = [child] {
    kill(child, SIGKILL);
    waitpid(child, nullptr, 0);
  };
  while (waitpid(child, nullptr, WNOHANG) == 0) {
    ThrowIfInterrupted();
    std::this_thread::sleep_for(std::chrono::milliseconds(10));
  }
  std::move(stop).Cancel();
}

// Writes the inputs into `folder`.
Json PeerRequest(const SourceModel& model, const Options& options,
                 const std::vector<NamedTensor>& inputs, const Path& folder) {
  WriteOutputFolder(inputs, folder, "npy");
  Json files = Json::object();
  for (size_t i = 0; const Path& file : NumberedOutputFiles(inputs.size(), folder, "npy"))
    files[inputs[i++].name] = file.string();
  const std::optional<int> gpu = ChooseDevice(options).gpu;
  const Workload& workload = options.workload;
  return {{"model", model.path().value_or(Path()).string()},
          {"inputs", files},
          {"gpu", gpu ? Json(*gpu) : Json()},
          {"tf32", options.passes.precision != Precision::kModel},
          {"contexts", workload.contexts},
          {"seconds", workload.seconds},
          {"runs", workload.runs ? Json(*workload.runs) : Json()}};
}

}  // namespace

void CheckPeer(const PlanFile& request, const Options& options) {
  const std::string asked = options.expected.model.string();
  if (asked != kPeer)
    throw InvalidInput("a benchmark can be against ", kPeer, ", not ", Quoted(asked));
  if (request.artifacts || !request.model->path())
    throw InvalidInput("ONNX Runtime needs the model's ONNX file, not a plan or a model in memory");
  if (options.workload.peer.empty()) {
    throw Unsupported(SpellOption("against", kPeer), " needs the Python package",
                      IfCommandLine("; run this as `python -m opfuse bench`"));
  }
}

PeerTimes TimePeer(const SourceModel& model, const Options& options,
                   const std::vector<NamedTensor>& inputs) {
  std::string name = std::filesystem::temp_directory_path() / "opfuse-XXXXXX";
  if (mkdtemp(name.data()) == nullptr) throw FileError("create", name);
  const Path folder = name;
  const absl::Cleanup remove = [&] {
    std::error_code ignored;
    remove_all(folder, ignored);
  };
  WriteFile(folder / "request.json", Dump(PeerRequest(model, options, inputs, folder)));
  std::vector<std::string> words = options.workload.peer;
  words.insert(words.end(), {folder / "request.json", folder / "reply.json"});
  RunToEnd(std::move(words));
  if (!exists(folder / "reply.json"))
    throw DeviceError("the process that times ONNX Runtime ended without a result");
  const Json reply = Json::parse(FileBytes::Read(folder / "reply.json").bytes);
  if (reply.contains("error"))
    throw Unsupported("cannot time ONNX Runtime: ", reply["error"].get<std::string>());
  PeerTimes times{std::string(kPeer), reply.at("version"), reply.at("provider"),
                  reply.at("startup_s")};
  for (const Json& row : reply.at("measurements")) {
    const Json& copies = row.at("copies");
    times.measurements.push_back(
        {copies.is_null() ? std::nullopt : std::optional(copies.get<bool>()), row.at("contexts"),
         row.at("seconds"), row.at("latencies_us").get<std::vector<double>>()});
  }
  return times;
}

}  // namespace opf
