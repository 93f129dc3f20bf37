#include "codegen/conv/persistent/kernel.h"

#include <algorithm>
#include <numeric>

#include "absl/strings/substitute.h"
#include "codegen/conv/kernel.h"
#include "codegen/conv/plane_totals.h"

namespace opf {
namespace {

// Whether a load's address follows from the variable of this name.
bool LoadsAlong(const ScalarProgram& program, std::string_view variable) {
  const std::vector<bool> live = program.Live();
  std::vector<bool> follows(program.size());
  for (Scalar scalar = 0; scalar < program.size(); ++scalar) {
    const Instruction& own = program[scalar];
    follows[scalar] =
        own.name == variable || std::ranges::any_of(own.dependencies(), [&](Scalar used) {
          return static_cast<bool>(follows[used]);
        });
    if (live[scalar] && follows[scalar] &&
        (own.kind == Instruction::Kind::kLoad || own.kind == Instruction::Kind::kCheckedIndex))
      return true;
  }
  return false;
}

// L1 holds too few loads in flight to hide the latency of memory, so they should find their lines
// in L2. An input with the image's size is taken to be read as it lies.
std::string PrefetchSource(const Region& region, const ConvProblem& problem,
                           const PersistentTiling& tiling) {
  if (problem.image_input < 0 ||
      region.inputs[problem.image_input]->type.bytes() < kLeastPrefetchedBytes)
    return {};
  const PatchLayout& layout = tiling.form.layout();
  const auto& [depth, height, width] = layout.axes;
  const int64_t channels = layout.groups * layout.input_channels;
  const int64_t planes = problem.loads_channels_last ? 1 : layout.input_channels;
  const int64_t pixel_bytes = (problem.loads_channels_last ? channels : 1) * problem.loaded_bytes;
  const auto first = [](const PatchAxis& axis, std::string_view name) {
    return absl::Substitute("(int(at.$0) * $1 + $2)", name, axis.stride,
                            axis.first_shift * axis.stride + axis.first_residue);
  };
  return absl::Substitute(
      R"(    if (at.image >= extent) return;
    PrefetchPatch<$0, $1, $2, $3, $4>(thread, in$5 + (i64{at.image} * $6 + $7) * $8,
        $9);
)",
      planes, tiling.patch[1] * depth.stride, tiling.gathered_rows() * height.stride,
      tiling.patch[3] * width.stride * pixel_bytes, tiling.threads(), problem.image_input, channels,
      problem.loads_channels_last ? "0" : absl::StrCat("at.group * ", planes),
      depth.input * height.input * width.input,
      absl::Substitute("{$0, $1, $2}, {$3, $4, $5 * $6}", depth.input, height.input,
                       width.input * pixel_bytes, first(depth, "d"), first(height, "h"),
                       first(width, "w"), pixel_bytes));
}

PlaneTotals TotalsOf(const ConvEpilogue& epilogue, const PersistentTiling& tiling) {
  Ints shares;
  Ints joined;
  for (const ConvEpilogue::Sink& sink : epilogue.sinks) {
    shares.push_back(tiling.form.BoxOf(sink.per_window)[0]);
    joined.push_back(tiling.form.JoinedChannels(epilogue, sink));
  }
  return {epilogue,
          tiling.image_strips() * (tiling.form.holds_weights ? 1 : 4) * tiling.groups /
              tiling.form.parts,
          shares, joined};
}

// The lambdas `finish`, `leave` and `run_at`.
class HeldEpilogueWriter {
 public:
  HeldEpilogueWriter(const Region& region, const ConvEpilogue& epilogue,
                     const PersistentTiling& tiling)
      : region_(region),
        epilogue_(epilogue),
        tiling_(tiling),
        form_(tiling.form),
        collected_(tiling.collected),
        box_(form_.BoxOf(epilogue.window)),
        totals_(TotalsOf(epilogue, tiling)) {}

  EpilogueSource Write(KernelWriter& writer, KernelCall& call) const {
    std::string source = form_.sharers[3] > 1 ? "  using Rows = Sharers<4, 8>;\n"
                                              : "  using Rows = Sharers<1, 4>;\n";
    for (const PlaneTotals::Partials& p : totals_.partials()) {
      absl::SubstituteAndAppend(&source, "  $0 total$1[$2][$3];\n", p.type, p.output,
                                form_.held_channels() / box_[0], p.share);
    }
    absl::StrAppend(&source, CollectedPlaceSource(), FinishSource(writer), LeaveSource(),
                    RunAtSource());
    return {source, totals_.Finisher(call)};
  }

