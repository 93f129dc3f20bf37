#include "harness/concat_cases.h"

#include "absl/strings/substitute.h"

namespace opf {
namespace {

Case WithOwnKernels(std::string graph) {
  return {std::move(graph), Data::kRandom, {.matmul_backend = MatMulBackend::kGenerated}};
}

// The middle axis, so that a row of a part is several of its matmul's. One part is `other`.
Case JoinedSequences(const std::string& dtype, std::string_view other) {
  return WithOwnKernels(absl::Substitute(R"(graph(%x: $0[3,20,32], %first: $0[3,2,48]) {
      %w = constant() : $0[32,48] %stored = constant() : $0[3,2,48] %computed = exp(%first)
      %p = matmul(%x, %w) %y = concat(%$1, %p) axis=1 return %y })",
                                         dtype, other));
}

}  // namespace

Case JoinedLayers(const std::string& dtype, int rows, int first_width, int second_width) {
  return WithOwnKernels(absl::Substitute(
      R"(graph(%x: $0[$1,32], %z: $0[$1,48], %residual: $0[$1,$2]) {
      %u = constant() : $0[32,$2] %v = constant() : $0[48,$3] %w = constant() : $0[$2+$3,24]
      %p = matmul(%x, %u) %a = add(%p, %residual) %q = matmul(%z, %v) %b = relu(%q)
      %c = concat(%a, %b) axis=1 %y = matmul(%c, %w) return %y, %c })",
      dtype, rows, first_width, second_width));
}

Case InceptionBlock(const std::string& dtype, int side, int channels) {
  return WithOwnKernels(absl::Substitute(
      R"(graph(%x: $0[2,$1,$1,32]) { %image = transpose(%x) order=[0,3,1,2]
      %u = constant() : $0[$2,32,1,1] %v = constant() : $0[$2,32,3,3]
      %p = conv(%image, %u) pads=[0,0] strides=[1,1] dilations=[1,1] : $0[2,$2,$1,$1] %a = relu(%p)
      %q = conv(%image, %v) pads=[1,1] strides=[1,1] dilations=[1,1] : $0[2,$2,$1,$1] %b = relu(%q)
      %c = concat(%a, %b) axis=1 %w = constant() : $0[16,2*$2,1,1]
      %r = conv(%c, %w) pads=[0,0] strides=[1,1] dilations=[1,1] : $0[2,16,$1,$1]
      %y = transpose(%r) order=[0,2,3,1]
      %zero = constant() values=[0] : $0[]
      %padded = pad(%c, %zero) before=[0,0,1,1] : $0[2,2*$2,$1+2,$1+2]
      %windows = window(%padded) axes=[2,3] steps=[1,1] dilations=[1,1] : $0[2,2*$2,$1,$1,3,3]
      %top = reducemax(%windows) axes=[4,5] %pooled = reshape(%top) : $0[2,2*$2,$1,$1]
      %t = constant() : $0[8,2*$2,1,1]
      %s = conv(%pooled, %t) pads=[0,0] strides=[1,1] dilations=[1,1] : $0[2,8,$1,$1]
      %z = transpose(%s) order=[0,2,3,1] return %y, %z })",
      dtype, side, channels));
}

Case DenseLayer(int side, int channels) {
  return WithOwnKernels(absl::Substitute(
      R"(graph(%x: f16[8,$0,$0,$1], %more: f16[8,$0,$0,32]) {
      %a = transpose(%x) order=[0,3,1,2] %b = transpose(%more) order=[0,3,1,2]
      %c = concat(%a, %b) axis=1 %wide = convert(%c) : f32[]
      %gain = constant() : f32[$1+32,1,1] %shift = constant() : f32[$1+32,1,1]
      %scaled = mul(%wide, %gain) %normed = add(%scaled, %shift) %narrow = convert(%normed) : f16[]
      %r = relu(%narrow) %w = constant() : f16[128,$1+32,1,1]
      %p = conv(%r, %w) pads=[0,0] strides=[1,1] dilations=[1,1] : f16[8,128,$0,$0]
      %y = transpose(%p) order=[0,2,3,1] return %y })",
      side, channels));
}

std::vector<Case> PlacedConcats(bool large) {
  std::vector<Case> cases;
  if (large) {
    cases = {JoinedLayers("f16", 9001, 256, 72),    JoinedLayers("f16", 300, 64, 32),
             JoinedLayers("bf16", 20000, 128, 128), JoinedLayers("f32", 5000, 96, 36),
             InceptionBlock("f16", 56, 64),         InceptionBlock("f16", 35, 128),
             InceptionBlock("f32", 28, 48),         DenseLayer(56, 96)};
  } else {
    cases = {JoinedLayers("f16", 70, 32, 40),
             JoinedLayers("f32", 33, 16, 20),
             JoinedLayers("f16", 2, 32, 40),
             InceptionBlock("f16", 7, 32),
             InceptionBlock("f32", 5, 16),
             JoinedSequences("f16", "first"),
             JoinedSequences("f32", "stored"),
             JoinedSequences("f16", "computed"),
             DenseLayer(3, 32)};
  }
  for (const size_t i : {0, 4}) {
    Case copy = cases[i];
    copy.options.takes_sizes = true;
    cases.push_back(std::move(copy));
  }
  return cases;
}

}  // namespace opf
