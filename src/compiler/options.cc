#include "compiler/options.h"

#include <algorithm>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "ir/error.h"
#include "ir/onnx/text_rules.h"

namespace opf {
namespace {

template <class Enum>
using Choices = std::initializer_list<std::pair<std::string_view, Enum>>;

const Choices<Precision> kPrecisions = {{"fp32", Precision::kModel},
                                        {"tf32", Precision::kTf32},
                                        {"fp16", Precision::kFp16},
                                        {"bf16", Precision::kBf16}};

template <class Enum>
Enum Choose(std::string_view value, Choices<Enum> choices) {
  std::string known;
  for (const auto& [name, choice] : choices) {
    if (absl::EqualsIgnoreCase(name, value)) return choice;
    absl::StrAppend(&known, known.empty() ? "" : ", ", name);
  }
  throw InvalidInput("expected one of ", known);
}

bool ParseFlag(std::string_view value) {
  bool flag = false;
  if (!absl::SimpleAtob(value, &flag)) throw InvalidInput("expected true or false");
  return flag;
}

int64_t ParseCount(std::string_view text) {
  int64_t count = 0;
  if (!absl::SimpleAtoi(text, &count) || count < 0) {
    throw InvalidInput(Quoted(text), " is not a whole number of 0 or more");
  }
  return count;
}

// Takes the brackets off a list as Python prints it: [2, 3], (2, 3) or (2,).
std::string_view WithoutBrackets(std::string_view list) {
  if (list.starts_with('[') && list.ends_with(']')) return list.substr(1, list.size() - 2);
  if (!list.starts_with('(') || !list.ends_with(')')) return list;
  return absl::StripSuffix(list.substr(1, list.size() - 2), ",");
}

// NAME=a,b,c. The name may itself hold '='.
std::pair<std::string, Ints> ParseAssignment(std::string_view text, std::string_view separators,
                                             std::string_view form) {
  const size_t equals = text.rfind('=');
  if (equals == std::string_view::npos || equals == 0) throw InvalidInput("expected ", form);
  const std::string_view list =
      WithoutBrackets(absl::StripAsciiWhitespace(text.substr(equals + 1)));
  Ints numbers;
  if (!list.empty()) {
    for (const std::string_view word : absl::StrSplit(list, absl::ByAnyChar(separators))) {
      numbers.push_back(ParseCount(word));
    }
  }
  return {std::string(absl::StripAsciiWhitespace(text.substr(0, equals))), numbers};
}

void SetDim(Options& options, std::string_view text) {
  constexpr std::string_view kForm = "NAME=SIZE or NAME=LEAST:TYPICAL:MOST";
  const auto [name, sizes] = ParseAssignment(text, ":", kForm);
  if ((sizes.size() != 1 && sizes.size() != 3) || !std::ranges::is_sorted(sizes)) {
    throw InvalidInput("expected ", kForm);
  }
  options.pinned.dims.erase(name);
  options.ranges.erase(name);
  if (sizes.size() == 1) {
    options.pinned.dims[name] = sizes[0];
  } else {
    options.ranges[name] = {sizes[0], sizes[1], sizes[2]};
  }
}

void SetDevice(Options& options, std::string_view value) {
  using enum Options::Device;
  constexpr std::string_view kNumbered = "cuda:";
  const bool numbered = absl::StartsWithIgnoreCase(value, kNumbered);
  options.device =
      numbered ? kCuda
               : Choose<Options::Device>(value, {{"auto", kAuto}, {"cpu", kCpu}, {"cuda", kCuda}});
  options.ordinal = numbered ? static_cast<int>(std::min<int64_t>(
                                   ParseCount(value.substr(kNumbered.size())), INT32_MAX))
                             : 0;
}

void SetOption(Options& options, std::string_view name, std::string_view value) {
  if (name == "device") {
    SetDevice(options, value);
  } else if (name == "precision") {
    options.passes.precision = Choose(value, kPrecisions);
  } else if (name == "products") {
    options.passes.products = Choose<Products>(value, {{"auto", Products::kAuto},
                                                       {"library", Products::kLibrary},
                                                       {"generated", Products::kGenerated}});
  } else if (name == "target") {
    DescribeTarget(value);
    options.target = value;
  } else if (name == "dim") {
    SetDim(options, value);
  } else if (name == "shape") {
    const auto [input, sizes] = ParseAssignment(value, ",xX", "INPUT=SIZE,SIZE,...");
    options.pinned.shapes[input] = sizes;
  } else if (name == "opset") {
    options.passes.opset = static_cast<int>(std::min<int64_t>(ParseCount(value), INT32_MAX));
  } else if (name == "rules") {
    std::ranges::move(ParseRules(value), std::back_inserter(options.passes.user_rules));
  } else if (name == "seed") {
    options.seed = ParseCount(value);
  } else {
    const std::map<std::string_view, bool*> flags = {
        {"strict", &options.passes.strict},     {"fuse", &options.passes.fuse},
        {"mma-sync", &options.passes.mma_sync}, {"tune", &options.tune},
        {"inline", &options.inline_functions},  {"source", &options.with_source},
        {"assemble", &options.assemble},        {"async", &options.async},
        {"progress", &options.progress}};
    if (!flags.contains(name)) throw InvalidInput("there is no such option");
    *flags.at(name) = ParseFlag(value);
  }
}

}  // namespace

void Options::Set(std::string_view name, std::string_view value) {
  try {
    SetOption(*this, name, absl::StripAsciiWhitespace(value));
  } catch (const Error& error) {
    throw name == "rules" ? error.Within(name) : error.Within(name, " ", Quoted(value));
  }
}

std::string_view Name(Precision precision) {
  return std::ranges::find(kPrecisions, precision, [](auto& choice) { return choice.second; })
      ->first;
}

}  // namespace opf
