#include "codegen/row/column_dealer.h"

#include <algorithm>
#include <numeric>

#include "absl/strings/substitute.h"

namespace opf {
namespace {

std::string LaneName(int64_t number) { return absl::StrCat("last_lane", number); }

}  // namespace

std::vector<Column> ColumnDealer::Deal(int64_t length) {
  const int64_t lanes = std::gcd(length, lanes_);
  const int64_t vectors = length / lanes;
  std::vector<Column> columns;
  for (int64_t first = 0; first < vectors; first += threads_) {
    Column vector{program_.Variable("lane", threads_, Varies::kPerColumn) + first};
    if (const int64_t left = vectors - first; left < threads_) {
      if (std::ranges::count(lefts_, left) == 0) lefts_.push_back(left);
      const std::string name = LaneName(std::ranges::find(lefts_, left) - lefts_.begin());
      vector = {program_.Variable(name, left, Varies::kPerColumn) + first,
                program_.MaskVariable("has_" + name, Varies::kPerColumn)};
    }
    for (int64_t lane = 0; lane < lanes; ++lane)
      columns.push_back({vector.index * lanes + lane, vector.valid});
  }
  return columns;
}

std::string ColumnDealer::Definitions(SizeArguments& sizes) const {
  std::string text;
  for (int64_t i = 0; i < std::ssize(lefts_); ++i) {
    absl::SubstituteAndAppend(
        &text, "  const bool has_$0 = lane < $1;\n  const Index $0 = has_$0 ? lane : $1 - 1;\n",
        LaneName(i), sizes.Size(lefts_[i]));
  }
  return text;
}

}  // namespace opf
