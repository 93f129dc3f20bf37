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

}  // namespace

std::string_view OperandsName(DType dtype) {
  if (dtype == DType::kF32) return "Tf32";
  return dtype == DType::kF16 ? "F16" : "Bf16";
}

std::string WgmmaSource(DType dtype, int columns) {
  const int sums = columns / 2;
  const bool tf32 = dtype == DType::kF32;
  return absl::Substitute(R"(  static void Wgmma(f32 (&sums)[$0], u64 a, u64 b, bool adds) {
    asm volatile("{ .reg .pred adds; setp.ne.b32 adds, %$1, 0;"
        "wgmma.mma_async.sync.aligned.m64n$2k$3.f32.$4.$4 {$5}, %$0, %$6, adds, 1, 1$7; }"
        : $8
        : "l"(a), "l"(b), "r"(int{adds}));
  }
)",
                          sums, sums + 2, columns, tf32 ? 8 : 16, tf32 ? "tf32" : Name(dtype),
                          ListSums(sums, "%#"), sums + 1, tf32 ? "" : ", 0, 0",
                          ListSums(sums, R"("+f"(sums[#]))"));
}

std::string RegisterWgmmaSource(DType dtype, int columns) {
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
      tf32 ? "" : ", 1", ListSums(sums, R"("+f"(sums[#]))"));
}

std::string MatrixSource(const TensorMap& map) {
  const int width = ByteWidth(map.dtype);
  return absl::Substitute("{reinterpret_cast<const u8*>(in$0 + $1), $2, $3, $4}", map.argument,
                          map.offset, map.pitch * width,
                          map.matrices > 1 ? map.matrix_stride * width : 0, map.columns * width);
}

}  // namespace opf
