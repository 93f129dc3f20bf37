#include "frontend/precision/conversion.h"

#include <array>

#include "frontend/export/node_writer.h"
#include "frontend/import/quantizers.h"
#include "frontend/precision/precision_plan.h"
#include "support/error.h"

namespace opf {
namespace {

// Writes a model anew as a plan says. A value keeps its name in the type in which it is computed,
// unless it is an output.
class CastInserter {
 public:
  CastInserter(const Dataflow& dataflow, const PrecisionPlan& plan, DType half)
      : dataflow_(dataflow),
        plan_(plan),
        half_(half),
        names_(dataflow.model().proto().graph()),
        weights_(dataflow.model().initializers()) {}

  Conversion Run() && {
    const SourceModel& source = dataflow_.model();
    pb::ModelProto model = source.proto();
    FindConvertedWeights();
    Rewrite(source.proto().graph(), *model.mutable_graph());
    return {source.Derived(std::move(model), std::move(weights_)),
            {half_, static_cast<int>(plan_.converted.size()), plan_.kept, std::move(clamped_)}};
  }

 private:
  // A graph that is being written, and the casts that it has so far.
  struct Level {
    pb::GraphProto* graph;
    absl::flat_hash_map<std::string, std::string> casts;
  };

  bool NeedsClamp(const Dataflow::Flow& flow) const {
    return flow.range.lowest <= -MagnitudeLimit(half_);
  }

  // Those that are read in fp32 too are stored so, and cast.
  void FindConvertedWeights() {
    absl::flat_hash_set<const Dataflow::Flow*> read_as_fp32;
    for (const Dataflow::Step& step : dataflow_.steps()) {
      const auto converted = plan_.converted.find(step.node);
      for (size_t i = 0; i < step.inputs.size(); ++i) {
        if (converted == plan_.converted.end() || !converted->second[i])
          read_as_fp32.insert(step.inputs[i]);
      }
      if (IsControlFlow(*step.node)) continue;
      for (const std::string& name : CapturedNames(*step.node))
        read_as_fp32.insert(dataflow_.Find(name));
    }
    for (const Dataflow::Step& step : dataflow_.steps()) {
      for (const Dataflow::Flow* flow : step.operands) {
        if (flow->is_constant() && !flow->is_output && !read_as_fp32.contains(flow) &&
            !NeedsClamp(*flow))
          in_half_.emplace(flow->name, flow->name);
      }
    }
  }

  void Rewrite(const pb::GraphProto& source, pb::GraphProto& graph) {
    levels_.push_back({&graph});
    graph.clear_node();
    for (pb::TensorProto& initializer : *graph.mutable_initializer()) Convert(initializer);
    for (const pb::NodeProto& node : source.node()) Write(node);
    for (auto* infos : {graph.mutable_value_info(), graph.mutable_input()}) {
      for (pb::ValueInfoProto& info : *infos) {
        const auto half = in_half_.find(info.name());
        if (half != in_half_.end() && half->second == info.name())
          info.mutable_type()->mutable_tensor_type()->set_elem_type(static_cast<int>(half_));
      }
    }
    levels_.pop_back();
  }

  void Convert(pb::TensorProto& initializer) {
    const std::string name = initializer.name();
    if (!in_half_.contains(name)) return;
    const Tensor converted = dataflow_.Find(name)->constant.As(half_);
    if (weights_.contains(name)) {
      DescribeTensor(weights_[name] = converted, initializer);
    } else {
      initializer.clear_float_data();
      StoreTensor(converted, initializer);
    }
  }

  void Write(const pb::NodeProto& source) {
    pb::NodeProto node = source;
    const auto converted = plan_.converted.find(&source);
    const bool is_converted = converted != plan_.converted.end();
    for (int i = 0; i < node.input_size(); ++i) {
      const std::string& name = source.input(i);
      node.set_input(i, is_converted && converted->second[i] ? InHalf(name) : InFp32(name));
    }
    for (int i = 0; i < node.attribute_size(); ++i) {
      if (IsControlFlow(node) && source.attribute(i).has_g())
        Rewrite(source.attribute(i).g(), *node.mutable_attribute(i)->mutable_g());
    }
    ForEachSubgraph(&node, [&](pb::GraphProto& inner) {
      if (!IsControlFlow(source))
        RenameValues(inner, std::bind_front(&CastInserter::InFp32, this), std::identity());
    });
    std::vector<std::string> outputs;
    for (std::string& name : *node.mutable_output()) {
      const Dataflow::Flow* flow = is_converted ? dataflow_.Find(name) : nullptr;
      if (flow == nullptr) continue;
      if (flow->is_output) name = NameIn(half_, outputs.emplace_back(name));
      in_half_.emplace(flow->name, name);
    }
    *levels_.back().graph->add_node() = std::move(node);
    for (const std::string& name : outputs) AddCast(name, in_half_.at(name), DType::kF32, name);
  }

