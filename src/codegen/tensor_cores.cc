#include "codegen/tensor_cores.h"

#include "absl/strings/str_join.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/substitute.h"

namespace opf {

std::string_view OperandsName(DType dtype) {
  if (dtype == DType::kF32) return "Tf32";
  return dtype == DType::kF16 ? "F16" : "Bf16";
}

// PTX lists each sum of a thread as an operand, so the instruction is spelled for each width.
std::string WgmmaSource(DType dtype, int columns) {
  const Ints sums = Range(0, columns / 2);
  const auto list = [&](std::string_view form) {
    return absl::StrJoin(sums, ", ", [&](std::string* out, int64_t i) {
      absl::StrAppend(out, absl::StrReplaceAll(form, {{"#", absl::StrCat(i)}}));
    });
  };
  const bool tf32 = dtype == DType::kF32;
  return absl::Substitute(R"(  static void Wgmma(f32 (&sums)[$0], u64 a, u64 b, bool adds) {
    asm volatile("{ .reg .pred adds; setp.ne.b32 adds, %$1, 0;"
        "wgmma.mma_async.sync.aligned.m64n$2k$3.f32.$4.$4 {$5}, %$0, %$6, adds, 1, 1$7; }"
        : $8
        : "l"(a), "l"(b), "r"(int{adds}));
  }
)",
                          sums.size(), sums.size() + 2, columns, tf32 ? 8 : 16,
                          tf32 ? "tf32" : Name(dtype), list("%#"), sums.size() + 1,
                          tf32 ? "" : ", 0, 0", list(R"("+f"(sums[#]))"));
}

std::string MatrixSource(const TensorMap& map) {
  const int width = ByteWidth(map.dtype);
  return absl::Substitute("{reinterpret_cast<const u8*>(in$0 + $1), $2, $3, $4}", map.argument,
                          map.offset, map.pitch * width,
                          map.matrices > 1 ? map.matrix_stride * width : 0, map.columns * width);
}

}  // namespace opf
