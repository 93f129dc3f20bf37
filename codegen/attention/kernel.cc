#include "codegen/attention/kernel.h"

#include <algorithm>

#include "absl/strings/substitute.h"
#include "codegen/attention/tilings.h"
#include "codegen/matmul/tensor_cores.h"
#include "codegen/scalar/kernel_writer.h"

namespace opf {
namespace {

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
        may_split_(parts_ > 1 || (HasFewQueries(attention) && !tiling.uses_vectors() &&
                                  attention.heads <= 3 * int64_t{sms_})),
        is_split_(options.Splits(attention.dtype) && !tiling.uses_vectors()),
        writer_(region, options, attention.scores) {}

  KernelCall Write() && {
    const bool tf32 = attention_.dtype == DType::kF32 && !is_split_ && !tiling_.uses_vectors();
    const int64_t tasks = CountTasks(attention_, tiling_) * parts_;
    KernelCall call{
        .variant =
            absl::StrCat(is_split_ ? "fp32 as 3 x tf32, " : "", tf32 ? "tf32, " : "", Variant()),
        .extent = attention_.heads,
        .blocks = tiling_.wgmma()
                      ? std::min(tasks, TasksAtOnce(tiling_, options_.device)) * tiling_.strips
                      : tasks * tiling_.cluster,
        .threads = tiling_.threads(),
        .cluster = tiling_.splits_depth ? 2 : tiling_.cluster,
        .resident_blocks = tiling_.wgmma() ? (tiling_.is_light() ? 2 : 1) : 0,
        .shared_bytes = SharedBytes(attention_, tiling_, is_split_),
        .is_one_light_wave = tiling_.is_light() && tasks <= sms_,
        .is_reversible = !tiling_.uses_vectors(),
        .tf32 = tf32,
        .splits_fp32 = is_split_};
    for (const HeadTensor* tensor : tensors()) {
      call.guards.push_back({Guard::Kind::kAligned, kTileAlignment, tensor->argument});
      if (tiling_.uses_tma()) call.tensor_maps.push_back(MapOf(*tensor));
    }
    for (const Bias& bias : std::span(attention_.biases).first(tiling_.biases)) {
      call.guards.push_back({Guard::Kind::kAligned, kTileAlignment, bias.argument});
      TensorMap& map = call.tensor_maps.emplace_back(call.tensor_maps[0]);
      map.argument = bias.argument;
      map.matrices = region_.inputs[bias.argument]->type.bytes() / kTileAlignment;
      map.columns = attention_.keys.rows;
      map.pitch = bias.pitch;
      map.box_bytes = TensorMap().box_bytes;
    }
    const std::string start = ProblemSource();
    std::string finisher;
    if (may_split_) {
      const int64_t rows = attention_.heads * attention_.queries.rows;
      const int64_t width = attention_.values.columns;
      call.scratch_bytes = rows * parts_ * (width + 8) * ByteWidth(DType::kF32);
      if (parts_ > 1)
        call.finisher_blocks = CeilDiv(rows * width / 4, KernelCall::kFinisherThreads);
      finisher = absl::Substitute(
          "  const Index extent = wide_extent;\n"
          "$0  JoinParts<Tile>(problem, blockIdx.x * $1 + threadIdx.x, out0, locate);\n",
          start, KernelCall::kFinisherThreads);
    }
    if (tiling_.wgmma() || tiling_.uses_vectors()) writer_.LeaveWaitToBody();
    const std::string body = start + FunctionsSource() + RunSource();
    return writer_.Finish(std::move(call), EmitterKind::kAttention, body, TileSource(), finisher);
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
    if (tiling_.uses_vectors())
      return absl::Substitute("no tensor cores, $0 blocks for $1 queries", tiling_.cluster,
                              tiling_.rows);
    return absl::StrCat(
        tiling_.wgmma() ? "wgmma, " : "mma.sync, ", tiling_.rows, " queries by ", tiling_.keys,
        " keys", parts_ > 1 ? absl::StrCat(", in ", parts_, " parts") : "",
        tiling_.shares > 1 ? absl::StrCat(", in turns of ", tiling_.shares, " groups") : "",
        tiling_.strips > 1 ? absl::StrCat(", in ", tiling_.strips, " strips") : "",
        tiling_.splits_depth ? ", half the depth each" : "",
        tiling_.awaits_sum ? ", sums awaited" : "", tiling_.takes_turns ? ", ping-pong" : "",
        tiling_.biases > 0 ? ", bias by TMA" : "",
        attention_.key_range[3] != nullptr ? ", masked tiles skipped" : "");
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
            .box_rows = &tensor == &attention_.queries ? tiling_.rows : key_rows,
            .box_bytes =
                &tensor == &attention_.result ? TensorMap().box_bytes : PanelBytes(attention_)};
  }

