// An attention kernel is one of two hand-written main loops, given where each head lies, each row's
// span of keys, and the logits.
#include <algorithm>

#include "absl/strings/substitute.h"
#include "codegen/emitters.h"
#include "codegen/kernel_writer.h"
#include "codegen/tensor_cores.h"
#include "codegen/tilings.h"

namespace opf {
namespace {

// kernels/hopper_attention.cuh says what these mean.
struct AttentionTiling {
  bool wgmma;
  int rows, keys;
  int query_stages = 1, stages = 1, boxes = 0;
  int64_t parts = 1;

  bool is_light() const { return rows == 64; }
  int threads() const { return !wgmma ? rows * 2 : rows * 2 + (is_light() ? 32 : 128); }
};

int SharedBytes(const AttentionSchedule& attention, const AttentionTiling& tiling) {
  const auto row_bytes = [&](const HeadTensor& tensor) {
    return static_cast<int>(RoundUp(tensor.columns * ByteWidth(attention.dtype), kStepBytes));
  };
  return tiling.query_stages * tiling.rows * row_bytes(attention.queries) +
         tiling.stages * tiling.keys * (row_bytes(attention.keys) + row_bytes(attention.values)) +
         tiling.rows / 16 * tiling.boxes * kBoxBytes + (tiling.wgmma ? kBarrierBytes : 0);
}

int64_t CountTasks(const AttentionSchedule& attention, const AttentionTiling& tiling) {
  return attention.heads * CeilDiv(attention.queries.rows, tiling.rows);
}

// Such as those of a cache's newest token. Their kernel serves any number of keys.
bool HasFewQueries(const AttentionSchedule& attention) { return attention.queries.rows <= 64; }

// Too few tasks to fill the GPU each take a part of the keys, and a second kernel joins the parts.
AttentionTiling InParts(const AttentionSchedule& attention, AttentionTiling tiling, int sms) {
  constexpr int64_t kMostParts = 32;
  // The second kernel takes about as long as this many keys do.
  const int64_t least_saved = IsHalf(attention.dtype) ? 384 : 64;
  const int64_t keys = attention.keys.rows;
  const int64_t at_once = int64_t{sms} * (tiling.wgmma ? 2 : 3);
  const int64_t parts = std::clamp<int64_t>(at_once / CountTasks(attention, tiling), 1,
                                            std::min(CeilDiv(keys, tiling.keys), kMostParts));
  if (keys - keys / parts >= least_saved) tiling.parts = parts;
  return tiling;
}

// As deep as shared memory allows, or nothing.
std::optional<AttentionTiling> WithStages(const AttentionSchedule& attention,
                                          AttentionTiling tiling) {
  const int room = tiling.is_light() ? kLightSharedBytes : kHopperSharedBytes;
  for (const auto& [query_stages, stages, boxes] :
       {std::array{2, 3, 2}, {2, 2, 2}, {2, 2, 1}, {1, 2, 2}, {1, 2, 1}}) {
    tiling.query_stages = query_stages;
    tiling.stages = stages;
    tiling.boxes = boxes;
    if (SharedBytes(attention, tiling) <= room) return tiling;
  }
  return std::nullopt;
}

double PredictCycles(const AttentionSchedule& attention, const AttentionTiling& tiling, int sms) {
  constexpr double kTaskCycles = 900;
  const auto size = static_cast<double>(RoundUp(attention.keys.columns, 16) +
                                        RoundUp(attention.values.columns, 64));
  // For one group and one key: on tensor cores, and for its softmax.
  const double products = size / 32;
  const double softmax = 4 + 160.0 / tiling.keys;
  const double loads = 2 * size / 33;
  const int64_t waves = CeilDiv(CountTasks(attention, tiling), sms);
  const double groups =
      tiling.is_light() ? std::min<double>(static_cast<double>(waves), 2) : tiling.rows / 64.0;
  const double key = std::max({products + softmax, groups * (std::max(products, softmax) + 1),
                               loads * (tiling.is_light() ? groups : 1)});
  const double task =
      kTaskCycles + key * static_cast<double>(RoundUp(attention.keys.rows, tiling.keys));
  return task * static_cast<double>(waves) / (tiling.is_light() ? groups : 1) +
         (tiling.is_light() ? 0 : kHeavyStartCycles);
}

std::vector<AttentionTiling> HopperAttentionTilings(const AttentionSchedule& attention, int sms) {
  // A thread has the sums of its values, its scores, and its weights.
  const auto registers = [&](int keys) {
    return RoundUp(attention.values.columns, 64) / 2 + keys / 2 + keys / 4;
  };
  std::vector<AttentionTiling> tilings;
  for (const int rows : {64, 128, 192}) {
    if (rows > 64 && !tilings.empty() && HasFewQueries(attention)) break;
    for (const int keys : {128, 64}) {
      auto staged = WithStages(attention, {true, rows, keys});
      if (!staged || registers(keys) > (rows == 128 ? 176 : 128)) continue;
      // TMA would only delay the stores of a block's one task.
      if (staged->is_light() && CountTasks(attention, *staged) <= 2 * int64_t{sms})
        staged->boxes = 0;
      tilings.push_back(HasFewQueries(attention) ? InParts(attention, *staged, sms) : *staged);
      // Narrow tiles waste less at the ends of short spans.
      if (rows > 64 || HasFewQueries(attention)) break;
    }
  }
  std::ranges::stable_sort(tilings, {}, [&](const AttentionTiling& tiling) {
    return PredictCycles(attention, tiling, sms);
  });
  const double hopeless = 1.5 * PredictCycles(attention, tilings[0], sms);
  std::erase_if(tilings, [&](const AttentionTiling& tiling) {
    return PredictCycles(attention, tiling, sms) > hopeless;
  });
  return tilings;
}

std::vector<AttentionTiling> PortableAttentionTilings(const AttentionSchedule& attention, int sms) {
  const int64_t row_bytes =
      std::max(attention.keys.columns, attention.values.columns) * ByteWidth(attention.dtype);
  const int keys = row_bytes <= 256 && IsHalf(attention.dtype) ? 64 : row_bytes <= 512 ? 32 : 16;
  std::vector<AttentionTiling> tilings = {InParts(attention, {false, 64, keys}, sms)};
  if (HasFewQueries(attention)) return tilings;
  if (tilings[0].parts > 1) tilings.push_back({false, 32, keys});
  if (tilings[0].parts == 1 && row_bytes <= 256) tilings.push_back({false, 128, keys});
  return tilings;
}

class AttentionWriter {
 public:
  AttentionWriter(const Region& region, const AttentionSchedule& attention,
                  const AttentionTiling& tiling, const PassOptions& options)
      : region_(region),
        attention_(attention),
        tiling_(tiling),
        options_(options),
        sms_(options.device.multiprocessors),
        parts_(tiling.parts),
        may_split_(parts_ > 1 ||
                   (HasFewQueries(attention) && attention.heads <= 3 * int64_t{sms_})),
        is_split_(options.Splits(attention.dtype)),
        writer_(region, options, attention.scores) {}

