#include "harness/kernel_cases.h"

#include <gtest/gtest.h>

#include <cmath>

#include <random>

#include "absl/strings/substitute.h"
#include "harness/attention_cases.h"
#include "harness/concat_cases.h"
#include "harness/conv_cases.h"
#include "harness/image_cases.h"
#include "harness/matvec_cases.h"
#include "harness/operand_cases.h"
#include "harness/quantized_cases.h"
#include "harness/random_graph.h"
#include "ir/graph/text.h"
#include "support/error.h"

namespace opf {
namespace {

using absl::Substitute;
using Cases = std::vector<Case>;
using enum DType;

constexpr std::array kAllTypes = {kF32, kF16, kBF16, kF64, kI8,  kI16, kI32,
                                  kI64, kU8,  kU16,  kU32, kU64, kBool};

// `body` ends by defining %y, unless it has its own return.
Case Of(std::string_view inputs, std::string_view body, Data data = Data::kRandom) {
  const bool returns = body.find("return") != std::string_view::npos;
  return {Substitute("graph($0) { $1 $2 }", inputs, body, returns ? "" : "return %y"), data};
}

Case With(Case test, const PassOptions& options) {
  test.options = options;
  return test;
}

bool TypeChecks(const Case& test) {
  try {
    ParseGraph(test.graph);
    return true;
  } catch (const Error& error) {
    if (error.code() != ErrorCode::kUnsupported) throw;
    return false;
  }
}

Cases ElementwiseOps() {
  constexpr std::array kOperands = {"", "%a", "%a, %b", "%c, %a, %b"};
  Cases cases;
  for (const OpInfo& info : AllOps()) {
    if (!IsElementwise(info.op) || info.op == Op::kCast || info.op == Op::kConvert) continue;
    for (const DType dtype : kAllTypes) {
      Case test = Of(Substitute("%a: $0[$1], %b: $0[$1], %c: bool[$1]", dtype, kSpecialElements),
                     Substitute("%y = $0($1)", info.name, kOperands[info.arity]), Data::kSpecial);
      // At -7.25 it is the exponential of -39, a rounded number.
      if (info.op == Op::kGeluTanh && dtype == kF32) test.condition = 4;
      if (TypeChecks(test)) cases.push_back(test);
    }
  }
  return cases;
}

// The forms that are faster than the math library's, over their whole range.
Cases FastFunctions() {
  Cases cases;
  for (const char* op :
       {"exp", "log", "sigmoid", "tanh", "tanhsoftplus", "gelutanh", "erf", "reciprocal"}) {
    for (const DType dtype : {kF16, kBF16})
      cases.push_back(
          Of(Substitute("%x: $0[65536]", dtype), Substitute("%y = $0(%x)", op), Data::kEvery));
  }
  for (const char* op : {"sigmoid", "tanhsoftplus"})
    cases.push_back(Of("%x: f32[65536]", Substitute("%y = $0(%x)", op), Data::kEvery));
  cases.push_back(Of("%x: f16[65536]",
                     "%e = erf(%x) %one = constant() values=[1] : f16[] %y = add(%e, %one)",
                     Data::kEvery));
  constexpr std::string_view kGelu = R"(%k = constant() values=[0.7071] : $0[]
      %one = constant() values=[1] : $0[] %half = constant() values=[0.5] : $0[]
      %s = mul(%x, %k) %e = erf(%s) %g = add(%e, %one) %p = mul(%x, %g) %y = mul(%p, %half))";
  constexpr std::string_view kHardSwish = R"(%k = constant() values=[0.1666] : $0[]
      %one = constant() values=[1] : $0[] %half = constant() values=[0.5] : $0[]
      %s = mul(%x, %k) %a = add(%s, %half) %r = relu(%a) %g = min(%r, %one) %y = mul(%x, %g))";
  for (const std::string_view gate : {kGelu, kHardSwish})
    cases.push_back(Of("%x: f16[65536]", Substitute(gate, kF16), Data::kEvery));
  return cases;
}

Cases Casts() {
  Cases cases;
  for (const DType from : kAllTypes) {
    for (const DType to : kAllTypes) {
      if (from == to) continue;
      Case& test = cases.emplace_back(
          Of(Substitute("%x: $0[37]", from), Substitute("%y = cast(%x) : $0[37]", to)));
      test.data = Data::kSpecial;
      test.condition = 0;
    }
  }
  return cases;
}

Case Chain(std::string_view dtype, std::string_view a, std::string_view b, std::string_view c) {
  return Of(Substitute("%a: $0[$1], %b: $0[$2], %c: $0[$3]", dtype, a, b, c),
            "%p = mul(%a, %b) %s = add(%p, %c) %y = tanh(%s)");
}

Cases Loops() {
  Cases cases = {
      Chain("f32", "", "", ""),
      Chain("f32", "37,64", "64", "37,1"),
      Chain("f32", "37,61", "61", "37,1"),
      Chain("f16", "5,7,72", "7,1", "5,1,72"),
      Chain("bf16", "3,6,10,14", "6,1,1", ""),
      Chain("f64", "33,1", "1,35", "1"),
      Chain("f16", "2,1,3,1,4,1,5", "2,1,3,1,6,1", "5"),
      Of("%x: f32[700]", "%a = exp(%x) %b = neg(%a) %c = less(%a, %x) return %a, %b, %c"),
      Of("%x: f32[700]", "%a = exp(%x) %r = reshape(%a) : f32[7,100] return %a, %a, %r, %x"),
      Of("%x: f32[9]", "%c = constant() : f32[9] %y = add(%x, %c) return %y, %c"),
      Of("%x: f32[1100], %h: f16[1100], %m: bool[1100]",
         "%w = cast(%h) : f32[1100] %s = where(%m, %x, %w) %y = cast(%s) : bf16[1100]"),
      Of("%x: f32[1100]", "%h = cast(%x) : f16[1100] %w = cast(%h) : f32[1100] %y = sub(%w, %x)"),
      Of("%x: i64[30,41]",
         "%i = iota() : i64[30,41] %j = iota() : i64[41] %s = add(%x, %i) "
         "%y = mul(%s, %j)"),
      Of("", "%y = iota() : i64[3,401]"),
      // ptxas has dropped these negations.
      Of("%a: i32[600], %b: i32[600], %c: i32[600], %r: i32[600]",
         "%na = neg(%a) %nb = neg(%b) %nc = neg(%c) %x = max(%na, %r) %z = max(%nb, %r) "
         "%u = max(%nc, %r) %v = max(%x, %z) %y = max(%v, %u)"),
      // The fast erf, from 2e-5 to 9 in magnitude, each value against its own size.
      Of("%x: f16[1]",
         "%i = iota() : i64[2601] %f = cast(%i) : f32[2601] %m = constant() values=[1300] : f32[] "
         "%c = constant() values=[0.01] : f32[] %s = constant() values=[4e-5] : f32[] "
         "%d = sub(%f, %m) %e = mul(%d, %c) %h = sinh(%e) %t = mul(%h, %s) %g = erf(%t) "
         "%y = convert(%g) : f16[2601]",
         Data::kSpecial),
      Of("%x: i32[600]", "%c = constant() values=[-2147483648] : i32[] %y = add(%x, %c)"),
      Of("%x: f32[600], %m: bool[600]",
         "%c = constant() values=[-inf] : f32[] %y = where(%m, %x, %c)"),
      Of("%x: f32[300,300]", "%w = constant() : f32[300,300] %e = exp(%w) %y = mul(%x, %e)"),
  };
  for (const int size : {1, 3, 511, 512, 513, 1023, 1024, 2049}) {
    for (const char* dtype : {"f32", "f16"}) {
      cases.push_back(Chain(dtype, absl::StrCat(size), absl::StrCat(size), "1"));
    }
  }
  return cases;
}

