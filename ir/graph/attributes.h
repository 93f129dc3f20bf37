// What each operator knows besides its operands.
#pragma once

#include <memory>
#include <string>
#include <variant>
#include <vector>

#include "ir/graph/emitter_kind.h"
#include "ir/graph/op.h"
#include "ir/tensor/tensor.h"

namespace opf {

class Graph;
struct Origin;

// `Fields` names those that the text form shows and that tell two nodes of an op apart.
namespace attr {

struct None {
  static void Fields(auto& /*self*/, auto& /*visit*/) {}
};

struct Constant {
  Tensor tensor;
  static void Fields(auto& /*self*/, auto& /*visit*/) {}
};

struct Dims {
  Shape values;
  static void Fields(auto& self, auto& visit) { visit("sizes", self.values); }
};

struct Transpose {
  Ints order;
  static void Fields(auto& self, auto& visit) { visit("order", self.order); }
};

struct Slice {
  Shape starts;
  Ints steps;
  static void Fields(auto& self, auto& visit) {
    visit("starts", self.starts);
    visit("steps", self.steps);
  }
};

struct Window {
  Ints axes, steps, dilations;
  static void Fields(auto& self, auto& visit) {
    visit("axes", self.axes);
    visit("steps", self.steps);
    visit("dilations", self.dilations);
  }
};

struct Concat {
  int64_t axis = 0;
  static void Fields(auto& self, auto& visit) { visit("axis", self.axis); }
};

struct Pad {
  Shape before;
  static void Fields(auto& self, auto& visit) { visit("before", self.before); }
};

struct Take {
  int64_t axis = 0;       // The first that is indexed. Those in front of it stay.
  bool in_range = false;  // No index needs a check.
  static void Fields(auto& self, auto& visit) {
    visit("axis", self.axis);
    visit("in_range", self.in_range);
  }
};

// The positions of the best elements, best first. Of equal elements the first wins, and NaN is
// larger than any number. The last axis of the result says how many.
struct TopK {
  bool largest = false;
  // If set, each run of this many positions, or of candidates, gives its own `kept` best.
  int64_t run = 0, kept = 0;
  bool merges = false;  // Each half of a run is in order already.
  static void Fields(auto& self, auto& visit) {
    visit("largest", self.largest);
    visit("run", self.run);
    visit("kept", self.kept);
    visit("merges", self.merges);
  }
};

struct NonZero {
  bool pads = false;  // Zeros follow what it finds. Else it is an error if the count is another.
  static void Fields(auto& self, auto& visit) { visit("pads", self.pads); }
};

struct Suppress {
  bool centered = false;  // A box is its centre and size, not two corners.
  double iou_threshold = 1;
  bool drops_low_scores = false;
  double score_threshold = 1;
  static void Fields(auto& self, auto& visit) {
    visit("centered", self.centered);
    visit("iou_threshold", self.iou_threshold);
    visit("drops_low_scores", self.drops_low_scores);
    visit("score_threshold", self.score_threshold);
  }
};

struct RoiAlign {
  // A bin wider than this many pixels is a broken box, which would take hours.
  static constexpr int64_t kMostSamples = 1 << 14;

  int64_t samples = 0;  // For each bin and axis; zero for one sample per input pixel.
  double scale = 1;
  bool half_pixel = false;
  bool average = false;
  static void Fields(auto& self, auto& visit) {
    visit("samples", self.samples);
    visit("scale", self.scale);
    visit("half_pixel", self.half_pixel);
    visit("average", self.average);
  }
};

struct Reduce {
  Ints axes;
  static void Fields(auto& self, auto& visit) { visit("axes", self.axes); }
};

// Also of the GEMMs.
struct MatMul {
  double alpha = 1;
  bool transpose_a = false;
  bool transpose_b = false;
  bool e4m3 = false;  // Its u8 operands are codes of float8e4m3fn.
  static void Fields(auto& self, auto& visit) {
    visit("alpha", self.alpha);
    visit("transpose_a", self.transpose_a);
    visit("transpose_b", self.transpose_b);
    visit("e4m3", self.e4m3);
  }
};

// A row's scale is 1 / sqrt(its mean squared distance from its mean + epsilon).
struct Norm {
  double epsilon = 0;
  bool centers = false;  // Else the mean counts as 0.
  static void Fields(auto& self, auto& visit) {
    visit("epsilon", self.epsilon);
    visit("centers", self.centers);
  }
};

// The rows of A are an image's windows, tap after tap. The result's columns fall into `count` equal
// runs, each with windows of its own: those of its group of channels, or of its phase of a
// transposed convolution.
struct Parts {
  Ints counts, taps, strides, dilations, pads;  // Along each spatial axis.
  int64_t count = 1, groups = 1;
  Ints late;  // For each axis, a bit for each part whose windows begin one pixel later.

