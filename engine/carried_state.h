// Outputs that stay on the backend and are the next run's inputs, as a decoder's cache is. They are
// kept in the layout of the plan that used them last, so that within a bucket nothing is copied.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "engine/buckets/padded_runner.h"

namespace opf {

class CarriedState {
 public:
  // See Options::state for `pairs`.
  CarriedState(const SourceModel& model, const std::vector<std::string>& pairs,
               const Backend& backend);

  bool empty() const { return slots_.empty(); }
  bool Carries(size_t output) const { return is_carried_[output]; }
  // The next run starts from zeros, which are empty along each size that no other input has.
  void Reset();

  // The steps of a run, in order. Each takes one view for each port. `padded` is null unless the
  // run is in a bucket.

  // Gives its sizes to each carried input that the caller left out.
  void AddSizes(std::vector<TensorView>& inputs);
  // Gives those their data, stored as the plan takes it.
  void AddData(std::vector<TensorView>& inputs, const Bucket::Ports* padded, cudaStream_t stream);
  // The views with its own memory for each carried output.
  std::vector<TensorView> Receive(std::vector<TensorView> outputs, const Program& program,
                                  const Bucket::Ports* padded, cudaStream_t stream);
  StoredPorts stored() const;
  // Only now does the state advance. A carried output that the caller gave a buffer is copied
  // there.
  void Commit(const std::vector<Type>& types, const Bucket::Ports* padded,
              const std::vector<TensorView>& outputs, cudaStream_t stream);

 private:
  struct Slot {
    size_t input, output;
    std::optional<Ints> sizes;  // None before the first run.
    Ints extents;
    bool has_zero_padding = false;
    GrowingMemory current, spare;

    // Of the run in progress.
    bool is_lent = false, is_updated_in_place = false;
    Ints next_extents;
  };

  void Pair(const std::string& input, const std::string& output);
  void PairByName();
  Ints FirstSizes(const Port& port, const std::vector<TensorView>& inputs) const;

  const SourceModel& model_;
  PortMemory memory_;
  std::vector<Slot> slots_;
  std::vector<bool> is_carried_;  // For each output.
};

}  // namespace opf