Case Transposed(std::string_view type, std::string_view axes) {
  return Of(Substitute("%x: $0", type), Substitute("%y = transpose(%x) order=[$0]", axes));
}

Cases Views() {
  Cases cases = {
      Transposed("f32[64,96]", "1,0"),
      Transposed("f32[67,93]", "1,0"),
      Transposed("f32[3,1000]", "1,0"),
      Transposed("f16[72,136]", "1,0"),
      Transposed("f16[70,131]", "1,0"),
      Transposed("u8[129,40]", "1,0"),
      Transposed("f64[5,33,18]", "0,2,1"),
      Transposed("f16[3,40,50]", "0,2,1"),
      Transposed("f32[17,9,20]", "2,1,0"),
      Transposed("f16[2,19,4,32]", "0,2,1,3"),
      Transposed("f32[2,19,4,32]", "0,2,3,1"),
      Transposed("bool[2,24,9,11]", "0,2,3,1"),
      Of("%x: f32[50,50], %b: f32[50]",
         "%t = transpose(%x) order=[1,0] %s = add(%t, %x) %y = mul(%s, %b) return %y, %s"),
      Of("%x: f32[6,10,14]",
         "%t = transpose(%x) order=[2,0,1] %r = reshape(%t) : f32[21,40] "
         "%y = transpose(%r) order=[1,0]"),
      Of("%x: f16[5,1,24]", "%y = expand(%x) : f16[3,5,7,24]"),
      Of("%x: f32[40,70]", "%y = slice(%x) starts=[1,2] steps=[3,2] : f32[13,32]"),
      Of("%x: f32[40,64]", "%y = slice(%x) starts=[39,63] steps=[-1,-1] : f32[40,64]"),
      Of("%x: f16[3000]", "%y = slice(%x) starts=[2998] steps=[-2] : f16[1500]"),
      Of("%x: f32[40,66]",
         "%s = slice(%x) starts=[38,65] steps=[-1,-1] : f32[36,64] "
         "%t = transpose(%s) order=[1,0] %r = reshape(%t) : f32[48,48] "
         "%y = slice(%r) starts=[47,1] steps=[-1,1] : f32[48,44]"),
      Of("%x: f32[2,3,17,19]",
         "%y = window(%x) axes=[2,3] steps=[2,1] dilations=[1,2] "
         ": f32[2,3,8,15,3,3]"),
  };
  for (const int offset : {1, 2, 4, 8}) {
    cases.push_back(
        Of("%x: f16[40,80]",
           Substitute("%y = slice(%x) starts=[0,$0] steps=[1,1] : f16[40,64]", offset)));
    cases.push_back(Of("%x: f32[1200]",
                       Substitute("%y = slice(%x) starts=[$0] steps=[1] : f32[1100]", offset)));
  }
  return cases;
}

Case OutOfRange(Case test) {
  test.index_out_of_range = true;
  return test;
}

// Parts that are stored into place, and a cache of fixed size.
Cases Caches() {
  const std::string_view inputs = "%x: f32[40,8], %w: f32[8,8], %at: bool[40,1], %row: f32[8]";
  return {Of(inputs, "%e = exp(%w) %y = concat(%x, %e) axis=0"),
          Of(inputs, "%p = matmul(%x, %w) %q = matmul(%w, %w) %y = concat(%q, %p, %q) axis=0"),
          Of(inputs,
             "%p = matmul(%x, %w) %q = matmul(%w, %w) %c = concat(%p, %q) axis=0 "
             "%y = matmul(%c, %w) return %y, %c"),
          Of(inputs, "%y = where(%at, %row, %x)"), Of(inputs, "%y = where(%at, %x, %row)")};
}

Cases Sorts() {
  const auto top = [](std::string_view type, int rows, int length, int k, bool largest, Data data) {
    return Of(Substitute("%x: $0[$1,$2]", type, rows, length),
              Substitute("%y = topk(%x) $0 : i64[$1,$2]", largest ? "largest" : "", rows, k), data);
  };
  Cases cases = {
      top("f32", 70, 8, 2, true, Data::kRandom), top("f32", 3, 1, 1, true, Data::kRandom),
      // In rounds.
      top("f32", 2, 30001, 1000, true, Data::kRandom), top("f16", 3, 4097, 50, true, Data::kRandom),
      top("i8", 1, 9000, 1, false, Data::kWhole),
      // By merging, with a run left over.
      top("f32", 2, 9001, 9001, false, Data::kRandom),
      top("i64", 2, 9001, 3000, true, Data::kWhole),
      top("f64", 1, 6200, 700, false, Data::kRandom)};
  for (const DType dtype : {kF32, kBF16, kF64, kI16, kI32, kI64, kU8, kU32, kU64}) {
    cases.push_back(top(Name(dtype), 1, 100, 100, cases.size() % 2 == 0, Data::kSpecial));
  }
  return cases;
}

