// A grouped or a transposed convolution as one GEMM, whose runs of columns each read their own part
// of the windows that TMA loads. See attr::Parts.
#pragma once

#include "ir/plan/plan.h"
#include "passes/layout/channels_last.h"

namespace opf {

// Empty unless TMA can load them, and the convolution's own kernel would take longer.
ConvAsMatMul ConvAsParts(const Node& conv, std::optional<double> own_us,
                         const PassOptions& options);

// An epilogue can only end in a permutation. So work on channels goes in front of the one that
// interleaves the phases.
void InterleavePhasesLast(Graph& graph);

// Of one part of an Op::kPartsGemm, as if the image had only its group's channels.
TensorMap::Windows WindowsOfPart(const Ints& image, const attr::Parts& parts);

}  // namespace opf
