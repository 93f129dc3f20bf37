// The program that one thread runs on a box of a convolution's sums. A kernel says where it keeps
// the sums, and where the results go.
#pragma once

#include <array>
#include <span>

#include "codegen/conv/epilogue.h"

namespace opf {

using BoxIndex = std::array<Index, 4>;

// Of the element with this row-major number.
Box Coordinates(int64_t number, const Box& sizes);
Index Position(const Index& image, const BoxIndex& at, const Box& sizes, bool channels_last);

// The extents of a box, or of its share of an output.
Box ShareOfBox(Box per_window, const Box& repeats, const Box& sharers);

// It numbers its boxes by the variables `image`, `c`, `d`, `h` and `w`, and within the tile by
// `in_tile_c` and so on.
class BoxProgram {
 public:
  virtual ~BoxProgram() = default;
  ScalarProgram Build(const Region& region) &&;

 protected:
  // A box has `repeats` windows along each axis. If a window takes a whole axis, `sharers` threads
  // may each have a part of it as their box, and reduce along it together.
  BoxProgram(const ConvEpilogue& epilogue, const Box& repeats, const Box& sharers = {1, 1, 1, 1});

  Box ShareOf(const Box& per_window) const { return ShareOfBox(per_window, repeats_, sharers_); }
  // A place in the box of this number, where boxes have these extents.
  static BoxIndex Within(BoxIndex number, const Box& extents, const Box& offset);
  Index StoredPlace(const Region& region, size_t output, const Element& element);

  const ConvEpilogue& epilogue() const { return epilogue_; }
  const Box& sharers() const { return sharers_; }
  const Box& box() const { return box_; }
  ScalarProgram& program() { return program_; }
  const Index& image() const { return image_; }
  const BoxIndex& number() const { return number_; }
  const BoxIndex& in_tile() const { return in_tile_; }

 private:
  virtual Scalar Sum(const Region& region, const Box& in_box) = 0;
  // Takes an output's elements in the box, in row-major order.
  virtual void Deliver(const Region& region, size_t output, std::span<const Element> elements,
                       std::span<const Scalar> values) = 0;

  Scalar ReadSum(const Region& region, const Index& position);

  const ConvEpilogue& epilogue_;
  const Box repeats_;
  const Box sharers_;
  const Box box_;
  ScalarProgram program_;
  Index image_;
  BoxIndex number_, in_tile_;
  Index first_sum_;
};

}  // namespace opf
