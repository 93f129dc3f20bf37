// The nodes of a model and of its bodies in one list, with the fp32 values between them.
#pragma once

#include <deque>
#include <string>
#include <string_view>
#include <vector>

#include "absl/container/node_hash_map.h"
#include "frontend/model/proto.h"
#include "frontend/model/source_model.h"
#include "frontend/precision/measurements.h"

namespace opf {

class Dataflow {
 public:
  struct Step;

  struct Flow {
    std::string name;
    ValueRange range;  // Measured, or else as far as constants tell.
    const Measurement* measured = nullptr;
    Tensor constant;
    Step* producer = nullptr;
    std::vector<Step*> readers;
    bool is_output = false;  // Of the model or of a body.

    bool is_constant() const { return constant.has_value(); }
  };

  struct Step {
    const pb::NodeProto* node;
    std::string_view op_type;  // Empty outside the standard domain.
    // By position, with null for what is not known to be fp32.
    std::vector<Flow*> inputs, outputs;
    std::vector<Flow*> operands, results;  // The same without the nulls.
    bool has_unknown_types = false;

    bool Is(std::initializer_list<std::string_view> op_types) const {
      return std::ranges::count(op_types, op_type) > 0;
    }
    // Whether its results hold only elements of its operands.
    bool MovesData() const;
  };

  // The values of `model` have distinct names.
  Dataflow(const SourceModel& model, const Measurements* measured);

  // Each comes after those that it reads.
  const std::deque<Step>& steps() const { return steps_; }
  const SourceModel& model() const { return model_; }
  // Null unless it is fp32.
  const Flow* Find(const std::string& name) const;

 private:
  void AddGraph(const pb::GraphProto& graph);
  void AddNode(const pb::NodeProto& node);
  void AddBody(const pb::NodeProto& holder, const pb::GraphProto& body);
  Flow* Define(const std::string& name, DType dtype);
  ValueRange RangeOf(const std::string& name) const;
  ValueRange EstimateRange(const Step& step, int output) const;

  const SourceModel& model_;
  const Measurements* measured_;
  std::deque<Step> steps_;
  absl::node_hash_map<std::string, Flow> flows_;
  absl::flat_hash_set<std::string> untyped_;
};

}  // namespace opf
