#include "harness/image_cases.h"

#include "absl/strings/str_join.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/substitute.h"
#include "harness/operand_cases.h"

namespace opf {
namespace {

std::string WithCommas(const Ints& values) { return absl::StrJoin(values, ","); }

Case OnGeneratedKernels(std::string graph, double condition) {
  return {
      std::move(graph), Data::kRandom, {.matmul_backend = MatMulBackend::kGenerated}, condition};
}

// Defines %normed and %variance from the fp32 value %wide.
std::string NormText(const Ints& axes, int64_t count) {
  return absl::Substitute(
      R"(%count = constant() values=[$1] : f32[] %sum = reducesum(%wide) axes=[$0]
      %mean = div(%sum, %count) %centered = sub(%wide, %mean) %square = mul(%centered, %centered)
      %squares = reducesum(%square) axes=[$0] %variance = div(%squares, %count)
      %epsilon = constant() values=[1e-5] : f32[] %safe = add(%variance, %epsilon)
      %root = sqrt(%safe) %normed = div(%centered, %root) )",
      WithCommas(axes), count);
}

}  // namespace

Case ExpandedLayer::ToCase() const {
  const int64_t rank = std::ssize(image) - 1;
  const int64_t halo = (taps - 1) * dilation;
  Ints result(image.begin() + 1, image.end());
  for (int64_t& size : result) size = (size - (is_padded ? 0 : halo) - 1) / stride + 1;
  const std::string expansion = absl::StrCat(R"(%w = constant() : T[OUT,IN,ONES]
      %p = conv(%image, %w) pads=[ZEROS] strides=[ONES] dilations=[ONES] : T[BATCH,OUT,PIXELS]
      %b = constant() : T[OUT,ONES] %q = add(%p, %b) %s = sigmoid(%q) %a = mul(%s, )",
                                             has_extras ? "%m)" : "%q)");
  constexpr std::string_view kProjection = R"(%g = relu(%d) %v = constant() : T[END,OUT,ONES]
      %e = conv(%g, %v) pads=[ZEROS] strides=[ONES] dilations=[ONES] : T[BATCH,END,RESULT])";
  const std::string text = absl::Substitute(
      R"(graph(%x: T[IMAGE,IN], %m: T[BATCH,1,PIXELS], %r: T[BATCH,RESULT,END],
      %k: T[OUT,1,TAPS]) { %$4 = transpose(%x) order=[0,LAST,FIRST_AXES] $0 %f = $3
      %d = conv(%a, %f) pads=[PADS] strides=[STRIDES] dilations=[DILATIONS] : T[BATCH,OUT,RESULT] $5
      %last = transpose(%$6) order=[0,LATER_AXES,1] %c = constant() : T[END] %z = add(%last, $1)
      %y = relu(%z) return %y$2 })",
      in > 0 ? expansion : "", has_extras ? "%r" : "%c", has_extras ? ", %z" : "",
      has_extras ? "neg(%k)" : "constant() : T[OUT,1,TAPS]", in > 0 ? "image" : "a",
      projected > 0 ? kProjection : "", projected > 0 ? "e" : "d");
  return OnGeneratedKernels(
      absl::StrReplaceAll(text, {{"T[", dtype + "["},
                                 {"IMAGE", WithCommas(image)},
                                 {"IN", absl::StrCat(in > 0 ? in : channels)},
                                 {"END", absl::StrCat(projected > 0 ? projected : channels)},
                                 {"OUT", absl::StrCat(channels)},
                                 {"BATCH", absl::StrCat(image[0])},
                                 {"PIXELS", WithCommas({image.begin() + 1, image.end()})},
                                 {"RESULT", WithCommas(result)},
                                 {"TAPS", WithCommas(Ints(rank, taps))},
                                 {"ONES", WithCommas(Ints(rank, 1))},
                                 {"ZEROS", WithCommas(Ints(rank, 0))},
                                 {"LAST", absl::StrCat(rank + 1)},
                                 {"FIRST_AXES", WithCommas(Range(1, rank + 1))},
                                 {"LATER_AXES", WithCommas(Range(2, rank + 2))},
                                 {"PADS", WithCommas(Ints(rank, is_padded ? halo / 2 : 0))},
                                 {"STRIDES", WithCommas(Ints(rank, stride))},
                                 {"DILATIONS", WithCommas(Ints(rank, dilation))}}),
      2);
}

