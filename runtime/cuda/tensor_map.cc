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

CUresult EncodeMatrices(const TensorMap& map, void* buffer, CUtensorMap& encoded) {
  static auto* const kEncode =
      FindInDriver<decltype(cuTensorMapEncodeTiled)>("cuTensorMapEncodeTiled");
  const int64_t width = ByteWidth(map.dtype);
  const std::array<int64_t, 3> sizes = {map.columns, map.rows, map.matrices};
  const std::array<int64_t, 2> strides = {map.pitch * width, map.matrix_stride * width};
  const std::array<int, 3> box = {128 / ByteWidth(map.dtype), map.box_rows, 1};
  const std::array<cuuint32_t, 3> steps = {1, 1, 1};
  return kEncode(&encoded, DataTypeOf(map), sizes.size(),
                 static_cast<std::byte*>(buffer) + map.offset * width,
                 reinterpret_cast<const cuuint64_t*>(sizes.data()),
                 reinterpret_cast<const cuuint64_t*>(strides.data()),
                 reinterpret_cast<const cuuint32_t*>(box.data()), steps.data(),
                 CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
                 CU_TENSOR_MAP_L2_PROMOTION_L2_256B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
}

CUresult EncodeWindows(const TensorMap& map, void* buffer, CUtensorMap& encoded) {
  static auto* const kEncode =
      FindInDriver<decltype(cuTensorMapEncodeIm2col)>("cuTensorMapEncodeIm2col");
  const TensorMap::Windows& windows = map.windows.value();
  const Ints sizes(windows.image.rbegin(), windows.image.rend());
  const int64_t pixel = sizes[0] * ByteWidth(map.dtype);
  const std::array<int64_t, 3> strides = {pixel, pixel * sizes[1], pixel * sizes[1] * sizes[2]};
  // Where the first and the last window begin, from the first and the last pixel.
  std::array<int, 2> first{};
  std::array<int, 2> last{};
  std::array<cuuint32_t, 4> steps = {1, 1, 1, 1};
  for (const int axis : {0, 1}) {
    first[1 - axis] = static_cast<int>(-windows.pads[axis]);
    last[1 - axis] = static_cast<int>((windows.counts[axis] - 1) * windows.strides[axis] -
                                      windows.pads[axis] - (windows.image[axis + 1] - 1));
    steps[2 - axis] = windows.strides[axis];
  }
  return kEncode(&encoded, DataTypeOf(map), sizes.size(), buffer,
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
