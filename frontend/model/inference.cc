#include "frontend/model/inference.h"

#include <algorithm>
#include <functional>
#include <map>

#include "onnx/defs/schema.h"
#include "onnx/shape_inference/implementation.h"

namespace opf {
namespace {

// Runs in place of an operator's own inference, which it is given.
using Correction = void (*)(const pb::InferenceFunction&, pb::InferenceContext&);

// `is_wrong` takes an axis and its size.
void ForgetInferredSizes(pb::InferenceContext& context, auto is_wrong) {
  if (!pb::hasShape(*context.getOutputType(0))) return;
  pb::TensorShapeProto& shape = *pb::getOutputShape(context, 0);
  for (int axis = 0; axis < shape.dim_size(); ++axis) {
    if (is_wrong(axis, shape.dim(axis).dim_value())) shape.mutable_dim(axis)->clear_dim_value();
  }
}

// Some crash on an input of unknown type, such as a custom operator's result.
void InferOnlyWithTypes(const pb::InferenceFunction& infer, pb::InferenceContext& context) {
  for (size_t i = 0; i < context.getNumInputs(); ++i) {
    if (context.getInputType(i) == nullptr) return;
  }
  infer(context);
}

// ONNX takes an unknown size for 0, and may leave the past out of the scores.
void InferAttention(const pb::InferenceFunction& infer, pb::InferenceContext& context) {
  constexpr int kScores = 3;
  constexpr int kRankOfScores = 4;
  infer(context);
  ForgetInferredSizes(context, [](int /*axis*/, int64_t size) { return size == 0; });
  if (!context.hasOutput(kScores)) return;
  pb::TensorShapeProto& scores = *pb::getOutputShape(context, kScores);
  if (scores.dim_size() == kRankOfScores) scores.mutable_dim()->RemoveLast();
  while (scores.dim_size() < kRankOfScores) scores.add_dim();
}

// ONNX takes a size from the first operand that has it, though a later one may broadcast it.
void InferEinsum(const pb::InferenceFunction& infer, pb::InferenceContext& context) {
  infer(context);
  ForgetInferredSizes(context, [](int /*axis*/, int64_t size) { return size == 1; });
}

// ONNX adds `output_padding` to a size that `SAME` has already settled.
void InferConvTranspose(const pb::InferenceFunction& infer, pb::InferenceContext& context) {
  infer(context);
  if (context.getAttribute("output_padding") != nullptr &&
      pb::getAttribute(context, "auto_pad", "").starts_with("SAME"))
    ForgetInferredSizes(context, [](int axis, int64_t /*size*/) { return axis >= 2; });
}

Correction CorrectionFor(const std::string& op_type, const std::string& domain) {
  if (domain == "ai.onnx.ml" || op_type == "EyeLike" || op_type == "RegexFullMatch")
    return InferOnlyWithTypes;
  if (op_type == "Attention") return InferAttention;
  if (op_type == "Einsum") return InferEinsum;
  return op_type == "ConvTranspose" ? InferConvTranspose : nullptr;
}

class CorrectedSchemas : public pb::ISchemaRegistry {
 public:
  const pb::OpSchema* GetSchema(const std::string& op_type, int version,
                                const std::string& domain) const override {
    const bool pools = op_type == "MaxPool" || op_type == "AveragePool" || op_type == "LpPool";
    const pb::OpSchema* schema = pb::OpSchemaRegistry::Schema(
        op_type, pools ? std::max(version, kFirstOpsetWithRightPools) : version, domain);
    const Correction correction = CorrectionFor(op_type, domain);
    if (schema == nullptr || correction == nullptr) return schema;
    const auto [entry, is_new] = corrected_.try_emplace(schema, *schema);
    if (is_new) {
      entry->second.TypeAndShapeInferenceFunction(
          std::bind_front(correction, schema->GetTypeAndShapeInferenceFunction()));
    }
    return &entry->second;
  }

 private:
  mutable std::map<const pb::OpSchema*, pb::OpSchema> corrected_;
};

}  // namespace

void InferValueInfo(pb::ModelProto& model) {
  const CorrectedSchemas schemas;
  pb::shape_inference::InferShapes(model, &schemas);
}

}  // namespace opf
