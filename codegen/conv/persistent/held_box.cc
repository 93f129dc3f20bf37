#include "codegen/conv/persistent/held_box.h"

#include <numeric>

#include "absl/strings/str_cat.h"
#include "codegen/conv/box_program.h"

namespace opf {
namespace {

class HeldBoxProgram final : public BoxProgram {
 public:
  HeldBoxProgram(const ConvEpilogue& epilogue, const CellForm& form, const CollectedTile& collected)
      : BoxProgram(epilogue, form.repeats, form.sharers), form_(form), collected_(collected) {}

 private:
  Scalar Sum(const Region& /*region*/, const Box& at) override {
    return program().Held("sums",
                          ((at[0] * box()[1] + at[1]) * box()[2] + at[2]) * box()[3] + at[3]);
  }

  void Deliver(const Region& region, size_t output, std::span<const Element> elements,
               std::span<const Scalar> values) override {
    const ConvEpilogue::Sink& sink = epilogue().sinks[output];
    const Box share = ShareOf(sink.per_window);
    const Scalar exists = program().MaskVariable("exists", Varies::kWithinBlock);
    if (sink.total != nullptr) {
      const int64_t each = Volume(share) / share[0] * form_.JoinedChannels(epilogue(), sink);
      for (int64_t part = 0; part < Volume(share) / each; ++part) {
        const std::span own = values.subspan(part * each, each);
        std::vector<Scalar> arguments = {exists};
        arguments.insert(arguments.end(), own.begin(), own.end());
        program().HandOver(absl::StrCat("total", output, "[held][", part, "].AddIf"), DType::kF32,
                           arguments);
      }
      return;
    }
    for (int64_t i = 0; i < Volume(share); ++i) {
      program().Store(output, sink.stored.source->dtype(), values[i],
                      std::cmp_equal(output, collected_.sink)
                          ? CollectedPlace(sink, Coordinates(i, share))
                          : StoredPlace(region, output, elements[i]),
                      exists);
    }
  }

  Index CollectedPlace(const ConvEpilogue::Sink& sink, const Box& offset) {
    BoxIndex at = Within(in_tile(), ShareOf(sink.per_window), offset);
    at[0] = {offset[0]};
    const Index lead = program().Variable("lead", 16, Varies::kWithinBlock) * collected_.alignment;
    return std::inner_product(
        at.begin(), at.end(), collected_.strides.begin(),
        sink.per_window[0] < sharers()[0] ? lead : lead + in_tile()[0] * collected_.box_stride);
  }

  const CellForm& form_;
  const CollectedTile& collected_;
};

}  // namespace

ScalarProgram ScalarizeHeldBox(const Region& region, const ConvEpilogue& epilogue,
                               const CellForm& form, const CollectedTile& collected) {
  return HeldBoxProgram(epilogue, form, collected).Build(region);
}

}  // namespace opf
