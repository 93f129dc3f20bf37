#include "engine/buckets/bucket_tree.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "ir/sizes/counts.h"

namespace opf {
namespace {

constexpr int64_t kFirstHigh = 8;

// 2 to 8, 9 to 32, 33 to 128, and so on. A count's starts at 0.
SizeBox RootBox(const SizeValues& sizes) {
  SizeBox box;
  for (const auto& [name, size] : sizes) {
    int64_t high = kFirstHigh;
    while (high < size) high = CheckedMul(high, 4);
    box.low[name] = high == kFirstHigh ? 2 : high / 4 + 1;
    if (IsCount(name)) box.low[name] = 0;
    box.high[name] = high;
  }
  return box;
}

// The last size of the lower half. Capacities are then multiples of large powers of two.
int64_t Middle(int64_t low, int64_t high) {
  return high / 2 >= low ? high / 2 : (low - 1 + high) / 2;
}

}  // namespace

const BucketTree::Leaf& BucketTree::Find(const SizeValues& sizes, double time_ratio,
                                         const SizeValues& bounds) {
  if (std::exchange(time_ratio_, time_ratio) != time_ratio) roots_.clear();
  for (const auto& [name, size] : sizes) {
    int64_t& low = seen_.low.try_emplace(name, size).first->second;
    int64_t& high = seen_.high[name];
    low = std::min(low, size);
    high = std::max(high, size);
  }
  SizeValues highest = bounds;
  highest.insert(sizes.begin(), sizes.end());
  Cell* cell = &RootOf(highest);
  while (!cell->halved.empty()) {
    const std::string& name = cell->halved;
    cell = &HalfOf(*cell,
                   sizes.at(name) > Middle(cell->whole.low.at(name), cell->whole.high.at(name)));
  }
  return cell->leaf;
}

BucketTree::Cell& BucketTree::RootOf(const SizeValues& sizes) {
  const SizeBox whole = RootBox(sizes);
  auto root = roots_.find(whole.high);
  if (root == roots_.end()) {
    const ForkUnsafeScope scope;
    root = roots_.emplace(whole.high, MakeCell(whole)).first;
  }
  return *root->second;
}

BucketTree::Cell& BucketTree::HalfOf(Cell& cell, bool is_upper) const {
  std::unique_ptr<Cell>& half = cell.halves[is_upper ? 1 : 0];
  if (half) return *half;
  const ForkUnsafeScope scope;
  const std::string& name = cell.halved;
  const int64_t middle = Middle(cell.whole.low.at(name), cell.whole.high.at(name));
  SizeBox box = cell.whole;
  (is_upper ? box.low : box.high)[name] = is_upper ? middle + 1 : middle;
  return *(half = MakeCell(std::move(box)));
}

std::vector<std::shared_ptr<const Bucket>> BucketTree::BucketsOfSeenSizes() {
  constexpr size_t kMostCells = 2048;
  if (seen_.low.empty()) return {};
  SizeBox seen = seen_;
  for (auto& [name, low] : seen.low) {
    if (low == seen.high.at(name)) continue;
    low = RootBox(seen_.low).low.at(name);
    seen.high[name] = RootBox(seen_.high).high.at(name);
  }
  std::vector<SizeValues> corners = {seen.low};
  for (const auto& [name, high] : seen.high) {
    for (size_t i = 0; i < corners.size() && corners.size() < kMostCells; ++i) {
      SizeValues next = corners[i];
      next[name] = RootBox(next).high.at(name) + 1;
      if (next[name] <= high) corners.push_back(std::move(next));
    }
  }
  std::vector<Cell*> cells;
  cells.reserve(corners.size());
  for (const SizeValues& corner : corners) cells.push_back(&RootOf(corner));
  std::vector<std::shared_ptr<const Bucket>> buckets;
  for (size_t i = 0; i < std::min(cells.size(), kMostCells); ++i) {
    Cell& cell = *cells[i];
    if (cell.leaf.bucket) buckets.push_back(cell.leaf.bucket);
    const std::string& name = cell.halved;
    if (name.empty()) continue;
    const int64_t middle = Middle(cell.whole.low.at(name), cell.whole.high.at(name));
    if (seen.low.at(name) <= middle) cells.push_back(&HalfOf(cell, false));
    if (seen.high.at(name) > middle) cells.push_back(&HalfOf(cell, true));
  }
  return buckets;
}

std::unique_ptr<BucketTree::Cell> BucketTree::MakeCell(SizeBox whole) const {
  SizeBox box = whole;
  for (const auto& [name, range] : ranges_) {
    if (!box.low.contains(name)) continue;
    box.low[name] = std::max(box.low[name], range.least);
    box.high[name] = std::min(box.high[name], range.most);
  }
  auto cell = std::make_unique<Cell>(std::move(whole), Leaf{box}, SizeToHalve(box));
  if (!cell->halved.empty()) return cell;
  const auto varies = [&](const auto& low) {
    return !IsCount(low.first) && low.second != box.high.at(low.first);
  };
  cell->leaf.costly_count = model_->FindCostlyCount(box.high);
  if (std::ranges::any_of(box.low, varies) ? !model_->AffordsRepacking(box.high) : !is_stage_)
    return cell;
  box.high = model_->WithCounts(box.high);
  for (const Count& count : model_->counts()) box.low[count.name] = 0;
  box.low.insert(fixed_.begin(), fixed_.end());
  box.high.insert(fixed_.begin(), fixed_.end());
  cell->leaf.bucket =
      std::make_shared<Bucket>(absl::StrCat("#", name_, "/", box.ToString(), ";"), model_, box);
  return cell;
}

std::string BucketTree::SizeToHalve(const SizeBox& box) const {
  const bool takes_highest = model_->Takes(box.high);
  const double longest_us = model_->RunUs(box.high);
  if (takes_highest && longest_us <= time_ratio_ * model_->RunUs(box.low)) return "";
  std::string best;
  std::pair<double, double> best_gain;
  for (const auto& [name, low] : box.low) {
    const int64_t high = box.high.at(name);
    if (low == high || (low == 0 && high <= kFirstHigh)) continue;
    SizeValues lowered = box.high;
    lowered[name] = low;
    const double saved_us = longest_us - model_->RunUs(lowered);
    const double passes = model_->Takes(lowered) ? 1 : 0;
    const std::pair gain(takes_highest ? saved_us : passes,
                         static_cast<double>(high) / static_cast<double>(low));
    if (best.empty() || gain > best_gain) std::tie(best, best_gain) = std::tie(name, gain);
  }
  return best;
}

}  // namespace opf
