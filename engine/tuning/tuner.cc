#include "engine/tuning/tuner.h"

#include <algorithm>
#include <cstdlib>
#include <map>

#include "absl/strings/numbers.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "engine/tuning/judge.h"
#include "engine/tuning/whole_runs.h"
#include "runtime/cuda/timing.h"
#include "support/error.h"
#include "support/progress.h"

namespace opf {
namespace {

constexpr int kMostAlgorithms = 8;  // Of a library.
// Shorter launches take as long as launching does, whichever candidate runs.
constexpr double kMinTunedUs = 2.5;
// A smaller gain is noise.
constexpr double kMinGain = 0.005;
constexpr int64_t kSampleElements = int64_t{1} << 15;

bool LogsTuning() { return std::getenv("OPFUSE_LOG_TUNING") != nullptr; }

void Log(const Launch& launch, const std::vector<double>& times) {
  const bool generated = std::holds_alternative<KernelCall>(launch.candidates.front());
  absl::FPrintF(stderr, "opfuse: tuning %s, predicted at %.1f us\n",
                Quoted(launch.origins.empty() ? "" : launch.origins.back()->name),
                launch.cost.time_us);
  for (size_t i = 0; i < times.size(); ++i) {
    absl::FPrintF(stderr, "opfuse: %9.1f us  candidate %d: %s\n", times[i], i,
                  Describe(launch.candidates[generated ? i : 0]));
  }
}

// The start, the middle and the end of a buffer, but for its gaps.
void AddSamples(const void* address, const Buffer& buffer, const Gpu& gpu,
                std::vector<Tensor>& samples) {
  const int64_t width = ByteWidth(buffer.dtype);
  const int64_t elements = buffer.bytes / width;
  const int64_t count = std::min(elements, kSampleElements);
  for (const int64_t first : {int64_t{0}, (elements - count) / 2, elements - count}) {
    const std::byte* start = static_cast<const std::byte*>(address) + first * width;
    Tensor& sample = samples.emplace_back(Download(start, {buffer.dtype, {count}}, gpu.stream()));
    for (int64_t i = 0; buffer.spacing && i < count; ++i) {
      if ((first + i) % buffer.spacing->pitch >= buffer.spacing->width)
        std::fill_n(sample.mutable_data() + i * width, width, std::byte{0});
    }
  }
}

// Later launches read what lies in the gaps, so of such a buffer only the end rows are filled.
void Poison(void* address, const Buffer& buffer, const Gpu& gpu) {
  if (!buffer.spacing) return FillWithNaN(address, buffer.bytes, gpu.stream());
  const int64_t row_bytes = buffer.spacing->width * ByteWidth(buffer.dtype);
  for (const int64_t offset : {int64_t{0}, buffer.bytes - row_bytes})
    FillWithNaN(static_cast<std::byte*>(address) + offset, row_bytes, gpu.stream());
}

bool Agree(const std::vector<Tensor>& expected, const std::vector<Tensor>& actual,
           Precision precision, double tolerances) {
  return std::ranges::equal(expected, actual, [&](const Tensor& first, const Tensor& other) {
    return Judge({first, first, other}, tolerances * Tolerance(first.dtype(), precision)).verdict ==
           Verdict::kPassed;
  });
}

// Each is about a tolerance away from the truth.
bool AgreeAsCandidates(const Launch& launch, const std::vector<Tensor>& expected,
                       const std::vector<Tensor>& actual) {
  return Agree(expected, actual,
               UsesTf32(launch.candidates.front()) ? Precision::kTf32 : Precision::kModel, 4);
}

class Tuner {
 public:
  Tuner(const Plan& plan, Gpu& gpu) : plan_(plan), gpu_(gpu) {
    std::map<const Call*, std::string> common_keys;
    for (const Launch* launch : plan.launches()) {
      if (first_ == nullptr) first_ = launch;
      const bool is_generated = std::holds_alternative<KernelCall>(launch->candidates.front());
      if (launch->cost.time_us < kMinTunedUs) continue;
      if (is_generated && launch->candidates.size() == 1) continue;
      // Equal layers share their candidates, whose sources are long.
      std::string& common = common_keys[&launch->candidates.front()];
      if (common.empty()) common = TuningKey(*launch, gpu);
      const std::string& key = keys_[launch] = common + (IsShort(*launch) ? "short" : "");
      if (!choices_.contains(key)) choices_[key] = StoredChoice(key);
      for (size_t i = 0; is_generated && i < launch->candidates.size(); ++i) {
        if (choices_[key].value_or(i) == i)
          kernels_.push_back(&std::get<KernelCall>(launch->candidates[i]));
      }
    }
  }

