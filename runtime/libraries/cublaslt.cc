// cuBLASLt is column-major, so it computes the transposed result: its A is our b, its B is our a,
// and its bias runs along our columns.
#include "runtime/libraries/cublaslt.h"

#include <cublasLt.h>

#include <algorithm>
#include <bit>

#include "runtime/cuda/cuda_library.h"
#include "support/error.h"

namespace opf {
namespace {

constexpr int64_t kMaxBatch = 65535;

struct LtFunctions {
  CudaLibrary library{"libcublasLt.so.13"};
  OPFUSE_CUDA_FUNCTION(library, cublasLtCreate);
  OPFUSE_CUDA_FUNCTION(library, cublasLtDestroy);
  OPFUSE_CUDA_FUNCTION(library, cublasLtGetStatusString);
  OPFUSE_CUDA_FUNCTION(library, cublasLtGetVersion);
  OPFUSE_CUDA_FUNCTION(library, cublasLtMatmul);
  OPFUSE_CUDA_FUNCTION(library, cublasLtMatmulAlgoGetHeuristic);
  OPFUSE_CUDA_FUNCTION(library, cublasLtMatmulDescCreate);
  OPFUSE_CUDA_FUNCTION(library, cublasLtMatmulDescDestroy);
  OPFUSE_CUDA_FUNCTION(library, cublasLtMatmulDescSetAttribute);
  OPFUSE_CUDA_FUNCTION(library, cublasLtMatmulPreferenceCreate);
  OPFUSE_CUDA_FUNCTION(library, cublasLtMatmulPreferenceDestroy);
  OPFUSE_CUDA_FUNCTION(library, cublasLtMatmulPreferenceSetAttribute);
  OPFUSE_CUDA_FUNCTION(library, cublasLtMatrixLayoutCreate);
  OPFUSE_CUDA_FUNCTION(library, cublasLtMatrixLayoutDestroy);
  OPFUSE_CUDA_FUNCTION(library, cublasLtMatrixLayoutSetAttribute);
};

const LtFunctions& LtApi() {
  static const LtFunctions kApi;
  return kApi;
}

void CheckLt(cublasStatus_t status) {
  if (status != CUBLAS_STATUS_SUCCESS)
    throw DeviceError("cuBLASLt failed: ", LtApi().cublasLtGetStatusString(status));
}

template <class Object>
using Owned = std::unique_ptr<Object, cublasStatus_t (*)(Object*)>;

cudaDataType_t LtType(DType dtype) {
  switch (dtype) {
    case DType::kF16: return CUDA_R_16F;
    case DType::kBF16: return CUDA_R_16BF;
    case DType::kF64: return CUDA_R_64F;
    case DType::kI8: return CUDA_R_8I;
    case DType::kI32: return CUDA_R_32I;
    case DType::kF8E4M3: return CUDA_R_8F_E4M3;
    default: return CUDA_R_32F;
  }
}

cublasLtEpilogue_t Epilogue(const CublasLtCall& call) {
  const bool bias = call.addend == CublasLtCall::Addend::kBias;
  switch (call.activation) {
    case CublasLtCall::Activation::kRelu:
      return bias ? CUBLASLT_EPILOGUE_RELU_BIAS : CUBLASLT_EPILOGUE_RELU;
    case CublasLtCall::Activation::kGeluTanh:
      return bias ? CUBLASLT_EPILOGUE_GELU_BIAS : CUBLASLT_EPILOGUE_GELU;
    default: return bias ? CUBLASLT_EPILOGUE_BIAS : CUBLASLT_EPILOGUE_DEFAULT;
  }
}

Owned<cublasLtMatmulDescOpaque_t> DescribeOperation(const CublasLtCall& call, const void* addend) {
  cublasComputeType_t compute = call.tf32 ? CUBLAS_COMPUTE_32F_FAST_TF32 : CUBLAS_COMPUTE_32F;
  if (call.operand_type == DType::kF64) compute = CUBLAS_COMPUTE_64F;
  if (call.operand_type == DType::kI8) compute = CUBLAS_COMPUTE_32I;
  cublasLtMatmulDesc_t operation = nullptr;
  CheckLt(LtApi().cublasLtMatmulDescCreate(&operation, compute, LtType(Widened(call.result_type))));
  Owned<cublasLtMatmulDescOpaque_t> owned(operation, LtApi().cublasLtMatmulDescDestroy);
  const auto set = [&](cublasLtMatmulDescAttributes_t attribute, auto value) {
    CheckLt(LtApi().cublasLtMatmulDescSetAttribute(operation, attribute, static_cast<void*>(&value),
                                                   sizeof(value)));
  };
  set(CUBLASLT_MATMUL_DESC_TRANSA, call.b.transposed ? CUBLAS_OP_T : CUBLAS_OP_N);
  set(CUBLASLT_MATMUL_DESC_TRANSB, call.a.transposed ? CUBLAS_OP_T : CUBLAS_OP_N);
  set(CUBLASLT_MATMUL_DESC_EPILOGUE, Epilogue(call));
  if (call.addend == CublasLtCall::Addend::kBias) set(CUBLASLT_MATMUL_DESC_BIAS_POINTER, addend);
  return owned;
}

Owned<cublasLtMatrixLayoutOpaque_t> DescribeMatrix(DType dtype, int64_t rows, int64_t columns,
                                                   const MatrixLayout& stored, int64_t batch) {
  if (stored.transposed) std::swap(rows, columns);
  cublasLtMatrixLayout_t layout = nullptr;
  CheckLt(LtApi().cublasLtMatrixLayoutCreate(&layout, LtType(dtype), columns, rows, stored.pitch));
  Owned<cublasLtMatrixLayoutOpaque_t> owned(layout, LtApi().cublasLtMatrixLayoutDestroy);
  const auto set = [&](cublasLtMatrixLayoutAttribute_t attribute, auto value) {
    CheckLt(LtApi().cublasLtMatrixLayoutSetAttribute(layout, attribute, &value, sizeof(value)));
  };
  if (batch > 1) {
    set(CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT, static_cast<int32_t>(batch));
    set(CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET, stored.batch_stride);
  }
  return owned;
}

MatrixLayout ResultLayout(const CublasLtCall& call) {
  return {.batch_stride = call.m * call.n, .pitch = call.n};
}

struct Matrices {
  Matrices(const CublasLtCall& call, int64_t batch)
      : a(DescribeMatrix(call.operand_type, call.m, call.k, call.a, batch)),
        b(DescribeMatrix(call.operand_type, call.k, call.n, call.b, batch)),
        result(DescribeMatrix(call.result_type, call.m, call.n, ResultLayout(call), batch)) {}

