// A convolution's kernel is a hand-written main loop between a generated gather and epilogue.
// kernels/conv/patch.cuh says how they fit together.
#pragma once

#include <string>
#include <vector>

#include "codegen/conv/schedule.h"
#include "codegen/scalar/kernel_writer.h"

namespace opf {

// Neither kernel prefetches smaller images.
inline constexpr int64_t kLeastPrefetchedBytes = 8 << 20;

std::vector<KernelCall> EmitConv(const Region& region, const ConvSchedule& conv,
                                 const PassOptions& options);

struct NamedDigit {
  std::string name;
  int64_t count;
};
// Declares the digits of `number`, the fastest first. The last has no limit.
std::string DigitsSource(std::string_view number, const std::vector<NamedDigit>& digits,
                         int indent);

// The statements that fill a patch. They read `at`, `round`, `call`, `thread`, `patch` and
// `splitter`, and call `while_loading` between their loads and their stores.
std::string WriteGather(const Region& region, const ConvSchedule& schedule,
                        const PatchLayout& layout, const PatchTile& tiling, KernelWriter& writer,
                        std::string_view while_loading = {});

// The lambda `stage`, which copies the epilogue's small inputs to where it is told. And the
// statements by which the epilogue finds them at `staged`.
std::string WriteStaging(const Region& region, const ConvEpilogue& epilogue, KernelCall& call);
std::string StagedPointers(const Region& region, const ConvEpilogue& epilogue);

struct EpilogueSource {
  std::string lambda;    // `epilogue`
  std::string finisher;  // The body of a second kernel, whose launch is set in the call.
};
EpilogueSource WriteEpilogue(const Region& region, const ConvProblem& problem,
                             const ConvTiling& tiling, KernelWriter& writer, KernelCall& call);

// The struct `Tile`, and its tables.
std::string WriteConvTile(const ConvProblem& problem, const ConvTiling& tiling, bool has_weights);

}  // namespace opf