  std::string FilledKeysSource() {
    const std::string capacity = writer_.sizes().Size(attention_.keys.rows);
    return absl::Substitute(", FilledKeys($0, [&](auto give) {\n$1  })", capacity,
                            writer_.Write(ScalarizeFilledKeys(region_, attention_), 4));
  }

  // In groups of even size, since a small one would have too few tasks to even out their lengths.
  int64_t HeadsAtOnce() const {
    const int64_t head_bytes = attention_.keys.rows * ByteWidth(attention_.dtype) *
                               (attention_.keys.columns + attention_.values.columns);
    const int64_t cached =
        std::max<int64_t>(options_.device.architecture().cached_bytes / head_bytes, 1);
    const int64_t groups = (attention_.heads + cached / 2) / cached;
    // With one group, the source serves other batches too.
    return std::min(groups > 1 ? CeilDiv(attention_.heads, groups) : 2 * cached,
                    INT32_MAX / 2 / (attention_.queries.rows * parts_));
  }

  std::string ProblemSource() {
    const auto size = [&](int64_t number) {
      return absl::StrCat(", int(", writer_.sizes().Size(number), ")");
    };
    std::string source = "  const AttentionProblem problem = {int(extent)";
    source += size(attention_.queries.rows);
    source += attention_.filled_keys == nullptr ? size(attention_.keys.rows) : FilledKeysSource();
    for (const int64_t number : {parts_, HeadsAtOnce()}) source += size(number);
    for (const HeadTensor* tensor : tensors())
      absl::StrAppend(
          &source, ", int(",
          writer_.sizes().Stride(PitchOf(*tensor), absl::StrCat("pitch", tensor->argument)), ")");
    source += ", is_backward";
    if (may_split_) source += ", reinterpret_cast<f32*>(scratch)";
    return absl::Substitute("$0};\n  const auto locate = [&](Index head, auto give) {\n$1  };\n",
                            source,
                            writer_.Write(ScalarizeStarts(region_, attention_, tiling_.biases), 4));
  }