  int64_t IsLate(int64_t part, size_t axis) const {
    return groups == 1 ? late[axis] >> part & 1 : 0;
  }
  static void Fields(auto& self, auto& visit) {
    visit("counts", self.counts);
    visit("taps", self.taps);
    visit("strides", self.strides);
    visit("dilations", self.dilations);
    visit("pads", self.pads);
    visit("count", self.count);
    visit("groups", self.groups);
    visit("late", self.late);
  }
};

// Also of a ConvTranspose.
struct Conv {
  Shape pads;  // In front of each spatial axis.
  Ints strides, dilations;
  static void Fields(auto& self, auto& visit) {
    visit("pads", self.pads);
    visit("strides", self.strides);
    visit("dilations", self.dilations);
  }
};

// Its operands are the first state, and then what else the body reads. The body takes the number of
// the iteration in front of those. It gives the next state, and then values that the loop stacks.
struct Loop {
  // A loop that goes on after this many is taken to be endless.
  static constexpr int64_t kMostTrips = 1 << 20;

  Dim trips;  // Only a loop with no condition, and no index to check, may have a free number.
  int64_t states = 0;
  // It ends early when the first part of its state is false. The rest of a stack then holds
  // anything.
  bool has_condition = false;
  std::shared_ptr<const Graph> body;

  // What estimates count with.
  Dim known_trips() const { return has_condition ? 1 : trips; }
  static void Fields(auto& self, auto& visit) {
    visit("trips", self.trips);
    visit("states", self.states);
    visit("has_condition", self.has_condition);
  }
};

struct Composite {
  std::string name;
  std::shared_ptr<const Graph> body;
  std::shared_ptr<const Origin> spelling;  // How `optimize` writes it.
  Shape assumptions;                       // The body holds only if none of these is negative.
  static void Fields(auto& self, auto& visit) { visit("name", self.name); }
};

struct Fusion {
  EmitterKind emitter = EmitterKind::kLoop;
  std::shared_ptr<const Graph> body;
  static void Fields(auto& /*self*/, auto& /*visit*/) {}
};

struct Opaque {
  std::string reason;                      // Why it cannot run.
  std::shared_ptr<const Origin> spelling;  // Null for an initializer that stays in the file.
  static void Fields(auto& self, auto& visit) { visit("reason", self.reason); }
};

}  // namespace attr

using Attributes =
    std::variant<attr::None, attr::Constant, attr::Dims, attr::Transpose, attr::Slice, attr::Window,
                 attr::Concat, attr::Pad, attr::Take, attr::TopK, attr::NonZero, attr::Suppress,
                 attr::RoiAlign, attr::Reduce, attr::MatMul, attr::Norm, attr::Parts, attr::Conv,
                 attr::Loop, attr::Composite, attr::Fusion, attr::Opaque>;

// The alternative that `op` takes, with nothing set.
Attributes DefaultAttributes(Op op);

// Calls visit(name, field) for each field. They can be changed unless `attributes` is const.
void ForEachField(auto& attributes, auto visit) {
  std::visit([&](auto& typed) { typed.Fields(typed, visit); }, attributes);
}

// Whether a start, a pad or a value is known only in terms of symbolic sizes.
bool HasSymbols(const Attributes& attributes);

// The fields as " name=value", less those that are empty, false or a factor of 1.
std::string ToText(const Attributes& attributes);

}  // namespace opf
