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

Case PartsLayer::ToCase() const {
  const auto list = [](const Ints& values) { return absl::StrJoin(values, ","); };
  const int64_t rank = std::ssize(image) - 1;
  Ints result(image.begin() + 1, image.end());
  for (int64_t& size : result)
    size =
        is_transposed ? (size - 1) * stride + taps - 2 * pad : (size + 2 * pad - taps) / stride + 1;
  return OnOwnKernels(absl::StrReplaceAll(
      R"(graph(%x: f16[IMAGE,IN]) { %w = constant() : f16[FILTERS,TAPS]
      %image = transpose(%x) order=[0,LAST,FIRST_AXES]
      %c = KIND(%image, %w) pads=[PADS] strides=[STRIDES] dilations=[ONES] : f16[BATCH,OUT,RESULT]
      %sums = transpose(%c) order=[0,LATER_AXES,1] %bias = constant() : f16[OUT]
      %z = add(%sums, %bias) %y = relu(%z) return %y })",
      {{"IMAGE", list(image)},
       {"IN]", absl::StrCat(in, "]")},
       {"OUT", absl::StrCat(out)},
       {"KIND", is_transposed ? "convtranspose" : "conv"},
       {"FILTERS", list(is_transposed ? Ints{in, out / groups} : Ints{out, in / groups})},
       {"BATCH", absl::StrCat(image[0])},
       {"RESULT", list(result)},
       {"TAPS", list(Ints(rank, taps))},
       {"LAST", absl::StrCat(rank + 1)},
       {"FIRST_AXES", list(Range(1, rank + 1))},
       {"LATER_AXES", list(Range(2, rank + 2))},
       {"PADS", list(Ints(rank, pad))},
       {"STRIDES", list(Ints(rank, stride))},
       {"ONES", list(Ints(rank, 1))}}));
}

Case NormedLayer::ToCase() const {
  const std::string second = absl::StrCat(
      "%a = gelutanh(%p) %v = constant() : T[N,K] %q = matmul(%a, %v) alpha=0.125 %y = add(%q, ",
      ending == Ending::kPostNorm ? "%normed" : "%x", ")");
  const std::string text = absl::Substitute(
      R"(graph($3 %wide = convert(%x) : f32[] %count = constant() values=[$0] : f32[]
      %sum = reducesum(%wide) axes=[1] %mean = div(%sum, %count) %centered = sub(%wide, %mean)
      %square = mul(%$1, %$1) %squares = reducesum(%square) axes=[1] %variance = div(%squares, %count)
      %epsilon = constant() values=[1e-12] : f32[] %safe = add(%variance, %epsilon) %root = sqrt(%safe)
      %unit = div(%$1, %root) %gain = constant() : f32[K] %scaled = mul(%unit, %gain)
      %shift = constant() : f32[K] %shifted = add(%scaled, %shift) %normed = convert(%shifted) : T[]
      %w = constant() : T[K,N] %bias = constant() : T[N] %p = matmul(%normed, %w, %bias) alpha=0.0625
      $2 return %y })",
      depth, centers ? "centered" : "wide", ending == Ending::kBias ? "%y = relu(%p)" : second,
      // It adds zeros, so that the norm's input is exact.
      follows_layer
          ? R"(%r: T[M,K]) { %zeros = sub(%r, %r) %none = relu(%zeros) %u = constant() : T[K,K]
          %o = matmul(%none, %u) %x = add(%o, %r))"
          : "%x: T[M,K]) {");
  Case test = OnOwnKernels(
      absl::StrReplaceAll(text, {{"T[M,K]", absl::Substitute("$0[$1,$2]", dtype, rows, depth)},
                                 {"T[K,K]", absl::Substitute("$0[$1,$1]", dtype, depth)},
                                 {"T[K,N]", absl::Substitute("$0[$1,$2]", dtype, depth, columns)},
                                 {"T[N,K]", absl::Substitute("$0[$1,$2]", dtype, columns, depth)},
                                 {"T[N]", absl::Substitute("$0[$1]", dtype, columns)},
                                 {"T[]", dtype + "[]"},
                                 {"[K]", absl::Substitute("[$0]", depth)}}),
      ending == Ending::kBias ? 1 : 2);
  test.data = Data::kShifted;
  return test;
}

