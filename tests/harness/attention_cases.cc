#include "harness/attention_cases.h"

#include "absl/strings/str_replace.h"
#include "absl/strings/substitute.h"

namespace opf {
namespace {

using Mask = AttentionForm::Mask;

// From the scores %s to the logits %l, both fp32.
std::string MaskText(Mask mask) {
  const std::string positions = R"(
      %none = constant() values=[-inf] : f32[] %key = iota() : i64[KEYS]
      %query = iota() : i64[QUERIES,1] %past = constant() values=[PAST] : i64[]
      %last = add(%query, %past) %causal = lessorequal(%key, %last) )";
  const std::string padding = positions + R"(
      %zero = constant() values=[0] : f32[] %fifth = constant() values=[FIFTH] : i64[]
      %scaled = mul(%lengths, %fifth) %shorter = add(%scaled, %fifth) %real = less(%key, %shorter) )";
  switch (mask) {
    case Mask::kNone: return "%l = reshape(%s) : f32[BATCH,HEADS,QUERIES,KEYS]";
    case Mask::kCausal: return positions + "%l = where(%causal, %s, %none)";
    case Mask::kWindow:
      return positions + R"(%reach = constant() values=[40] : i64[] %first = sub(%last, %reach)
          %old = lessorequal(%key, %first) %seen = where(%causal, %s, %none)
          %l = where(%old, %none, %seen))";
    case Mask::kPadding: return padding + "%m = where(%real, %zero, %none) %l = add(%s, %m)";
    case Mask::kLowest:
      return padding + R"(%lowest = constant() values=[-3.4028234e38] : f32[]
          %m = where(%real, %zero, %lowest) %l = add(%m, %s))";
    case Mask::kRandom: return positions + "%l = where(%keeps, %s, %none)";
    case Mask::kBias: return "%wide = convert(%bias) : f32[] %l = add(%s, %wide)";
    case Mask::kCapped: return positions + "%t = tanh(%s) %l = where(%causal, %t, %none)";
    case Mask::kFp16Lowest:
      return positions + R"(%zero = constant() values=[0] : f16[]
          %lowest = constant() values=[-65504] : f16[] %m = where(%causal, %zero, %lowest)
          %wide = convert(%m) : f32[] %l = add(%s, %wide))";
  }
  return {};
}

// From the inputs to %q0, %k0 and %v0.
std::string LastKeyText(AttentionForm::LastKey last_key, double imbalance) {
  using enum AttentionForm::LastKey;
  const auto same = [](std::string_view name) {
    return absl::Substitute("%$00 = convert(%$0) : T[] ", name);
  };
  // Abs keeps the factor from joining the scale of the scores.
  const auto scaled = [](std::string_view name, double factor) {
    return absl::Substitute(R"(%$0_factor = constant() values=[$1] : T[]
        %$0_scaled = mul(%$0, %$0_factor) %$00 = abs(%$0_scaled) )",
                            name, factor);
  };
  const auto replaced = [](std::string_view name, std::string_view value) {
    return absl::Substitute(
        R"(%place = iota() : i64[KEYS,1] %final = constant() values=[LAST] : i64[]
        %is_last = equal(%place, %final) %odd = constant() values=[$1] : T[]
        %$00 = where(%is_last, %odd, %$0) )",
        name, value);
  };
  switch (last_key) {
    case kOrdinary:
      return imbalance == 1 ? same("q") + same("k") + same("v")
                            : scaled("q", imbalance) + scaled("k", 1 / imbalance) + same("v");
    case kHugeScore:
      return "%hundred = constant() values=[100] : T[] %q0 = max(%q, %hundred) " +
             replaced("k", "200") + same("v");
    case kNaNKey: return same("q") + replaced("k", "nan") + same("v");
    case kNaNValue: return same("q") + same("k") + replaced("v", "nan");
  }
  return {};
}