 private:
  // Defines `c` from `in_tile_c`, and tells whether there is such a box.
  std::pair<std::string, std::string> ChannelSource() const {
    const int64_t channels = form_.layout().output_channels;
    return {absl::Substitute("    const Index in_group = at.channel / $0 + in_tile_c;\n"
                             "    Index c = at.group * $1 + in_group;\n",
                             box_[0], channels / box_[0]),
            channels % (form_.columns * form_.parts) == 0
                ? "true"
                : absl::StrCat("(in_group < ", channels / box_[0], ")")};
  }

  std::string FinishSource(KernelWriter& writer) const {
    const ScalarProgram program = ScalarizeHeldBox(region_, epilogue_, form_, collected_);
    const auto [channel, has_channel] = ChannelSource();
    std::string source = absl::StrCat(
        "  const auto finish = [&](const Place& at, const BoxInTile& box, const f32* sums, void* "
        "collected, const u8* staged) {\n    const Index image = at.image, held = box.held, "
        "in_tile_c = box.c;\n",
        StagedPointers(region_, epilogue_), channel);
    std::string exists = "box.exists & " + has_channel;
    // A box that does not exist is computed like the others, from loads that do.
    std::string clamps = has_channel != "true" && LoadsAlong(program, "c")
                             ? absl::StrCat("    c = ", has_channel, " ? c : 0;\n")
                             : "";
    for (int i = 1; i < 4; ++i) {
      const std::string name(1, "cdhw"[i]);
      absl::SubstituteAndAppend(&source, "    Index in_tile_$0 = box.$0, $0 = $1 + box.$0;\n", name,
                                FirstIn(i, box_[i]));
      const int64_t count = epilogue_.sizes[i] / box_[i];
      if (tiling_.tiles[i] * tiling_.outputs[i] / box_[i] > count)
        absl::SubstituteAndAppend(&exists, " & ($0 < $1)", name, count);
      if (LoadsAlong(program, name))
        absl::SubstituteAndAppend(&clamps, "    $0 = min($0, Index{$1});\n", name, count - 1);
    }
    absl::StrAppend(&source, "    const bool exists = ", exists, ";\n", clamps);
    if (collected_.sink >= 0) {
      absl::SubstituteAndAppend(&source,
                                "    auto* out$0 = static_cast<$1*>(collected) + $2 * 2;\n    "
                                "const Index lead = Unsigned(first_of(at)) % $2 / $3;\n",
                                collected_.sink, dtype(), 16 / ByteWidth(dtype()),
                                collected_.alignment);
    }
    return absl::StrCat(source, writer.Write(program, 4), "  };\n");
  }

  std::string LeaveSource() const {
    const auto [channel, has_channel] = ChannelSource();
    std::string source = absl::StrCat(
        "  const auto leave = [&](const Place& at, u32 part, int held, u32 in_tile_c) {\n",
        channel);
    for (const PlaneTotals::Partials& p : totals_.partials()) {
      for (int64_t i = 0; i < p.share; ++i) {
        absl::SubstituteAndAppend(
            &source,
            "    LeaveOfCells<$6>(total$0[held][$1], $2 + (c * $3 + $1) * $4 + part, $5);\n",
            p.output, i, totals_.Source(p, "at.image"), p.channels == p.share ? 0 : p.share,
            totals_.parts(), has_channel, form_.holds_weights ? "1, 4" : "4, 8");
      }
    }
    return source + "  };\n";
  }

  DType dtype() const { return region_.outputs[collected_.sink]->dtype(); }
  const ConvEpilogue::Sink& sink() const { return epilogue_.sinks[collected_.sink]; }

  // The tile's first element along an axis of the collected output. Channels count within a group.
  std::string FirstAlong(int axis) const {
    if (axis == 0)
      return absl::Substitute("Index(at.channel / $0 * $1)", epilogue_.window[0],
                              sink().per_window[0]);
    return absl::Substitute("Index($0 * $1)", FirstIn(axis, epilogue_.window[axis]),
                            sink().per_window[axis]);
  }

  // The tile's first output along a spatial axis, counted in `unit`s, which may span two cells.
  std::string FirstIn(int axis, int64_t unit) const {
    const int64_t common = std::gcd(unit, form_.cell[axis]);
    return absl::Substitute("at.$0 / $1 * $2", std::string(1, "cdhw"[axis]), unit / common,
                            form_.cell[axis] / common);
  }

