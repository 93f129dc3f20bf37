// Reductions of a convolution's result over whole planes. Its kernel leaves partial results, as
// [image][channel][part], and a second kernel finishes them.
#pragma once

#include <string>
#include <vector>

#include "codegen/conv/epilogue.h"
#include "ir/plan/plan.h"

namespace opf {

class PlaneTotals {
 public:
  struct Partials {
    size_t output;
    std::string type;
    int64_t first;             // In the scratch memory's 16 bytes, for each image.
    int64_t channels, share;   // In all, and in one box. Those that share a partial count as one.
    int64_t rows;              // Of the output, for each image.
    std::vector<size_t> sums;  // The outputs that deviations also give.
  };

  // `joined` has the neighbouring channels that share a partial, and `shares` those in a box, for
  // each output.
  PlaneTotals(const ConvEpilogue& epilogue, int64_t parts, const Ints& shares, const Ints& joined);

  const std::vector<Partials>& partials() const { return partials_; }
  int64_t parts() const { return parts_; }
  // The address of an image's first.
  std::string Source(const Partials& partials, std::string_view image) const;
  // The second kernel's body. Also sets how it is launched.
  std::string Finisher(KernelCall& call) const;

 private:
  int64_t batch_, parts_;
  std::vector<Partials> partials_;
  int64_t scratch_ = 0;
};

}  // namespace opf
