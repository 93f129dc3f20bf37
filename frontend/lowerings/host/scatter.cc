#include "frontend/lowerings/host/steps.h"
#include "ir/eval/primitives.h"
#include "support/error.h"

namespace opf {
namespace {

template <class Lane>
Lane Combine(ScatterMode mode, Lane old_value, Lane update) {
  switch (mode) {
    case ScatterMode::kAdd: return Sum(old_value, update);
    case ScatterMode::kMultiply: return Times(old_value, update);
    case ScatterMode::kMax: return Larger(old_value, update);
    case ScatterMode::kMin: return Smaller(old_value, update);
    default: return update;
  }
}

}  // namespace

Tensor ScatterRows(const Tensor& data, const Tensor& rows, const Tensor& updates,
                   ScatterMode mode) {
  Tensor result = Tensor::CopyOf(data.dtype(), data.sizes(), data.data());
  const int64_t count = data.sizes()[0];
  const int64_t length = data.sizes()[1];
  const Ints targets = rows.ToVector<int64_t>();
  WithLane(data.dtype(), [&]<class Lane>(Lane) {
    std::vector<Lane> row(length);
    std::vector<Lane> update(length);
    for (int64_t i = 0; i < std::ssize(targets); ++i) {
      if (targets[i] < 0 || targets[i] >= count) {
        throw InvalidInput("the index ", targets[i], " is out of range for an axis of size ",
                           count);
      }
      result.Read<Lane>(targets[i] * length, row);
      updates.Read<Lane>(i * length, update);
      for (int64_t j = 0; j < length; ++j) row[j] = Combine(mode, row[j], update[j]);
      result.Write<Lane>(targets[i] * length, row);
    }
  });
  return result;
}

}  // namespace opf
