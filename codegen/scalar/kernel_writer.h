// Wraps scalar programs in a kernel, and works out its guards.
#pragma once

#include <bit>
#include <string>
#include <vector>

#include "codegen/scalar/scalar_program.h"
#include "codegen/scalar/statement_writer.h"
#include "ir/plan/plan.h"
#include "passes/fusion/region.h"
#include "passes/options.h"

namespace opf {

inline int64_t PowerOfTwoAtLeast(int64_t value) {
  return static_cast<int64_t>(std::bit_ceil(static_cast<uint64_t>(value)));
}

inline constexpr int64_t kWarp = 32;
// Below this, a kernel's time is its launch, and there is nothing to tune.
inline constexpr int64_t kMinTunedBytes = int64_t{1} << 22;
// For one thread. Longer programs compile slowly and overflow the instruction cache.
inline constexpr int kMaxUnrolledInstructions = 4096;

class KernelWriter {
 public:
  // Programs may read `on_chip` as one more input, whose pointer the body defines. It is a matmul,
  // or follows from `matmul`.
  KernelWriter(const Region& region, const PassOptions& options, Value* on_chip = nullptr,
               const Value* matmul = nullptr);

  // The statements of `program`.
  std::string Write(const ScalarProgram& program, int indent);

  // Completes `call`, whose geometry is set, around `body`. The body sees the parameters in0...,
  // out0..., `extent` and map0..., the type `Index`, and what `preamble` declares.
  // `finisher` is the body of the call's second kernel, if it has one.
  KernelCall Finish(KernelCall call, EmitterKind emitter, const std::string& body,
                    const std::string& preamble = {}, const std::string& finisher = {});

  // The body has work to do first, and then waits for the earlier kernels itself.
  void LeaveWaitToBody() { awaits_in_body_ = true; }

  // Each program then waits by itself. See StatementStyle.
  void LoadBeforeWaiting(int weights) {
    awaits_in_body_ = true;
    style_.early_weights = weights;
  }
  void LoadFirst() { style_.loads_first = true; }
  void ReturnStores() { style_.returns_stores = true; }
  // For the body's own numbers.
  SizeArguments& sizes() { return sizes_; }

  // How many elements of the widest large tensor fill a vector.
  int vector_lanes() const;

 private:
  const Region& region_;
  const Region as_read_;
  StatementStyle style_;
  SizeArguments sizes_;
  std::vector<int> alignments_;  // In bytes, for each argument.
  bool awaits_in_body_ = false;
  bool checks_indices_ = false;
  bool relies_on_extent_ = false;
};

}  // namespace opf
