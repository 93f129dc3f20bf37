// The stages of a model whose sizes depend on data, with those sizes as symbols, so that each stage
// runs in buckets. A count stays on the device, and its tensors are padded to its bound. The host
// waits only for a branch, for a size with no bound, and for a count whose bound would cost much.
// The contexts of an engine share them.
#pragma once

#include <map>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "engine/buckets/buckets.h"
#include "engine/staging/stages.h"

namespace opf {

// What decides which stage comes next.
struct Route {
  std::string key;
  std::shared_ptr<const Bindings> bindings;
  std::vector<Reply> replies;
  std::set<std::string> awaited;  // The counts that end a stage.
};

struct SymbolicStage {
  Wiring wiring;
  Question::Kind asks = Question::Kind::kElements;  // Unless it is the last.
  Type asked_type;
  std::shared_ptr<const SymbolicModel> model;
  std::optional<BucketTree> tree;

  bool is_last() const { return !wiring.asked; }
  bool is_awaited() const { return !is_last() || model->gives_counts(); }
};

// A run in front of a stage.
struct StageInRun {
  Route route;
  SizeValues sizes;
  SizeValues bounds;  // Of the counts among them.
  std::shared_ptr<const SymbolicStage> stage;
  BucketedRun bucketed;
};

class SymbolicStages {
 public:
  // The model must outlive it.
  SymbolicStages(const SourceModel& model, Options options, const DeviceDescription& device,
                 const WorkRates& rates);

  // These give nothing where the run needs exact sizes, or has none that data decides.
  std::optional<StageInRun> First(Buckets::Start start);
  // `done` has the sizes of its stage's counts.
  std::optional<StageInRun> Next(const StageInRun& done, const Tensor& reply);

 private:
  std::shared_ptr<SymbolicStage> StageOf(const Route& route);
  bool HasUseForSymbols(Route route);
  std::optional<StageInRun> Locate(StageInRun run);

  const SourceModel& model_;
  Options options_;
  WorkRates rates_;
  ForkSafeMutex mutex_;
  std::map<std::string, std::shared_ptr<SymbolicStage>> stages_;  // By route. They may be null.
  std::map<std::string, bool> are_useful_;                        // By the first stage's.
};

}  // namespace opf
