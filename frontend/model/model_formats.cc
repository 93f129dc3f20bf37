#include "frontend/model/model_formats.h"

#include <map>
#include <memory>

#include "absl/strings/ascii.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/strip.h"
#include "frontend/model/schema_files.h"
#include "frontend/tensors/tensor_proto.h"
#include "google/protobuf/compiler/parser.h"
#include "google/protobuf/dynamic_message.h"
#include "google/protobuf/json/json.h"
#include "google/protobuf/text_format.h"
#include "onnx/defs/parser.h"
#include "support/error.h"

namespace opf {
namespace {

namespace protobuf = google::protobuf;

// Protobuf parses this many levels of a binary message, and a subgraph takes three.
constexpr int kMaxMessageDepth = 100;

bool IsWholeModel(const pb::ModelProto& model) {
  return model.has_graph() && model.has_ir_version() &&
         (!model.opset_import().empty() || model.ir_version() < 3);
}

bool ParseBinary(std::string_view bytes, pb::ModelProto& model) {
  return std::ssize(bytes) <= kMaxMessageBytes && model.ParseFromString(bytes) &&
         IsWholeModel(model);
}

// ONNX is built without reflection, which Protobuf's text and JSON parsers need. So they fill a
// message that is made from ONNX's schema.
class ReflectiveModel {
 public:
  ReflectiveModel() {
    const SchemaFile& schema = SchemaFiles().front();
    const std::string_view text = schema.text;
    protobuf::io::ArrayInputStream stream(text.data(), static_cast<int>(text.size()));
    protobuf::io::Tokenizer tokens(&stream, nullptr);
    protobuf::FileDescriptorProto file;
    protobuf::compiler::Parser().Parse(&tokens, &file);
    file.set_name(schema.name);
    const protobuf::Descriptor* type = pool_.BuildFile(file)->FindMessageTypeByName("ModelProto");
    message_.reset(factory_.GetPrototype(type)->New());
  }

  protobuf::Message* message() const { return message_.get(); }
  void CopyTo(pb::ModelProto& model) const {
    if (!model.ParseFromString(message_->SerializeAsString()))
      throw InvalidInput("its subgraphs are nested too deep");
  }

 private:
  protobuf::DescriptorPool pool_;
  protobuf::DynamicMessageFactory factory_;
  std::unique_ptr<protobuf::Message> message_;
};

struct FirstParseError : protobuf::io::ErrorCollector {
  void RecordError(int line, int column, std::string_view message) override {
    if (text.empty())
      text = absl::StrCat("line ", line + 1, ", column ", column + 1, ": ", message);
  }
  std::string text;
};

void ParseTextProto(std::string_view text, pb::ModelProto& model) {
  const ReflectiveModel parsed;
  FirstParseError error;
  protobuf::TextFormat::Parser parser;
  parser.RecordErrorsTo(&error);
  parser.SetRecursionLimit(kMaxMessageDepth);
  if (!parser.ParseFromString(text, parsed.message())) throw InvalidInput(error.text);
  parsed.CopyTo(model);
}

void ParseJsonModel(std::string_view text, pb::ModelProto& model) {
  const ReflectiveModel parsed;
  // The legacy behaviour reads a null among numbers as 0.
  const absl::Status status = protobuf::json::JsonStringToMessage(
      text, parsed.message(), {.allow_legacy_nonconformant_behavior = false});
  if (!status.ok()) throw InvalidInput(status.message());
  parsed.CopyTo(model);
}

void ParseOnnxText(std::string_view text, pb::ModelProto& model) {
  const auto status = pb::OnnxParser::Parse(model, text);
  if (!status.IsOK()) throw InvalidInput(status.ErrorMessage());
}

struct ModelTextFormat {
  std::string_view name;
  void (*parse)(std::string_view, pb::ModelProto&);
};

const ModelTextFormat* FindTextFormat(std::string_view extension) {
  static constexpr ModelTextFormat kOnnx{"ONNX's text format", ParseOnnxText};
  static constexpr ModelTextFormat kProto{"Protobuf's text format", ParseTextProto};
  static constexpr ModelTextFormat kJson{"JSON", ParseJsonModel};
  static const std::map<std::string, const ModelTextFormat*> kFormats = {
      {".onnxtxt", &kOnnx}, {".onnxtext", &kOnnx},  {".textproto", &kProto},
      {".txtpb", &kProto},  {".prototxt", &kProto}, {".pbtxt", &kProto},
      {".json", &kJson},    {".onnxjson", &kJson}};
  const auto found = kFormats.find(absl::AsciiStrToLower(extension));
  return found == kFormats.end() ? nullptr : found->second;
}

// A parser may quote a whole line, and a line may hold all of a model's weights.
std::string OnOneShortLine(std::string_view message) {
  constexpr size_t kEnd = 160;
  std::string line = absl::StrReplaceAll(message, {{"\n", " "}, {"\r", ""}});
  if (line.size() > 2 * kEnd) line.replace(kEnd, line.size() - 2 * kEnd, " ... ");
  return Quoted(line);
}

void ParseModelText(std::string_view text, const ModelTextFormat& format, pb::ModelProto& model) {
  if (text.find('\0') != std::string_view::npos)
    throw InvalidInput("the file is not UTF-8 text, as ", format.name, " must be");
  try {
    format.parse(absl::StripPrefix(text, "\xEF\xBB\xBF"), model);
  } catch (const std::exception& error) {
    throw InvalidInput("the file is not an ONNX model in ", format.name, ": ",
                       OnOneShortLine(error.what()));
  }
  if (!IsWholeModel(model))
    throw InvalidInput("the model lacks its graph, its ir_version or its opset_import");
}

}  // namespace

void ParseModel(std::string_view bytes, std::string_view extension, pb::ModelProto& model) {
  if (bytes.empty()) throw InvalidInput("the file is empty");
  if (bytes.starts_with("version https://git-lfs")) {
    throw InvalidInput("this is a Git LFS pointer, not the model; fetch that with `git lfs pull`");
  }
  // `optimize` writes a binary model under any name.
  if (ParseBinary(bytes, model)) return;
  const ModelTextFormat* format = FindTextFormat(extension);
  if (format == nullptr) {
    throw InvalidInput(
        "the file is truncated or not an ONNX model, or its subgraphs are nested over 30 deep");
  }
  model.Clear();
  ParseModelText(bytes, *format, model);
}

}  // namespace opf
