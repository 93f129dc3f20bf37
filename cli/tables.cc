#include "cli/tables.h"

#include <algorithm>
#include <format>

namespace opfuse::cli {
namespace {

// With its last slash.
std::string CommonScope(const Json& nodes) {
  std::string scope = nodes[0];
  for (const std::string name : nodes)
    scope.erase(std::ranges::mismatch(scope, name).in1, scope.end());
  return scope.substr(0, scope.rfind('/') + 1);
}

}  // namespace

std::vector<Group> KernelGroups(const Json& kernels, Repeats repeats) {
  return GroupedBy(EntriesOf(kernels), [&](const Json& kernel) {
    return kernel[repeats == Repeats::kOnce ? "like" : "number"];
  });
}

double SumOver(const Group& kernels, const char* field) {
  double sum = 0;
  for (const Json* kernel : kernels)
    sum += (*kernel)[field].is_null() ? 0 : (*kernel)[field].get<double>();
  return sum;
}

std::string NodesInALine(const Json& nodes, size_t width) {
  if (std::string all = Listed(nodes); all.size() <= width || nodes.size() == 1)
    return Elided(all, width);
  const auto more = [&](size_t shown) {
    return shown < nodes.size() ? std::format(" and {} more", nodes.size() - shown) : "";
  };
  std::string scope = CommonScope(nodes);
  if (scope == "/") scope.clear();
  std::string text = Elided(nodes[0].get<std::string>(), width - more(1).size()) + more(1);
  Json shown = Json::array();
  for (const std::string name : nodes) {
    shown.push_back(name.substr(scope.size()));
    const std::string line = scope.empty() ? Listed(shown) : scope + "{" + Listed(shown) + "}";
    if (line.size() > width) break;
    if (shown.size() > 1 && line.size() + more(shown.size()).size() <= width)
      text = line + more(shown.size());
  }
  return text;
}

std::string InstancesText(const Group& remarks, Repeats repeats, size_t most) {
  constexpr size_t kIndent = 10;
  const bool is_brief = repeats == Repeats::kOnce;
  std::vector<Group> groups = GroupedBy(
      remarks, [&](const Json& remark) { return remark[is_brief ? "operators" : "nodes"]; });
  if (is_brief) std::ranges::stable_sort(groups, std::greater(), &Group::size);
  std::string text;
  size_t left = remarks.size();
  for (size_t i = 0; i < groups.size() && (!is_brief || i < most); ++i) {
    const Json& nodes = (*groups[i][0])["nodes"];
    text += Wrapped(is_brief ? NodesInALine(nodes, kLineWidth - kIndent) : Listed(nodes), kIndent,
                    groups[i].size() == 1 ? "" : std::format("{:>7}x", groups[i].size()));
    left -= groups[i].size();
  }
  return left == 0 ? text : text + Wrapped("and in " + Counted(left, "other place"), kIndent);
}

std::string RefusalsText(const Json& refusals, Repeats repeats) {
  const auto cause = [](const Json& refusal) {
    return Json::array({refusal["rule"], refusal["reason"], refusal.value("advice", "")});
  };
  std::string text = refusals.empty() ? "" : Heading("Not fused");
  for (const Group& group : GroupedBy(EntriesOf(refusals), cause)) {
    const Json& first = *group[0];
    const std::string rule = first["rule"];
    text += Wrapped((rule == "fuse" ? "" : rule + ": ") + first["reason"].get<std::string>(), 2);
    if (first.contains("advice"))
      text += Styled(Wrapped("(" + first["advice"].get<std::string>() + ")", 2), Style::kDim);
    text += InstancesText(group, repeats, /*most=*/3);
  }
  return text;
}

std::string CeilingsText(const Json& ceilings) {
  const Json& rates = ceilings["tflop_per_s"];
  return std::format("{:.2f} TB/s; {:.0f} TFLOP/s in fp16, {:.0f} in tf32 and {:.0f} in fp32",
                     ceilings["memory_tb_per_s"].get<double>(), rates["fp16"].get<double>(),
                     rates["tf32"].get<double>(), rates["fp32"].get<double>());
}

}  // namespace opfuse::cli
