#include "harness/matvec_cases.h"

#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"
#include "harness/attention_cases.h"
#include "harness/quantized_cases.h"

namespace opf {
namespace {

Case MatVecCase(std::string_view text, const std::string& dtype, int rows, int k, int columns) {
  return {absl::StrReplaceAll(text, {{"T[", dtype + "["},
                                     {"ROWS", absl::StrCat(rows)},
                                     {"DEPTH", absl::StrCat(k)},
                                     {"WIDTH", absl::StrCat(columns)},
                                     {"HALF", absl::StrCat(columns / 2)}}),
          Data::kRandom,
          {.matmul_backend = MatMulBackend::kGenerated}};
}

constexpr std::string_view kLinear = R"(graph(%x: T[ROWS,DEPTH]) { %w = constant() : T[DEPTH,WIDTH]
    %b = constant() : T[WIDTH] %p = matmul(%x, %w, %b) alpha=0.5 %y = relu(%p) return %y })";
constexpr std::string_view kTransposed = R"(graph(%x: T[DEPTH,ROWS]) {
    %w = constant() : T[WIDTH,DEPTH] %p = matmul(%x, %w) transpose_a transpose_b
    %y = transpose(%p) order=[1,0] %z = neg(%p) return %y, %z })";
constexpr std::string_view kPooled = R"(graph(%x: T[ROWS,DEPTH]) { %w = constant() : T[DEPTH,WIDTH]
    %top = reducemax(%x) axes=[1] %d = sub(%x, %top) %e = exp(%d) %p = matmul(%e, %w)
    %r = reshape(%p) : T[ROWS,HALF,2] %y = reducemax(%r) axes=[2] return %y })";
constexpr std::string_view kSoftmaxBehind = R"(graph(%x: T[ROWS,DEPTH]) {
    %w = constant() : T[DEPTH,WIDTH] %p = matmul(%x, %w) %t = tanh(%p) %e = exp(%t)
    %sum = reducesum(%e) axes=[1] %y = div(%e, %sum) return %y })";

}  // namespace

Case GatedLayer(const std::string& dtype, int rows, int width, int hidden) {
  return MatVecCase(R"(graph(%x: T[ROWS,DEPTH]) {
      %gain = constant() : T[DEPTH] %wide = convert(%x) : f32[] %squares = mul(%wide, %wide)
      %sum = reducesum(%squares) axes=[1] %root = sqrt(%sum) %unit = div(%wide, %root)
      %narrow = convert(%unit) : T[] %n = mul(%narrow, %gain)
      %gate = constant() : T[DEPTH,WIDTH] %up = constant() : T[DEPTH,WIDTH]
      %g = matmul(%n, %gate) %u = matmul(%n, %up) %s = sigmoid(%g) %h = mul(%s, %u)
      %down = constant() : T[WIDTH,DEPTH] %p = matmul(%h, %down) %y = add(%p, %x) return %y })",
                    dtype, rows, width, hidden);
}

