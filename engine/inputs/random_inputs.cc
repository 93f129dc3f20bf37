#include "engine/inputs/random_inputs.h"

#include <algorithm>
#include <cmath>
#include <random>

#include "absl/container/flat_hash_set.h"
#include "support/parallel.h"

namespace opf {
namespace {

constexpr int64_t kChunk = int64_t{1} << 16;

struct Use {
  std::optional<int64_t> index_bound;
  bool positive = false;
  bool mask = false;
  bool counts_tokens = false;  // A mask whose sum gives a position, as in a cache.
};

bool PassesValuesOn(const Node& node, size_t operand) {
  const bool moves = IsView(node.op) || Info(node.op).kind == OpKind::kMovement;
  return node.op == Op::kCast || node.op == Op::kConvert ||
         (moves && (node.op != Op::kTake || operand == 0));
}

bool BecomesIndex(const Value* value, int depth) {
  return depth > 0 && std::ranges::any_of(value->users, [&](const Node* user) {
           if (user->op == Op::kTake) return user->operands[0] != value;
           return (IsElementwise(user->op) || IsView(user->op)) &&
                  IsInteger(user->result()->dtype()) && BecomesIndex(user->result(), depth - 1);
         });
}

void NoteUse(const Node& user, size_t operand, Use& use) {
  if (user.op == Op::kTake && operand > 0) {
    const int64_t extent = user.operands[0]->shape()[operand - 1].constant();
    use.index_bound = std::min(use.index_bound.value_or(extent), extent);
  }
  use.positive |=
      user.op == Op::kSqrt || user.op == Op::kLog || (user.op == Op::kPow && operand == 0);
  constexpr int kMostStepsToIndex = 12;
  use.counts_tokens |= user.op == Op::kReduceSum && BecomesIndex(user.result(), kMostStepsToIndex);
  use.mask |= user.op == Op::kCast && !IsInteger(user.result()->dtype());
}

Use FindUse(const Value* input) {
  Use use;
  absl::flat_hash_set<const Value*> seen;
  std::vector<const Value*> pending = {input};
  while (!pending.empty()) {
    const Value* value = pending.back();
    pending.pop_back();
    for (const Node* user : value->users) {
      for (size_t i = 0; i < user->operands.size(); ++i) {
        if (user->operands[i] != value) continue;
        NoteUse(*user, i, use);
        if (PassesValuesOn(*user, i) && seen.insert(user->result()).second)
          pending.push_back(user->result());
      }
    }
  }
  return use;
}

// Each chunk has its own generator, so the values do not depend on the number of cores.
template <class Fill>
Tensor Generate(DType dtype, const Ints& sizes, uint64_t seed, const Fill& fill) {
  Tensor tensor(dtype, sizes);
  const int64_t count = tensor.elements();
  ParallelFor(CeilDiv(count, kChunk), [&](int64_t chunk) {
    std::seed_seq sequence{seed, seed >> 32, static_cast<uint64_t>(chunk)};
    std::mt19937_64 random(sequence);
    std::vector<double> values(std::min(kChunk, count - chunk * kChunk));
    fill(chunk * kChunk, values, random);
    tensor.Write<double>(chunk * kChunk, values);
  });
  return tensor;
}

Tensor RandomFloats(const Type& type, uint64_t seed, bool positive) {
  const int64_t samples = type.rank() > 1 ? type.shape[0].constant() : 1;
  return Generate(type.dtype, type.sizes(), seed, [&](int64_t first, auto& values, auto& random) {
    const int64_t per_sample = type.elements() / samples;
    std::normal_distribution<double> normal;
    double scale = 1;
    for (int64_t i = 0; i < std::ssize(values); ++i) {
      if (i == 0 || (first + i) % per_sample == 0) {
        // Steps of the golden ratio spread the scales evenly between 1/2 and 2.
        const int64_t sample = (first + i) / per_sample + static_cast<int64_t>(seed % 1024);
        scale = std::exp2(
            2 * std::fmod(0.5 + 0.618033988749895 * static_cast<double>(sample), 1.0) - 1);
      }
      const double value = normal(random) * scale;
      values[i] = positive ? std::abs(value) + 0.125 : value;
    }
  });
}

}  // namespace

Tensor RandomValueFor(const Value* input, uint64_t seed) {
  const Type& type = input->type;
  const Use use = FindUse(input);
  if (IsFloat(type.dtype) && !use.index_bound) return RandomFloats(type, seed, use.positive);
  // Other integers are small and never zero, so that they can divide.
  std::pair<int64_t, int64_t> range(1, 9);
  if (type.dtype == DType::kBool || (use.mask && BitWidth(type.dtype) > 8)) range = {0, 1};
  if (use.counts_tokens) range = {1, 1};
  if (use.index_bound && type.dtype != DType::kBool) {
    const int64_t most = (int64_t{1} << std::min(BitWidth(type.dtype) - 1, 62)) - 1;
    range = {0, std::clamp<int64_t>(*use.index_bound - 1, 0, most)};
  }
  return Generate(type.dtype, type.sizes(), seed, [&](int64_t, auto& values, auto& random) {
    std::uniform_int_distribution<int64_t> uniform(range.first, range.second);
    for (double& value : values) value = static_cast<double>(uniform(random));
  });
}

Tensor Perturbed(const Tensor& tensor, double amount, uint64_t seed) {
  if (!IsFloat(tensor.dtype())) return tensor;
  return Generate(tensor.dtype(), tensor.sizes(), seed,
                  [&](int64_t first, auto& values, auto& random) {
                    std::uniform_real_distribution<double> uniform(-1, 1);
                    tensor.Read<double>(first, values);
                    for (double& value : values) value *= 1 + amount * uniform(random);
                  });
}

}  // namespace opf