  KernelCall Write() && {
    const bool tf32 = attention_.dtype == DType::kF32 && !is_split_;
    const int64_t tasks = CountTasks(attention_, tiling_) * parts_;
    KernelCall call{
        .variant =
            absl::StrCat(is_split_ ? "fp32 as 3 x tf32, " : "", tf32 ? "tf32, " : "", Variant()),
        .extent = attention_.heads,
        .blocks =
            tiling_.wgmma ? std::min<int64_t>(tasks, tiling_.is_light() ? 2 * sms_ : sms_) : tasks,
        .threads = tiling_.threads(),
        .resident_blocks = tiling_.wgmma ? (tiling_.is_light() ? 2 : 1) : 0,
        .shared_bytes = SharedBytes(attention_, tiling_),
        .is_one_light_wave = tiling_.wgmma && tiling_.is_light() && tasks <= sms_,
        .tf32 = tf32,
        .splits_fp32 = is_split_};
    for (const HeadTensor* tensor : tensors()) {
      call.guards.push_back({Guard::Kind::kAligned, kTileAlignment, tensor->argument});
      if (tiling_.wgmma) call.tensor_maps.push_back(MapOf(*tensor));
    }
    const std::string start = ProblemSource();
    std::string finisher;
    if (may_split_) {
      const int64_t rows = attention_.heads * attention_.queries.rows;
      const int64_t width = attention_.values.columns;
      call.scratch_bytes = rows * parts_ * (width + 4) * ByteWidth(DType::kF32);
      if (parts_ > 1)
        call.finisher_blocks = CeilDiv(rows * width / 2, KernelCall::kFinisherThreads);
      finisher = absl::Substitute(
          "  const Index extent = wide_extent;\n"
          "$0  JoinParts<Tile>(problem, blockIdx.x * $1 + threadIdx.x, out0, locate);\n",
          start, KernelCall::kFinisherThreads);
    }
    if (tiling_.wgmma) writer_.LeaveWaitToBody();
    const std::string body = start + FunctionsSource() + RunSource();
    return writer_.Finish(std::move(call), "attention", body, TileSource(), finisher);
  }

