#include "ir/eval/primitives.h"
#include "support/error.h"

namespace opf {
namespace {

template <class Lane>
Lane Updated(Op op, Lane old_value, Lane update) {
  switch (op) {
    case Op::kScatterAdd: return Sum(old_value, update);
    case Op::kScatterMul: return Times(old_value, update);
    case Op::kScatterMax: return Larger(old_value, update);
    case Op::kScatterMin: return Smaller(old_value, update);
    default: return update;
  }
}

}  // namespace

Tensor EvaluateScatter(Op op, const Tensor& data, const Tensor& rows, const Tensor& updates) {
  // A 16-bit element is rounded once, however many updates it has.
  const Tensor wide = data.As(Widened(data.dtype()));
  Tensor result = Tensor::CopyOf(wide.dtype(), wide.sizes(), wide.data());
  const int64_t length = updates.sizes()[1];
  const int64_t count = data.elements() / length;
  const Ints targets = rows.ToVector<int64_t>();
  WithLane(data.dtype(), [&]<class Lane>(Lane) {
    std::vector<Lane> row(length);
    std::vector<Lane> update(length);
    for (int64_t i = 0; i < std::ssize(targets); ++i) {
      if (targets[i] == kNoRow) continue;
      if (targets[i] < 0 || targets[i] >= count) {
        throw InvalidInput("the index ", targets[i], " is out of range for an axis of size ",
                           count);
      }
      result.Read<Lane>(targets[i] * length, row);
      updates.Read<Lane>(i * length, update);
      for (int64_t j = 0; j < length; ++j) row[j] = Updated(op, row[j], update[j]);
      result.Write<Lane>(targets[i] * length, row);
    }
  });
  return result.As(data.dtype());
}

}  // namespace opf
