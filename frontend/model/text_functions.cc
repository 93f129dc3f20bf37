#include "frontend/model/text_functions.h"

#include <algorithm>
#include <map>
#include <set>

#include "absl/strings/str_replace.h"
#include "absl/strings/strip.h"
#include "frontend/model/normalize.h"
#include "onnx/defs/parser.h"
#include "onnx/defs/schema.h"
#include "support/error.h"

namespace opf {
namespace {

// From these opsets on, the same node gives another result.
const std::map<std::string, int> kChangedMeaning = {
    {"Softmax", 13}, {"LogSoftmax", 13}, {"Hardmax", 13},           {"RoiAlign", 16},
    {"DFT", 20},     {"GridSample", 20}, {"GroupNormalization", 21}};

void CheckFunction(const pb::FunctionProto& function) {
  std::set<std::string> defined;
  const auto define = [&](const std::string& name) {
    if (!name.empty() && !defined.insert(name).second)
      throw InvalidInput("the value ", Quoted(name), " is defined more than once");
  };
  const auto read = [&](const std::string& name) {
    if (!name.empty() && !defined.contains(name))
      throw InvalidInput("nothing defines the value ", Quoted(name), " before it is read");
  };
  std::ranges::for_each(function.input(), define);
  for (const pb::NodeProto& node : function.node()) {
    if (std::ranges::count(function.opset_import(), node.domain(),
                           &pb::OperatorSetIdProto::domain) == 0) {
      throw InvalidInput("its opset_import lacks the domain ", Quoted(node.domain()), " of ",
                         Quoted(node.op_type()));
    }
    std::ranges::for_each(node.input(), read);
    std::ranges::for_each(node.output(), define);
  }
  std::ranges::for_each(function.output(), read);
  CheckFitsOpset(function, WrittenOpset(function));
}

}  // namespace

std::vector<pb::FunctionProto> ParseFunctions(std::string_view text) {
  pb::OnnxParser parser(absl::StripPrefix(text, "\xEF\xBB\xBF"));
  std::vector<pb::FunctionProto> functions;
  while (!parser.EndOfInput()) {
    std::string why;
    try {
      if (const auto status = parser.Parse(functions.emplace_back()); !status.IsOK())
        why = status.ErrorMessage();
    } catch (const std::exception& error) {
      why = absl::StrCat(error.what(), " at ", parser.GetCurrentPos());
    }
    if (!why.empty()) {
      throw InvalidInput("this is not a function in ONNX's text format: ",
                         Quoted(absl::StrReplaceAll(why, {{"\n", " "}, {"\r", ""}})));
    }
    try {
      CheckFunction(functions.back());
    } catch (const Error& error) {
      throw error.Within("the function ", Quoted(functions.back().name()));
    }
  }
  if (functions.empty()) throw InvalidInput("the text holds no function");
  return functions;
}

int WrittenOpset(const pb::FunctionProto& function) {
  return ImportedVersion(function.opset_import(), "");
}

void CheckFitsOpset(const pb::FunctionProto& function, int opset) {
  const int written = WrittenOpset(function);
  for (const pb::NodeProto& node : function.node()) {
    if (!IsStandardDomain(node.domain())) continue;
    const std::string name = Quoted(node.op_type());
    if (pb::OpSchemaRegistry::Schema(node.op_type(), opset) == nullptr)
      throw InvalidInput("opset ", opset, " has no operator ", name);
    const auto changed = kChangedMeaning.find(node.op_type());
    if (changed != kChangedMeaning.end() &&
        (written < changed->second) != (opset < changed->second))
      throw InvalidInput(name, " means something else in opset ", opset, " than in ", written);
    CheckAgainstSchema(node, opset);
  }
}

void AddDefinitions(pb::ModelProto& model, int opset, std::string_view text) {
  for (pb::FunctionProto& function : ParseFunctions(text)) {
    try {
      if (IsStandardDomain(function.domain()))
        throw InvalidInput("it needs the domain of the custom operator that it defines");
      if (opset != 0) CheckFitsOpset(function, opset);
    } catch (const Error& error) {
      throw error.Within("the function ", Quoted(function.name()));
    }
    // A definition serves whichever versions the model has.
    for (pb::OperatorSetIdProto& import : *function.mutable_opset_import()) {
      const int own = ImportedVersion(model.opset_import(), import.domain());
      if (own != 0) import.set_version(own);
    }
    auto& functions = *model.mutable_functions();
    const auto old = std::ranges::find_if(functions, [&](const pb::FunctionProto& other) {
      return other.domain() == function.domain() && other.name() == function.name();
    });
    (old == functions.end() ? *functions.Add() : *old) = std::move(function);
  }
}

}  // namespace opf