  std::string CollectedPlaceSource() const {
    if (collected_.sink < 0) return {};
    const Box sizes = epilogue_.SizesOf(sink());
    const int64_t groups = form_.layout().groups;
    return absl::Substitute(R"(  const auto first_of = [](const Place& at) {
    return ((((Index(at.image) * $0 + Index(at.group)) * $1 + $2) * $3 + $4) * $5 + $6) * $7 + $8;
  };
)",
                            groups, sizes[0] / groups, FirstAlong(0), sizes[1], FirstAlong(1),
                            sizes[2], FirstAlong(2), sizes[3], FirstAlong(3));
  }

  std::string RunAtSource() const {
    std::string source = "  const auto run_at = [&](const Place& at, u32 run) {\n";
    if (collected_.sink < 0) return source + "  };\n";
    Box sizes = epilogue_.SizesOf(sink());
    const Ints strides = RowMajorStrides(Ints(sizes.begin(), sizes.end()));
    sizes[0] /= form_.layout().groups;
    const int axis = collected_.first_run_axis;
    const int64_t share = form_.BoxOf(sink().per_window)[0];
    std::vector<NamedDigit> digits;
    std::string first = "first_of(at)";
    std::string from = absl::Substitute(
        "int($0 * 2 + Unsigned(first_of(at)) % $0 + own_c / $1 * $2 + own_c % $1 * $3",
        16 / ByteWidth(dtype()), share, collected_.box_stride, collected_.strides[0]);
    std::string exists = "true";
    for (int i = axis; i-- > 0;) {
      const std::string name = absl::StrCat("own_", std::string(1, "cdhw"[i]));
      digits.push_back({name, collected_.extents[i]});
      absl::SubstituteAndAppend(&first, " + Index($0) * $1", name, strides[i]);
      if (i > 0) absl::SubstituteAndAppend(&from, " + $0 * $1", name, collected_.strides[i]);
      if (sizes[i] % collected_.extents[i] != 0)
        absl::SubstituteAndAppend(&exists, " & ($0 + Index($1) < $2)", FirstAlong(i), name,
                                  sizes[i]);
    }
    absl::SubstituteAndAppend(&source, R"($7    const int length = min(Index{$0}, $1 - $2) * $3;
    return CollectedRun{$4, $5), $6 ? length : 0};
  };
)",
                              collected_.extents[axis], sizes[axis], FirstAlong(axis),
                              strides[axis], first, from, exists, DigitsSource("run", digits, 4));
    return source;
  }

  const Region& region_;
  const ConvEpilogue& epilogue_;
  const PersistentTiling& tiling_;
  const CellForm& form_;
  const CollectedTile& collected_;
  const Box box_;
  const PlaneTotals totals_;
};

}  // namespace

KernelCall PersistentConvKernel(const Region& region, const ConvSchedule& schedule,
                                const PersistentTiling& tiling, const PassOptions& options) {
  const PatchLayout& layout = tiling.form.layout();
  const bool tf32 = layout.dtype == DType::kF32;
  KernelCall call{.variant = absl::StrCat(tf32 ? "tf32, " : "", tiling.ToString()),
                  .extent = layout.batch,
                  .blocks = tiling.blocks,
                  .threads = static_cast<int>(tiling.threads() * tiling.workers),
                  .resident_blocks = 1,
                  .shared_bytes = static_cast<int>(tiling.shared_bytes),
                  .tf32 = tf32};
  const int packed = region.InputIndex(schedule.conv->operands[2]);
  call.guards.push_back({Guard::Kind::kAligned, kVectorBytes, packed});
  if (tiling.collected.sink >= 0)
    call.guards.push_back({Guard::Kind::kAligned, kVectorBytes,
                           static_cast<int>(region.inputs.size()) + tiling.collected.sink});

  KernelWriter writer(region, options, schedule.conv->result());
  writer.LeaveWaitToBody();
  writer.LoadFirst();
  const std::string gather = WriteGather(region, schedule, layout, tiling, writer, "while_loading");
  writer.ReturnStores();
  const EpilogueSource epilogue =
      HeldEpilogueWriter(region, schedule.problem.epilogue, tiling).Write(writer, call);
  const std::string body = absl::Substitute(
      R"(  const auto prefetch = [&](const Place& at, u32 thread) {
$3  };
  const auto gather = [&](const Place& at, u32 call, u32 thread, uint4* patch, auto while_loading) {
    constexpr u32 round = 0;
    Splitter splitter;
$0  };
$4$1  $6Convolution<Tile>::Run(in$2, extent, out$5, GeneratedCode{stage, prefetch, gather, finish, leave, run_at});
)",
      gather, epilogue.lambda, packed, PrefetchSource(region, schedule.problem, tiling),
      WriteStaging(region, schedule.problem.epilogue, call), std::max(tiling.collected.sink, 0),
      tiling.form.holds_weights ? "HeldWeights" : "Persistent");
  return writer.Finish(std::move(call), EmitterKind::kConv, body,
                       absl::Substitute("#include \"conv/$0.cuh\"\n\n",
                                        tiling.form.holds_weights ? "held_weights" : "persistent") +
                           WritePersistentTile(schedule.problem, tiling, region.IsWeight(packed)),
                       epilogue.finisher);
}

}  // namespace opf