Cases Scatters() {
  // The rows lie in [0, 18], so most repeat and some get no update.
  const auto scatter = [](std::string_view op, std::string_view type, int updates, int length) {
    return Of(Substitute("%x: $0[21,$2], %u: $0[$1,$2], %i: i64[$1]", type, updates, length),
              Substitute("%nine = constant() values=[9] : i64[] %r = add(%i, %nine) "
                         "%y = $0(%x, %r, %u)",
                         op));
  };
  const auto at = [](std::string_view op, std::string_view rows, int updates, int length) {
    return Of(
        Substitute("%x: f32[3,4,5], %u: f32[$0,$1]", updates, length),
        Substitute("%r = constant() values=[$0] : i64[$1] %y = $2(%x, %r, %u)", rows, updates, op));
  };
  return {scatter("scatter", "f32", 1, 1), scatter("scatter", "f16", 16, 8),
          scatter("scatter", "bool", 17, 12), scatter("scatter", "i64", 100, 4),
          scatter("scatteradd", "f32", 5000, 1), scatter("scatteradd", "bf16", 40, 64),
          scatter("scatteradd", "u8", 9, 3), scatter("scattermul", "f64", 30, 5),
          scatter("scattermax", "i32", 30, 4), scatter("scattermin", "f16", 30, 7),
          // Boxes, then tables, then neither.
          at("scatter", "5,6,9,10", 4, 5), at("scatteradd", "6,7,11,12", 4, 1),
          at("scatter", "3,4,7,8", 4, 5), at("scatter", "2,0,2", 3, 20),
          at("scattermax", "6,11,7,12", 4, 1), at("scatteradd", "2,0,2", 3, 20),
          at("scattermul", "1", 1, 1)};
}

Cases Searches() {
  const auto suppress = [](std::string_view type, int count, int most, std::string_view rule) {
    return Of(Substitute("%b: $0[2,$1,4], %s: $0[2,3,$1]", type, count),
              Substitute("%o = topk(%s) largest : i64[2,3,$0] "
                         "%y = suppress(%b, %s, %o) $1 : i64[2,3,$2]",
                         count, rule, most));
  };
  const auto align = [](std::string_view type, std::string_view options, int last_image) {
    Case test = Of(Substitute("%x: $0[2,3,9,8], %b: $0[5,4]", type),
                   Substitute("%n = constant() values=[0,1,1,0,$0] : i64[5] "
                              "%y = roialign(%x, %b, %n) $1 : $2[5,3,4,3]",
                              last_image, options, type),
                   Data::kWhole);
    test.index_out_of_range = last_image > 1;
    return test;
  };
  // Of every seventh element. With an input, it is not folded.
  const auto find = [](std::string_view shape, int rank, int count, bool miscounts = false,
                       std::string_view options = "") {
    Case test = Of(Substitute("%x: bool[$0]", shape),
                   Substitute("%i = iota() : i64[$0] %seven = constant() values=[7] : i64[] "
                              "%r = mod(%i, %seven) %skips = cast(%r) : bool[$0] "
                              "%all = equal(%x, %x) %m = xor(%all, %skips) "
                              "%y = nonzero(%m) $3 : i64[$1,$2]",
                              shape, rank, count, options));
    test.index_out_of_range = miscounts;
    return test;
  };
  return {find("1", 1, 1),
          find("3,11", 2, 5),
          find("7,50,37", 3, 1850),
          find("70", 1, 9, true),
          find("70", 1, 11, true),
          find("70", 1, 70, false, "pads"),
          find("7,50,37", 3, 20000, false, "pads"),
          suppress("f32", 1, 1, "iou_threshold=0.5"),
          suppress("f32", 700, 700, "iou_threshold=0.4"),
          suppress("f16", 130, 70, "iou_threshold=0.7 drops_low_scores score_threshold=-0.1"),
          suppress("f32", 200, 9, "centered iou_threshold=0"),
          align("f32", "samples=0 average", 1),
          align("f16", "samples=2 scale=0.5 half_pixel average", 1),
          align("f64", "samples=0 scale=1.25 half_pixel", 1),
          align("f32", "samples=0 average", 2),
          Of("%x: f16[3,5,16], %i: i64[2,3]",
             "%five = constant() values=[5] : i64[] %r = mod(%i, %five) %y = take(%x, %r) axis=1"),
          Of("%x: f32[3,50,4]",
             "%i = iota() : i64[75] %two = constant() values=[2] : i64[] %a = mul(%i, %two) "
             "%one = constant() values=[1] : i64[] %three = constant() values=[3] : i64[] "
             "%b = add(%a, %one) %p = div(%b, %three) %y = take(%x, %p) axis=1")};
}

Cases Movement() {
  return {
      Of("%a: f32[30,16], %b: f32[30,24]", "%y = concat(%a, %b) axis=1"),
      Of("%a: f16[30,13], %b: f16[30,1], %c: f16[30,50]", "%y = concat(%a, %b, %c) axis=1"),
      Of("%a: i8[7,99], %b: i8[9,99]", "%n = neg(%b) %y = concat(%a, %n, %a) axis=0"),
      Of("%a: f32[4,5,36], %b: f32[4,36,3]",
         "%t = transpose(%b) order=[0,2,1] %y = concat(%a, %t) axis=1"),
      Of("%x: f16[33,64]",
         "%l = slice(%x) starts=[0,0] steps=[1,1] : f16[33,32] "
         "%r = slice(%x) starts=[0,32] steps=[1,1] : f16[33,32] "
         "%n = neg(%r) %c = concat(%n, %l) axis=1 %y = mul(%c, %x)"),
      Of("%x: f32[3,14,15], %v: f32[]", "%y = pad(%x, %v) before=[0,1,2] : f32[3,17,20]"),
      Of("%x: f16[20,48], %v: f16[]", "%y = pad(%x, %v) before=[2,8] : f16[22,64]"),
      Of("%x: f32[1], %v: f32[]", "%y = pad(%x, %v) before=[600] : f32[700]"),
      Of("%x: f32[9,8], %v: f32[]",
         "%t = transpose(%x) order=[1,0] %p = pad(%t, %v) before=[3,5] : f32[12,16] "
         "%r = reshape(%p) : f32[8,24] %y = pad(%r, %v) before=[9,7] : f32[20,32]"),
      Of("%x: f32[2,3,13,13]",
         "%v = constant() values=[-inf] : f32[] %p = pad(%x, %v) before=[0,0,1,1] : "
         "f32[2,3,15,15] "
         "%w = window(%p) axes=[2,3] steps=[2,2] dilations=[1,1] : f32[2,3,7,7,3,3] "
         "%y = reducemax(%w) axes=[4,5]"),
      Of("%x: f32[10,64], %i: i64[5,7]", "%y = take(%x, %i)"),
      Of("%x: f16[10,37], %i: i64[50]", "%t = take(%x, %i) %y = exp(%t)"),
      Of("%x: f32[10,12,3], %i: i64[20,1], %j: i64[30]", "%y = take(%x, %i, %j)"),
      Of("%x: f32[70,10], %j: i64[70,9]", "%i = iota() : i64[70,1] %y = take(%x, %i, %j)"),
      Of("%x: f32[10,96], %i: i64[21]",
         "%t = take(%x, %i) %s = reducesum(%t) axes=[1] %y = sub(%t, %s)"),
      // The padding must not count as an index, though it would be out of range.
      Of("%x: f32[10], %i: i64[600], %v: f32[]",
         "%k = constant() values=[10] : i64[] %a = abs(%i) %b = neg(%a) %j = add(%b, %k) "
         "%n = neg(%j) %t = take(%x, %n) %y = pad(%t, %v) before=[5] : f32[620]"),
      OutOfRange(Of("%x: f32[9,64], %i: i64[200]", "%y = take(%x, %i)")),
      OutOfRange(Of("%x: f32[1], %i: i64[200]", "%y = take(%x, %i)")),
      OutOfRange(
          Of("%x: f32[5,64], %i: i64[200]", "%t = take(%x, %i) %y = reducesum(%t) axes=[1]")),
  };
}