  Owned<cublasLtMatrixLayoutOpaque_t> a, b, result;
};

// Large batches run in parts. A multiple of 16 keeps each part as aligned as the first.
int64_t BatchPart(const CublasLtCall& call) {
  return call.batch <= kMaxBatch ? call.batch : kMaxBatch / 16 * 16;
}

class CublasLtLauncher : public Launcher {
 public:
  CublasLtLauncher(std::shared_ptr<cublasLtContext> handle, const CublasLtCall& call,
                   const cublasLtMatmulHeuristicResult_t& choice, LibraryWorkspace& workspace)
      : handle_(std::move(handle)),
        call_(call),
        choice_(choice),
        workspace_(workspace.Of(static_cast<int64_t>(choice.workspaceSize))) {}

  void Enqueue(const Arguments& arguments, cudaStream_t stream) const override {
    if (call_.operand_type == DType::kF64) return EnqueueAs<double>(arguments, stream);
    if (call_.operand_type == DType::kI8) return EnqueueAs<int32_t>(arguments, stream);
    EnqueueAs<float>(arguments, stream);
  }

 private:
  template <class Scale>
  void EnqueueAs(const Arguments& arguments, cudaStream_t stream) const {
    const bool adds_matrix = call_.addend == CublasLtCall::Addend::kMatrix;
    const auto alpha = static_cast<Scale>(call_.alpha);
    const Scale beta = adds_matrix ? 1 : 0;
    void* addend = arguments.buffers[call_.addend_argument];
    void* result = arguments.buffers.back();
    const auto operation = DescribeOperation(call_, addend);
    for (int64_t first = 0; first < call_.batch; first += BatchPart(call_)) {
      const Matrices matrices(call_, std::min(BatchPart(call_), call_.batch - first));
      const auto at = [&](void* base, const MatrixLayout& layout, DType dtype) {
        return static_cast<std::byte*>(base) +
               (layout.offset + first * layout.batch_stride) * ByteWidth(dtype);
      };
      const auto operand = [&](const MatrixLayout& layout) {
        return at(arguments.buffers[layout.argument], layout, call_.operand_type);
      };
      CheckLt(LtApi().cublasLtMatmul(
          handle_.get(), operation.get(), &alpha, operand(call_.b), matrices.b.get(),
          operand(call_.a), matrices.a.get(), &beta,
          at(adds_matrix ? addend : result, ResultLayout(call_), call_.result_type),
          matrices.result.get(), at(result, ResultLayout(call_), call_.result_type),
          matrices.result.get(), &choice_.algo, workspace_.get(), choice_.workspaceSize, stream));
    }
  }

