#include "codegen/matmul/tensor_cores.h"

#include "absl/strings/str_join.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/substitute.h"

namespace opf {

namespace {

// PTX lists each sum of a thread as an operand, so an instruction is spelled for each width.
std::string ListSums(int count, std::string_view form) {
  return absl::StrJoin(Range(0, count), ", ", [&](std::string* out, int64_t i) {
    absl::StrAppend(out, absl::StrReplaceAll(form, {{"#", absl::StrCat(i)}}));
  });
}

// The end of the instruction's name, and its last operands, which neither negate nor transpose.
std::pair<std::string_view, std::string_view> WgmmaFormOf(DType dtype) {
  switch (dtype) {
    case DType::kI8: return {"k32.s32.s8.s8", ""};
    case DType::kU8: return {"k32.s32.u8.s8", ""};
    case DType::kF8E4M3: return {"k32.f32.e4m3.e4m3", ", 1, 1"};
    case DType::kF16: return {"k16.f32.f16.f16", ", 1, 1, 0, 0"};
    case DType::kBF16: return {"k16.f32.bf16.bf16", ", 1, 1, 0, 0"};
    default: return {"k8.f32.tf32.tf32", ", 1, 1"};
  }
}

}  // namespace

std::string_view OperandsName(DType dtype) {
  if (dtype == DType::kF32) return "Tf32";
  if (IsByte(dtype)) return IsSigned(dtype) ? "I8" : "U8";
  return dtype == DType::kF16 ? "F16" : "Bf16";
}

std::string WgmmaSource(DType dtype, int columns) {
  const int sums = columns / 2;
  const auto [types, options] = WgmmaFormOf(dtype);
  return absl::Substitute(R"(  static void Wgmma($3 (&sums)[$0], u64 a, u64 b, bool adds) {
    asm volatile("{ .reg .pred adds; setp.ne.b32 adds, %$1, 0;"
        "wgmma.mma_async.sync.aligned.m64n$2$4 {$5}, %$0, %$6, adds$7; }"
        : $8
        : "l"(a), "l"(b), "r"(int{adds}));
  }
)",
                          sums, sums + 2, columns, IsByte(dtype) ? "i32" : "f32", types,
                          ListSums(sums, "%#"), sums + 1, options,
                          ListSums(sums, IsByte(dtype) ? R"("+r"(sums[#]))" : R"("+f"(sums[#]))"));
}

std::string RegisterWgmmaSource(DType dtype, int columns, DepthOfB depth) {
  const int sums = columns / 2;
  const bool tf32 = dtype == DType::kF32;
  return absl::Substitute(
      R"(  static void Wgmma(f32 (&sums)[$0], const u32 (&a)[4], u64 b, bool adds) {
    asm volatile("{ .reg .pred adds; setp.ne.b32 adds, %$1, 0;"
        "wgmma.mma_async.sync.aligned.m64n$2k$3.f32.$4.$4 {$5}, $6, adds, 1, 1$7; }"
        : $8
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "r"(int{adds}));
  }
)",
      sums, sums + 5, columns, tf32 ? 8 : 16, tf32 ? "tf32" : Name(dtype), ListSums(sums, "%#"),
      absl::Substitute("{%$0, %$1, %$2, %$3}, %$4", sums, sums + 1, sums + 2, sums + 3, sums + 4),
      tf32                              ? ""
      : depth == DepthOfB::kDownColumns ? ", 1"
                                        : ", 0",
      ListSums(sums, R"("+f"(sums[#]))"));
}

std::string MatrixSource(const TensorMap& map) {
  const int width = ByteWidth(map.dtype);
  return absl::Substitute("{reinterpret_cast<const u8*>(in$0 + $1), $2, $3, $4}", map.argument,
                          map.offset, map.pitch * width,
                          map.matrices > 1 ? map.matrix_stride * width : 0, map.columns * width);
}

}  // namespace opf