Case SelfAttention(const std::string& dtype, int tokens, int head) {
  std::string text = "graph(%x: $0[2,$1,64]) {";
  for (const std::string name : {"q", "k", "v"}) {
    absl::StrAppend(&text, absl::StrReplaceAll(
                               R"( %w@ = constant() : $0[64,4*$2] %b@ = constant() : $0[4*$2]
        %p@ = matmul(%x, %w@, %b@) alpha=0.125 %r@ = reshape(%p@) : $0[2,$1,4,$2]
        %@ = transpose(%r@) order=[0,2,1,3])",
                               {{"@", name}}));
  }
  text += R"( %kt = transpose(%k) order=[0,1,3,2] %s = matmul(%q, %kt) alpha=0.125
      %l = convert(%s) : f32[] %top = reducemax(%l) axes=[3] %d = sub(%l, %top) %e = exp(%d)
      %sum = reducesum(%e) axes=[3] %p = div(%e, %sum) %w = convert(%p) : $0[] %o = matmul(%w, %v)
      %t = transpose(%o) order=[0,2,1,3] %joined = reshape(%t) : $0[2,$1,4*$2]
      %wo = constant() : $0[4*$2,64] %y = matmul(%joined, %wo) return %y })";
  return OnOwnKernels(absl::Substitute(text, dtype, tokens, head), 2);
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
    std::vector<Case> cases = {DenseBlock("f16", 5),       DenseBlock("f32", 4),
                               WindowAttention(2, 9, 16),  RelativePositions(),
                               LayerWithEmbedding(21),     RolledNorm(),
                               SelfAttention("f16", 9, 10)};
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
  // Its prologue has no arithmetic.
  cases.push_back(OnOwnKernels(R"(graph(%x: f16[4096,128]) { %wide = convert(%x) : f32[]
      %a = convert(%wide) : f16[] %w = constant() : f16[128,2048] %y = matmul(%a, %w) return %y })"));
  // Its stores check the range of fp16.
  cases.push_back(WindowLayer{.dtype = "f32", .image = {2, 60, 50}, .taps = {3, 3}}.ToCase());
  cases.back().options.precision = Precision::kFp16;
  cases.insert(cases.end(), {SelfAttention("f16", 300, 26), SelfAttention("bf16", 1100, 16),
                             WindowAttention(3, 200, 24), SelfAttention("f32", 100, 13)});
  return cases;
}

std::vector<Case> PartsCases() {
  std::vector<Case> cases;
  for (const PartsLayer& layer : std::vector<PartsLayer>{
           {.image = {9, 28, 27}, .in = 256, .out = 256, .taps = 3, .pad = 1, .groups = 4},
           {.image = {5, 27, 27}, .in = 96, .out = 192, .taps = 5, .pad = 2, .groups = 2},
           {.image = {8, 28, 30}, .in = 384, .out = 384, .taps = 3, .stride = 2, .groups = 3},
           {.image = {6, 40, 33}, .in = 256, .out = 512, .taps = 1, .groups = 2},
           {{4, 31, 16}, 256, 72, /*taps=*/2, /*stride=*/2, /*pad=*/0, 1, true},
           {{9, 17, 30}, 128, 64, /*taps=*/4, /*stride=*/2, /*pad=*/1, 1, true},
           {{32, 8, 8}, 256, 128, /*taps=*/4, /*stride=*/2, /*pad=*/1, 1, true},
           {{2, 1500}, 256, 128, /*taps=*/16, /*stride=*/8, /*pad=*/4, 1, true},
           {{2, 5, 9, 12}, 128, 64, /*taps=*/4, /*stride=*/2, /*pad=*/1, 1, true},
           {{3, 30, 41}, 192, 128, /*taps=*/3, /*stride=*/1, /*pad=*/0, 1, true}})
    cases.push_back(layer.ToCase());
  cases[1].options.takes_sizes = cases[5].options.takes_sizes = true;
  return cases;
}

