#include "diagnostics/compare/layer_errors.h"

#include <algorithm>
#include <cmath>

#include "diagnostics/compare/expected_outputs.h"
#include "diagnostics/compare/fidelity.h"
#include "frontend/export/excerpt.h"
#include "ir/eval/evaluator.h"

namespace opf {
namespace {

using Writers = std::map<std::string, int>;
using TensorVisitor = std::function<void(const std::string& name, const Tensor&)>;

// A quantizer drops a Relu whose work the clamp of a QuantizeLinear does, and gives its name to the
// tensor before that. So for each tensor that only such a node reads: its name, by the name of the
// dequantized tensor that stands for it.
std::map<std::string, std::string> NamesBeforeQuantizing(const SourceModel& model,
                                                         const Writers& writers) {
  std::map<std::string, int> readers;
  for (const auto& node : model.nodes()) {
    for (const std::string& name : NamesReadBy(*node)) ++readers[name];
  }
  const auto operand_of = [&](const std::string& name, std::string_view op_type) {
    const auto writer = writers.find(name);
    if (writer == writers.end() || model.nodes()[writer->second]->op_type != op_type)
      return std::string();
    return NamesReadBy(*model.nodes()[writer->second]).at(0);
  };
  std::map<std::string, std::string> names;
  for (const auto& [name, position] : writers) {
    const std::string before = operand_of(operand_of(name, "DequantizeLinear"), "QuantizeLinear");
    if (writers.contains(before) && readers[before] == 1) names[name] = before;
  }
  return names;
}

// Visits the tensors that both models write. A later visit of a name replaces an earlier one.
void VisitSharedTensors(const SourceModel& model, const Options& options, const Sample& sample,
                        const Writers& of_other, const TensorVisitor& visit) {
  const Writers writers = WritersIn(model);
  const std::map<std::string, std::string> before_quantizing =
      NamesBeforeQuantizing(model, writers);
  std::vector<Tensor> inputs;
  for (const TensorView& input : MatchPorts(model.inputs(), ViewsOf(sample), "input"))
    inputs.push_back(input.is_given() ? input.AsTensor() : Tensor());
  const NodeObserver observe = [&](const Node& node, const auto& /*operands*/,
                                   const std::vector<Tensor>& results) {
    if (node.operands.empty()) return;
    for (size_t i = 0; i < results.size(); ++i) {
      std::string name = node.results[i]->name;
      if (!of_other.contains(name) && before_quantizing.contains(name))
        name = before_quantizing.at(name);
      if (IsFloat(results[i].dtype()) && writers.contains(name) && of_other.contains(name))
        visit(name, results[i]);
    }
  };
  Evaluate(ImportFor(model, options, ViewsOf(sample)), inputs, observe, options.seed);
}

Distance DistanceOutsideMasks(const Tensor& got, const Tensor& wanted) {
  // A converter replaces the lowest fp32 by some number that fp16 holds, and each hides a key.
  constexpr double kMasked = -9000;
  std::vector<double> ours = got.ToVector<double>();
  std::vector<double> theirs = wanted.ToVector<double>();
  for (size_t i = 0; i < ours.size(); ++i) {
    if (std::max(ours[i], theirs[i]) < kMasked && std::min(ours[i], theirs[i]) < -1e30)
      ours[i] = theirs[i] = 0;
  }
  return DistanceOf(ours, theirs);
}

void FindParting(LayerErrors& found) {
  double highest = found.tolerance;
  double largest_rise = 0;
  for (size_t i = 0; i < found.layers.size(); ++i) {
    const double error = found.layers[i].error;
    if (error <= highest) continue;
    if (!found.first_difference) found.first_difference = i;
    if (error - highest > largest_rise) {
      largest_rise = error - highest;
      found.largest_rise = i;
    }
    highest = error;
  }
}

}  // namespace

LayerErrors FindLayerErrors(const SourceModel& model, const Options& options,
                            const SecondModel& second, const Sample& sample) {
  // The second model's tensors wait for the first's. Those past this are not compared.
  constexpr int64_t kMostHeldBytes = int64_t{4} << 30;
  const Writers writers = WritersIn(model);
  std::map<std::string, Tensor> wanted;
  int64_t held_bytes = 0;
  VisitSharedTensors(second.model(), second.options(), second.InputsFor(sample), writers,
                     [&](const std::string& name, const Tensor& tensor) {
                       held_bytes += tensor.bytes();
                       if (held_bytes <= kMostHeldBytes || wanted.contains(name))
                         wanted[name] = tensor;
                     });
  LayerErrors found{.tolerance = kTolerancesOfOthers * second.tolerance()};
  std::map<std::string, size_t> places;
  VisitSharedTensors(model, options, sample, WritersIn(second.model()),
                     [&](const std::string& name, const Tensor& tensor) {
                       const auto theirs = wanted.find(name);
                       if (theirs == wanted.end() || theirs->second.sizes() != tensor.sizes())
                         return;
                       const Distance distance = DistanceOutsideMasks(tensor, theirs->second);
                       const auto [place, is_new] = places.try_emplace(name, found.layers.size());
                       if (is_new) found.layers.emplace_back();
                       found.layers[place->second] = {
                           name, model.nodes()[writers.at(name)],
                           distance.wrong_kind > 0 ? HUGE_VAL : distance.relative, distance.cosine};
                     });
  FindParting(found);
  return found;
}

}  // namespace opf
