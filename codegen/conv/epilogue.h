// What may follow a convolution inside its kernel. The sums of a tile pass through shared memory,
// and each thread computes from a box of them. So any work fits that divides the result into
// windows which do not overlap: pools, and norms over the channels or over a short axis.
#pragma once

#include <array>
#include <map>
#include <optional>
#include <vector>

#include "codegen/conv/patch_layout.h"
#include "codegen/scalar/scalarize.h"

namespace opf {

// Along channels, depth, height and width.
using Box = std::array<int64_t, 4>;
inline int64_t Volume(const Box& box) { return box[0] * box[1] * box[2] * box[3]; }

inline constexpr int64_t kSectorBytes = 32;

// An output that is collected in shared memory, so that whole sectors of it can be stored.
struct Collected {
  int sink = -1;
  bool joins_rows = false;  // The tile's rows follow each other in the output, and make one run.
  int64_t runs = 0;         // For each channel.
  int64_t pitch = 0;        // From one run to the next, in elements.
  Box extents = {};         // Of the output's part in one tile, with images in place of channels.
};

struct ConvEpilogue {
  // What one output of the kernel is made from.
  struct Sink {
    Permuted stored;
    // If set, the output is this reduction of `stored.source` over whole planes. Each tile leaves
    // partial results, and a second kernel finishes them.
    const Node* total = nullptr;
    Box per_window = {1, 1, 1, 1};
    bool channels_last = false;  // The order of the source's elements.
    // Of a sum: the sink of the same values' deviations, whose partial results give it too.
    int given_by = -1;

    bool leaves_partials() const { return total != nullptr && given_by < 0; }
  };

  static OrRefusal<ConvEpilogue> Of(const Region& region, const Node& conv,
                                    const PatchLayout& layout);

  const Value* sums = nullptr;
  int64_t batch = 0;
  Box sizes = {}, window = {1, 1, 1, 1};
  std::vector<Sink> sinks;
  bool stores_channels_last = false;
  bool stores_with_gaps = false;
  int64_t instructions = 0;  // For each window.
  int64_t held = 0;          // The values that a thread must keep at once, roughly.

  // Small inputs that it reads from shared memory, and where they lie there.
  std::map<int, int64_t> staged_inputs;
  int64_t staged_bytes = 0;

  int64_t windows(int axis) const { return sizes[axis] / window[axis]; }
  bool has_totals() const;
  // Of those that store floats along their rows, or -1.
  int LargestPlanarSink() const;
  Box SizesOf(const Sink& sink) const;

  // The program of a thread that takes `repeats` windows along each axis. It numbers its boxes by
  // `image`, `c`, `d`, `h` and `w`, and within the tile by `in_tile_image` and so on. The sums are
  // one more input, with these strides for images and the four axes. Channel j of output i's
  // total goes to `total<i>[j]`. A collected output is stored among the thread's runs, in which
  // the tile's first boxes are `first_h` and `first_w`.
  ScalarProgram Scalarize(const Region& region, const Box& repeats,
                          const std::array<int64_t, 5>& strides,
                          const Collected& collected = {}) const;
};

}  // namespace opf