  std::string FunctionsSource() {
    const std::string range = writer_.Write(ScalarizeKeyRange(region_, attention_), 4);
    return absl::Substitute(
        R"(  const auto range_of = [&](Index head, Index row, auto give) {
$0  };
  const auto logits = [&](f32 first, f32 second, Index head, Index row, Index first_key,
                          Index second_key, auto give$2) {
    const Index pair = Unsigned(first_key) / 2;
$1  };
)",
        range,
        attention_.logits == nullptr
            ? "    give(first * Tile::kScale, second * Tile::kScale);\n"
            : writer_.Write(ScalarizeLogits(region_, attention_, tiling_.biases), 4),
        tiling_.biases > 0 ? ", const f32* staged" : "");
  }

  std::string RunSource() const {
    if (tiling_.uses_tma()) {
      constexpr std::array kBiases = {"", "&map4", "&map4, &map5"};
      return absl::Substitute(
          "  HopperAttention<Tile>::Run(problem, {map0, map1, map2, map3, {$0}}, out0, locate,\n"
          "                             range_of, logits);\n",
          kBiases[tiling_.biases]);
    }
    return absl::Substitute(
        "  $0Attention<Tile>::Run(problem, {in$1, in$2, in$3, out0}, locate, range_of, logits);\n",
        tiling_.wgmma()          ? "Tf32"
        : tiling_.uses_vectors() ? "Vector"
                                 : "Portable",
        attention_.queries.argument, attention_.keys.argument, attention_.values.argument);
  }

  std::string TileSource() const {
    constexpr std::array kZeroes = {"None", "BlindRows", "NaNRows"};
    constexpr std::array kHeaders = {"portable", "hopper", "tf32", "vectors"};
    const DType dtype = attention_.dtype;
    std::string source = absl::Substitute(
        R"(#include "attention/$0.cuh"

struct Tile {
  using Operand = $1;
  using Result = $2;
  static constexpr Operands kOperands = Operands::k$3;
  static constexpr Zeroes kZeroes = Zeroes::k$4;
  static constexpr f32 kScale = $5;
  static constexpr int kDepth = $6, kWidth = $7, kRows = $8, kKeys = $9;
)",
        kHeaders[static_cast<int>(tiling_.loop)], dtype, TypeOf(attention_.result).dtype,
        is_split_ ? "Split" : OperandsName(dtype), kZeroes[static_cast<int>(attention_.zeroes)],
        absl::StrFormat("%#.9gf", attention_.scale), attention_.keys.columns,
        attention_.values.columns, tiling_.rows, tiling_.keys);
    absl::SubstituteAndAppend(&source, R"(  static constexpr int kSharedBytes = $0, kBiases = $4;
  static constexpr bool kMaySplit = $1, kHasMasks = $2, kIsNarrow = $3, kComparesPositions = $5;
)",
                              SharedBytes(attention_, tiling_, is_split_), may_split_,
                              attention_.key_range[0] != nullptr,
                              dtype == DType::kF16 && options_.precision != Precision::kFp16,
                              tiling_.biases, ComparesPositions());
    if (tiling_.uses_vectors()) {
      absl::SubstituteAndAppend(&source, "  static constexpr int kThreads = $0, kCluster = $1;\n",
                                tiling_.threads(), tiling_.cluster);
    }
    if (!tiling_.wgmma()) return source + "};\n";
    if (!tiling_.uses_tma()) return source + Tf32Source() + "};\n";
    const int own_width = OwnWidth(attention_, tiling_);
    absl::SubstituteAndAppend(
        &source, "  static constexpr int kStrips = $0, kOwnDepth = $1, kOwnWidth = $2;\n",
        tiling_.strips, OwnDepth(attention_, tiling_), own_width);
    absl::SubstituteAndAppend(
        &source,
        R"(  static constexpr int kStages = $0, kQueryStages = $1, kBoxes = $2, kPanelBytes = $6;
  static constexpr int kShares = $7;
  static constexpr bool kIsLight = $3, kAwaitsSum = $8, kTakesTurns = $9;
$4$5};
)",
        tiling_.stages, tiling_.query_stages, tiling_.boxes, tiling_.is_light(),
        WgmmaSource(dtype, tiling_.keys),
        RegisterWgmmaSource(dtype, static_cast<int>(RoundUp(own_width, PanelBytes(attention_) / 2)),
                            DepthOfB::kDownColumns),
        PanelBytes(attention_), tiling_.shares, tiling_.awaits_sum, tiling_.takes_turns);
    return source;
  }

  bool ComparesPositions() const {
    return attention_.key_range[0] != nullptr && tiling_.biases == 0 &&
           std::ranges::count(region_.inputs, DType::kI64, &Value::dtype) > 0;
  }

  std::string Tf32Source() const {
    const int columns = CeilDiv(attention_.values.columns, 32) % 2 == 0 ? 64 : 32;
    return absl::Substitute(
        "  static constexpr int kStages = $0, kValueColumns = $1;\n$2$3", tiling_.stages, columns,
        RegisterWgmmaSource(DType::kF32, tiling_.keys),
        columns == tiling_.keys ? "" : RegisterWgmmaSource(DType::kF32, columns));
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

std::vector<KernelCall> EmitAttention(const Region& region, const AttentionSchedule& attention,
                                      const PassOptions& options) {
  std::vector<KernelCall> candidates;
  for (const AttentionTiling& tiling : ChooseAttentionTilings(region, attention, options)) {
    candidates.push_back(AttentionWriter(region, attention, tiling, options).Write());
    if (!options.tunes) break;
  }
  return candidates;
}

}  // namespace opf
