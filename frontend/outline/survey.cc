#include "frontend/outline/survey.h"

#include <algorithm>

#include "frontend/import/node_importer.h"
#include "frontend/import/runnable.h"
#include "frontend/model/normalize.h"
#include "ir/graph/convolution.h"
#include "ir/graph/infer.h"
#include "ir/graph/subgraph.h"

namespace opf {
namespace {

// Ends an import at its first question. It is no Error, so the importer lets it pass.
struct DataDecides : std::exception {};

bool HasStaticOperands(const Node& node) {
  return std::ranges::all_of(node.operands,
                             [](const Value* operand) { return operand->type.is_static(); });
}

double FlopsOf(const Node& node) {
  if (const Graph* body = node.inner_graph()) {
    double flops = 0;
    for (const Node& inner : body->nodes()) flops += FlopsOf(inner);
    const Dim trips = node.op == Op::kLoop ? node.loop().known_trips() : 1;
    return trips.is_constant() ? flops * static_cast<double>(trips.constant()) : 0;
  }
  if (!HasStaticOperands(node)) return 0;
  if (IsConv(node.op)) return ConvShape::Of(node).flops();
  if (node.op != Op::kMatMul) return 0;
  return 2 * static_cast<double>(MeasureMatMul(node).k.constant()) *
         static_cast<double>(node.result()->type.elements());
}

// A batch of one, colour images, and a length that strides and windows divide.
int64_t UsualSize(int axis, int rank) {
  if (axis == 0) return 1;
  return axis == 1 && rank == 4 ? 3 : 128;
}

class Surveyor {
 public:
  Surveyor(const ModelOutline& outline, Bindings bindings)
      : outline_(outline), model_(*outline.model), bindings_(std::move(bindings)) {}

  // `guess` gives the sizes that the bindings leave free.
  Survey Run(int64_t (*guess)(int axis, int rank)) && {
    AssumeSizes(guess);
    if (!outline_.data_fault.empty()) survey_.obstacles.push_back({outline_.data_fault});
    FindUnknownOperators();
    try {
      ExpectStaticInputs(model_, bindings_);
      Count(Import(model_, bindings_, FloatTypes::kAsWritten,
                   [this](const Question& question) { return Stop(question); })
                .graph,
            /*is_finished=*/true);
    } catch (const DataDecides&) {  // NOLINT(bugprone-empty-catch): Stop has noted it.
    } catch (const Error& error) {
      const bool may_be_of_sizes = error.code() == ErrorCode::kInvalidInput &&
                                   (!survey_.assumed.empty() || has_unranked_input_);
      if (!may_be_of_sizes) survey_.obstacles.push_back({error.what()});
      survey_.why_incomplete = may_be_of_sizes
                                   ? absl::StrCat("it needs other sizes: ", error.what())
                                   : "it will not run";
    }
    return std::move(survey_);
  }

 private:
  void AssumeSizes(int64_t (*guess)(int axis, int rank)) {
    for (const Type& type : BindInputTypes(model_, bindings_)) {
      has_unranked_input_ |= !type.has_shape;
      for (int axis = 0; axis < type.rank(); ++axis) {
        const std::string* name = type.shape[axis].symbol();
        if (name == nullptr || FollowsFromOtherSizes(model_, *name)) continue;
        if (bindings_.dims.emplace(*name, guess(axis, type.rank())).second)
          survey_.assumed.push_back(*name);
      }
    }
    survey_.dims = bindings_.dims;
  }

  void Refuse(const std::string& reason, const std::string& node) {
    const auto [place, is_new] = places_.try_emplace(reason, survey_.obstacles.size());
    if (is_new) survey_.obstacles.push_back({reason});
    survey_.obstacles[place->second].nodes.push_back(node);
  }

  void FindUnknownOperators() {
    for (const OriginPtr& origin : model_.nodes()) {
      const auto check = [&](const pb::NodeProto& node) {
        if (IsKnownOperator(node)) return;
        Refuse(UnknownOperator(node).what(), DisplayName(node));
        refused_.insert(origin.get());
      };
      check(*origin->proto);
      ForEachSubgraph(*origin->proto,
                      [&](const pb::GraphProto& graph) { ForEachNode(graph, check); });
    }
  }

  Reply Stop(const Question& question) {
    const Value& value = *question.value;
    survey_.why_incomplete =
        absl::StrCat("the values of ",
                     value.name.empty() ? Describe(value.producer->origins) : Quoted(value.name),
                     " decide a size or a branch");
    Count(question.graph, /*is_finished=*/false);
    throw DataDecides();
  }

  void Count(const Graph& graph, bool is_finished) {
    Survey::Work& work = survey_.work.emplace();
    absl::flat_hash_set<const Value*> activations;
    for (const Value* input : graph.inputs()) {
      if (!outline_.weight_inputs.contains(input->name)) activations.insert(input);
    }
    // An unfinished graph still has the nodes of traced bodies, which nothing in the model reads.
    std::vector<Value*> named = graph.outputs();
    for (const Node& node : graph.nodes()) {
      if (!is_finished && node.origins.size() > 1) continue;
      std::ranges::copy_if(node.result_values(), std::back_inserter(named),
                           [&](const Value* value) { return is_finished || !value->name.empty(); });
    }
    for (const Node* live : NodesBehind(named, [](const Value*) { return false; })) {
      const Node& node = *live;
      if (node.op == Op::kOpaque) NoteOpaque(node, is_finished);
      if (std::ranges::none_of(node.operands,
                               [&](const Value* operand) { return activations.contains(operand); }))
        continue;
      work.flops += FlopsOf(node);
      for (const Value* result : node.result_values()) {
        activations.insert(result);
        if (!result->name.empty() && result->type.is_static())
          work.activation_bytes += static_cast<double>(result->type.bytes());
      }
    }
  }

  void NoteOpaque(const Node& node, bool is_finished) {
    // An unfinished graph still has the nodes that stand for sequences, which are mostly dead.
    const auto is_untyped = [](const Value* result) { return result->dtype() == DType::kUnknown; };
    if (!is_finished && std::ranges::any_of(node.result_values(), is_untyped)) return;
    const bool is_first = !std::exchange(has_opaque_node_, true);
    if (is_finished) survey_.why_incomplete = "some nodes will not run";
    // A node that only lacks the sizes of an earlier one's result is not at fault.
    if (refused_.contains(node.spelling()) ||
        !(HasStaticOperands(node) || (is_first && is_finished)))
      return;
    for (const std::string& name : Names(node.origins)) Refuse(node.opaque().reason, name);
  }

  const ModelOutline& outline_;
  const SourceModel& model_;
  Bindings bindings_;
  Survey survey_;
  std::map<std::string, size_t> places_;  // Of the obstacles, by reason.
  absl::flat_hash_set<const Origin*> refused_;
  bool has_unranked_input_ = false;
  bool has_opaque_node_ = false;
};

}  // namespace

Survey SurveyOf(const ModelOutline& outline, const Bindings& bindings) {
  Survey usual = Surveyor(outline, bindings).Run(UsualSize);
  if (usual.work || usual.assumed.empty()) return usual;
  // A decoder's step, for one, takes a single token.
  Survey least = Surveyor(outline, bindings).Run([](int, int) { return int64_t{1}; });
  return least.work ? least : usual;
}

}  // namespace opf
