#include "engine/inputs/fetch.h"

#include <algorithm>
#include <set>

#include "frontend/export/excerpt.h"
#include "frontend/model/cut.h"
#include "support/error.h"

namespace opf {
namespace {

// In the order of the graph. Like an initializer, a Constant is fetched only by its exact name.
std::vector<std::string> ComputedTensors(const SourceModel& model) {
  std::vector<std::pair<int, std::string>> written;
  for (const auto& [name, position] : WritersIn(model)) {
    if (model.nodes()[position]->op_type != "Constant") written.emplace_back(position, name);
  }
  std::ranges::sort(written);
  std::vector<std::string> names;
  names.reserve(written.size());
  for (auto& [position, name] : written) names.push_back(std::move(name));
  return names;
}

}  // namespace

std::shared_ptr<const SourceModel> WithFetched(std::shared_ptr<const SourceModel> model,
                                               const NodeNames& fetched) {
  if (fetched.patterns.empty()) return model;
  std::vector<std::string> outputs;
  for (const Port& port : model->outputs()) outputs.push_back(port.name);
  std::set<std::string> listed(outputs.begin(), outputs.end());
  const std::vector<std::string> computed = ComputedTensors(*model);
  for (const std::string& pattern : fetched.patterns) {
    std::vector<std::string> names;
    const NodeNames one{{pattern}};
    std::ranges::copy_if(computed, std::back_inserter(names),
                         [&](const std::string& name) { return one.Includes({.name = name}); });
    // WithOutputs knows the other tensors, and suggests a name.
    if (names.empty()) names.push_back(pattern);
    std::ranges::copy_if(names, std::back_inserter(outputs),
                         [&](const std::string& name) { return listed.insert(name).second; });
  }
  try {
    return outputs.size() == model->outputs().size() ? model : WithOutputs(*model, outputs);
  } catch (const Error& error) {
    throw error.Within("fetch");
  }
}

}  // namespace opf
