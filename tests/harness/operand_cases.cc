#include "harness/operand_cases.h"

#include <cmath>

#include "absl/strings/str_join.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/substitute.h"

namespace opf {
namespace {

Case OnOwnKernels(std::string graph, double condition = 1) {
  return {
      std::move(graph), Data::kRandom, {.matmul_backend = MatMulBackend::kGenerated}, condition};
}

}  // namespace

Case WindowLayer::ToCase() const {
  const auto list = [](const Ints& values) { return absl::StrJoin(values, ","); };
  const int64_t rank = std::ssize(taps);
  Ints pads;
  Ints result;
  for (int64_t axis = 0; axis < rank; ++axis) {
    const int64_t halo = (taps[axis] - 1) * dilation;
    pads.push_back(is_padded ? halo / 2 : 0);
    result.push_back((image[axis + 1] + (is_padded ? halo : 0) - halo - 1) / stride + 1);
  }
  return OnOwnKernels(absl::StrReplaceAll(
      R"(graph(%x: T[IMAGE,IN], %r: T[BATCH,RESULT,OUT]) { %w = constant() : T[OUT,IN,TAPS]
      %image = transpose(%x) order=[0,LAST,FIRST_AXES]
      %c = conv(%image, %w) pads=[PADS] strides=[STRIDES] dilations=[DILATIONS] : T[BATCH,OUT,RESULT]
      %sums = transpose(%c) order=[0,LATER_AXES,1] ENDING })",
      {{"T[", dtype + "["},
       {"IMAGE", list(image)},
       {"IN", absl::StrCat(in)},
       {"OUT", absl::StrCat(out)},
       {"BATCH", absl::StrCat(image[0])},
       {"RESULT", list(result)},
       {"TAPS", list(taps)},
       {"LAST", absl::StrCat(rank + 1)},
       {"FIRST_AXES", list(Range(1, rank + 1))},
       {"LATER_AXES", list(Range(2, rank + 2))},
       {"PADS", list(pads)},
       {"STRIDES", list(Ints(rank, stride))},
       {"DILATIONS", list(Ints(rank, dilation))},
       {"ENDING", absl::StrCat(has_residual ? "%z = add(%sums, %r)" : "%z = neg(%sums)",
                               " %y = relu(%z) return %y", returns_sums ? ", %z" : "")}}));
}

Case NormalizedLayer(const std::string& dtype, int rows, int depth, int columns) {
  return OnOwnKernels(absl::Substitute(R"(graph(%x: $0[$1,$2]) { %wide = convert(%x) : f32[]
      %gain = constant() : f32[$2] %shift = constant() : f32[$2] %scaled = mul(%wide, %gain)
      %normed = add(%scaled, %shift) %narrow = convert(%normed) : $0[] %a = relu(%narrow)
      %w = constant() : $0[$2,$3] %y = matmul(%a, %w) return %y })",
                                       dtype, rows, depth, columns));
}

Case ScaledImages(int pixels, int depth, int columns) {
  return OnOwnKernels(absl::Substitute(
      R"(graph(%x: f16[5,$0,$1], %scale: f16[5,1,$1], %r: f16[5,$0,$2]) { %a = mul(%scale, %x)
      %w = constant() : f16[$1,$2] %p = matmul(%a, %w) %y = add(%p, %r) return %y })",
      pixels, depth, columns));
}

Case Perceptron(const std::string& dtype, int rows, int in, int hidden, int out) {
  return OnOwnKernels(
      absl::Substitute(R"(graph(%x: $0[$1,$2]) { %u = constant() : $0[$2,$3]
      %bias = constant() : $0[$3] %v = constant() : $0[$3,$4] %p = matmul(%x, %u, %bias) alpha=0.125
      %a = gelutanh(%p) %q = matmul(%a, %v) %y = $5 return %y })",
                       dtype, rows, in, hidden, out, in == out ? "add(%q, %x)" : "relu(%q)"),
      2);
}

