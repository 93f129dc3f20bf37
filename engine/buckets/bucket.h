// A box of sizes that one plan serves.
#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "engine/buckets/symbolic_model.h"
#include "support/fork.h"

namespace opf {

// The sizes of one run in a bucket.
struct RunSizes {
  Ints numbers;  // The last input of the padded graph.
  std::vector<Type> outputs;
};

// Threads may share one.
class Bucket {
 public:
  struct Ports {
    std::vector<Type> inputs;  // As its plan takes them.
    std::vector<PaddedOutput> outputs;
  };

  Bucket(std::string key, std::shared_ptr<const SymbolicModel> model, SizeBox box)
      : key_(std::move(key)), model_(std::move(model)), box_(std::move(box)) {}

  // No other bucket's, and no key of a run, begins with it.
  const std::string& key() const { return key_; }
  const SizeBox& box() const { return box_; }
  const SymbolicModel& model() const { return *model_; }

  // Whether every node and every port can be padded. The rest needs that.
  bool CanPad() const;
  const Ports& ports() const { return layout_->ports; }
  Graph PaddedGraph() const { return model_->Pad(box_).graph; }
  // Nothing if a guard fails or an extent exceeds its capacity. Counts that `sizes` lacks are taken
  // at their bounds.
  std::optional<RunSizes> Fit(const SizeValues& sizes) const;

 private:
  // It refers to `dims` by position, so that a run evaluates each once.
  struct Layout {
    Ports ports;
    Shape dims;
    Ints capacities;  // Of the first dims, which are extents.
    Ints numbers;
    std::vector<Ints> outputs;
  };
  std::optional<Layout> LayOut() const;

  std::string key_;
  std::shared_ptr<const SymbolicModel> model_;
  SizeBox box_;
  mutable ForkSafeMutex mutex_;
  mutable bool is_laid_out_ = false;
  mutable std::optional<Layout> layout_;
};

}  // namespace opf