Cases EmptyTensors() {
  return {
      Of("%x: f32[0,5], %b: f32[5]", "%y = add(%x, %b)"),
      Of("%x: f32[3,0]", "%s = reducesum(%x) axes=[1] %m = reducemax(%x) axes=[1] return %s, %m"),
      Of("%x: i32[0,3]", "%p = reduceprod(%x) axes=[0] %m = reducemin(%x) axes=[0] return %p, %m"),
      Of("%a: f32[4,0], %b: f32[4,3]", "%y = concat(%a, %b, %a) axis=1"),
      Of("%x: f32[0,3], %v: f32[]", "%y = pad(%x, %v) before=[1,0] : f32[2,3]"),
      Of("%x: f32[10,3], %i: i64[0]", "%y = take(%x, %i)"),
      Of("%a: f32[4,0], %b: f32[0,5]", "%y = matmul(%a, %b)"),
      Of("%a: f16[4,0], %b: f16[0,5], %c: f16[5]", "%y = matmul(%a, %b, %c)"),
      Of("%a: f32[0,4], %b: f32[4,5]", "%y = matmul(%a, %b)"),
      Softmax("f32[0,8]", 1),
  };
}

Case LayerNorm(std::string_view dtype, int64_t rows, int64_t length) {
  return Of(
      Substitute("%x: $0[$1,$2], %g: $0[$2], %b: $0[$2]", dtype, rows, length),
      Substitute(R"(%n = constant() values=[$2] : f32[] %eps = constant() values=[1e-5] : f32[]
      %w = cast(%x) : f32[$1,$2] %sum = reducesum(%w) axes=[1] %mean = div(%sum, %n)
      %d = sub(%w, %mean) %dd = mul(%d, %d) %squares = reducesum(%dd) axes=[1]
      %var = div(%squares, %n) %safe = add(%var, %eps) %dev = sqrt(%safe) %z = div(%d, %dev)
      %h = cast(%z) : $0[$1,$2] %scaled = mul(%h, %g) %y = add(%scaled, %b) return %y, %dev)",
                 dtype, rows, length));
}

Cases Rows() {
  Cases cases = {
      Softmax("f64[5,300]", 1),
      Softmax("bf16[5,264]", 1),
      Softmax("f32[40,50]", 0),
      Softmax("f16[3,21,40]", 1),
      Softmax("f32[3,300,2]", 1),
      With(Softmax("f16[5,100]", 1), {.strict = true}),
      With(LayerNorm("f32", 5, 100), {.fuse = false}),
      // Group norm.
      Of("%x: f32[3,12,5,7], %g: f32[12,1,1]",
         "%r = reshape(%x) : f32[3,4,105] %s = reducemax(%r) axes=[2] %d = sub(%r, %s) "
         "%q = mul(%d, %d) %v = reducesum(%q) axes=[2] %z = div(%d, %v) "
         "%back = reshape(%z) : f32[3,12,5,7] %y = mul(%back, %g)"),
      // Permuted stores.
      Of("%x: f32[3,5,64]",
         "%s = reducesum(%x) axes=[2] %d = sub(%x, %s) %y = transpose(%d) order=[1,0,2]"),
      Of("%x: f16[20,72]",
         "%s = reducemax(%x) axes=[1] %d = sub(%x, %s) %y = transpose(%d) order=[1,0]"),
      // It reads one input along its rows, and the other across them.
      Of("%x: f16[3,37,200], %z: f16[3,200,37]",
         "%t = transpose(%z) order=[0,2,1] %a = add(%x, %t) %s = reducemax(%a) axes=[2] "
         "%y = sub(%a, %s)"),
      Of("%x: f32[6,7,40]", "%s = reducesum(%x) axes=[2] %y = transpose(%s) order=[1,0,2]"),
      // Rows that are stored side by side, and interleaved.
      Of("%x: f32[5,72], %z: f32[5,80]",
         "%s = reducesum(%x) axes=[1] %d = sub(%x, %s) %e = mul(%z, %s) "
         "%y = concat(%d, %e, %x) axis=1"),
      Of("%x: f16[2,3,64]",
         "%s = reducemax(%x) axes=[2] %d = sub(%x, %s) %c = concat(%d, %x) axis=2 "
         "%r = reshape(%c) : f16[2,3,2,4,16] %y = transpose(%r) order=[1,0,3,2,4]"),
      // Rows of several lengths in one kernel.
      Of("%x: f32[9,100], %z: f32[9,36]",
         "%s = reducesum(%x) axes=[1] %p = mul(%z, %s) %m = reducemax(%p) axes=[1] "
         "%y = sub(%p, %m)"),
      Of("%x: f32[9,131]",
         "%v = slice(%x) starts=[8,129] steps=[-1,-1] : f32[9,128] "
         "%s = reducesum(%v) axes=[1] %y = mul(%v, %s)"),
      Of("%a: f32[9,40], %b: f32[9,25]",
         "%c = concat(%a, %b) axis=1 %s = reducemin(%c) axes=[1] %y = sub(%c, %s)"),
      Of("%x: f32[9,80], %v: f32[]",
         "%s = reducesum(%x) axes=[1] %d = sub(%x, %s) %y = pad(%d, %v) before=[2,0] : "
         "f32[12,80]"),
  };
  for (const int length : {1, 2, 7, 32, 33, 100, 768, 1025, 5000}) {
    cases.push_back(Softmax(Substitute("f32[5,$0]", length), 1));
    cases.push_back(LayerNorm("f16", 3, length));
  }
  return cases;
}

Case Reduction(std::string_view op, std::string_view type, std::string_view axes,
               Data data = Data::kRandom) {
  return Of(Substitute("%x: $0", type), Substitute("%y = reduce$0(%x) axes=[$1]", op, axes), data);
}