Case LayerWithEmbedding(int rows) {
  return OnOwnKernels(absl::Substitute(R"(graph(%x: f16[$0,48], %ids: i64[$0]) {
      %w = constant() : f16[48,72] %table = constant() : f16[10,72] %p = matmul(%x, %w)
      %rows = take(%table, %ids) %y = add(%p, %rows) return %y })",
                                       rows));
}

Case RolledNorm() {
  return {R"(graph(%x: f32[2,7,40]) { %sum = reducesum(%x) axes=[2] %n = sub(%x, %sum)
      %end = slice(%n) starts=[0,3,0] steps=[1,1,1] : f32[2,4,40]
      %start = slice(%n) starts=[0,0,0] steps=[1,1,1] : f32[2,3,40]
      %y = concat(%end, %start) axis=1
      %middle = slice(%x) starts=[0,2,0] steps=[1,1,1] : f32[2,4,40]
      %first = slice(%x) starts=[0,0,0] steps=[1,1,1] : f32[2,3,40]
      %no_roll = concat(%middle, %first) axis=1 return %y, %no_roll })"};
}

Case HeadsByTables(const std::string& dtype, int rows) {
  return OnOwnKernels(absl::Substitute(R"(graph(%x: $0[3,$1,4,40]) {
      %heads = transpose(%x) order=[0,2,1,3] %a = reshape(%heads) : $0[12,$1,40]
      %tables = constant() : $0[1,4,72,40] %all = expand(%tables) : $0[3,4,72,40]
      %b = reshape(%all) : $0[12,72,40] %y = matmul(%a, %b) transpose_b return %y })",
                                       dtype, rows));
}

Case DenseBlock(const std::string& dtype, int side) {
  std::string text = R"(graph(%x: T[2,SIDE,SIDE,32]) { %image = transpose(%x) order=[0,3,1,2]
      %small = constant() values=[0.03125] : T[] %p0 = tanh(%image) )";
  std::string parts = "%p0";
  for (int layer = 1; layer <= 4; ++layer) {
    absl::SubstituteAndAppend(
        &text, R"(%c$0 = concat($1) axis=1 %w$0 = constant() : T[32,32*$0,$2,$2]
        %gain$0 = constant() : T[32*$0,1,1] %n$0 = mul(%c$0, %gain$0)
        %s$0 = conv(%$3$0, %w$0) pads=[$4,$4] strides=[1,1] dilations=[1,1] : T[2,32,SIDE,SIDE]
        %m$0 = mul(%s$0, %small) %p$0 = tanh(%m$0) )",
        layer, parts, layer % 2 == 0 ? 3 : 1, layer % 2 == 0 ? "c" : "n", 1 - layer % 2);
    absl::StrAppend(&parts, ", %p", layer);
  }
  absl::SubstituteAndAppend(&text,
                            R"(%all = concat($0) axis=1 %last = transpose(%all) order=[0,2,3,1]
      %y = neg(%last) return %y })",
                            parts);
  return OnOwnKernels(
      absl::StrReplaceAll(text, {{"T[", dtype + "["}, {"SIDE", absl::StrCat(side)}}), 3);
}

Case WindowAttention(int windows, int keys, int depth) {
  return {absl::Substitute(R"(graph(%q: f16[$0,3,$1,$2], %k: f16[$0,3,$1,$2], %v: f16[$0,3,$1,$2]) {
      %table = constant() : f16[$1,$1,3] %of_heads = transpose(%table) order=[2,0,1]
      %of_windows = constant() : f16[$0,1,$1,$1] %kt = transpose(%k) order=[0,1,3,2]
      %s = matmul(%q, %kt) alpha=0.125 %biased = add(%s, %of_heads) %both = add(%biased, %of_windows)
      %l = convert(%both) : f32[] %top = reducemax(%l) axes=[3] %d = sub(%l, %top) %e = exp(%d)
      %sum = reducesum(%e) axes=[3] %p = div(%e, %sum) %w = convert(%p) : f16[]
      %y = matmul(%w, %v) return %y })",
                           windows, keys, depth)};
}