Case CachedLayer(const std::string& dtype, int rows, int k, int length, int shift) {
  const std::string text = absl::StrReplaceAll(
      R"(graph(%x: T[ROWS,DEPTH], %keys: T[ROWS,2,LENGTH,16], %values: T[ROWS,2,LENGTH,16],
          %any: i64[]) {
      %five = constant() values=[5] : i64[] %shift = constant() values=[SHIFT] : i64[]
      %small = mod(%any, %five) %at = add(%small, %shift)
      %all = iota() : i64[LENGTH] %found = equal(%all, %at) %is_new = reshape(%found) : bool[LENGTH,1]
      %qw = constant() : T[DEPTH,64] %kw = constant() : T[DEPTH,32] %vw = constant() : T[DEPTH,32]
      %q = matmul(%x, %qw) %kp = matmul(%x, %kw) %vp = matmul(%x, %vw)
      %kh = reshape(%kp) : T[ROWS,2,1,16] %v = reshape(%vp) : T[ROWS,2,1,16]
      %low = slice(%kh) starts=[0,0,0,0] steps=[1,1,1,1] : T[ROWS,2,1,8]
      %high = slice(%kh) starts=[0,0,0,8] steps=[1,1,1,1] : T[ROWS,2,1,8] %minus = neg(%high)
      %turned = concat(%minus, %low) axis=3 %k = add(%kh, %turned)
      %new_keys = where(%is_new, %k, %keys) %new_values = where(%is_new, %v, %values)
      %qh = reshape(%q) : T[ROWS,2,2,16] %s = matmul(%qh, %new_keys) alpha=0.001 transpose_b
      %top = reducemax(%s) axes=[3] %d = sub(%s, %top) %e = exp(%d) %sum = reducesum(%e) axes=[3]
      %p = div(%e, %sum) %y = matmul(%p, %new_values) return %y, %new_keys, %new_values })",
      {{"LENGTH", absl::StrCat(length)}, {"SHIFT", absl::StrCat(shift)}});
  return MatVecCase(text, dtype, rows, k, 0);
}

Case AppendingLayer() {
  return {R"(graph(%x: f16[1,72], %past: f16[9,2,24]) { %w = constant() : f16[72,88]
      %p = matmul(%x, %w) %y = tanh(%p) %k = slice(%y) starts=[0,40] steps=[1,1] : f16[1,24]
      %v = slice(%y) starts=[0,64] steps=[1,1] : f16[1,24] %n = neg(%v) %both = concat(%k, %n) axis=0
      %row = reshape(%both) : f16[1,2,24] %present = concat(%past, %row) axis=0
      return %y, %present })",
          Data::kRandom,
          {}};
}

std::vector<Case> MatVecCases(bool large) {
  // All the columns of its second kernel go into caches.
  Case only_cached = CachedLayer("f16", 1, 40, 9);
  absl::StrReplaceAll({{"return %y", "return %q"}}, &only_cached.graph);
  if (large) {
    return {GatedLayer("f16", 1, 576, 1536),           GatedLayer("bf16", 3, 576, 1536),
            GatedLayer("f16", 1, 2048, 8192),          GatedLayer("f32", 1, 1024, 2816),
            MatVecCase(kLinear, "f16", 1, 32768, 131), MatVecCase(kLinear, "f16", 4, 4104, 250),
            MatVecCase(kLinear, "f32", 1, 768, 5003),  PackedLayer("f16", 1, 4096, 2304),
            PackedLayer("f32", 2, 1056, 500),          CachedLayer("f16", 1, 576, 2049),
            CachedLayer("f32", 3, 1024, 513, 508)};
  }
  return {GatedLayer("f16", 1, 72, 40),
          GatedLayer("f32", 2, 132, 36),
          MatVecCase(kLinear, "f16", 1, 40, 13),
          MatVecCase(kLinear, "bf16", 4, 584, 9),
          MatVecCase(kLinear, "f32", 1, 1100, 8),
          MatVecCase(kTransposed, "f16", 3, 48, 10),
          MatVecCase(kPooled, "f32", 2, 300, 14),
          MatVecCase(kSoftmaxBehind, "f32", 1, 64, 40),
          RotaryMatMuls("f16", 1, 64, false),
          RotaryMatMuls("f32", 2, 24, false),
          RotaryMatMuls("bf16", 1, 32, true),
          PackedLayer("f16", 1, 576, 130),
          PackedLayer("f32", 3, 288, 250),
          AppendingLayer(),
          CachedLayer("f16", 1, 40, 9),
          CachedLayer("f32", 3, 36, 300, 295),
          CachedLayer("bf16", 2, 40, 5, 5),
          CachedLayer("f16", 1, 40, 9, -5),
          only_cached,
          MatVecCase(kLinear, "f16", 1, 16, 72),
          MatVecCase(kPooled, "f32", 2, 20, 96),
          GatedLayer("f16", 4, 24, 32)};
}

}  // namespace opf