Cases Reductions() {
  Cases cases = {
      Reduction("sum", "f32[100,70]", "0"),
      Reduction("sum", "f16[5,90,33]", "1"),
      Reduction("sum", "f32[7,9,50]", "0,2"),
      Reduction("sum", "f32[7,9,50]", "2,0"),
      Reduction("max", "f32[3,700]", "0"),
      Reduction("min", "f64[6,5,4,30]", "1,3"),
      Reduction("sum", "f32[31,33]", "0,1", Data::kWhole),
      Reduction("prod", "f32[40,12]", "1"),
      Reduction("max", "f32[50,29]", "1", Data::kSpecial),
      Reduction("min", "f16[29,50]", "0", Data::kSpecial),
      Reduction("max", "bool[300,3]", "1"),
      Reduction("min", "bool[3,300]", "1"),
      // These two are split.
      Reduction("sum", "f32[2051,9]", "0"),
      Reduction("sum", "i32[131075]", "0"),
  };
  for (const char* op : {"sum", "prod", "max", "min"}) {
    for (const char* dtype : {"i8", "u16", "i32", "u64"}) {
      cases.push_back(Reduction(op, Substitute("$0[5,70]", dtype), "1"));
    }
  }
  return cases;
}

Case Linear(std::string_view dtype, int m, int n, int k, std::string_view activation) {
  return Of(Substitute("%x: $0[$1,$3], %w: $0[$2,$3], %b: $0[$2]", dtype, m, n, k),
            Substitute("%p = matmul(%x, %w, %b) alpha=0.25 transpose_b %y = $0(%p)", activation));
}

Case MatMulCase(std::string_view a, std::string_view b, std::string_view attributes = "") {
  return Of(Substitute("%a: $0, %b: $1", a, b), Substitute("%y = matmul(%a, %b) $0", attributes));
}

Cases MatMulForms() {
  return {
      MatMulCase("f32[17,23]", "f32[23,9]"),
      MatMulCase("f32[1,40]", "f32[40,1]"),
      MatMulCase("f32[5,1]", "f32[1,7]"),
      MatMulCase("f32[23,17]", "f32[9,23]", "transpose_a transpose_b"),
      MatMulCase("f16[24,16]", "f16[24,8]", "alpha=-1.5 transpose_a"),
      MatMulCase("f16[3,7,13]", "f16[3,13,5]"),
      MatMulCase("f32[3,7,12]", "f32[12,5]"),
      MatMulCase("f32[7,12]", "f32[3,12,5]"),
      MatMulCase("bf16[2,1,7,16]", "bf16[3,16,8]"),
      MatMulCase("f64[3,1,12]", "f64[1,12,5]"),
      Linear("f32", 19, 24, 40, "relu"),
      Linear("f32", 19, 24, 40, "gelutanh"),
      Linear("f16", 16, 24, 40, "gelutanh"),
      Linear("f16", 19, 21, 37, "relu"),
      Linear("bf16", 16, 24, 40, "relu"),
      Linear("f64", 9, 10, 11, "relu"),
      Of("%a: f32[9,20], %b: f32[20,12], %c: f32[9,12]",
         "%p = matmul(%a, %b, %c) alpha=2 %y = relu(%p)"),
      Of("%a: f16[2,9,24], %b: f16[2,24,8], %c: f16[2,9,8]", "%y = matmul(%a, %b, %c)"),
      Of("%a: f16[2,9,24], %b: f16[2,24,8], %c: f16[8]", "%y = matmul(%a, %b, %c)"),
      Of("%a: f32[9,20], %b: f32[20,12], %c: f32[9,1]", "%y = matmul(%a, %b, %c)"),
      Of("%a: f32[9,20], %b: f32[20,12], %c: f32[]", "%y = matmul(%a, %b, %c)"),
      Of("%a: f32[3,1,20], %b: f32[20,1], %c: f32[3,1,1]", "%y = matmul(%a, %b, %c)"),
      Of("%x: f32[12,12]", "%y = matmul(%x, %x, %x) transpose_b"),
      Of("%q: f16[10,4,16], %k: f16[12,4,16]",
         "%a = transpose(%q) order=[1,0,2] %b = transpose(%k) order=[1,2,0] %y = matmul(%a, %b)"),
      Of("%x: f32[10,48]",
         "%a = slice(%x) starts=[0,16] steps=[1,1] : f32[10,16] "
         "%b = slice(%x) starts=[1,3] steps=[2,1] : f32[4,16] "
         "%y = matmul(%a, %b) transpose_b"),
      Of("%x: f32[9,20]",
         "%w = constant() : f32[20,12] %b = constant() : f32[12] %c = constant() values=[3] : "
         "f32[] "
         "%p = matmul(%x, %w, %b) %r = relu(%p) %y = div(%r, %c)"),
      Of("%x: f32[9,20], %w: f32[20,40]",
         "%p = matmul(%x, %w) %m = reducemax(%p) axes=[1] %y = sub(%p, %m)"),
  };
}

Cases LibraryMatMuls() {
  Cases cases = MatMulForms();
  for (const Precision precision : {Precision::kTf32, Precision::kFp16, Precision::kBf16}) {
    for (const Case& test : {Linear("f32", 32, 24, 64, "relu"), Linear("f32", 7, 9, 11, "neg")}) {
      cases.push_back(
          With(test, {.precision = precision, .matmul_backend = MatMulBackend::kLibrary}));
    }
  }
  return cases;
}

Cases PlainMatMuls() {
  Cases cases = MatMulForms();
  cases.insert(cases.end(),
               {MatMulCase("i32[9,50]", "i32[50,7]"), MatMulCase("i64[2,3,4]", "i64[4,5]"),
                MatMulCase("u8[5,33]", "u8[6,33]", "transpose_b")});
  for (Case& test : cases) test.options.matmul_backend = MatMulBackend::kPlain;
  return cases;
}

// %p is the product, with values of about 1.
Case WithEpilogue(std::string_view dtype, int m, int n, int k, std::string_view epilogue) {
  return Of(Substitute("%x: $0[$1,$3], %w: $0[$2,$3], %c: $0[$2], %z: $0[$1,$2]", dtype, m, n, k),
            Substitute("%p = matmul(%x, %w, %c) transpose_b alpha=$0 $1", 1 / std::sqrt(k),
                       Substitute(epilogue, dtype, m)));
}

Cases Epilogues(std::string_view dtype, int m, int n, int k) {
  const auto in_groups = [&](int size, std::string_view rest) {
    return Substitute("%g = reshape(%p) : $$0[$$1,$0,$1] $2", n / size, size, rest);
  };
  Cases cases;
  for (const std::string& epilogue : std::vector<std::string>{
           "%t = tanh(%p) %y = mul(%t, %z) return %y, %t",
           in_groups(2, "%y = reducemax(%g) axes=[2]"),
           in_groups(32,
                     "%s = reducemax(%g) axes=[2] %d = sub(%g, %s) %e = exp(%d) "
                     "%t = reducesum(%e) axes=[2] %y = div(%e, %t)"),
           in_groups(16, "%y = transpose(%g) order=[1,0,2]"),
           "%s = sigmoid(%p) %y = reducesum(%s) axes=[1]", "%y = reducemax(%p) axes=[0]"}) {
    cases.push_back(WithEpilogue(dtype, m, n, k, epilogue));
  }
  return cases;
}