// From the weights %w to %o.
std::string WeightedValuesText(AttentionForm::Values values) {
  using enum AttentionForm::Values;
  switch (values) {
    case kOrdinary: return " %o = matmul(%w, %v_heads) ";
    case kSomeInfinite:
      return R"(%far = constant() values=[3] : T[] %inf = constant() values=[inf] : T[]
          %is_far = greater(%v_heads, %far) %some = where(%is_far, %inf, %v_heads)
          %o = matmul(%w, %some) )";
    case kTiny:
      return R"(%unit = constant() values=[1e-37] : T[] %size = abs(%v_heads)
          %tiny = mul(%size, %unit) %sums = matmul(%w, %tiny) %positive = abs(%sums)
          %o = div(%positive, %unit) )";
  }
  return {};
}

// From %NAME0 to %NAME_heads.
std::string HeadsText(const AttentionForm& form, std::string_view name, std::string_view rows,
                      std::string_view size, int group) {
  std::string text =
      form.splits_heads
          ? "%NAME1 = reshape(%NAME0) : T[BATCH,ROWS,OWN,SIZE] %NAME2 = transpose(%NAME1) "
            "order=[0,2,1,3]"
          : "%NAME2 = reshape(%NAME0) : T[BATCH,OWN,ROWS,SIZE]";
  text += R"( %NAME3 = reshape(%NAME2) : T[BATCH,OWN,1,ROWS,SIZE]
      %NAME4 = expand(%NAME3) : T[BATCH,OWN,GROUP,ROWS,SIZE]
      %NAME_heads = reshape(%NAME4) : T[BATCH,HEADS,ROWS,SIZE] )";
  return absl::StrReplaceAll(text, {{"NAME", name},
                                    {"ROWS", rows},
                                    {"SIZE", size},
                                    {"OWN", absl::StrCat(form.heads / group)},
                                    {"GROUP", absl::StrCat(group)}});
}

void AddLargeForms(const std::function<void(AttentionForm)>& add) {
  using enum Mask;
  for (const int depth : {16, 80, 128, 192, 256})
    add({.batch = 1, .queries = 200, .keys = 300, .depth = depth, .mask = kCausal});
  // Groups take the keys in turn, through several tasks with different counts of tiles.
  for (const Mask mask : {kCausal, kPadding})
    add({.batch = 7, .heads = 5, .queries = 330, .keys = 630, .depth = 64, .mask = mask});
  for (const int depth : {20, 96, 128, 256})
    add({.dtype = "f32", .batch = 1, .queries = 70, .keys = 100, .depth = depth});
  for (const auto values : {AttentionForm::Values::kSomeInfinite, AttentionForm::Values::kTiny})
    add({.dtype = "f32", .queries = 100, .keys = 200, .values = values});
  for (const double imbalance : {1e-37, 1e37})
    add({.dtype = "f32", .queries = 100, .keys = 200, .imbalance = imbalance});
  add({.dtype = "f32", .batch = 1, .queries = 130, .keys = 900, .mask = kCausal});
  add({.dtype = "f32", .queries = 200, .keys = 100, .mask = kCausal, .is_guarded = true});
  add({.dtype = "f32",
       .queries = 100,
       .keys = 200,
       .depth = 128,
       .options = {.precision = Precision::kTf32}});
  // So few queries need no tensor cores.
  for (const Mask mask : {kNone, kWindow, kLowest, kRandom, kBias, kCapped}) {
    const int odd = static_cast<int>(mask) % 2;
    add({.batch = 1,
         .heads = 9,
         .queries = 1 + odd,
         .keys = 700 + odd,
         .depth = 64,
         .group = 3,
         .mask = mask,
         .is_guarded = mask == kRandom});
  }
  add({.dtype = "bf16",
       .batch = 2,
       .heads = 32,
       .queries = 1,
       .keys = 300,
       .depth = 128,
       .group = 4});
  add({.dtype = "f32",
       .heads = 3,
       .queries = 3,
       .keys = 1500,
       .depth = 80,
       .width = 24,
       .mask = kCausal});
  add({.dtype = "f32", .queries = 1, .keys = 200, .values = AttentionForm::Values::kSomeInfinite});
  for (const auto last_key : {AttentionForm::LastKey::kNaNKey, AttentionForm::LastKey::kNaNValue})
    add({.queries = 2, .keys = 90, .depth = 256, .mask = kFp16Lowest, .last_key = last_key});
  // Several tasks for each block.
  for (const char* dtype : {"f16", "f32"}) {
    add({.dtype = dtype,
         .batch = 30,
         .heads = 10,
         .queries = 260,
         .keys = 260,
         .mask = kPadding,
         .is_guarded = true});
  }
}

}  // namespace