  const std::vector<const KernelCall*>& kernels() const { return kernels_; }
  bool lacks_choices() const { return lacks_choices_; }

  // Without arguments it times nothing.
  std::shared_ptr<const Launcher> Choose(const Launch& launch, const Arguments* arguments) {
    if (!keys_.contains(&launch)) return nullptr;
    std::optional<size_t>& choice = choices_[keys_[&launch]];
    if (choice == 0) return nullptr;
    const bool is_generated = std::holds_alternative<KernelCall>(launch.candidates.front());
    if (choice && *choice < launch.candidates.size() && is_generated)
      return SharedLauncher(launch.candidates[*choice]);
    const Launchers launchers =
        gpu_.LaunchersFor(launch, is_generated ? INT32_MAX : kMostAlgorithms);
    if (launchers.size() == 1) return nullptr;
    if (!choice || *choice >= launchers.size()) {
      lacks_choices_ = arguments == nullptr;
      if (lacks_choices_) return nullptr;
      choice = Race(launch, launchers, *arguments);
      gpu_.artifacts().KeepChoice(keys_[&launch], absl::StrCat(*choice));
    }
    return launchers[*choice];
  }

  // After each launch has its own choice. Without ports it times nothing.
  void ChooseInPlace(Executable& executable, const PortBuffers* ports) {
    std::vector<LaunchGroup> groups = GroupsWorthWholeRuns(plan_);
    std::erase_if(groups, [&](const LaunchGroup& own) { return !keys_.contains(own.launches[0]); });
    if (groups.empty()) return;
    std::string key = "whole runs\n";
    for (const Launch* launch : plan_.launches())
      absl::StrAppend(&key, keys_.contains(launch) ? std::hash<std::string>()(keys_[launch]) : 0,
                      " ");
    for (LaunchGroup& group : groups)
      group.choice = choices_[keys_[group.launches.back()]].value_or(0);
    if (!ReadChoices(gpu_.artifacts().FindChoice(key).value_or(""), groups)) {
      if (ports == nullptr) return;
      RaceInPlace(groups, executable, *ports);
      gpu_.artifacts().KeepChoice(key, WriteChoices(groups));
    }
    Take(groups, executable);
  }

 private:
  // Equal layers share one, and so their partial sums.
  std::shared_ptr<const Launcher> SharedLauncher(const Call& call) {
    std::shared_ptr<const Launcher>& launcher = launchers_[&call];
    if (!launcher) launcher = gpu_.kernels().LauncherFor(std::get<KernelCall>(call));
    return launcher;
  }

  void Take(std::span<const LaunchGroup> groups, Executable& executable) {
    executable.Choose([&](const Launch& launch) -> std::shared_ptr<const Launcher> {
      for (const LaunchGroup& group : groups) {
        if (&group.candidates().front() == &launch.candidates.front())
          return SharedLauncher(launch.candidates[group.choice]);
      }
      return nullptr;
    });
  }