// Both main loops, of which a CPU runs neither. It runs the operands and the epilogue of the
// second.
Cases OnTiles(const Cases& forms) {
  Cases cases;
  for (Case test : forms) {
    test.options.matmul_backend = MatMulBackend::kGenerated;
    for (const bool mma_sync : {false, true}) {
      test.options.mma_sync = mma_sync;
      cases.push_back(test);
    }
    if (test.options.precision == Precision::kModel &&
        test.graph.find("f16") == std::string::npos) {
      test.options.mma_sync = false;
      test.options.fp32_parts = Fp32Parts::kHalves;
      cases.push_back(test);
    }
  }
  return cases;
}

Case Gated(std::string_view dtype, int m, int n, int k) {
  return Of(Substitute("%x: $0[$1,$2]", dtype, m, k),
            Substitute("%v = constant() : $0[$2,$1] %w = constant() : $0[$2,$1] "
                       "%b = constant() : $0[$1] %c = constant() values=[2] : $0[] "
                       "%g = matmul(%x, %v, %b) alpha=$3 %s = sigmoid(%g) %a = mul(%g, %s) "
                       "%u = matmul(%x, %w, %c) alpha=$3 %y = mul(%a, %u)",
                       dtype, n, k, 1 / std::sqrt(k)));
}

Cases TileMatMuls() {
  Cases forms = MatMulForms();
  std::ranges::copy(Epilogues("f16", 5, 128, 40), std::back_inserter(forms));
  forms.insert(
      forms.end(),
      {Gated("f16", 5, 24, 32), Gated("f32", 5, 9, 20), Linear("f32", 9, 13, 37, "relu"),
       Linear("bf16", 3, 18, 70, "neg"),
       With(Linear("f32", 7, 12, 21, "neg"), {.precision = Precision::kTf32}),
       With(Linear("f32", 7, 12, 21, "neg"), {.precision = Precision::kFp16}),
       MatMulCase("f32[2,1,5,20]", "f32[3,20,9]"), MatMulCase("f32[5,20]", "f32[3,20,9]"),
       MatMulCase("f16[2,20,5]", "f16[2,20,9]", "transpose_a"),
       MatMulCase("f32[2,1024]", "f32[1024,8]"), MatMulCase("f16[1,1536]", "f16[1536,8]")});
  // These rows are padded, so their halves follow from values that no fp32 result shares.
  forms.push_back(Of("%x: f32[5,20], %w: f32[9,20]",
                     "%small = constant() values=[0.01] : f32[] %s = mul(%x, %small) %e = erf(%s) "
                     "%y = matmul(%e, %w) transpose_b"));
  return OnTiles(forms);
}

// Ragged sizes, several tiles for each multiprocessor, and more steps than stages.
Cases TunedTiles() {
  Cases forms = {
      WithEpilogue("f16", 2500, 3016, 328, "%y = relu(%p)"),
      WithEpilogue("f32", 2300, 2001, 330, "%y = add(%p, %z)"),
      WithEpilogue("bf16", 100, 2048, 1100, "%y = neg(%p)"),
      With(WithEpilogue("f32", 1000, 1030, 500, "%y = relu(%p)"), {.precision = Precision::kTf32}),
      Gated("f16", 1000, 1200, 520),
      WithEpilogue("f16", 2500, 1000, 136, "%y = add(%p, %z)"),
      WithEpilogue("f32", 2500, 200, 72, "%y = mul(%p, %z)"),
      // The weights stay in their stages.
      WithEpilogue("f16", 90001, 24, 72, "%y = add(%p, %z)"),
      WithEpilogue("f32", 60001, 72, 24, "%y = relu(%p)"),
      MatMulCase("f16[70,130,64]", "f16[70,64,200]"),
      MatMulCase("f32[40,130,48]", "f32[40,150,48]", "transpose_b"),
  };
  return OnTiles(forms);
}

// Tiles of 192 rows, and a B of several tiles that stays.
Cases TunedTallMatMuls() {
  return OnTiles({
      WithEpilogue("f16", 6300, 768, 200, "%y = add(%p, %z)"),
      WithEpilogue("bf16", 25000, 128, 456, "%y = relu(%p)"),
      WithEpilogue("f16", 9001, 760, 328, "%y = gelutanh(%p)"),
      WithEpilogue("f16", 9001, 1024, 136, "%y = add(%p, %z)"),
      With(WithEpilogue("f32", 12001, 520, 96, "%y = relu(%p)"), {.precision = Precision::kTf32}),
      Gated("f16", 12001, 384, 200),
  });
}

Cases TunedEpilogues() { return OnTiles(Epilogues("f32", 700, 1088, 900)); }

Case Convolution(std::string_view op, std::string_view dtype, std::string_view x,
                 std::string_view weights, std::string_view geometry, std::string_view result) {
  return Of(Substitute("%x: $0[$1], %w: $0[$2]", dtype, x, weights),
            Substitute("%y = $0(%x, %w) $1 : $2[$3]", op, geometry, dtype, result));
}

Cases Convolutions() {
  const std::string_view plain = "pads=[1,1] strides=[1,1] dilations=[1,1]";
  const std::string_view strided = "pads=[1,0] strides=[2,3] dilations=[1,2]";
  const std::string_view volume = "pads=[1,0,1] strides=[2,1,1] dilations=[1,1,1]";
  const Cases forms = {
      Convolution("conv", "f32", "2,5,7,9", "6,5,3,3", plain, "2,6,7,9"),
      Convolution("conv", "f16", "2,8,7,9", "8,4,3,3", plain, "2,8,7,9"),
      Convolution("conv", "f32", "2,4,7,8", "8,1,3,3", plain, "2,8,7,8"),
      Convolution("conv", "f64", "1,3,9,12", "2,3,3,2", strided, "1,2,5,4"),
      Convolution("conv", "f32", "1,3,9,12", "2,3,3,2", strided, "1,2,4,6"),
      Convolution("conv", "bf16", "2,3,17", "4,3,4", "pads=[2] strides=[2] dilations=[1]", "2,4,9"),
      Convolution("conv", "f16", "2,3,5,4,6", "4,3,3,2,3", volume, "2,4,3,3,6"),
      Convolution("conv", "i32", "1,4,5,5", "3,4,3,3", plain, "1,3,5,5"),
      Convolution("convtranspose", "f32", "2,6,5,4", "6,2,3,2", strided, "2,4,9,12"),
      Convolution("convtranspose", "f32", "2,2,5,4", "2,3,3,2", strided, "2,3,12,10"),
      Convolution("convtranspose", "f16", "1,4,3,3,4", "4,3,3,2,3", volume, "1,3,6,4,4"),
  };
  Cases cases;
  for (const Case& form : forms) {
    cases.push_back(With(form, {.matmul_backend = MatMulBackend::kLibrary}));
    cases.push_back(With(form, {.matmul_backend = MatMulBackend::kPlain}));
  }
  std::ranges::copy(OnTiles(forms), std::back_inserter(cases));
  cases.push_back(LargePatches());
  return cases;
}