Case AttentionForm::ToCase() const {
  std::string text = R"(graph(%q: T[BATCH,QUERIES,HEADS*DEPTH], %k: T[BATCH,KEYS,SHARED*DEPTH],
      %v: T[BATCH,KEYS,SHARED*WIDTH], %lengths: i64[BATCH,1,1,1],
      %keeps: bool[BATCH,1,QUERIES,KEYS], %bias: T[1,HEADS,QUERIES,KEYS]) { )";
  absl::StrAppend(&text, LastKeyText(last_key, imbalance),
                  HeadsText(*this, "q", "QUERIES", "DEPTH", 1),
                  HeadsText(*this, "k", "KEYS", "DEPTH", group),
                  HeadsText(*this, "v", "KEYS", "WIDTH", group), R"(
      %scale = constant() values=[SCALE] : T[] %qs = mul(%q_heads, %scale)
      %kt = transpose(%k_heads) order=[0,1,3,2] %narrow = matmul(%qs, %kt)
      %s = convert(%narrow) : f32[] )",
                  MaskText(mask), R"(
      %top = reducemax(%l) axes=[3] %d = sub(%l, %top) %e = exp(%d) %sum = reducesum(%e) axes=[3]
      %p = div(%e, %sum) )",
                  is_guarded ? R"(%nan = isnan(%p) %nil = constant() values=[0] : f32[]
                                  %g = where(%nan, %nil, %p) %w = convert(%g) : T[])"
                             : "%w = convert(%p) : T[]",
                  WeightedValuesText(values),
                  splits_heads ? R"(%merged = transpose(%o) order=[0,2,1,3]
                                    %y = reshape(%merged) : T[BATCH,QUERIES,HEADS*WIDTH] return %y })"
                               : "return %o }");
  using absl::StrCat;
  text = absl::StrReplaceAll(text, {{"T[", dtype + "["},
                                    {"BATCH", StrCat(batch)},
                                    {"HEADS", StrCat(heads)},
                                    {"SHARED", StrCat(heads / group)},
                                    {"QUERIES", StrCat(queries)},
                                    {"KEYS", StrCat(keys)},
                                    {"LAST", StrCat(keys - 1)},
                                    {"DEPTH", StrCat(depth)},
                                    {"WIDTH", StrCat(width)},
                                    {"PAST", StrCat(keys - queries)},
                                    {"FIFTH", StrCat(keys / 5)},
                                    {"SCALE", depth < 64     ? "0.25"
                                              : depth <= 256 ? "0.125"
                                                             : "0.0625"}});
  // Exact arithmetic on operands that are rounded to tf32 is this far off already.
  return {text, Data::kRandom, options, options.precision == Precision::kTf32 ? 2.0 : 1.0};
}

