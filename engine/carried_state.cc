#include "engine/carried_state.h"

#include <algorithm>

#include "absl/strings/strip.h"
#include "runtime/cuda/capture.h"
#include "support/error.h"
#include "support/option_spelling.h"

namespace opf {

namespace {

// A decoder has dozens of caches, and allocating for each would delay every token.
void AssignSizes(const Type& type, Ints& sizes) {
  sizes.resize(type.shape.size());
  std::ranges::transform(type.shape, sizes.begin(), &Dim::constant);
}

}  // namespace

CarriedState::CarriedState(const SourceModel& model, const std::vector<std::string>& pairs,
                           const Backend& backend)
    : model_(model), memory_(backend), is_carried_(model.outputs().size()) {
  for (const std::string& pair : pairs) {
    const size_t equals = pair.find('=');
    if (equals == std::string::npos) {
      PairByName();
    } else {
      Pair(pair.substr(0, equals), pair.substr(equals + 1));
    }
  }
}

void CarriedState::Pair(const std::string& input, const std::string& output) {
  const auto find = [](const std::vector<Port>& ports, const std::string& name,
                       std::string_view role) {
    const auto port = std::ranges::find(ports, name, &Port::name);
    if (port != ports.end()) return static_cast<size_t>(port - ports.begin());
    throw InvalidInput(SpellOption("state"), ": the model has no ", role, " ", Quoted(name));
  };
  const Slot slot{find(model_.inputs(), input, "input"), find(model_.outputs(), output, "output")};
  const Type& from = model_.outputs()[slot.output].type;
  const Type& to = model_.inputs()[slot.input].type;
  if (from.dtype != to.dtype || !to.has_shape || BitWidth(to.dtype) % 8 != 0 ||
      (from.has_shape && from.rank() != to.rank())) {
    throw InvalidInput(SpellOption("state"), ": output ", Quoted(output), " is ", from,
                       ", which cannot be carried to input ", Quoted(input), " of ", to);
  }
  for (const Slot& other : slots_) {
    if (other.input == slot.input && other.output == slot.output) return;
    if (other.input == slot.input || other.output == slot.output)
      throw InvalidInput(SpellOption("state"), ": ",
                         Quoted(other.input == slot.input ? input : output), " is in two pairs");
  }
  slots_.push_back(slot);
  is_carried_[slot.output] = true;
}

// past_key_values.0.key is present.0.key, past_0 is present_0, and so on.
void CarriedState::PairByName() {
  bool found = false;
  for (const Port& input : model_.inputs()) {
    for (const std::string_view prefix : {"past_key_values", "past"}) {
      std::string_view rest = input.name;
      if (!absl::ConsumePrefix(&rest, prefix)) continue;
      const std::string output = absl::StrCat("present", rest);
      if (std::ranges::count(model_.outputs(), output, &Port::name) == 0) continue;
      Pair(input.name, output);
      found = true;
      break;
    }
  }
  if (!found) {
    throw InvalidInput(
        SpellOption("state"),
        ": no input past_key_values.* has an output present.*; name each pair as INPUT=OUTPUT");
  }
}

void CarriedState::Reset() {
  for (Slot& slot : slots_) slot.sizes.reset();
}

Ints CarriedState::FirstSizes(const Port& port, const std::vector<TensorView>& inputs) const {
  const auto size_of = [&](const Dim& dim) -> int64_t {
    if (dim.is_constant()) return dim.constant();
    for (size_t i = 0; i < inputs.size(); ++i) {
      const Shape& declared = model_.inputs()[i].type.shape;
      const size_t axis = std::ranges::find(declared, dim) - declared.begin();
      if (axis < declared.size() && axis < inputs[i].sizes.size()) return inputs[i].sizes[axis];
    }
    return 0;
  };
  Ints sizes;
  for (const Dim& dim : port.type.shape) sizes.push_back(size_of(dim));
  return sizes;
}

void CarriedState::AddSizes(std::vector<TensorView>& inputs) {
  for (Slot& slot : slots_) {
    const Port& port = model_.inputs()[slot.input];
    slot.is_lent =
        !inputs[slot.input].is_given() && (slot.sizes || !port.default_value.has_value());
    if (!slot.is_lent) continue;
    inputs[slot.input] = {.dtype = port.type.dtype,
                          .sizes = slot.sizes ? *slot.sizes : FirstSizes(port, inputs),
                          .on_device = memory_.is_on_device()};
  }
}

void CarriedState::AddData(std::vector<TensorView>& inputs, const Bucket::Ports* padded,
                           cudaStream_t stream) {
  if (!empty() && memory_.is_on_device()) RefuseCapture(stream, "the engine carries state");
  std::vector<Repacking> moves;
  std::vector<std::pair<Slot*, Ints>> moved;
  for (Slot& slot : slots_) {
    if (!slot.is_lent) continue;
    TensorView& view = inputs[slot.input];
    if (padded != nullptr)
      std::ranges::transform(padded->inputs[slot.input].shape, view.sizes.begin(), &Dim::constant);
    view.data = slot.current.block.get();
    if (slot.sizes && slot.extents == view.sizes &&
        (slot.has_zero_padding || slot.extents == *slot.sizes))
      continue;
    const int64_t bytes = ByteSize(view.dtype, view.sizes);
    void* const to = memory_.Reserve(slot.spare, bytes, stream);
    moves.push_back(slot.sizes ? Repacking{view.data, to, ByteWidth(view.dtype), *slot.sizes,
                                           slot.extents, view.sizes}
                               : Repacking{nullptr, to, 1, {0}, {0}, {bytes}});
    moved.emplace_back(&slot, view.sizes);
    view.data = to;
  }
  memory_.Repack(moves, stream);
  for (auto& [slot, extents] : moved) {
    std::swap(slot->current, slot->spare);
    slot->extents = std::move(extents);
    slot->has_zero_padding = true;
  }
}

std::vector<TensorView> CarriedState::Receive(std::vector<TensorView> outputs,
                                              const Program& program, const Bucket::Ports* padded,
                                              cudaStream_t stream) {
  for (Slot& slot : slots_) {
    const Type& type = program.plan().output_types[slot.output];
    AssignSizes(type, slot.next_extents);
    // Only an update of padding leaves the state as it was, if the run then fails.
    slot.is_updated_in_place = slot.is_lent && padded != nullptr &&
                               padded->outputs[slot.output].is_growth &&
                               program.kept_inputs()[slot.output] == static_cast<int>(slot.input);
    void* data = slot.current.block.get();
    if (slot.is_updated_in_place) {
      slot.has_zero_padding = false;
    } else {
      data = memory_.Reserve(slot.spare, type.bytes(), stream);
    }
    outputs[slot.output] = {"", type.dtype, slot.next_extents, data, memory_.is_on_device()};
  }
  return outputs;
}

StoredPorts CarriedState::stored() const {
  if (empty()) return {};
  StoredPorts stored{std::vector<bool>(model_.inputs().size()), is_carried_};
  for (const Slot& slot : slots_) stored.inputs[slot.input] = slot.is_lent;
  return stored;
}

void CarriedState::Commit(const std::vector<Type>& types, const Bucket::Ports* padded,
                          const std::vector<TensorView>& outputs, cudaStream_t stream) {
  std::vector<Repacking> copies;
  for (Slot& slot : slots_) {
    if (!slot.is_updated_in_place) std::swap(slot.current, slot.spare);
    AssignSizes(types[slot.output], slot.sizes ? *slot.sizes : slot.sizes.emplace());
    std::swap(slot.extents, slot.next_extents);
    slot.has_zero_padding = padded != nullptr && padded->outputs[slot.output].has_zero_padding;
    const TensorView& wanted = outputs[slot.output];
    if (!wanted.is_given()) continue;
    Repacking copy{slot.current.block.get(),
                   wanted.data,
                   ByteWidth(wanted.dtype),
                   *slot.sizes,
                   slot.extents,
                   *slot.sizes};
    if (wanted.on_device == memory_.is_on_device()) {
      copies.push_back(std::move(copy));
    } else {
      const Tensor downloaded = Download(copy.from, {wanted.dtype, ToShape(slot.extents)}, stream);
      copy.from = downloaded.data();
      RepackOnHost(copy);
    }
  }
  memory_.Repack(copies, stream);
}

}  // namespace opf