Case RelativePositions() {
  constexpr int kSide = 64;
  Ints distances;
  for (int i = 0; i < kSide * kSide; ++i) distances.push_back(i / kSide - i % kSide);
  return {absl::Substitute(R"(graph(%x: f16[3,$0,128], %z: f16[3,$0,128]) {
      %table = constant() values=[$1] : i64[$0,$0] %rows = iota() : i64[$0,1]
      %a = take(%x, %rows, %table) axis=1 %b = take(%z, %rows, %table) axis=1
      %turned = transpose(%b) order=[0,2,1] %y = add(%a, %turned) return %y })",
                           kSide, absl::StrJoin(distances, ","))};
}

std::vector<Case> OperandCases(bool large) {
  if (!large) {
    std::vector<Case> cases = {DenseBlock("f16", 5),      DenseBlock("f32", 4),
                               WindowAttention(2, 9, 16), RelativePositions(),
                               LayerWithEmbedding(21),    RolledNorm()};
    for (Case& test : cases) test.options.mma_sync = true;
    return cases;
  }
  std::vector<Case> cases = {NormalizedLayer("f16", 30001, 96, 128),
                             NormalizedLayer("bf16", 9000, 328, 72),
                             NormalizedLayer("f16", 1500, 1024, 128),
                             ScaledImages(3000, 144, 40),
                             ScaledImages(197, 672, 112),
                             HeadsByTables("f16", 700),
                             HeadsByTables("bf16", 9),
                             DenseBlock("f16", 75),
                             DenseBlock("f32", 37),
                             WindowAttention(200, 49, 32),
                             WindowAttention(4, 144, 64),
                             WindowAttention(2, 300, 128)};
  for (const WindowLayer& layer : std::vector<WindowLayer>{
           {.image = {17, 56, 56}, .taps = {3, 3}},
           {.image = {3, 131, 150}, .in = 96, .out = 32, .taps = {3, 3}, .has_residual = true},
           {.image = {40, 14, 14}, .in = 200, .out = 264, .taps = {3, 3}},
           {.dtype = "bf16",
            .image = {2, 45, 37},
            .in = 40,
            .out = 24,
            .taps = {2, 5},
            .dilation = 2},
           {.image = {1, 7, 9}, .in = 32, .out = 16, .taps = {3, 1}, .is_padded = false},
           {.image = {2, 40001},
            .in = 32,
            .out = 32,
            .taps = {11},
            .dilation = 5,
            .has_residual = true,
            .returns_sums = true},
           {.image = {1, 3000}, .in = 128, .out = 128, .taps = {7}, .returns_sums = true},
           {.image = {2, 5, 28, 30}, .out = 72, .taps = {3, 3, 3}},
           {.image = {3, 6, 21, 20}, .out = 128, .taps = {3, 3, 3}, .stride = 2},
           {.image = {2, 2, 7, 7}, .in = 256, .out = 256, .taps = {3, 3, 3}}})
    cases.push_back(layer.ToCase());
  for (const size_t i : {0, 3, 5, 7, 9, 13, 17, 19}) {
    Case copy = cases[i];
    copy.options.takes_sizes = true;
    cases.push_back(std::move(copy));
  }
  cases.insert(
      cases.end(),
      {Perceptron("f16", 40001, 96, 384, 96), Perceptron("bf16", 20000, 200, 328, 256),
       Perceptron("f16", 30000, 24, 72, 40), Perceptron("f16", 700, 128, 512, 128),
       LayerWithEmbedding(5001),
       WindowLayer{.image = {1, 14, 14}, .in = 256, .out = 256, .taps = {3, 3}}.ToCase(),
       WindowLayer{
           .image = {1, 14, 13}, .in = 448, .taps = {3, 3}, .stride = 2, .has_residual = true}
           .ToCase()});
  // Few tiles with a long K are split within clusters.
  for (const char* dtype : {"f16", "f32"}) cases.push_back(NormalizedLayer(dtype, 190, 1240, 200));
  // Its stores check the range of fp16.
  cases.push_back(WindowLayer{.dtype = "f32", .image = {2, 60, 50}, .taps = {3, 3}}.ToCase());
  cases.back().options.precision = Precision::kFp16;
  return cases;
}

}  // namespace opf