std::vector<Case> AttentionCases(bool large) {
  using enum Mask;
  std::vector<AttentionForm> forms;
  const auto add = [&](AttentionForm form) {
    forms.push_back(form);
    form.options.mma_sync = true;
    forms.push_back(form);
    if (form.mask == kNone || form.mask == kBias) return;
    form.options.always_skips_hidden_keys = true;
    form.options.mma_sync = !large || form.depth < 64;
    forms.push_back(form);
  };
  const int queries = large ? 330 : 5;
  for (const Mask mask : {kNone, kCausal, kWindow, kPadding, kLowest, kRandom, kBias, kCapped}) {
    const int odd = static_cast<int>(mask) % 2;
    add({.batch = 4,
         .queries = queries,
         .keys = (large ? 400 : 50) + odd,
         .depth = large ? 64 : 16,
         .mask = mask,
         .is_guarded = mask == kRandom});
    add({.dtype = "f32",
         .batch = 3,
         .queries = queries / 2,
         .keys = (large ? 131 : 11) - odd,
         .depth = large ? 64 : 8,
         .mask = mask,
         .is_guarded = mask == kPadding});
  }
  using enum AttentionForm::LastKey;
  for (const auto last_key : {kOrdinary, kHugeScore, kNaNKey, kNaNValue}) {
    AttentionForm form{.batch = 1,
                       .queries = queries,
                       .keys = queries,
                       .depth = 64,
                       .mask = kFp16Lowest,
                       .last_key = last_key};
    add(form);
    form.dtype = "f32";
    if (large) add(form);
  }
  // More queries than keys leave rows with none.
  add({.queries = queries + 4, .keys = queries / 2, .mask = kCausal, .is_guarded = true});
  add({.dtype = "bf16",
       .heads = 6,
       .queries = queries,
       .keys = queries,
       .depth = 32,
       .group = 3,
       .mask = kCausal});
  add({.dtype = "f32",
       .queries = queries,
       .depth = 24,
       .width = 40,
       .options = {.precision = Precision::kTf32}});
  add({.dtype = "f32", .queries = queries, .options = {.precision = Precision::kFp16}});
  add({.queries = queries, .depth = 10, .width = 3, .splits_heads = false});
  // One query against a cache, which is cut into parts where it is long.
  for (const char* dtype : {"f16", "f32"}) {
    add({.dtype = dtype, .heads = 4, .queries = 1, .keys = large ? 3001 : 520, .group = 2});
    add({.dtype = dtype,
         .batch = 3,
         .heads = 1,
         .queries = 1,
         .keys = large ? 1000 : 600,
         .mask = kPadding,
         .is_guarded = true,
         .splits_heads = false});
  }
  if (large) AddLargeForms(add);
  std::vector<Case> cases;
  cases.reserve(forms.size());
  for (const AttentionForm& form : forms) cases.push_back(form.ToCase());
  return cases;
}

std::vector<Case> LargeHeadCases() {
  using enum Mask;
  using enum AttentionForm::LastKey;
  std::vector<AttentionForm> forms;
  // Strips may end beyond the values, and the second half of the depth beyond the keys.
  for (const auto& [depth, width] :
       {std::pair(512, 512), {264, 264}, {330, 290}, {64, 512}, {384, 40}, {640, 520}, {768, 768}})
    forms.push_back({.batch = 1, .queries = 150, .keys = 210, .depth = depth, .width = width});
  for (const Mask mask : {kCausal, kWindow, kPadding, kLowest, kRandom, kBias, kCapped}) {
    forms.push_back({.heads = 1,
                     .queries = 270,
                     .keys = 300 + static_cast<int>(mask) % 2,
                     .depth = 320,
                     .mask = mask,
                     .is_guarded = mask == kRandom});
  }
  for (const auto last_key : {kHugeScore, kNaNKey, kNaNValue}) {
    forms.push_back({.batch = 1,
                     .heads = 1,
                     .queries = 200,
                     .keys = 200,
                     .depth = 384,
                     .mask = kFp16Lowest,
                     .last_key = last_key});
  }
  // Several tasks for each pair of blocks. Some have no keys, and in some most warps have no rows.
  forms.push_back({.batch = 9,
                   .heads = 5,
                   .queries = 140,
                   .keys = 130,
                   .depth = 272,
                   .mask = kPadding,
                   .is_guarded = true});
  forms.push_back({.dtype = "bf16", .batch = 1, .queries = 130, .keys = 40, .depth = 512});
  forms.push_back({.dtype = "f32",
                   .batch = 1,
                   .queries = 130,
                   .keys = 100,
                   .depth = 512,
                   .options = {.precision = Precision::kFp16}});
  // Decoding, with one cache for all heads.
  for (const int heads : {8, 128})
    forms.push_back({.heads = heads,
                     .queries = 1,
                     .keys = 901,
                     .depth = 576,
                     .width = 512,
                     .group = heads,
                     .mask = kPadding,
                     .is_guarded = true});
  std::vector<Case> cases;
  for (AttentionForm& form : forms) {
    form.options.matmul_backend = MatMulBackend::kGenerated;
    cases.push_back(form.ToCase());
    form.options.always_skips_hidden_keys = true;
    if (form.mask != kNone && form.mask != kBias) cases.push_back(form.ToCase());
  }
  return cases;
}

