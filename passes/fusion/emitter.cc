#include "passes/fusion/emitter.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "support/error.h"

namespace opf {

Anchor FindAnchor(std::span<const Node* const> nodes, Emitters emitters,
                  const PassOptions& options) {
  for (const Emitter* emitter : emitters) {
    for (const Node* node : nodes) {
      if (emitter->IsAnchor(*node, options)) return {emitter, node};
    }
  }
  return {};
}

OrRefusal<Estimate> AskEmitters(const Region& region, Emitters emitters,
                                const PassOptions& options) {
  // Parameters are limited to 4 KB on older drivers.
  constexpr size_t kMaxArguments = 500;
  if (region.inputs.size() + region.outputs.size() > kMaxArguments) {
    return Refusal{Refusal::Kind::kTooLarge,
                   absl::StrCat("a kernel takes at most ", kMaxArguments, " tensors")};
  }
  const Anchor anchor = FindAnchor(region.nodes, emitters, options);
  for (const Emitter* emitter : emitters) {
    if (anchor.emitter != nullptr ? emitter != anchor.emitter : emitter->HasAnchors()) continue;
    const OrRefusal<Cost> cost = emitter->Weigh(region, anchor.node, options);
    if (cost && !region.spacings.empty() && !emitter->StoresWithGaps())
      return Refusal{Refusal::Kind::kEpilogue, "its kernel stores its results without gaps"};
    if (cost && !region.input_spacings.empty() && !emitter->ReadsWithGaps())
      return Refusal{Refusal::Kind::kOperand, "its kernel reads its inputs without gaps"};
    if (cost) return Estimate{emitter, *cost};
    if (cost.refusal().kind != Refusal::Kind::kOtherEmitter) return cost.refusal();
  }
  throw InternalError("no emitter answers for ", Describe(region.origins()));
}

bool IsKeptInFp32(const Region& region, const PassOptions& options) {
  return std::ranges::any_of(region.nodes, [&](const Node* node) {
    return Info(node->op).kind == OpKind::kContraction &&
           options.switches.in_fp32.IncludesAny(node->origins);
  });
}

PassOptions OptionsFor(const Region& region, PassOptions options) {
  if (IsKeptInFp32(region, options)) options.precision = Precision::kModel;
  return options;
}

}  // namespace opf
