#include "engine/tuning/made_up_inputs.h"

#include <algorithm>
#include <random>

namespace opf {

Tensor MadeUpInput(const Type& type) {
  // Drawing every element would take longer than tuning does. It is a prime.
  constexpr int64_t kPeriod = 4099;
  std::vector<double> numbers(kPeriod, 1);
  std::mt19937 random(0);  // NOLINT(bugprone-random-generator-seed)
  std::normal_distribution<double> normal;
  if (IsFloat(type.dtype)) std::ranges::generate(numbers, [&] { return normal(random); });
  const Tensor period = Tensor::Of(type.dtype, {kPeriod}, numbers);
  Tensor tensor(type.dtype, type.sizes());
  for (int64_t done = 0; done < tensor.bytes(); done += period.bytes()) {
    std::copy_n(period.data(), std::min(period.bytes(), tensor.bytes() - done),
                tensor.mutable_data() + done);
  }
  return tensor;
}

}  // namespace opf
