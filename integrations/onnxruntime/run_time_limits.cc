#include "run_time_limits.h"

#include <algorithm>
#include <array>
#include <string_view>

#include "subgraph.h"

namespace opfuse::provider {
namespace {

class Operands {
 public:
  explicit Operands(Ort::ConstNode node) : node_(node), inputs_(node.GetInputs()) {}

  bool Has(size_t index) const { return index < inputs_.size() && inputs_[index] != nullptr; }
  bool IsConstant(size_t index) const { return inputs_[index].IsConstantInitializer(); }
  int64_t Rank(size_t index) const { return std::ssize(SizesOf(inputs_[index])); }

  bool HasSize(size_t index, int64_t axis) const {
    const int64_t rank = Rank(index);
    if (axis < 0) axis += rank;
    return axis >= 0 && axis < rank && SizesOf(inputs_[index])[axis] >= 0;
  }

  int64_t Constant(size_t index) const {
    Ort::ConstValue value{nullptr};
    Ort::ThrowOnError(inputs_[index].GetInitializer(value));
    return *value.GetTensorData<int64_t>();
  }

  int64_t Attribute(std::string_view name, int64_t value) const {
    for (const Ort::ConstOpAttr& attribute : node_.GetAttributes()) {
      if (attribute.GetName() == name) Ort::ThrowOnError(attribute.GetValue(value));
    }
    return value;
  }

 private:
  Ort::ConstNode node_;
  std::vector<Ort::ConstValueInfo> inputs_;
};

bool FixesDftLength(const Operands& operands) {
  if (operands.Has(1)) return operands.IsConstant(1);
  if (!operands.Has(2)) return operands.HasSize(0, operands.Attribute("axis", -2));
  return operands.IsConstant(2) && operands.HasSize(0, operands.Constant(2));
}

bool FixesFrameLength(const Operands& operands) {
  return operands.Has(3) ? operands.IsConstant(3) : operands.Has(2) && operands.HasSize(2, 0);
}

bool FixesSteps(const Operands& operands) {
  return operands.HasSize(0, operands.Attribute("layout", 0));
}

bool FixesTrainingMode(const Operands& operands) {
  return !operands.Has(2) || operands.IsConstant(2);
}

// The meaning of a mask with one axis depends on how many times the batch its length is.
template <size_t kMask>
bool FixesKindOfMask(const Operands& operands) {
  return !operands.Has(kMask) || operands.Rank(kMask) > 1 ||
         (operands.HasSize(kMask, 0) && operands.HasSize(0, 0));
}

struct Limited {
  std::string_view domain, op_type, quantity;
  bool (*is_fixed)(const Operands&);
};

constexpr auto kLimited = std::to_array<Limited>({
    {"", "DFT", "length", FixesDftLength},
    {"", "Dropout", "training mode", FixesTrainingMode},
    {"", "GRU", "number of steps", FixesSteps},
    {"", "LSTM", "number of steps", FixesSteps},
    {"", "RNN", "number of steps", FixesSteps},
    {"", "STFT", "frame length", FixesFrameLength},
    {"com.microsoft", "Attention", "kind of mask", FixesKindOfMask<3>},
    {"com.microsoft", "DynamicQuantizeLSTM", "number of steps", FixesSteps},
    {"com.microsoft", "MultiHeadAttention", "kind of mask", FixesKindOfMask<4>},
    {"com.microsoft", "QAttention", "kind of mask", FixesKindOfMask<5>},
});

}  // namespace

RunTimeLimit LimitOf(Ort::ConstNode node) {
  const std::string domain = node.GetDomain();
  const std::string op_type = node.GetOperatorType();
  const auto* limited = std::ranges::find_if(kLimited, [&](const Limited& entry) {
    return entry.domain == domain && entry.op_type == op_type;
  });
  if (limited == kLimited.end()) return {};
  if (limited->is_fixed(Operands(node))) return {.exists = true};
  return {true, "only a run tells its " + std::string(limited->quantity) +
                    ", and opfuse does not take every one"};
}

}  // namespace opfuse::provider
