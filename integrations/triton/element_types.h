// The element types that both opfuse and Triton have.
#pragma once

#include <algorithm>
#include <array>
#include <string>

#include "opfuse/opfuse.hpp"
#include "server_api.h"

namespace opfuse::triton {

struct ElementType {
  opfuse_dtype ours;
  api::DataType theirs;
  const char* in_config;
  size_t bytes;
};

inline constexpr auto kElementTypes = std::to_array<ElementType>({
    {OPFUSE_BOOL, api::DataType::kBool, "TYPE_BOOL", 1},
    {OPFUSE_U8, api::DataType::kU8, "TYPE_UINT8", 1},
    {OPFUSE_U16, api::DataType::kU16, "TYPE_UINT16", 2},
    {OPFUSE_U32, api::DataType::kU32, "TYPE_UINT32", 4},
    {OPFUSE_U64, api::DataType::kU64, "TYPE_UINT64", 8},
    {OPFUSE_I8, api::DataType::kI8, "TYPE_INT8", 1},
    {OPFUSE_I16, api::DataType::kI16, "TYPE_INT16", 2},
    {OPFUSE_I32, api::DataType::kI32, "TYPE_INT32", 4},
    {OPFUSE_I64, api::DataType::kI64, "TYPE_INT64", 8},
    {OPFUSE_F16, api::DataType::kF16, "TYPE_FP16", 2},
    {OPFUSE_F32, api::DataType::kF32, "TYPE_FP32", 4},
    {OPFUSE_F64, api::DataType::kF64, "TYPE_FP64", 8},
    {OPFUSE_BF16, api::DataType::kBF16, "TYPE_BF16", 2},
});

inline const ElementType& ElementTypeOf(const Tensor& tensor) {
  const auto* found = std::ranges::find(kElementTypes, tensor.dtype(), &ElementType::ours);
  if (found != kElementTypes.end()) return *found;
  throw Error(OPFUSE_UNSUPPORTED,
              "the backend cannot pass the element type of '" + tensor.name() + "'");
}

}  // namespace opfuse::triton
