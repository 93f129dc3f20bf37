// Divides the sizes of one symbolic model into buckets. A box is halved until its largest run takes
// not much longer than its smallest. So a size's bucket does not depend on what was asked before.
#pragma once

#include <array>
#include <map>
#include <memory>
#include <string>

#include "engine/buckets/bucket.h"

namespace opf {

inline constexpr double kUsualTimeRatio = 1.3;

class BucketTree {
 public:
  struct Leaf {
    SizeBox box;
    std::shared_ptr<const Bucket> bucket;  // Null where each shape is better off with its own plan.
    const Count* costly_count = nullptr;
  };

  // `name` tells it from the engine's other trees. The model was imported with the `fixed` sizes.
  // A stage gets a bucket even for one shape.
  BucketTree(std::string name, SizeValues fixed, std::shared_ptr<const SymbolicModel> model,
             std::map<std::string, DimRange> ranges, bool is_stage = false)
      : name_(std::move(name)),
        fixed_(std::move(fixed)),
        model_(std::move(model)),
        ranges_(std::move(ranges)),
        is_stage_(is_stage) {}

  // Each size is at least 2, and within its range, unless it is a count with one of the `bounds`.
  // `time_ratio` bounds a bucket's largest run over its smallest.
  const Leaf& Find(const SizeValues& sizes, double time_ratio, const SizeValues& bounds = {});
  // The buckets between the smallest and the largest sizes that Find has had, or many of them. A
  // size that has varied counts as the whole of its first boxes.
  std::vector<std::shared_ptr<const Bucket>> BucketsOfSeenSizes();

 private:
  struct Cell {
    SizeBox whole;  // The leaf's box is the part of it within the ranges.
    Leaf leaf;
    std::string halved;  // Empty for a leaf.
    std::array<std::unique_ptr<Cell>, 2> halves;
  };

  std::unique_ptr<Cell> MakeCell(SizeBox whole) const;
  Cell& HalfOf(Cell& cell, bool is_upper) const;
  Cell& RootOf(const SizeValues& sizes);
  // Empty if the box is small enough.
  std::string SizeToHalve(const SizeBox& box) const;

  std::string name_;
  SizeValues fixed_;
  std::shared_ptr<const SymbolicModel> model_;
  std::map<std::string, DimRange> ranges_;
  bool is_stage_;
  double time_ratio_ = 0;
  SizeBox seen_;
  std::map<SizeValues, std::unique_ptr<Cell>> roots_;  // By their highest sizes.
};

}  // namespace opf