  std::shared_ptr<cublasLtContext> handle_;
  CublasLtCall call_;
  cublasLtMatmulHeuristicResult_t choice_;
  std::shared_ptr<void> workspace_;
};

Owned<cublasLtMatmulPreferenceOpaque_t> Preferences(uint64_t most_workspace_bytes) {
  cublasLtMatmulPreference_t preference = nullptr;
  CheckLt(LtApi().cublasLtMatmulPreferenceCreate(&preference));
  Owned<cublasLtMatmulPreferenceOpaque_t> owned(preference,
                                                LtApi().cublasLtMatmulPreferenceDestroy);
  const auto set = [&](cublasLtMatmulPreferenceAttributes_t attribute, auto value) {
    CheckLt(
        LtApi().cublasLtMatmulPreferenceSetAttribute(preference, attribute, &value, sizeof(value)));
  };
  set(CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, most_workspace_bytes);
  // The other schemes hold partial sums in the result's type, or add them in no fixed order.
  set(CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK, uint32_t{CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE});
  for (const auto attribute :
       {CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES,
        CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES}) {
    set(attribute, uint32_t{kBufferAlignment});
  }
  return owned;
}

}  // namespace

CublasLt::CublasLt() {
  cublasLtHandle_t handle = nullptr;
  CheckLt(LtApi().cublasLtCreate(&handle));
  handle_.reset(handle, LtApi().cublasLtDestroy);
}

int64_t CublasLt::Version() { return static_cast<int64_t>(LtApi().cublasLtGetVersion()); }

Launchers CublasLt::Propose(const CublasLtCall& call, int most, LibraryWorkspace& workspace) const {
  constexpr int64_t kMaxWorkspaceBytes = int64_t{32} << 20;
  // The heuristic reads only the alignment of the bias.
  const auto operation = DescribeOperation(call, std::bit_cast<const void*>(kBufferAlignment));
  const Matrices matrices(call, BatchPart(call));
  std::vector<cublasLtMatmulHeuristicResult_t> results(most);
  int count = 0;
  const cublasStatus_t status = LtApi().cublasLtMatmulAlgoGetHeuristic(
      handle_.get(), operation.get(), matrices.b.get(), matrices.a.get(), matrices.result.get(),
      matrices.result.get(),
      Preferences(std::min(workspace.most_bytes(), kMaxWorkspaceBytes)).get(), most, results.data(),
      &count);
  if (status == CUBLAS_STATUS_NOT_SUPPORTED) return {};
  CheckLt(status);
  Launchers launchers;
  for (int i = 0; i < count; ++i) {
    if (results[i].state != CUBLAS_STATUS_SUCCESS) continue;
    launchers.push_back(std::make_shared<CublasLtLauncher>(handle_, call, results[i], workspace));
  }
  return launchers;
}

}  // namespace opf