Case NormedGroups(const std::string& dtype, int side, int channels, int groups) {
  const int length = channels / groups * side * side;
  return OnGeneratedKernels(
      absl::Substitute(
          R"(graph(%x: $0[2,$1,$1,64]) { %image = transpose(%x) order=[0,3,1,2]
      %w = constant() : $0[$2,64,1,1]
      %p = conv(%image, %w) pads=[0,0] strides=[1,1] dilations=[1,1] : $0[2,$2,$1,$1]
      %groups = reshape(%p) : $0[2,$3,$4] %wide = convert(%groups) : f32[] $5
      %gain = constant() : f32[$3,1] %scaled = mul(%normed, %gain) %narrow = convert(%scaled) : $0[]
      %back = reshape(%narrow) : $0[2,$2,$1,$1] %a = relu(%back) %v = constant() : $0[64,$2,1,1]
      %q = conv(%a, %v) pads=[0,0] strides=[1,1] dilations=[1,1] : $0[2,64,$1,$1]
      %y = transpose(%q) order=[0,2,3,1] return %y })",
          dtype, side, channels, groups, length, NormText({2}, length)),
      2);
}

Case NormOver(const Ints& sizes, const Ints& axes) {
  int64_t count = 1;
  for (const int64_t axis : axes) count *= sizes[axis];
  // The mean is far from zero, and differs from chunk to chunk.
  return {absl::Substitute(
              R"(graph(%x: f32[$0]) { %i = iota() : i64[$0] %f = cast(%i) : f32[$0]
      %step = constant() values=[$1] : f32[] %ramp = mul(%f, %step) %wide = add(%x, %ramp) $2
      return %normed, %variance })",
              WithCommas(sizes), 32.0 / static_cast<double>(Product(sizes)), NormText(axes, count)),
          Data::kRandom,
          {},
          8};
}

Case MixedTokens() {
  return OnGeneratedKernels(
      absl::StrCat(R"(graph(%x: f16[3,3,32,40]) { %w = constant() : f16[128,3,4,4]
      %c = conv(%x, %w) pads=[0,0] strides=[4,4] dilations=[1,1] : f16[3,128,8,10]
      %flat = reshape(%c) : f16[3,128,80] %tokens = transpose(%flat) order=[0,2,1]
      %swapped = transpose(%tokens) order=[0,2,1] %a = relu(%swapped) %u = constant() : f16[80,80]
      %mixed = matmul(%a, %u) alpha=0.125 %back = transpose(%mixed) order=[0,2,1]
      %both = add(%tokens, %back) %wide = convert(%both) : f32[] )",
                   NormText({2}, 128),
                   "%narrow = convert(%normed) : f16[] %y = transpose(%narrow) order=[0,2,1] "
                   "return %y }"),
      2);
}

Case CrossStageBlock(int side, int half, int stride_of_last) {
  const int last = (side - 1) / stride_of_last + 1;
  return OnGeneratedKernels(
      absl::Substitute(
          R"(graph(%x: f16[3,$0,$0,64]) { %image = transpose(%x) order=[0,3,1,2]
      %w = constant() : f16[$2,64,1,1]
      %p = conv(%image, %w) pads=[0,0] strides=[1,1] dilations=[1,1] : f16[3,$2,$0,$0] %a = tanh(%p)
      %low = slice(%a) starts=[0,0,0,0] steps=[1,1,1,1] : f16[3,$1,$0,$0]
      %high = slice(%a) starts=[0,$1,0,0] steps=[1,1,1,1] : f16[3,$1,$0,$0]
      %f = constant() : f16[$1,$1,3,3]
      %q = conv(%high, %f) pads=[1,1] strides=[1,1] dilations=[1,1] : f16[3,$1,$0,$0]
      %b = add(%q, %high) %all = concat(%low, %high, %b) axis=1 %v = constant() : f16[64,$3,1,1]
      %r = conv(%all, %v) pads=[0,0] strides=[1,1] dilations=[1,1] : f16[3,64,$0,$0]
      %y = transpose(%r) order=[0,2,3,1] %g = constant() : f16[128,$1,3,3]
      %s = conv(%high, %g) pads=[1,1] strides=[$4,$4] dilations=[1,1] : f16[3,128,$5,$5]
      %z = transpose(%s) order=[0,2,3,1] return %y, %z })",
          side, half, 2 * half, 3 * half, stride_of_last, last),
      2);
}

