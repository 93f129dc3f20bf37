#include "codegen/row/bounds.h"

#include <algorithm>

#include "absl/strings/substitute.h"
#include "codegen/emitters.h"
#include "codegen/scalar/kernel_writer.h"

namespace opf {
namespace {

// For a tensor whose own kernel cannot bound it.
class ScanEmitter final : public Emitter {
 public:
  EmitterKind kind() const override { return EmitterKind::kScan; }
  bool HasAnchors() const override { return true; }
  bool IsAnchor(const Node& node, const PassOptions& /*options*/) const override {
    return IsBound(node.op);
  }

  OrRefusal<Cost> Weigh(const Region& region, const Node* anchor,
                        const PassOptions& options) const override {
    if (region.nodes.front() != anchor) return RefusePrologue();
    if (region.nodes.back() != anchor) return RefuseEpilogue();
    const int64_t bytes = anchor->operands[0]->type.bytes();
    return Cost{.bytes = bytes,
                .time_us = options.device.StreamingUs(bytes) + options.device.rates().launch_us};
  }

  std::vector<Call> Emit(const Region& region, const Node* anchor,
                         const PassOptions& options) const override {
    constexpr int kThreads = 256;
    const Type& type = anchor->operands[0]->type;
    KernelCall call{.variant = anchor->op == Op::kExtremes ? "the least and the largest element"
                                                           : "a bound on all magnitudes",
                    .extent = type.elements(),
                    .blocks = std::min(CeilDiv(type.bytes(), int64_t{kThreads} * kVectorBytes),
                                       int64_t{options.device.multiprocessors} * 4),
                    .threads = kThreads,
                    .guards = {{Guard::Kind::kAligned, kVectorBytes, 0}}};
    KernelWriter writer(region, options);
    const BoundSource bound = WriteBound(anchor->op, 0, call, writer.sizes());
    const std::string body = absl::Substitute(
        "$0  Scan(bound, in0, wide_extent, blockIdx.x * $1 + threadIdx.x, $2);\n$3", bound.start,
        kThreads, writer.sizes().Size(call.blocks * kThreads), bound.end);
    return {writer.Finish(std::move(call), kind(), body, "#include \"row/partials.cuh\"\n",
                          bound.finisher)};
  }
};

}  // namespace

BoundSource WriteBound(Op op, size_t output, KernelCall& call, SizeArguments& sizes) {
  const int64_t warps = call.threads / kWarp;
  call.scratch_bytes = call.blocks * warps * (op == Op::kExtremes ? 2 : 1) * ByteWidth(DType::kF32);
  call.finisher_blocks = 1;
  return {absl::Substitute(R"(  $1 bound;
  auto* const partial = reinterpret_cast<$1*>(scratch) + blockIdx.x * $0 + threadIdx.x / 32;
)",
                           warps, Info(op).name),
          "  Leave<32>(bound, partial, true);\n",
          absl::Substitute("  $3::FinishInto<$0>(out$2, reinterpret_cast<$3*>(scratch), $1);\n",
                           KernelCall::kFinisherThreads, sizes.Size(call.blocks * warps), output,
                           Info(op).name)};
}

const Emitter& TheScanEmitter() {
  static const ScanEmitter kEmitter;
  return kEmitter;
}

}  // namespace opf