  void RaceInPlace(std::span<LaunchGroup> groups, Executable& executable,
                   const PortBuffers& ports) {
    std::vector<const KernelCall*> kernels;
    for (const LaunchGroup& group : groups) {
      for (const Call& call : group.candidates()) kernels.push_back(&std::get<KernelCall>(call));
    }
    gpu_.kernels().Load(kernels);
    const std::vector<LaunchGroup> before(groups.begin(), groups.end());
    const auto run = [&] { executable.Enqueue(ports, gpu_.stream()); };
    ChooseByWholeRuns(groups, [&] {
      Take(groups, executable);
      run();
      const double time_us =
          stopwatch().MedianUs({run}, {.least = kTimedWholeRuns, .most = kTimedWholeRuns})[0];
      if (LogsTuning())
        absl::FPrintF(stderr, "opfuse: %9.1f us  whole run with candidates %s\n", time_us,
                      WriteChoices(groups));
      return time_us;
    });
    Take(before, executable);
    executable.Tune(ports, [&](const Launch& launch, const Arguments& arguments) {
      for (size_t i = 0; i < groups.size(); ++i) {
        if (groups[i].launches[0] != &launch || groups[i].choice == before[i].choice) continue;
        const auto sample = [&](size_t candidate) {
          return Sample(launch, *SharedLauncher(launch.candidates[candidate]), arguments);
        };
        if (!AgreeAsCandidates(launch, sample(0), sample(groups[i].choice)))
          groups[i].choice = before[i].choice;
      }
      return nullptr;
    });
  }

  Stopwatch& stopwatch() { return stopwatch_ ? *stopwatch_ : stopwatch_.emplace(gpu_.stream()); }

  std::optional<size_t> StoredChoice(const std::string& key) {
    size_t choice = 0;
    if (!absl::SimpleAtoi(gpu_.artifacts().FindChoice(key).value_or(""), &choice))
      return std::nullopt;
    return choice;
  }

  // It finds its operands in L2, and much of its time is how it starts behind another, and ends.
  bool IsShort(const Launch& launch) const {
    const Architecture& architecture = gpu_.description().architecture();
    return architecture.has_pdl && &launch != first_ &&
           launch.cost.bytes <= architecture.cached_bytes &&
           launch.cost.time_us < architecture.rates.short_launch_us;
  }

  // A short launch is timed as it will run: in a graph, right behind another kernel.
  std::vector<double> Time(const Launch& launch, const Launchers& launchers, Arguments arguments) {
    const int repeats = IsShort(launch) ? 8 : 1;
    arguments.uses_pdl = repeats > 1;
    std::vector<GraphExecutable> graphs(launchers.size());
    std::vector<std::function<void()>> contenders;
    for (size_t i = 0; i < launchers.size(); ++i) {
      if (repeats == 1) {
        contenders.emplace_back([&, i] { launchers[i]->Enqueue(arguments, gpu_.stream()); });
        continue;
      }
      graphs[i] = GraphOf(*launchers[i], arguments, repeats);
      contenders.emplace_back([&, i] { LaunchGraph(graphs[i], gpu_.stream()); });
    }
    std::vector<double> times = stopwatch().MedianUs(
        contenders, {.least = 3, .most = repeats > 1 ? 5 : 11, .budget_us = 3e3});
    for (double& time : times) time /= repeats;
    return times;
  }

  // Of each output, computed afresh.
  std::vector<Tensor> Sample(const Launch& launch, const Launcher& launcher,
                             const Arguments& arguments) {
    const std::span<void* const> outputs = std::span(arguments.buffers).last(launch.outputs.size());
    for (size_t i = 0; i < outputs.size(); ++i)
      Poison(outputs[i], plan_.buffers[launch.outputs[i]], gpu_);
    launcher.Enqueue(arguments, gpu_.stream());
    std::vector<Tensor> samples;
    for (size_t i = 0; i < outputs.size(); ++i)
      AddSamples(outputs[i], plan_.buffers[launch.outputs[i]], gpu_, samples);
    return samples;
  }