 private:
  std::array<const HeadTensor*, 4> tensors() const {
    return {&attention_.queries, &attention_.keys, &attention_.values, &attention_.result};
  }
  const Type& TypeOf(const HeadTensor& tensor) const {
    return (&tensor == &attention_.result ? region_.outputs[0] : region_.inputs[tensor.argument])
        ->type;
  }
  int64_t PitchOf(const HeadTensor& tensor) const {
    return tensor.Pitch(attention_.heads, TypeOf(tensor).dtype).value();
  }

  std::string Variant() const {
    return absl::StrCat(tiling_.wgmma ? "wgmma, " : "mma.sync, ", tiling_.rows, " queries by ",
                        tiling_.keys, " keys",
                        parts_ > 1 ? absl::StrCat(", in ", parts_, " parts") : "",
                        attention_.span[0] != nullptr ? ", masked tiles skipped" : "");
  }

  TensorMap MapOf(const HeadTensor& tensor) const {
    const Type& type = TypeOf(tensor);
    const int key_rows = &tensor == &attention_.result ? 16 : tiling_.keys;
    return {.argument = tensor.argument,
            .dtype = type.dtype,
            .matrices = type.bytes() / kTileAlignment,
            .rows = tensor.rows,
            .columns = tensor.columns,
            .matrix_stride = kTileAlignment / ByteWidth(type.dtype),
            .pitch = PitchOf(tensor),
            .box_rows = &tensor == &attention_.queries ? tiling_.rows : key_rows};
  }

  std::string ProblemSource() {
    const int64_t head_bytes = attention_.keys.rows * ByteWidth(attention_.dtype) *
                               (attention_.keys.columns + attention_.values.columns);
    std::string source = "  const AttentionProblem problem = {int(extent)";
    const int64_t at_once = std::clamp<int64_t>(kMostCachedBytes / head_bytes, 1,
                                                INT32_MAX / 2 / (attention_.queries.rows * parts_));
    for (const int64_t size : {attention_.queries.rows, attention_.keys.rows, parts_, at_once})
      absl::StrAppend(&source, ", int(", SizeText(size), ")");
    for (const HeadTensor* tensor : tensors())
      absl::StrAppend(&source, ", int(", SizeText(PitchOf(*tensor)), ")");
    if (may_split_) source += ", reinterpret_cast<f32*>(scratch)";
    return absl::Substitute("$0};\n  const auto locate = [&](Index head, auto give) {\n$1  };\n",
                            source, writer_.Write(ScalarizeStarts(attention_), 4));
  }