std::vector<Case> DepthwiseCases() {
  std::vector<Case> cases;
  for (const ExpandedLayer& layer : std::vector<ExpandedLayer>{
           {.image = {5, 57, 61}, .in = 16, .channels = 64, .stride = 2},
           {.image = {6, 30, 45}, .in = 24, .channels = 72},
           {.dtype = "bf16", .image = {9, 28, 27}, .in = 40, .channels = 120, .taps = 5},
           {.image = {1, 14, 14}, .in = 80, .channels = 184},
           {.image = {7, 13, 15}, .in = 112, .channels = 230, .taps = 5, .stride = 2},
           {.image = {1, 7, 7}, .in = 256, .channels = 960, .taps = 5},
           {.image = {3, 33, 32}, .in = 32, .channels = 96, .dilation = 2, .has_extras = true},
           {.image = {4, 40, 23}, .in = 48, .channels = 58, .taps = 4, .is_padded = false},
           {.image = {3, 1001}, .in = 64, .channels = 128, .taps = 15}})
    cases.push_back(layer.ToCase());
  cases[1].options.takes_sizes = cases[4].options.takes_sizes = true;
  return cases;
}

std::vector<Case> ProjectedDepthwiseCases(bool large) {
  const std::vector<ExpandedLayer> small = {
      {.image = {1, 5, 9}, .in = 16, .channels = 24, .projected = 20},
      {.image = {2, 7, 6},
       .in = 0,
       .channels = 16,
       .stride = 2,
       .has_extras = true,
       .projected = 8}};
  const std::vector<ExpandedLayer> tiled = {
      {.image = {5, 57, 61}, .in = 16, .channels = 64, .stride = 2, .projected = 24},
      {.image = {6, 30, 45}, .in = 24, .channels = 72, .has_extras = true, .projected = 24},
      {.dtype = "bf16",
       .image = {9, 28, 27},
       .in = 40,
       .channels = 120,
       .taps = 5,
       .projected = 44},
      {.image = {30, 14, 14}, .in = 80, .channels = 184, .projected = 80},
      {.image = {3, 111, 90}, .in = 0, .channels = 16, .projected = 16},
      {.image = {4, 40, 23},
       .in = 0,
       .channels = 136,
       .dilation = 2,
       .is_padded = false,
       .projected = 132},
      {.image = {3, 1001}, .in = 0, .channels = 64, .taps = 15, .projected = 64}};
  std::vector<Case> cases;
  for (const ExpandedLayer& layer : large ? tiled : small) cases.push_back(layer.ToCase());
  cases[1].options.takes_sizes = true;
  return cases;
}

std::vector<Case> ChunkedNormCases() {
  return {NormOver({2, 2048, 16}, {1}),        NormOver({2, 1031, 24}, {1}),
          NormOver({2, 140000}, {1}),          NormOver({1, 131101}, {1}),
          NormOver({2, 1024, 16, 10}, {1, 3}), NormOver({3, 701, 32, 4}, {1, 3}),
          NormOver({1, 49, 512, 12}, {1, 3})};
}

std::vector<Case> LayoutCases() {
  std::vector<Case> cases = {NormedGroups("f16", 24, 320, 32), NormedGroups("f16", 9, 512, 32),
                             NormedGroups("f32", 47, 64, 1),   MixedTokens(),
                             CrossStageBlock(37, 64, 2),       CrossStageBlock(40, 40, 1)};
  for (WindowLayer patches : std::vector<WindowLayer>{
           {.image = {3, 32, 40}, .in = 32, .out = 32, .taps = {4, 4}, .stride = 4},
           {.image = {2, 15, 14}, .in = 96, .out = 192, .taps = {2, 2}, .stride = 2},
           {.image = {2, 600}, .in = 32, .out = 128, .taps = {2}, .stride = 2}}) {
    patches.is_padded = false;
    cases.push_back(patches.ToCase());
  }
  return cases;
}

}  // namespace opf