  std::string NameIn(DType dtype, const std::string& name) {
    return names_.Fresh(absl::StrCat(name, "_", dtype));
  }

  const std::string* FindCast(const std::string& name) const {
    for (const Level& level : levels_) {
      if (const auto found = level.casts.find(name); found != level.casts.end())
        return &found->second;
    }
    return nullptr;
  }

  std::string AddCast(const std::string& value, const std::string& from, DType to,
                      const std::string& output) {
    Level& level = levels_.back();
    SetAttribute(*level.graph->add_node() = MakeNode("Cast", {from}, output), "to",
                 static_cast<int64_t>(to));
    return level.casts[value] = output;
  }

  std::string InFp32(const std::string& name) {
    if (!in_half_.contains(name)) return name;
    if (const std::string* cast = FindCast(name)) return *cast;
    return AddCast(name, in_half_.at(name), DType::kF32, NameIn(DType::kF32, name));
  }

  std::string InHalf(const std::string& name) {
    if (in_half_.contains(name)) return in_half_.at(name);
    if (const std::string* cast = FindCast(name)) return *cast;
    const std::string from = NeedsClamp(*dataflow_.Find(name)) ? Clamped(name) : name;
    return AddCast(name, from, half_, NameIn(half_, name));
  }

  // The plan lets no value this low be converted but a mask.
  std::string Clamped(const std::string& mask) {
    pb::GraphProto& graph = *levels_.back().graph;
    const std::string lowest = names_.Fresh(mask + "_lowest");
    pb::AttributeProto& value =
        *(*graph.add_node() = MakeNode("Constant", {}, lowest)).add_attribute();
    value.set_name("value");
    value.set_type(pb::AttributeProto::TENSOR);
    StoreTensor(Tensor::Scalar(DType::kF32, LowestMask(half_)), *value.mutable_t());
    clamped_.push_back(mask);
    return (*graph.add_node() = MakeNode("Max", {mask, lowest}, names_.Fresh(mask + "_clamped")))
        .output(0);
  }

  const Dataflow& dataflow_;
  const PrecisionPlan& plan_;
  DType half_;
  NameSource names_;
  std::map<std::string, Tensor> weights_;
  std::vector<Level> levels_;
  // The values that are computed or stored in 16 bits, and their names in that type.
  absl::flat_hash_map<std::string, std::string> in_half_;
  std::vector<std::string> clamped_;
};

}  // namespace

std::string_view Name(Fp32Cause cause) {
  constexpr std::array kNames = {"asked",      "operator", "overflow", "underflow", "rounding",
                                 "statistics", "integers", "widened",  "unreached"};
  return kNames.at(static_cast<size_t>(cause));
}

void CheckConvertible(const SourceModel& model) {
  ForEachNode(model.proto().graph(), [](const pb::NodeProto& node) {
    if (!IsQuantizer(node.op_type())) return;
    throw InvalidInput("the model is quantized, and casts would part its layers from their ",
                       node.op_type(), " nodes; convert the fp32 original");
  });
}

std::shared_ptr<const SourceModel> WithDistinctNames(const SourceModel& model) {
  pb::ModelProto edited = model.proto();
  pb::GraphProto& graph = *edited.mutable_graph();
  NameSource names(graph);
  absl::flat_hash_set<std::string> seen;
  ForEachOwnName(graph, [&](const std::string& name) { seen.insert(name); });
  const auto distinct = [&](const std::string& name) {
    return seen.insert(name).second ? name : names.Fresh(name);
  };
  for (pb::NodeProto& node : *graph.mutable_node()) {
    if (!IsControlFlow(node)) continue;
    ForEachSubgraph(&node,
                    [&](pb::GraphProto& body) { RenameValues(body, std::identity(), distinct); });
  }
  return model.Derived(std::move(edited), model.initializers());
}

Conversion ConvertPrecision(const SourceModel& model, const ConversionRequest& request) {
  const Dataflow dataflow(model, request.measured ? &*request.measured : nullptr);
  const PrecisionPlan plan = PlanPrecision(dataflow, request);
  return CastInserter(dataflow, plan, request.dtype).Run();
}

}  // namespace opf
