#include "harness/quantized_cases.h"

#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"

namespace opf {
namespace {

Case QuantizedCase(std::string_view text, const std::string& dtype, int rows, int k, int columns,
                   Data data) {
  const bool is_unsigned = dtype == "u8";
  return {absl::StrReplaceAll(text, {{"T[", dtype + "["},
                                     {"ROWS", absl::StrCat(rows)},
                                     {"DEPTH", absl::StrCat(k)},
                                     {"BLOCKS", absl::StrCat(k / 32)},
                                     {"WIDTH", absl::StrCat(columns)},
                                     {"LOWEST", is_unsigned ? "0" : "-128"},
                                     {"HIGHEST", is_unsigned ? "255" : "127"}}),
          data,
          {.matmul_backend = MatMulBackend::kGenerated}};
}

// Defines %w.
constexpr std::string_view kPackedWeights = R"(
    %bytes = constant() : u8[WIDTH,DEPTH] %mask = constant() values=[15] : u8[]
    %codes = bitwiseand(%bytes, %mask) %wide = cast(%codes) : f32[]
    %points = constant() : u8[WIDTH,BLOCKS,1] %low = bitwiseand(%points, %mask)
    %spread = expand(%low) : u8[WIDTH,BLOCKS,32] %flat = reshape(%spread) : u8[WIDTH,DEPTH]
    %zeros = cast(%flat) : f32[] %steps = sub(%wide, %zeros)
    %units = constant() : T[WIDTH,BLOCKS,1] %each = expand(%units) : T[WIDTH,BLOCKS,32]
    %all = reshape(%each) : T[WIDTH,DEPTH] %scales = cast(%all) : f32[]
    %real = mul(%steps, %scales) %w = convert(%real) : T[] )";

// The first head is rotated, and the others are not.
Case PackedRotary(int rows, int k) {
  const std::string text =
      absl::StrCat("graph(%x: T[ROWS,DEPTH], %sin: T[ROWS,64]) {", kPackedWeights, R"(
      %p = matmul(%x, %w) transpose_b
      %q = slice(%p) starts=[0,0] steps=[1,1] : T[ROWS,64]
      %v = slice(%p) starts=[0,64] steps=[1,1] : T[ROWS,1088]
      %a = slice(%q) starts=[0,0] steps=[1,1] : T[ROWS,32]
      %b = slice(%q) starts=[0,32] steps=[1,1] : T[ROWS,32] %n = neg(%b)
      %t = concat(%n, %a) axis=1 %s = mul(%t, %sin) %y = add(%q, %s) return %y, %v })");
  return QuantizedCase(text, "f16", rows, k, 1152, Data::kRandom);
}

// Defines %bytes from %real.
constexpr std::string_view kQuantizer = R"(
    %lowest = constant() values=[LOWEST] : f32[] %highest = constant() values=[HIGHEST] : f32[]
    %whole = round(%real) %above = max(%whole, %lowest) %within = min(%above, %highest)
    %bytes = cast(%within) : T[] )";

Case ByteSums(const std::string& dtype, int rows, int k, int columns) {
  return QuantizedCase(R"(graph(%x: T[ROWS,DEPTH]) { %w = constant() : i8[WIDTH,DEPTH]
      %y = matmul(%x, %w) transpose_b : i32[] return %y })",
                       dtype, rows, k, columns, Data::kWhole);
}

// No result is near the offset, which a thread beyond the result would make of its empty sums.
Case RangeOfLayer(int rows, int k, int columns) {
  return QuantizedCase(R"(graph(%x: T[ROWS,DEPTH]) { %w = constant() : i8[WIDTH,DEPTH]
      %one = constant() values=[1] : i8[] %odd = bitwiseor(%x, %one) %a = abs(%odd)
      %other = bitwiseor(%w, %one) %b = abs(%other) %p = matmul(%a, %b) transpose_b : i32[]
      %sums = cast(%p) : f32[] %offset = constant() values=[3] : f32[] %y = add(%sums, %offset)
      %range = extremes(%y) return %y, %range })",
                       "i8", rows, k, columns, Data::kWhole);
}

// From bytes to bytes, with a signed residual.
Case ByteLayer(const std::string& dtype, int rows, int k, int columns) {
  const std::string text = absl::StrCat(R"(graph(%x: T[ROWS,DEPTH], %r: i8[ROWS,WIDTH]) {
      %w = constant() : i8[WIDTH,DEPTH] %p = matmul(%x, %w) transpose_b : i32[]
      %sums = cast(%p) : f32[] %scale = constant() values=[0.03125] : f32[]
      %scaled = mul(%sums, %scale) %residual = cast(%r) : f32[] %both = add(%scaled, %residual)
      %real = relu(%both))",
                                        kQuantizer, "return %bytes }");
  return QuantizedCase(text, dtype, rows, k, columns, Data::kWhole);
}

// Small integers, which fp8 holds and whose sums it keeps.
Case E4m3Layer(int rows, int k, int columns) {
  return QuantizedCase(R"(graph(%x: f32[ROWS,DEPTH], %w: f32[WIDTH,DEPTH]) {
      %a = toe4m3(%x) %b = toe4m3(%w) %p = matmul(%a, %b) transpose_b e4m3 : f32[]
      %y = toe4m3(%p) return %y })",
                       "u8", rows, k, columns, Data::kWhole);
}

Case QuantizeEdges(const std::string& dtype) {
  const std::string text = absl::StrCat("graph(%real: f32[ROWS]) {", kQuantizer,
                                        "%y = cast(%bytes) : f32[] return %bytes, %y }");
  return QuantizedCase(text, dtype, kSpecialElements, 0, 0, Data::kSpecial);
}

Case EveryE4m3() {
  return {"graph(%x: f32[65536]) { %code = toe4m3(%x) %y = frome4m3(%code) return %y }",
          Data::kEvery};
}

}  // namespace

Case PackedLayer(const std::string& dtype, int rows, int k, int columns) {
  const std::string text =
      absl::StrCat("graph(%x: T[ROWS,DEPTH]) {", kPackedWeights,
                   "%p = matmul(%x, %w) transpose_b %y = relu(%p) return %y }");
  return QuantizedCase(text, dtype, rows, k, columns, Data::kRandom);
}

std::vector<Case> QuantizedCases(bool large) {
  if (large) {
    return {ByteSums("i8", 1000, 1040, 520),    ByteLayer("i8", 9000, 128, 256),
            ByteLayer("u8", 3001, 400, 384),    ByteLayer("i8", 1500, 2048, 200),
            E4m3Layer(2100, 400, 1024),         PackedLayer("f16", 16, 2080, 4200),
            PackedLayer("f16", 70, 1024, 8192), PackedRotary(33, 512),
            RangeOfLayer(1001, 144, 1500)};
  }
  return {ByteSums("i8", 70, 48, 24),
          ByteSums("u8", 9, 200, 13),
          ByteLayer("i8", 33, 64, 128),
          ByteLayer("u8", 5, 16, 40),
          PackedLayer("f16", 9, 288, 250),
          PackedLayer("bf16", 9, 288, 250),
          PackedRotary(6, 64),
          RangeOfLayer(70, 48, 44),
          QuantizeEdges("i8"),
          QuantizeEdges("u8"),
          EveryE4m3()};
}

}  // namespace opf