Case RotaryMatMuls(const std::string& dtype, int rows, int size, bool is_interleaved) {
  const auto project = [&](std::string_view name, int heads) {
    return absl::Substitute(R"(%$0w = constant() : T[40,$1*SIZE] %$0p = matmul(%x, %$0w)
        %$0r = reshape(%$0p) : T[2,ROWS,$1,SIZE] %$0h = transpose(%$0r) order=[0,2,1,3] )",
                            name, heads);
  };
  const auto rotate = [&](std::string_view name, int heads) {
    return project(name, heads) +
           absl::Substitute(R"(
        %$0a = slice(%$0h) starts=[0,0,0,0] steps=[1,1,1,$2] : T[2,$1,ROWS,HALF]
        %$0b = slice(%$0h) starts=[0,0,0,$3] steps=[1,1,1,$2] : T[2,$1,ROWS,HALF] %$0n = neg(%$0b)
        %$0n1 = reshape(%$0n) : T[2,$1,ROWS,$4] %$0a1 = reshape(%$0a) : T[2,$1,ROWS,$4]
        %$0t1 = concat(%$0n1, %$0a1) axis=$5 %$0t = reshape(%$0t1) : T[2,$1,ROWS,SIZE]
        %$0c = mul(%$0h, %cos) %$0s = mul(%$0t, %sin) %$0 = add(%$0c, %$0s) )",
                            name, heads, is_interleaved ? 2 : 1, is_interleaved ? 1 : size / 2,
                            is_interleaved ? "HALF,1" : "HALF", is_interleaved ? 4 : 3);
  };
  const std::string text =
      absl::StrCat("graph(%x: T[2,ROWS,40], %cos: T[ROWS,SIZE], %sin: T[ROWS,SIZE]) { ",
                   rotate("q", 3), rotate("k", 1), project("v", 1), "return %q, %k, %vh }");
  return {absl::StrReplaceAll(text, {{"T[", dtype + "["},
                                     {"ROWS", absl::StrCat(rows)},
                                     {"SIZE", absl::StrCat(size)},
                                     {"HALF", absl::StrCat(size / 2)}}),
          Data::kRandom,
          {.matmul_backend = MatMulBackend::kGenerated}};
}

std::vector<Case> JoinedMatMuls(bool large) {
  const int rows = large ? 1100 : 3;
  std::vector<Case> cases = {
      RotaryMatMuls("f16", rows, 64, false), RotaryMatMuls("f32", rows, 16, false),
      RotaryMatMuls("bf16", rows, 128, false), RotaryMatMuls("f16", rows, 32, true),
      // No thread holds both of a pair.
      RotaryMatMuls("f16", rows, 24, false)};
  cases.push_back({absl::Substitute(R"(graph(%x: f16[$0,24]) {
      %u = constant() : f16[16,24] %v = constant() : f16[8,24] %b = constant() : f16[8]
      %p = matmul(%x, %u) transpose_b alpha=0.125 %q = matmul(%x, %v, %b) transpose_b
      %y = transpose(%p) order=[1,0] %z = transpose(%q) order=[1,0] return %y, %z })",
                                    rows),
                   Data::kRandom,
                   {.matmul_backend = MatMulBackend::kGenerated}});
  for (Case portable : std::vector(cases)) {
    portable.options.mma_sync = true;
    cases.push_back(std::move(portable));
  }
  return cases;
}

}  // namespace opf
