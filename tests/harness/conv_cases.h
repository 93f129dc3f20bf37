// Convolutions on tiles, with seeded random geometries and epilogues.
#pragma once

#include <vector>

#include "harness/oracle.h"

namespace opf {

// Each runs by wgmma and by mma.sync. With `large`, there are several tiles along each axis and
// several rounds, which is slow on a CPU.
std::vector<Case> RandomConvolutions(int first_seed, int count, bool large);

// The same kind of cases on the persistent kernel, with few blocks, and some that it alone has
// paths for.
std::vector<Case> PersistentConvolutions(int first_seed, int count, bool large);
// Only those for which it may keep the weights in registers.
std::vector<Case> HeldWeightsConvolutions(int first_seed, int count, bool large);

// Images with their channels last through several layers, as in a residual network. With `large`,
// there are channels enough for TMA to load windows, and rows enough for stencils.
std::vector<Case> Networks(bool large);

// Windows that do not overlap, of more taps than the convolution's kernel takes.
Case LargePatches();
// A convolution along one axis, with its channels last.
Case SequenceConvolution(std::string_view dtype);

// Cheap convolutions of large images, which run twice rather than store their result for a norm.
std::vector<Case> RepeatedConvolutions();
// A group norm in fp16, whose result is %normed. `after` defines %y.
Case RepeatedHalfConvolution(std::string_view after);

}  // namespace opf
