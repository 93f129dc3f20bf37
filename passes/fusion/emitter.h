// All that the fuser knows of kernels. codegen/ implements it.
//
// A kernel may be built around an anchor: a node, such as a GEMM, that a hand-written main loop or
// a library computes. The nodes in front of the anchor are its prologue, and those behind it its
// epilogue. A region with no anchor goes to the first emitter that takes it.
#pragma once

#include <functional>
#include <span>
#include <vector>

#include "ir/plan/plan.h"
#include "passes/fusion/refusal.h"
#include "passes/fusion/region.h"
#include "passes/options.h"

namespace opf {

class Emitter {
 public:
  virtual ~Emitter() = default;

  virtual EmitterKind kind() const = 0;

  // What `region` would cost as one launch. `anchor` is null for an emitter that has none.
  virtual OrRefusal<Cost> Weigh(const Region& region, const Node* anchor,
                                const PassOptions& options) const = 0;
  // The candidates for a region that it takes, the cost model's choice first.
  virtual std::vector<Call> Emit(const Region& region, const Node* anchor,
                                 const PassOptions& options) const = 0;

  // Whether its kernels follow Region::spacings, and Region::input_spacings.
  virtual bool StoresWithGaps() const { return false; }
  virtual bool ReadsWithGaps() const { return false; }
  virtual bool HasAnchors() const { return false; }
  virtual bool IsAnchor(const Node& /*node*/, const PassOptions& /*options*/) const {
    return false;
  }
  // Whether it can be asked about a region that also has this anchor of a later emitter.
  virtual bool MayHold(const Node& /*other_anchor*/) const { return false; }
  // How many of the views in front of an operand it reads through. It gets its own copy of those.
  virtual int ReadableViews(const Node& /*anchor*/, int /*operand*/,
                            const PassOptions& /*options*/) const {
    return 0;
  }
  // Why it takes no more on either side of its anchor.
  virtual Refusal RefusePrologue() const {
    return {Refusal::Kind::kOperand, "its kernel reads its operands from memory"};
  }
  virtual Refusal RefuseEpilogue() const {
    return {Refusal::Kind::kEpilogue, "its kernel takes no epilogue"};
  }
};

// An emitter that must choose its neighbours before the rest of the graph is legalized, which would
// cut up reductions that it takes whole, and before they join other kernels.
class EarlyEmitter : public Emitter {
 public:
  bool HasAnchors() const final { return true; }

  // The nodes in front of `anchor` that its kernel computes, in order. Nothing else may read them.
  virtual std::vector<const Node*> TakePrologue(Graph& graph, Node& anchor,
                                                const PassOptions& options) const = 0;
  // Gives the time of regions around one anchor, without the arithmetic of their epilogues, which
  // has to be done in one kernel or another.
  using EpilogueWeigher = std::function<OrRefusal<double>(const Region&)>;
  virtual EpilogueWeigher WeighEpilogues(const Node& anchor, const PassOptions& options) const = 0;
};

using Emitters = std::span<const Emitter* const>;

// An emitter's promise to compute a region.
struct Estimate {
  const Emitter* emitter = nullptr;
  Cost cost;
};

struct Anchor {
  const Emitter* emitter = nullptr;
  const Node* node = nullptr;
};
// That of the first emitter which has one among `nodes`, if any has.
Anchor FindAnchor(std::span<const Node* const> nodes, Emitters emitters,
                  const PassOptions& options);

OrRefusal<Estimate> AskEmitters(const Region& region, Emitters emitters,
                                const PassOptions& options);

// Whether the region has a contraction that ignores the options' precision. What follows from such
// a region does not follow from an equal one.
bool IsKeptInFp32(const Region& region, const PassOptions& options);
PassOptions OptionsFor(const Region& region, PassOptions options);

}  // namespace opf
