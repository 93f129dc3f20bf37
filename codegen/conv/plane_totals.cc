#include "codegen/conv/plane_totals.h"

#include <algorithm>

#include "absl/strings/substitute.h"
#include "codegen/scalar/kernel_writer.h"

namespace opf {
namespace {

constexpr const char* kDeviations = "Deviations";

}  // namespace

PlaneTotals::PlaneTotals(const ConvEpilogue& epilogue, int64_t parts, const Ints& shares,
                         const Ints& joined)
    : batch_(epilogue.batch), parts_(parts) {
  for (size_t i = 0; i < epilogue.sinks.size(); ++i) {
    const ConvEpilogue::Sink& sink = epilogue.sinks[i];
    if (!sink.leaves_partials()) continue;
    const bool is_deviations = sink.total->op == Op::kComposite;
    const int64_t channels = epilogue.SizesOf(sink)[0] / joined[i];
    partials_.push_back({i,
                         is_deviations ? kDeviations
                                       : absl::StrCat("Total<Combining::k",
                                                      Info(Combiner(sink.total->op)).name, ">"),
                         scratch_, channels, shares[i] / joined[i],
                         sink.total->result()->type.elements() / batch_});
    for (size_t sum = 0; sum < epilogue.sinks.size(); ++sum) {
      if (std::cmp_equal(epilogue.sinks[sum].given_by, i)) partials_.back().sums.push_back(sum);
    }
    scratch_ += CeilDiv(channels * parts, is_deviations ? 1 : 4);
  }
}

std::string PlaneTotals::Source(const Partials& partials, std::string_view image) const {
  return absl::Substitute("reinterpret_cast<$0*>(scratch + i64{$1} * $2 + $3)", partials.type,
                          image, scratch_, partials.first);
}

std::string PlaneTotals::Finisher(KernelCall& call) const {
  if (partials_.empty()) return {};
  const int64_t rows = std::ranges::max(partials_, {}, &Partials::rows).rows;
  const int64_t lanes =
      std::min<int64_t>(PowerOfTwoAtLeast(CeilDiv(partials_[0].channels * parts_, 4 * rows)),
                        KernelCall::kFinisherThreads);
  call.scratch_bytes = 16 * scratch_ * batch_;
  call.finisher_blocks = CeilDiv(rows * batch_, KernelCall::kFinisherThreads / lanes);
  std::string source = absl::Substitute("  using Rows = RowLayout<$0, $1, 1, false>;\n", lanes,
                                        KernelCall::kFinisherThreads / lanes);
  for (const Partials& p : partials_) {
    const int64_t count = p.channels * parts_ / p.rows;
    std::string stores = absl::Substitute("      Store(out$0 + row, total$1);\n", p.output,
                                          p.type == kDeviations ? ".squares" : "");
    for (const size_t sum : p.sums)
      absl::SubstituteAndAppend(&stores, "      Store(out$0 + row, total.sum);\n", sum);
    absl::SubstituteAndAppend(&source, R"(  {
    const bool exists = Rows::Row<i64>() < wide_extent * $0;
    const Index row = exists ? Rows::Row<Index>() : 0;
    const auto total = $1::Finish<Rows, $2, $3>($4 + row % $0 * $5, $5);
    if (exists && Rows::Lane() == 0) {
$6    }
  }
)",
                              p.rows, p.type, 3 * p.output, lanes,
                              Source(p, absl::StrCat("row / ", p.rows)), count, stores);
  }
  return source;
}

}  // namespace opf