template <int kCount, bool kLarge>
Cases TileConvolutions() {
  return RandomConvolutions(GTEST_FLAG_GET(random_seed) * kCount, kCount, kLarge);
}

template <int kCount, bool kLarge>
Cases PersistentTiles() {
  return PersistentConvolutions(GTEST_FLAG_GET(random_seed) * kCount * 2, kCount, kLarge);
}

template <int kCount, bool kLarge>
Cases HeldWeights() {
  return HeldWeightsConvolutions(GTEST_FLAG_GET(random_seed) * kCount * 20, kCount, kLarge);
}

// --gtest_random_seed=N gives other graphs.
Cases RandomGraphs() {
  constexpr int kGraphs = 100;
  Cases cases;
  cases.reserve(kGraphs);
  for (int i = 0; i < kGraphs; ++i) {
    cases.push_back({RandomGraph(GTEST_FLAG_GET(random_seed) * kGraphs + i), Data::kWhole});
  }
  return cases;
}

// Just large enough for each emitter to offer all its candidates.
Cases BarelyTuned() {
  return {
      Chain("f64", "263,1002", "1002", "263,1"),
      Transposed("f64[516,514]", "1,0"),
      Transposed("f32[2,521,509]", "0,2,1"),
      Softmax("f64[350,770]", 1),
  };
}

// Rows in bands that share their loads. No band divides these widths.
Cases Stencils() {
  return {
      With(Of("%x: f32[2,131,67,32]", R"(%w = constant() : f32[32,1,3,3]
         %t = transpose(%x) order=[0,3,1,2]
         %c = conv(%t, %w) pads=[1,1] strides=[1,1] dilations=[1,1] : f32[2,32,131,67]
         %y = transpose(%c) order=[0,2,3,1])"),
           {.matmul_backend = MatMulBackend::kGenerated}),
      Of("%a: f16[1200,23,24], %b: f16[1200,23,16]", R"(%c = concat(%a, %b) axis=2
         %scale = constant() : f16[40] %s = mul(%c, %scale) %y = relu(%s))"),
  };
}

Cases TunedLoops() {
  return {
      Chain("f32", "523,1028", "1028", "523,1"),
      Chain("f16", "1031,1021", "1021", "1031,1"),
      Transposed("f32[728,724]", "1,0"),
      Transposed("f16[1027,1031]", "1,0"),
      Transposed("f32[3,401,450]", "0,2,1"),
      Transposed("f16[9,344,352]", "0,2,1"),
      Of("%a: f32[600,500], %b: f32[600,401]", "%y = concat(%a, %b) axis=1"),
      Of("%x: f16[10,1024], %i: i64[2100]", "%y = take(%x, %i)"),
  };
}

Cases TunedRows() {
  Cases cases = {
      Softmax("f32[300,2000]", 0),
      Softmax("f64[17,16400]", 1),
      Reduction("sum", "f32[4099,260]", "0"),
      Reduction("max", "f16[33,250,264]", "1"),
      Reduction("sum", "f32[1100003]", "0", Data::kWhole),
      Reduction("sum", "u8[70,65536]", "1"),
  };
  for (const int length : {5, 24, 768, 1001, 4096, 16384, 32768, 50257, 131072, 200000}) {
    // Rows that fill the GPU give each thread its largest share.
    const int rows = 2200000 / length + 1;
    cases.push_back(Softmax(Substitute("f32[$0,$1]", rows, length), 1));
    cases.push_back(LayerNorm("f16", rows, length));
  }
  return cases;
}

Cases LargeMatMuls() {
  Cases cases = {
      MatMulCase("f32[66000,2,3]", "f32[66000,3,2]"),
      MatMulCase("f16[66000,2,8]", "f16[66000,8,8]"),
      MatMulCase("i32[2,140000]", "i32[140000,3]"),
  };
  for (const MatMulBackend products : {MatMulBackend::kLibrary, MatMulBackend::kAuto}) {
    for (const Case& test :
         {Linear("f32", 260, 392, 520, "relu"), Linear("f16", 260, 392, 520, "gelutanh"),
          Linear("bf16", 257, 391, 263, "relu")}) {
      cases.push_back(With(test, {.matmul_backend = products}));
    }
    for (const Precision precision : {Precision::kTf32, Precision::kFp16}) {
      cases.push_back(With(Linear("f32", 256, 384, 512, "relu"),
                           {.precision = precision, .matmul_backend = products}));
    }
  }
  return cases;
}

Cases OnBothMainLoops(const Case& test) {
  return {With(test, {.matmul_backend = MatMulBackend::kGenerated}),
          With(test, {.matmul_backend = MatMulBackend::kGenerated, .mma_sync = true})};
}

// Each row has its own choice of weights.
Cases GatheredWeights(int rows, int k, int n) {
  Cases cases;
  for (const char* dtype : {"f16", "f32"}) {
    const Case test = Of(Substitute("%x: $0[$1,1,$2], %i: i64[$1]", dtype, rows, k),
                         Substitute("%w = constant() : $0[10,$1,$2] %own = take(%w, %i) "
                                    "%p = matmul(%x, %own) %y = relu(%p)",
                                    dtype, k, n));
    std::ranges::copy(OnBothMainLoops(test), std::back_inserter(cases));
  }
  return cases;
}

// Each step reads its own slice of a sequence, and combines neighbouring columns of its matmul.
Cases Recurrences() {
  constexpr int kSteps = 9;
  std::string body = "%w = constant() : f16[2,64,256]";
  for (int step = 0; step < kSteps; ++step) {
    absl::SubstituteAndAppend(&body, R"(
      %p$0 = matmul(%h$0, %w) : f32[2,5,256]
      %a$0 = slice(%p$0) starts=[0,0,0] steps=[1,1,4] : f32[2,5,64]
      %b$0 = slice(%p$0) starts=[0,0,3] steps=[1,1,4] : f32[2,5,64]
      %s$0 = slice(%x) starts=[$0,0,0,0] steps=[1,1,1,1] : f32[1,2,5,64]
      %r$0 = reshape(%s$0) : f32[2,5,64]
      %u$0 = sub(%a$0, %b$0) %v$0 = mul(%u$0, %small) %t$0 = add(%v$0, %r$0) %g$0 = tanh(%t$0)
      %h$1 = convert(%g$0) : f16[2,5,64])",
                              step, step + 1);
  }
  return OnBothMainLoops(Of(
      Substitute("%x: f32[$0,2,5,64], %h0: f16[2,5,64]", kSteps),
      Substitute("%small = constant() values=[0.03125] : f32[] $0 %y = neg(%h$1)", body, kSteps)));
}