  size_t Race(const Launch& launch, const Launchers& launchers, const Arguments& arguments) {
    const std::vector<Tensor> expected = Sample(launch, *launchers[0], arguments);
    const std::vector<double> times = Time(launch, launchers, arguments);
    if (LogsTuning()) Log(launch, times);
    Ints ranking = Range(0, std::ssize(times));
    std::ranges::sort(ranking, {}, [&](int64_t i) { return times[i]; });
    for (const int64_t candidate : ranking) {
      if (times[candidate] > times[0] * (1 - kMinGain)) break;
      if (AgreeAsCandidates(launch, expected, Sample(launch, *launchers[candidate], arguments)))
        return candidate;
    }
    return 0;
  }

  const Plan& plan_;
  Gpu& gpu_;
  const Launch* first_ = nullptr;
  std::map<const Launch*, std::string> keys_;  // Of those that have a choice.
  std::map<std::string, std::optional<size_t>> choices_;
  std::vector<const KernelCall*> kernels_;
  std::map<const Call*, std::shared_ptr<const Launcher>> launchers_;
  bool lacks_choices_ = false;
  std::optional<Stopwatch> stopwatch_;
};

}  // namespace

std::string TuningKey(const Launch& launch, const Gpu& gpu) {
  std::string key = gpu.description().name + "\n";
  for (const Call& call : launch.candidates) {
    if (const auto* kernel = std::get_if<KernelCall>(&call)) {
      absl::StrAppend(&key, kernel->name, " ", kernel->extent, " ",
                      absl::StrJoin(kernel->sizes, " "), " ",
                      std::hash<std::string>()(kernel->source), "\n");
    } else {
      const bool convolves = std::holds_alternative<ConvCall>(call);
      absl::StrAppend(&key, convolves ? Cudnn::Version() : CublasLt::Version(),
                      convolves ? " engines " : " ", Describe(call), "\n");
    }
  }
  return key;
}

bool GiveTheSame(Executable& a, Executable& b, const PortBuffers& ports, Gpu& gpu) {
  // Rounding adds up over a whole model, in whatever type its inner values have.
  constexpr double kTolerances = 20;
  const auto sample = [&](Executable& executable) {
    executable.Poison(ports);
    executable.Enqueue(ports, gpu.stream());
    std::vector<Tensor> samples;
    for (size_t i = 0; i < ports.outputs.size(); ++i) {
      const Type& type = executable.plan().output_types[i];
      const Buffer output{
          .kind = Buffer::Kind::kOutput, .dtype = type.dtype, .bytes = type.bytes()};
      if (IsFloat(type.dtype)) AddSamples(ports.outputs[i], output, gpu, samples);
    }
    return samples;
  };
  const bool agree = Agree(sample(a), sample(b), Precision::kFp16, kTolerances);
  gpu.ClearFault();
  return agree;
}

void Tune(Executable& executable, const PortBuffers& ports, Gpu& gpu, TuningSteps steps) {
  Tuner tuner(executable.plan(), gpu);
  gpu.kernels().Load(tuner.kernels());
  Progress progress(steps.shows_progress, "tuning", std::ssize(executable.plan().launches()));
  executable.Tune(ports, [&](const Launch& launch, const Arguments& arguments) {
    progress.Advance();
    return tuner.Choose(launch, &arguments);
  });
  tuner.ChooseInPlace(executable, steps.times_whole_runs ? &ports : nullptr);
}

bool TakeStoredChoices(Executable& executable, Gpu& gpu) {
  Tuner tuner(executable.plan(), gpu);
  executable.Choose([&](const Launch& launch) {
    return tuner.lacks_choices() ? nullptr : tuner.Choose(launch, nullptr);
  });
  if (!tuner.lacks_choices()) tuner.ChooseInPlace(executable, nullptr);
  return !tuner.lacks_choices();
}

std::vector<const KernelCall*> KernelsToTune(const Plan& plan, Gpu& gpu) {
  return Tuner(plan, gpu).kernels();
}

}  // namespace opf
