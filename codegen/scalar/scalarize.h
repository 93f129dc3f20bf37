// Turns a region into the scalar program of one thread, by asking each output for the elements
// that the thread stores. An emitter does this for one element to learn whether a fusion is legal
// and what it costs, and then for all of a thread's elements. If it is not legal, the program is
// left with a refusal.
#pragma once

#include <array>
#include <functional>
#include <vector>

#include "codegen/scalar/scalar_program.h"
#include "passes/fusion/region.h"

namespace opf {

// A reduction of at most this many elements may be repeated by each thread that needs it.
inline constexpr int64_t kMaxUnrolledReduction = 32;

// Of an output that replaces one slice of an input.
inline constexpr int64_t kMostUpdatedElements = int64_t{1} << 30;

// Computes every output at each of `positions`, and stores it at the matching one of `places`.
void ScalarizeElements(const Region& region, const std::vector<Index>& positions,
                       const std::vector<Index>& places, ScalarProgram& program);
inline void ScalarizeElements(const Region& region, const std::vector<Index>& positions,
                              ScalarProgram& program) {
  ScalarizeElements(region, positions, positions, program);
}

struct Element {
  const Value* value;
  Index position;
  Scalar mask = kAlways;  // Where it fails, nothing is read, and the result is of no use.
};

struct Column {
  Index index;  // Always in range.
  Scalar valid = kAlways;
};

// A value that a hand-written kernel has already computed.
struct OnChip {
  const Value* value = nullptr;
  std::function<Scalar(const Index& position)> read;
  int64_t longest_reduction = kMaxUnrolledReduction;  // That one thread may do alone.
  // Inputs that the kernel has already loaded.
  std::vector<const Value*> staged;
  std::function<Scalar(size_t which, const Index& position)> read_staged;
  // A few threads do each reduction of this length together, and this one takes these steps of it.
  int64_t shared_length = 0;
  std::vector<Column> own_steps;
};

// A thread holds the elements at two places, as the variables `first` and `second`, and no other.
std::optional<Scalar> ReadPair(const std::array<Index, 2>& places, const Index& position,
                               DType dtype, ScalarProgram& program);

std::vector<Scalar> ScalarizeValues(const Region& region, const std::vector<Element>& elements,
                                    ScalarProgram& program, const OnChip& on_chip = {});

// An output that only permutes a value is stored from that value, at the permuted position.
struct Permuted {
  const Value* source;
  std::vector<IndexMap> to_output;

  static Permuted Of(const Region& region, const Value* output);
  Index Place(Index position, ScalarProgram& program) const;
};

// Where the element at this position of an output lies in its buffer.
Index StoredAt(const Region& region, size_t output, const Index& position, ScalarProgram& program);

// The share of one row that a thread holds.
struct RowShare {
  ReduceMaps maps;  // Where the rows and columns of the longest reduction lie.
  Index row;
  Scalar has_row = kAlways;
  Scalar leads = kAlways;  // Holds in one thread of each row.
  std::function<std::vector<Column>(int64_t length)> columns;
};
void ScalarizeRow(const Region& region, const RowShare& share, ScalarProgram& program);

// What the threads of a RowShare store together.
struct GroupStores {
  // They compute these outputs at each of the positions, and the leading thread stores them.
  std::vector<size_t> at_positions;
  std::vector<Index> positions;
  // Likewise for outputs that replace one slice of an input, at these positions of the slice.
  std::vector<std::pair<size_t, std::vector<Index>>> in_slices;
  // And for smaller outputs, at these positions of their own.
  std::vector<std::pair<size_t, std::vector<Index>>> in_parts;
  // They store all of these, as rows of `width` that they share out, where `stores_whole` holds.
  std::vector<size_t> whole;
  int64_t width = 0;
  Scalar stores_whole = kAlways;
};
void ScalarizeInGroup(const Region& region, const RowShare& share, const GroupStores& stores,
                      ScalarProgram& program);

// The program reads the length of the axis from the i64 variable of this name, so that caches of
// all capacities share a kernel.
inline std::string UpdatedLengthName(size_t output) { return "length" + std::to_string(output); }
// Copies `lanes` elements to an output that replaces one slice of an input, unless they are in that
// slice. The program reads the variables `piece`, which counts those runs, and `slice`.
void ScalarizeKeptSlices(const Region& region, size_t output, int64_t lanes,
                         ScalarProgram& program);

// How many elements a reduction or a contraction combines into one, and zero for other nodes.
int64_t ReductionLength(const Node& node);

}  // namespace opf