  std::string FunctionsSource() {
    return absl::Substitute(
        R"(  const auto span_of = [&](Index head, Index row, auto give) {
$0  };
  const auto logits = [&](f32 first, f32 second, Index head, Index row, Index first_key,
                          Index second_key, auto give) {
    const Index pair = Unsigned(first_key) / 2;
$1  };
)",
        writer_.Write(ScalarizeSpan(region_, attention_), 4),
        attention_.logits == nullptr ? "" : writer_.Write(ScalarizeLogits(region_, attention_), 4));
  }

  std::string RunSource() const {
    if (tiling_.wgmma) {
      return "  HopperAttention<Tile>::Run(problem, {map0, map1, map2, map3}, out0, locate, "
             "span_of, "
             "logits);\n";
    }
    return absl::Substitute(
        "  PortableAttention<Tile>::Run(problem, {in$0, in$1, in$2, out0}, locate, span_of, "
        "logits);\n",
        attention_.queries.argument, attention_.keys.argument, attention_.values.argument);
  }

  std::string TileSource() const {
    constexpr std::array kZeroes = {"None", "BlindRows", "NaNRows"};
    const DType dtype = attention_.dtype;
    std::string source = absl::Substitute(
        R"(#include "$0_attention.cuh"

struct Tile {
  using Operand = $1;
  using Result = $2;
  static constexpr Operands kOperands = Operands::k$3;
  static constexpr Zeroes kZeroes = Zeroes::k$4;
  static constexpr f32 kScale = $5;
  static constexpr int kDepth = $6, kWidth = $7, kRows = $8, kKeys = $9;
)",
        tiling_.wgmma ? "hopper" : "portable", dtype, TypeOf(attention_.result).dtype,
        is_split_ ? "Split" : OperandsName(dtype), kZeroes[static_cast<int>(attention_.zeroes)],
        absl::StrFormat("%#.9gf", attention_.scale), attention_.keys.columns,
        attention_.values.columns, tiling_.rows, tiling_.keys);
    absl::SubstituteAndAppend(&source, R"(  static constexpr int kSharedBytes = $0;
  static constexpr bool kMaySplit = $1, kPlainnessVaries = $2, kIsNarrow = $3;
)",
                              SharedBytes(attention_, tiling_), may_split_,
                              attention_.span[2] != nullptr,
                              dtype == DType::kF16 && options_.precision != Precision::kFp16);
    if (!tiling_.wgmma) return source + "};\n";
    absl::SubstituteAndAppend(
        &source, R"(  static constexpr int kStages = $0, kQueryStages = $1, kBoxes = $2;
  static constexpr bool kIsLight = $3;
$4$5};
)",
        tiling_.stages, tiling_.query_stages, tiling_.boxes, tiling_.is_light(),
        WgmmaSource(dtype, tiling_.keys),
        RegisterWgmmaSource(dtype, static_cast<int>(RoundUp(attention_.values.columns, 64))));
    return source;
  }

  const Region& region_;
  const AttentionSchedule& attention_;
  const AttentionTiling& tiling_;
  const PassOptions& options_;
  int sms_;
  int64_t parts_;
  bool may_split_, is_split_;
  KernelWriter writer_;
};

}  // namespace

std::vector<KernelCall> EmitAttention(const Region& region, const Schedule& schedule,
                                      const PassOptions& options) {
  const auto& attention = std::get<AttentionSchedule>(schedule.form);
  // TMA counts a head's start in 31 bits.
  const auto is_in_reach = [](const Value* value) {
    return value->type.bytes() / kTileAlignment <= INT32_MAX;
  };
  const bool wgmma = options.uses_wgmma() && IsHalf(attention.dtype) &&
                     std::ranges::all_of(region.inputs, is_in_reach) &&
                     is_in_reach(region.outputs[0]);
  std::vector<KernelCall> candidates;
  for (const AttentionTiling& tiling : (wgmma ? HopperAttentionTilings : PortableAttentionTilings)(
           attention, options.device.multiprocessors)) {
    candidates.push_back(AttentionWriter(region, attention, tiling, options).Write());
    if (!options.tunes) break;
  }
  return candidates;
}

}  // namespace opf
