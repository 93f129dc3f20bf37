#include "ep_context.h"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <climits>
#include <fstream>
#include <system_error>

#include "subgraph.h"

namespace opfuse::provider {
namespace {

namespace fs = std::filesystem;

// It is removed again unless it is kept.
class NewFile {
 public:
  // STEM_0.plan, or the first such name that is free, since another model may use the others.
  explicit NewFile(const fs::path& stem) {
    for (int number = 0;; ++number) {
      path_ = stem.string() + "_" + std::to_string(number) + ".plan";
      const int file = open(path_.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666);
      if (file >= 0) {
        close(file);
        return;
      }
      if (errno != EEXIST)
        throw std::system_error(errno, std::generic_category(), "cannot write " + path_.string());
    }
  }
  NewFile(const NewFile&) = delete;
  NewFile& operator=(const NewFile&) = delete;
  ~NewFile() {
    if (!is_kept_) unlink(path_.c_str());
  }

  const fs::path& path() const { return path_; }
  void Keep() { is_kept_ = true; }

 private:
  fs::path path_;
  bool is_kept_ = false;
};

// A folder that only this user can read.
class ScratchFolder {
 public:
  ScratchFolder() : path_(fs::temp_directory_path() / "opfuse-XXXXXX") {
    if (mkdtemp(path_.data()) == nullptr)
      throw std::system_error(errno, std::generic_category(), "cannot make " + path_);
  }
  ScratchFolder(const ScratchFolder&) = delete;
  ScratchFolder& operator=(const ScratchFolder&) = delete;
  ~ScratchFolder() {
    std::error_code ignored;
    fs::remove_all(path_, ignored);
  }

  fs::path path() const { return path_; }

 private:
  std::string path_;
};

template <class Value>
Value AttributeOf(Ort::ConstNode node, std::string_view name, Value value) {
  for (const Ort::ConstOpAttr& attribute : node.GetAttributes()) {
    if (attribute.GetName() == name) Ort::ThrowOnError(attribute.GetValue(value));
  }
  return value;
}

Ort::OpAttr TextAttribute(const char* name, std::string_view text) {
  return {name, text.data(), static_cast<int>(text.size()), ORT_OP_ATTR_STRING};
}

// `content` is the plan itself, or its file's name.
Ort::Node EpContextNode(Ort::ConstNode fused, std::string_view content, int64_t embeds) {
  std::vector<Ort::OpAttr> attributes;
  attributes.push_back(TextAttribute("source", kProviderName));
  attributes.push_back(TextAttribute("ep_sdk_version", opfuse_version()));
  attributes.push_back(TextAttribute("ep_cache_context", content));
  attributes.emplace_back("embed_mode", &embeds, 1, ORT_OP_ATTR_INT);
  return {"EPContext",
          "com.microsoft",
          fused.GetName(),
          NamesOf(fused.GetInputs()),
          NamesOf(fused.GetOutputs()),
          attributes};
}

void WritePlanFile(const Model& model, const fs::path& path, const Options& options) {
  const Result<Report> report = model.WritePlan(path, options);
  if (report.ok()) return;
  throw Error(report.error().code(),
              std::string("opfuse cannot write an EPContext node: ") + report.error().what());
}

WrittenPlan EmbedPlan(const Model& model, Ort::ConstNode fused, const Options& options) {
  const ScratchFolder folder;
  const fs::path path = folder.path() / "model.plan";
  WritePlanFile(model, path, options);
  if (fs::file_size(path) > INT_MAX)
    throw Error(OPFUSE_UNSUPPORTED, "a plan of over 2 GB needs an ep.context_embed_mode of 0");
  std::string bytes(fs::file_size(path), '\0');
  std::ifstream(path, std::ios::binary).read(bytes.data(), std::ssize(bytes));
  return {EpContextNode(fused, bytes, 1), Model::FromBytes(bytes.data(), bytes.size()).value()};
}

}  // namespace

bool HoldsPlan(Ort::ConstNode node) {
  return node.GetOperatorType() == "EPContext" && node.GetDomain() == "com.microsoft" &&
         AttributeOf(node, "source", std::string()) == kProviderName;
}

Model ReadPlan(Ort::ConstNode node, Ort::ConstGraph graph, const SessionSettings& settings) {
  const std::string content = AttributeOf(node, "ep_cache_context", std::string());
  if (AttributeOf(node, "embed_mode", int64_t{1}) != 0)
    return Model::FromBytes(content.data(), content.size()).value();
  const fs::path name = content;
  if (name.is_absolute() || std::ranges::count(name, "..") > 0)
    throw Error(OPFUSE_INVALID_INPUT, "the plan '" + content + "' is outside the model's folder");
  fs::path model = graph.GetModelPath();
  if (model.empty()) model = settings.ep_context_path;
  if (model.empty()) {
    throw Error(OPFUSE_INVALID_INPUT,
                "the model is in memory, so ep.context_file_path must say "
                "where it was, for its plan '" +
                    content + "' to be found");
  }
  return Model::Load(model.parent_path() / name).value();
}

WrittenPlan WritePlan(const Model& model, Ort::ConstNode fused, Ort::ConstGraph graph,
                      const SessionSettings& settings) {
  const Options options = settings.OptionsFor(fused.GetInputs());
  // Without a path, ONNX Runtime writes beside the source model, or into memory.
  fs::path beside = settings.ep_context_path;
  if (beside.empty()) beside = graph.GetModelPath();
  if (settings.embeds_plans || beside.empty()) return EmbedPlan(model, fused, options);
  NewFile file(beside.replace_extension());
  WritePlanFile(model, file.path(), options);
  WrittenPlan written{EpContextNode(fused, file.path().filename().string(), 0),
                      Model::Load(file.path()).value()};
  file.Keep();
  return written;
}

}  // namespace opfuse::provider
