#include "runtime/tensor_map.h"

#include <array>

#include "ir/error.h"
#include "runtime/cuda.h"

namespace opf {
namespace {

auto* FindEncoder() {
  void* function = nullptr;
  Check(cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function, 12000,
                                         cudaEnableDefault),
        "looking for TMA in the driver");
  if (function == nullptr) throw DeviceError("the driver has no cuTensorMapEncodeTiled");
  return reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(function);
}

}  // namespace

CUtensorMap Encode(const TensorMap& map, void* buffer) {
  static auto* const kEncode = FindEncoder();
  const int64_t width = ByteWidth(map.dtype);
  const std::array<int64_t, 3> sizes = {map.columns, map.rows, map.matrices};
  const std::array<int64_t, 2> strides = {map.pitch * width, map.matrix_stride * width};
  const std::array<int, 3> box = {128 / ByteWidth(map.dtype), map.box_rows, 1};
  const std::array<cuuint32_t, 3> steps = {1, 1, 1};
  const CUtensorMapDataType wide =
      map.rounds_to_tf32 ? CU_TENSOR_MAP_DATA_TYPE_TFLOAT32 : CU_TENSOR_MAP_DATA_TYPE_FLOAT32;
  CUtensorMap encoded;
  const CUresult result =
      kEncode(&encoded, IsHalf(map.dtype) ? CU_TENSOR_MAP_DATA_TYPE_UINT16 : wide, sizes.size(),
              static_cast<std::byte*>(buffer) + map.offset * width,
              reinterpret_cast<const cuuint64_t*>(sizes.data()),
              reinterpret_cast<const cuuint64_t*>(strides.data()),
              reinterpret_cast<const cuuint32_t*>(box.data()), steps.data(),
              CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
              CU_TENSOR_MAP_L2_PROMOTION_L2_256B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (result != CUDA_SUCCESS) {
    throw DeviceError("the driver refuses a tensor map, with error ", static_cast<int>(result));
  }
  return encoded;
}

}  // namespace opf
