// Sparse tensors, which a plan reads as dense ones.
#pragma once

#include "frontend/model/proto.h"
#include "ir/tensor/tensor.h"

namespace opf {

Tensor ReadSparseTensor(const pb::SparseTensorProto& sparse);

// Null if `graph` has no sparse initializer of that name.
const pb::SparseTensorProto* FindSparseInitializer(const pb::GraphProto& graph,
                                                   std::string_view name);

}  // namespace opf