// Of one image. The scales are powers of two, so no value may move by a step.
Cases QuantizedLayers() {
  return OnBothMainLoops(Of("%x: i8[1,16,9,10], %w: i8[32,16,3,3], %v: i8[16,32,3,3]", R"(
    %fine = constant() values=[0.25] : f32[] %coarse = constant() values=[0.5] : f32[]
    %low = constant() values=[-128] : f32[] %high = constant() values=[127] : f32[]
    %xs = cast(%x) : f32[1,16,9,10] %xf = mul(%xs, %fine)
    %ws = cast(%w) : f32[32,16,3,3] %wf = mul(%ws, %fine)
    %c = conv(%xf, %wf) pads=[1,1] strides=[1,1] dilations=[1,1] : f32[1,32,9,10]
    %d = div(%c, %coarse) %r = round(%d) %a = max(%r, %low) %b = min(%a, %high)
    %q = cast(%b) : i8[1,32,9,10] %qi = cast(%q) : i32[1,32,9,10]
    %qs = cast(%qi) : f32[1,32,9,10] %qf = mul(%qs, %coarse)
    %vs = cast(%v) : f32[16,32,3,3] %vf = mul(%vs, %fine)
    %y = conv(%qf, %vf) pads=[1,1] strides=[1,1] dilations=[1,1] : f32[1,16,9,10])"));
}

}  // namespace

Case Softmax(std::string_view type, int axis) {
  return Of(Substitute("%x: $0", type),
            Substitute("%m = reducemax(%x) axes=[$0] %d = sub(%x, %m) %e = exp(%d) "
                       "%s = reducesum(%e) axes=[$0] %y = div(%e, %s)",
                       axis));
}

namespace {

// A sample of each family.
std::vector<Case> WithSizesAsArguments(std::initializer_list<std::vector<Case> (*)()> families) {
  constexpr size_t kCasesPerFamily = 8;
  std::vector<Case> cases;
  for (const auto family : families)
    std::ranges::sample(family(), std::back_inserter(cases), kCasesPerFamily,
                        std::mt19937(cases.size()));
  for (Case& test : cases) test.options.takes_sizes = true;
  return cases;
}

}  // namespace

std::vector<Family> SmallFamilies() {
  return {{"ElementwiseOps", ElementwiseOps},
          {"FastFunctions", FastFunctions},
          {"Casts", Casts},
          {"Loops", Loops},
          {"Views", Views},
          {"Movement", Movement},
          {"Sorts", Sorts},
          {"Scatters", Scatters},
          {"Searches", Searches},
          {"Caches", Caches},
          {"EmptyTensors", EmptyTensors},
          {"Rows", Rows},
          {"Reductions", Reductions},
          {"LibraryMatMuls", LibraryMatMuls},
          {"PlainMatMuls", PlainMatMuls},
          {"TileMatMuls", TileMatMuls},
          {"Convolutions", Convolutions},
          {"TileConvolutions", TileConvolutions<24, false>},
          {"Networks", [] { return Networks(false); }},
          {"Attention", [] { return AttentionCases(false); }},
          {"JoinedMatMuls", [] { return JoinedMatMuls(false); }},
          {"PlacedConcats", [] { return PlacedConcats(false); }},
          {"Operands", [] { return OperandCases(false); }},
          {"ChunkedNorms", ChunkedNormCases},
          {"Recurrences", Recurrences},
          {"QuantizedLayers", QuantizedLayers},
          {"MatVecs", [] { return MatVecCases(false); }},
          {"Quantized", [] { return QuantizedCases(false); }},
          {"SizesAsArguments",
           [] {
             return WithSizesAsArguments(
                 {Loops, Views, Movement, Rows, Sorts, Searches, TileMatMuls, RandomGraphs});
           }},
          {"RandomGraphs", RandomGraphs},
          {"FewGatheredWeights", [] { return GatheredWeights(3, 72, 24); }},
          {"GatheredWeights", [] { return GatheredWeights(150, 72, 24); }},
          {"Stencils", Stencils},
          {"StencilsOfAnySize", [] { return WithSizesAsArguments({Stencils}); }},
          {"PersistentConvolutions", PersistentTiles<16, false>},
          {"HeldWeights", HeldWeights<8, false>},
          {"ProjectedDepthwise", [] { return ProjectedDepthwiseCases(false); }},
          {"BarelyTuned", BarelyTuned}};
}

std::vector<Family> LargeFamilies() {
  return {{"TunedLoops", TunedLoops},
          {"TunedRows", TunedRows},
          {"LargeMatMuls", LargeMatMuls},
          {"TunedTiles", TunedTiles},
          {"TunedTallMatMuls", TunedTallMatMuls},
          {"TunedEpilogues", TunedEpilogues},
          {"TunedConvolutions", TileConvolutions<16, true>},
          {"TunedPersistentConvolutions", PersistentTiles<16, true>},
          {"TunedHeldWeights", HeldWeights<12, true>},
          {"TunedNetworks", [] { return Networks(true); }},
          {"TunedAttention", [] { return AttentionCases(true); }},
          {"TunedLargeHeads", LargeHeadCases},
          {"TunedJoinedMatMuls", [] { return JoinedMatMuls(true); }},
          {"TunedPlacedConcats", [] { return PlacedConcats(true); }},
          {"TunedOperands", [] { return OperandCases(true); }},
          {"TunedParts", PartsCases},
          {"TunedNorms", NormCases},
          {"TunedNormsOfLongRuns", LongRunNormCases},
          {"TunedDepthwise", DepthwiseCases},
          {"TunedProjectedDepthwise", [] { return ProjectedDepthwiseCases(true); }},
          {"TunedBottlenecks", BottleneckCases},
          {"TunedLayouts", LayoutCases},
          {"TunedGatheredWeights", [] { return GatheredWeights(700, 72, 136); }},
          {"TunedMatVecs", [] { return MatVecCases(true); }},
          {"TunedQuantized", [] { return QuantizedCases(true); }},
          {"TunedSizesAsArguments",
           [] {
             return WithSizesAsArguments({TunedEpilogues, TileConvolutions<16, true>,
                                          [] { return Networks(true); },
                                          [] { return AttentionCases(true); }, LargeHeadCases});
           }},
          {"RepeatedConvolutions", RepeatedConvolutions}};
}

}  // namespace opf
