#include "engine/options.h"

#include <algorithm>
#include <cmath>
#include <ranges>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "frontend/import/text_rules.h"
#include "support/error.h"

namespace opf {
namespace {

template <class Enum>
using Choices = std::initializer_list<std::pair<std::string_view, Enum>>;

const Choices<Precision> kPrecisions = {{"fp32", Precision::kModel},
                                        {"tf32", Precision::kTf32},
                                        {"fp16", Precision::kFp16},
                                        {"bf16", Precision::kBf16}};

const Choices<MatMulBackend> kMatMulBackends = {{"auto", MatMulBackend::kAuto},
                                                {"library", MatMulBackend::kLibrary},
                                                {"generated", MatMulBackend::kGenerated}};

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

void SetShape(Options& options, std::string_view value) {
  const auto [input, sizes] = ParseAssignment(value, ",xX", "INPUT=SIZE,SIZE,...");
  options.pinned.shapes[input] = sizes;
}

void SetMimic(Options& options, std::string_view value) {
  DescribeTarget(value);
  options.mimic = value;
}

void SetTarget(Options& options, std::string_view value) {
  DescribeTarget(value);
  options.target = value;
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

std::string NonEmpty(std::string_view value) {
  if (value.empty()) throw InvalidInput("it is empty");
  return std::string(value);
}

void DisableEmitter(Options& options, std::string_view value) {
  options.passes.switches.disabled_emitters.emplace(
      Choose<std::string_view>(value, {{"loop", "loop"},
                                       {"row", "row"},
                                       {"tile", "tile"},
                                       {"attention", "attention"},
                                       {"library", "library"}}));
}

void ExpectFile(Options& options, std::string_view value) {
  const size_t equals = value.find('=');
  if (equals == std::string_view::npos || equals == 0) throw InvalidInput("expected NAME=FILE");
  options.expected.files[std::string(value.substr(0, equals))] = value.substr(equals + 1);
}

double ParseAmount(std::string_view text) {
  double amount = 0;
  if (!absl::SimpleAtod(text, &amount) || !std::isfinite(amount) || amount < 0)
    throw InvalidInput("expected a number of 0 or more, such as 1e-4");
  return amount;
}

double ParseShare(std::string_view text) {
  double share = 0;
  if (!absl::SimpleAtod(text, &share) || std::isnan(share) || share < 0 || share > 1)
    throw InvalidInput("expected a number from 0 to 1, such as 0.99");
  return share;
}

int64_t ParsePositive(std::string_view text) {
  const int64_t count = ParseCount(text);
  if (count == 0) throw InvalidInput("expected 1 or more");
  return count;
}

void SetMaxError(Options& options, std::string_view value) {
  const size_t equals = value.find('=');
  if (equals == std::string_view::npos) throw InvalidInput("expected STATISTIC=X, as in p99=0.01");
  const auto statistic = Choose<std::string_view>(
      absl::StripAsciiWhitespace(value.substr(0, equals)),
      {{"relative", "relative"}, {"p50", "p50"}, {"p90", "p90"}, {"p99", "p99"}, {"max", "max"}});
  options.expected.thresholds.max_errors[std::string(statistic)] =
      ParseAmount(value.substr(equals + 1));
}

void AddSweep(Options& options, std::string_view value) {
  constexpr std::string_view kForm = "NAME=SIZE,SIZE,...";
  auto sweep = ParseAssignment(value, ",", kForm);
  if (sweep.second.empty()) throw InvalidInput("expected ", kForm);
  auto& sweeps = options.workload.sweeps;
  std::erase_if(sweeps, [&](const auto& old) { return old.first == sweep.first; });
  sweeps.push_back(std::move(sweep));
}

void SetContexts(Options& options, std::string_view value) {
  constexpr int64_t kMostContexts = 256;
  Ints counts;
  for (const std::string_view word : absl::StrSplit(WithoutBrackets(value), ',')) {
    if (counts.emplace_back(ParsePositive(word)) > kMostContexts)
      throw InvalidInput("expected at most ", kMostContexts);
  }
  options.workload.contexts = std::move(counts);
}

void AddState(Options& options, std::string_view value) {
  if (absl::StrContains(value, '=') || ParseFlag(value)) options.state.emplace_back(value);
}

void SetMaxWorkspace(Options& options, std::string_view value) {
  constexpr int64_t kMostMb = int64_t{1} << 40;
  options.memory.most_workspace_bytes = std::min(ParseCount(value), kMostMb) << 20;
}

using Setter = std::function<void(std::string_view value)>;

std::map<std::string, Setter> SettersOf(Options& options) {
  const auto with = [&](void (*set)(Options&, std::string_view)) -> Setter {
    return [&options, set](auto value) { set(options, value); };
  };
  const auto flag = [](bool& field) -> Setter {
    return [&](auto value) { field = ParseFlag(value); };
  };
  const auto count = [](auto& field) -> Setter {
    return [&](auto value) { field = ParseCount(value); };
  };
  const auto text = [](auto& field) -> Setter {
    return [&](auto value) { field = NonEmpty(value); };
  };
  const auto node = [](NodeNames& names) -> Setter {
    return [&](auto value) { names.patterns.push_back(NonEmpty(value)); };
  };
  const auto word = [](std::vector<std::string>& words) -> Setter {
    return [&](auto value) { words.push_back(NonEmpty(value)); };
  };
  const auto share = [](std::optional<double>& field) -> Setter {
    return [&](auto value) { field = ParseShare(value); };
  };
  PassOptions& passes = options.passes;
  Switches& switches = passes.switches;
  return {
      {"device", with(SetDevice)},
      {"precision", [&](auto value) { passes.precision = Choose(value, kPrecisions); }},
      {"products", [&](auto value) { passes.matmul_backend = Choose(value, kMatMulBackends); }},
      {"target", with(SetTarget)},
      {"mimic", with(SetMimic)},
      {"dim", with(SetDim)},
      {"shape", with(SetShape)},
      {"exact-shapes", flag(options.exact_shapes)},
      {"max-workspace-mb", with(SetMaxWorkspace)},
      {"state", with(AddState)},
      {"opset",
       [&](auto value) {
         passes.opset = static_cast<int>(std::min<int64_t>(ParseCount(value), INT32_MAX));
       }},
      {"rules",
       [&](auto value) {
         std::ranges::move(ParseRules(value), std::back_inserter(passes.user_rules));
       }},
      {"seed", count(options.seed)},
      {"strict", flag(passes.strict)},
      {"fuse", flag(passes.fuse)},
      {"mma-sync", flag(passes.mma_sync)},
      {"tune", flag(options.tune)},
      {"inline", flag(options.inline_functions)},
      {"functions", [&](auto value) { options.inline_functions = !ParseFlag(value); }},
      {"source", flag(options.with_source)},
      {"assemble", flag(options.assemble)},
      {"async", flag(options.async)},
      {"warm-up", flag(options.warm_up)},
      {"progress", flag(options.progress)},
      {"disable-rule", [&](auto value) { switches.disabled_rules.insert(NonEmpty(value)); }},
      {"disable-emitter", with(DisableEmitter)},
      {"isolate", node(switches.isolated)},
      {"keep-fp32", node(switches.in_fp32)},
      {"stop-after", count(switches.most_decisions)},
      {"node", node(options.selection.nodes)},
      {"kernel", count(options.selection.kernel)},
      {"ir-after", text(options.selection.ir_after)},
      {"expected", text(options.expected.folder)},
      {"expect", with(ExpectFile)},
      {"against", text(options.expected.model)},
      {"tolerance", [&](auto value) { options.expected.tolerance = ParseAmount(value); }},
      {"min-cosine", share(options.expected.thresholds.min_cosine)},
      {"min-top-1", share(options.expected.thresholds.min_top_1)},
      {"min-top-k", share(options.expected.thresholds.min_top_k)},
      {"max-error", with(SetMaxError)},
      {"top-k", [&](auto value) { options.expected.top_k = ParsePositive(value); }},
      {"samples", text(options.samples)},
      {"fetch", node(options.fetched)},
      {"from", word(options.cut.from)},
      {"to", word(options.cut.to)},
      {"sweep", with(AddSweep)},
      {"contexts", with(SetContexts)},
      {"seconds", [&](auto value) { options.workload.seconds = ParseAmount(value); }},
      {"runs", [&](auto value) { options.workload.runs = ParsePositive(value); }},
      {"peer", word(options.workload.peer)},
      {"bisect", flag(options.bisect)},
      {"reproducer", text(options.reproducer)},
      {"report", text(options.report)},
      {"trace", text(options.trace)},
      {"protect", [&](auto value) { options.protected_paths.emplace_back(value); }},
  };
}

void SetOption(Options& options, const std::string& name, std::string_view value) {
  const std::map<std::string, Setter> setters = SettersOf(options);
  if (setters.contains(name)) return setters.at(name)(value);
  const auto names = std::views::keys(setters);
  throw InvalidInput("there is no such option", Suggestion(name, {names.begin(), names.end()}));
}

}  // namespace

void Options::Set(std::string_view name, std::string_view value) {
  try {
    // The caller has read a protected file by exactly that name.
    SetOption(*this, std::string(name),
              name == "protect" ? value : absl::StripAsciiWhitespace(value));
  } catch (const Error& error) {
    throw name == "rules" ? error.Within(name) : error.Within(name, " ", Quoted(value));
  }
}

std::string_view Name(Precision precision) {
  return std::ranges::find(kPrecisions, precision, [](auto& choice) { return choice.second; })
      ->first;
}

}  // namespace opf