Case ProjectedShortcut(int rows) {
  return OnOwnKernels(
      absl::Substitute(R"(graph(%x: f16[$0,64]) { %a = relu(%x) %u = constant() : f16[64,32]
      %p = matmul(%a, %u) %b = tanh(%p) %v = constant() : f16[32,256] %w = constant() : f16[64,256]
      %c = constant() : f16[256] %d = constant() : f16[256] %long = matmul(%b, %v, %c)
      %short = matmul(%a, %w, %d) %sum = add(%long, %short) %y = relu(%sum)
      %next = constant() : f16[256,64] %z = matmul(%y, %next) return %y, %z })",
                       rows),
      2);
}

std::vector<Case> BottleneckCases() {
  const auto tail = [](std::string_view dtype, int rows, int in, int wide, int out,
                       bool has_residual, bool is_stored) {
    return OnOwnKernels(
        absl::Substitute(R"(graph(%x: $0[$1,$2], %r: $0[$1,$3]) { %u = constant() : $0[$2,$3]
      %bias = constant() : $0[$3] %p = matmul(%x, %u, %bias) alpha=0.125 %sum = $5 %a = relu(%sum)
      %v = constant() : $0[$3,$4] %q = matmul(%a, %v) %y = relu(%q) return $6%y })",
                         dtype, rows, in, wide, out, has_residual ? "add(%r, %p)" : "neg(%p)",
                         is_stored ? "%a, " : ""),
        2);
  };
  std::vector<Case> cases = {
      tail("f16", 40001, 64, 256, 64, true, true),  tail("f16", 20000, 128, 512, 128, true, true),
      tail("bf16", 19001, 40, 168, 56, true, true), tail("f16", 30000, 128, 320, 256, false, true),
      tail("f16", 25000, 32, 64, 32, true, false),  tail("f16", 3136, 64, 256, 64, true, true),
      tail("f16", 784, 128, 512, 128, true, true),  ProjectedShortcut(30001)};
  cases[2].options.takes_sizes = true;
  return cases;
}

std::vector<Case> NormCases() {
  using enum NormedLayer::Ending;
  std::vector<Case> cases;
  for (const NormedLayer& layer : std::vector<NormedLayer>{
           {.rows = 330, .depth = 384, .columns = 776},
           {.dtype = "bf16", .rows = 1200, .depth = 328, .columns = 1536},
           {.rows = 9000, .depth = 136, .columns = 384},
           {.rows = 20, .depth = 256, .columns = 264, .centers = false},
           {.rows = 9001, .depth = 320, .columns = 960, .centers = false},
           {.rows = 300, .depth = 384, .columns = 512, .ending = kPostNorm},
           {.rows = 20001, .depth = 96, .columns = 384, .ending = kPerceptron},
           {.rows = 9000, .depth = 200, .columns = 512, .centers = false, .ending = kPerceptron},
           {.rows = 2, .depth = 256, .columns = 640},
           {.rows = 330, .depth = 768, .columns = 264, .centers = false, .follows_layer = true},
           {.rows = 1500, .depth = 416, .columns = 512, .centers = false, .follows_layer = true},
           {.dtype = "bf16",
            .rows = 601,
            .depth = 576,
            .columns = 1000,
            .centers = false,
            .follows_layer = true},
           {.rows = 300,
            .depth = 512,
            .columns = 512,
            .centers = false,
            .ending = kPostNorm,
            .follows_layer = true}})
    cases.push_back(layer.ToCase());
  cases[1].options.takes_sizes = cases[5].options.takes_sizes = true;
  return cases;
}

std::vector<Case> LongRunNormCases() {
  std::vector<Case> cases;
  for (NormedLayer layer : std::vector<NormedLayer>{
           {.rows = 7001, .depth = 384, .columns = 384},
           {.rows = 4001, .depth = 768, .columns = 200},
           {.dtype = "bf16", .rows = 4300, .depth = 512, .columns = 264, .centers = false},
           {.rows = 7001,
            .depth = 384,
            .columns = 136,
            .ending = NormedLayer::Ending::kPostNorm}}) {
    layer.follows_layer = true;
    cases.push_back(layer.ToCase());
  }
  cases[0].options.takes_sizes = true;
  return cases;
}

}  // namespace opf
