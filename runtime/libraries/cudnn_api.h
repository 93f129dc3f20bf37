// The few declarations of cuDNN 9's convolution API that opfuse uses, so that it builds without
// cuDNN. They are the same in every 9.x release.
#pragma once

#include <cuda_runtime_api.h>

#include <array>
#include <cstddef>

// NOLINTBEGIN(readability-identifier-naming)
struct cudnnContext;
struct cudnnDescriptor;

struct cudnnAlgorithmInfo {
  int algorithm;
  int status;
  float time;
  size_t memory;
  int deterministic;
  int math;
  std::array<int, 3> reserved;
};

extern "C" {
size_t cudnnGetVersion();
const char* cudnnGetErrorString(int status);
int cudnnCreate(cudnnContext** handle);
int cudnnDestroy(cudnnContext* handle);
int cudnnSetStream(cudnnContext* handle, cudaStream_t stream);

int cudnnCreateTensorDescriptor(cudnnDescriptor** tensor);
int cudnnSetTensorNdDescriptor(cudnnDescriptor* tensor, int type, int rank, const int* sizes,
                               const int* strides);
int cudnnDestroyTensorDescriptor(cudnnDescriptor* tensor);

int cudnnCreateFilterDescriptor(cudnnDescriptor** filter);
int cudnnSetFilterNdDescriptor(cudnnDescriptor* filter, int type, int format, int rank,
                               const int* sizes);
int cudnnDestroyFilterDescriptor(cudnnDescriptor* filter);

int cudnnCreateConvolutionDescriptor(cudnnDescriptor** convolution);
int cudnnSetConvolutionNdDescriptor(cudnnDescriptor* convolution, int rank, const int* pads,
                                    const int* strides, const int* dilations, int mode,
                                    int compute_type);
int cudnnSetConvolutionGroupCount(cudnnDescriptor* convolution, int groups);
int cudnnSetConvolutionMathType(cudnnDescriptor* convolution, int math);
int cudnnDestroyConvolutionDescriptor(cudnnDescriptor* convolution);

// The forward calls take the input and then the filter; the backward calls, the reverse.
using cudnnPropose = int(cudnnContext* handle, const cudnnDescriptor* first,
                         const cudnnDescriptor* second, const cudnnDescriptor* convolution,
                         const cudnnDescriptor* result, int most, int* count,
                         cudnnAlgorithmInfo* algorithms);
using cudnnMeasure = int(cudnnContext* handle, const cudnnDescriptor* first,
                         const cudnnDescriptor* second, const cudnnDescriptor* convolution,
                         const cudnnDescriptor* result, int algorithm, size_t* bytes);
using cudnnConvolve = int(cudnnContext* handle, const void* alpha, const cudnnDescriptor* first,
                          const void* first_data, const cudnnDescriptor* second,
                          const void* second_data, const cudnnDescriptor* convolution,
                          int algorithm, void* workspace, size_t workspace_bytes, const void* beta,
                          const cudnnDescriptor* result, void* result_data);
cudnnPropose cudnnGetConvolutionForwardAlgorithm_v7, cudnnGetConvolutionBackwardDataAlgorithm_v7;
cudnnMeasure cudnnGetConvolutionForwardWorkspaceSize, cudnnGetConvolutionBackwardDataWorkspaceSize;
cudnnConvolve cudnnConvolutionForward, cudnnConvolutionBackwardData;
}
// NOLINTEND(readability-identifier-naming)

namespace opf::cudnn {

inline constexpr int kFloat = 0, kDouble = 1, kHalf = 2, kBFloat16 = 9;
inline constexpr int kChannelsFirst = 0;
inline constexpr int kCrossCorrelation = 1;
inline constexpr int kTensorOpMath = 1, kFmaMath = 3;
// The algorithms after these are FFT and Winograd, which lose precision and spread NaN.
inline constexpr int kLastDirectForward = 2, kLastDirectBackward = 1;
inline constexpr int kMaxAlgorithms = 16;

}  // namespace opf::cudnn
