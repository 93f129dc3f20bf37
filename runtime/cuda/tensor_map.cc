#include "runtime/cuda/tensor_map.h"

#include <array>

#include "runtime/cuda/driver.h"
#include "support/error.h"

namespace opf {
namespace {

CUtensorMapDataType DataTypeOf(const TensorMap& map) {
  if (IsByte(map.dtype)) return CU_TENSOR_MAP_DATA_TYPE_UINT8;
  if (map.dtype == DType::kI32) return CU_TENSOR_MAP_DATA_TYPE_INT32;
  if (IsHalf(map.dtype)) return CU_TENSOR_MAP_DATA_TYPE_UINT16;
  return map.rounds_to_tf32 ? CU_TENSOR_MAP_DATA_TYPE_TFLOAT32 : CU_TENSOR_MAP_DATA_TYPE_FLOAT32;
}

void* FirstElement(const TensorMap& map, void* buffer) {
  return static_cast<std::byte*>(buffer) + map.offset * ByteWidth(map.dtype);
}

// The innermost axis comes first. A box has `extents` along the next two.
CUresult EncodeTiled(const TensorMap& map, void* buffer, std::span<const int64_t> sizes,
                     std::span<const int64_t> strides, std::array<cuuint32_t, 2> extents,
                     CUtensorMap& encoded) {
  static auto* const kEncode =
      FindInDriver<decltype(cuTensorMapEncodeTiled)>("cuTensorMapEncodeTiled");
  const cuuint32_t width = ByteWidth(map.dtype);
  const std::array<cuuint32_t, 5> box = {map.box_bytes / width, extents[0], extents[1], 1, 1};
  const std::array<cuuint32_t, 5> steps = {1, 1, 1, 1, 1};
  // What lies beside a short row is another block's to read.
  return kEncode(
      &encoded, DataTypeOf(map), sizes.size(), FirstElement(map, buffer),
      reinterpret_cast<const cuuint64_t*>(sizes.data()),
      reinterpret_cast<const cuuint64_t*>(strides.data()), box.data(), steps.data(),
      CU_TENSOR_MAP_INTERLEAVE_NONE,
      map.box_bytes == 64 ? CU_TENSOR_MAP_SWIZZLE_64B : CU_TENSOR_MAP_SWIZZLE_128B,
      map.box_bytes == 64 ? CU_TENSOR_MAP_L2_PROMOTION_NONE : CU_TENSOR_MAP_L2_PROMOTION_L2_256B,
      CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
}

CUresult EncodeMatrices(const TensorMap& map, void* buffer, CUtensorMap& encoded) {
  const int64_t width = ByteWidth(map.dtype);
  return EncodeTiled(map, buffer, std::array{map.columns, map.rows, map.matrices},
                     std::array{map.pitch * width, map.matrix_stride * width},
                     {static_cast<cuuint32_t>(map.box_rows), 1}, encoded);
}

// In bytes, from one pixel, one row and so on to the next.
Ints StridesOfImage(const TensorMap& map, const Ints& sizes) {
  Ints strides = {map.pitch * ByteWidth(map.dtype)};
  for (size_t axis = 1; axis + 1 < sizes.size(); ++axis)
    strides.push_back(strides.back() * sizes[axis]);
  return strides;
}

// A planar image has a depth of 1.
CUresult EncodePatches(const TensorMap& map, void* buffer, CUtensorMap& encoded) {
  const TensorMap::Windows& windows = map.windows.value();
  Ints sizes(windows.image.rbegin(), windows.image.rend());
  if (windows.taps.size() == 2) sizes.insert(sizes.end() - 1, 1);
  return EncodeTiled(
      map, buffer, sizes, StridesOfImage(map, sizes),
      {static_cast<cuuint32_t>(windows.patch[1]), static_cast<cuuint32_t>(windows.patch[0])},
      encoded);
}

CUresult EncodeWindows(const TensorMap& map, void* buffer, CUtensorMap& encoded) {
  static auto* const kEncode =
      FindInDriver<decltype(cuTensorMapEncodeIm2col)>("cuTensorMapEncodeIm2col");
  const TensorMap::Windows& windows = map.windows.value();
  if (!windows.patch.empty()) return EncodePatches(map, buffer, encoded);
  const Ints sizes(windows.image.rbegin(), windows.image.rend());
  const Ints strides = StridesOfImage(map, sizes);
  // Where the first and the last window begin, from the first and the last pixel.
  std::array<int, 3> first{};
  std::array<int, 3> last{};
  std::array<cuuint32_t, 5> steps = {1, 1, 1, 1, 1};
  for (size_t axis = 0, own = windows.taps.size(); own-- > 0; ++axis) {
    first[own] = static_cast<int>(-windows.pads[axis]);
    last[own] = static_cast<int>((windows.counts[axis] - 1) * windows.strides[axis] -
                                 windows.pads[axis] - (windows.image[axis + 1] - 1));
    steps[own + 1] = windows.strides[axis];
  }
  return kEncode(&encoded, DataTypeOf(map), sizes.size(), FirstElement(map, buffer),
                 reinterpret_cast<const cuuint64_t*>(sizes.data()),
                 reinterpret_cast<const cuuint64_t*>(strides.data()), first.data(), last.data(),
                 128 / ByteWidth(map.dtype), map.box_rows, steps.data(),
                 CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
                 CU_TENSOR_MAP_L2_PROMOTION_L2_256B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
}

}  // namespace

CUtensorMap Encode(const TensorMap& map, void* buffer) {
  CUtensorMap encoded;
  const CUresult result = (map.windows ? EncodeWindows : EncodeMatrices)(map, buffer, encoded);
  if (result != CUDA_SUCCESS) {
    throw DeviceError("the driver refuses a tensor map, with error ", static_cast<int>(result));
  }
  return encoded;
}

}  // namespace opf
