// A Conv is cuDNN's forward convolution, and a ConvTranspose its backward pass for data.
#include "runtime/libraries/cudnn.h"

#include <algorithm>
#include <cstdlib>

#include "ir/sizes/index_map.h"
#include "runtime/cuda/cuda_library.h"
#include "runtime/libraries/cudnn_api.h"
#include "support/error.h"

namespace opf {
namespace {

struct DnnFunctions {
  CudaLibrary library{"libcudnn.so.9"};
  OPFUSE_CUDA_FUNCTION(library, cudnnConvolutionBackwardData);
  OPFUSE_CUDA_FUNCTION(library, cudnnConvolutionForward);
  OPFUSE_CUDA_FUNCTION(library, cudnnCreate);
  OPFUSE_CUDA_FUNCTION(library, cudnnCreateConvolutionDescriptor);
  OPFUSE_CUDA_FUNCTION(library, cudnnCreateFilterDescriptor);
  OPFUSE_CUDA_FUNCTION(library, cudnnCreateTensorDescriptor);
  OPFUSE_CUDA_FUNCTION(library, cudnnDestroy);
  OPFUSE_CUDA_FUNCTION(library, cudnnDestroyConvolutionDescriptor);
  OPFUSE_CUDA_FUNCTION(library, cudnnDestroyFilterDescriptor);
  OPFUSE_CUDA_FUNCTION(library, cudnnDestroyTensorDescriptor);
  OPFUSE_CUDA_FUNCTION(library, cudnnGetConvolutionBackwardDataAlgorithm_v7);
  OPFUSE_CUDA_FUNCTION(library, cudnnGetConvolutionBackwardDataWorkspaceSize);
  OPFUSE_CUDA_FUNCTION(library, cudnnGetConvolutionForwardAlgorithm_v7);
  OPFUSE_CUDA_FUNCTION(library, cudnnGetConvolutionForwardWorkspaceSize);
  OPFUSE_CUDA_FUNCTION(library, cudnnGetErrorString);
  OPFUSE_CUDA_FUNCTION(library, cudnnGetVersion);
  OPFUSE_CUDA_FUNCTION(library, cudnnSetConvolutionGroupCount);
  OPFUSE_CUDA_FUNCTION(library, cudnnSetConvolutionMathType);
  OPFUSE_CUDA_FUNCTION(library, cudnnSetConvolutionNdDescriptor);
  OPFUSE_CUDA_FUNCTION(library, cudnnSetFilterNdDescriptor);
  OPFUSE_CUDA_FUNCTION(library, cudnnSetStream);
  OPFUSE_CUDA_FUNCTION(library, cudnnSetTensorNdDescriptor);
};

const DnnFunctions& DnnApi() {
  static const DnnFunctions kApi;
  return kApi;
}

void CheckDnn(int status) {
  if (status != 0) throw DeviceError("cuDNN failed: ", DnnApi().cudnnGetErrorString(status));
}

using Descriptor = std::shared_ptr<cudnnDescriptor>;

Descriptor Create(int (*create)(cudnnDescriptor**), int (*destroy)(cudnnDescriptor*)) {
  cudnnDescriptor* descriptor = nullptr;
  CheckDnn(create(&descriptor));
  return {descriptor, destroy};
}

int DnnType(DType dtype) {
  if (dtype == DType::kF16) return cudnn::kHalf;
  if (dtype == DType::kBF16) return cudnn::kBFloat16;
  return dtype == DType::kF64 ? cudnn::kDouble : cudnn::kFloat;
}

// `leading`, then `spatial`. cuDNN has no 1-D convolution, so a single axis gets `unit` in front.
std::vector<int> Axes(const Ints& leading, const Ints& spatial, int unit) {
  std::vector<int> axes(leading.begin(), leading.end());
  if (spatial.size() == 1) axes.push_back(unit);
  axes.insert(axes.end(), spatial.begin(), spatial.end());
  return axes;
}

Descriptor DescribeImages(DType dtype, int64_t batch, int64_t channels, const Ints& spatial) {
  const std::vector<int> sizes = Axes({batch, channels}, spatial, 1);
  const Ints strides = RowMajorStrides({sizes.begin(), sizes.end()});
  Descriptor tensor =
      Create(DnnApi().cudnnCreateTensorDescriptor, DnnApi().cudnnDestroyTensorDescriptor);
  CheckDnn(DnnApi().cudnnSetTensorNdDescriptor(tensor.get(), DnnType(dtype),
                                               static_cast<int>(sizes.size()), sizes.data(),
                                               Axes(strides, {}, 1).data()));
  return tensor;
}

// The descriptors of `batch` samples, in the order of the call.
struct Problem {
  Problem(const ConvCall& call, int64_t batch) {
    const ConvShape& shape = call.shape;
    const Descriptor wide = DescribeImages(call.dtype, batch, shape.wide_channels, shape.wide);
    const Descriptor narrow =
        DescribeImages(call.dtype, batch, shape.narrow_channels, shape.narrow);
    const Descriptor filter =
        Create(DnnApi().cudnnCreateFilterDescriptor, DnnApi().cudnnDestroyFilterDescriptor);
    const std::vector<int> sizes =
        Axes({shape.narrow_channels, shape.wide_channels / shape.groups}, shape.kernel, 1);
    const int rank = static_cast<int>(sizes.size());
    CheckDnn(DnnApi().cudnnSetFilterNdDescriptor(filter.get(), DnnType(call.dtype),
                                                 cudnn::kChannelsFirst, rank, sizes.data()));
    first = shape.transposed ? filter : wide;
    second = shape.transposed ? narrow : filter;
    result = shape.transposed ? wide : narrow;

    convolution = Create(DnnApi().cudnnCreateConvolutionDescriptor,
                         DnnApi().cudnnDestroyConvolutionDescriptor);
    CheckDnn(DnnApi().cudnnSetConvolutionNdDescriptor(
        convolution.get(), rank - 2, Axes({}, shape.pads, 0).data(),
        Axes({}, shape.strides, 1).data(), Axes({}, shape.dilations, 1).data(),
        cudnn::kCrossCorrelation, DnnType(Widened(call.dtype))));
    CheckDnn(
        DnnApi().cudnnSetConvolutionGroupCount(convolution.get(), static_cast<int>(shape.groups)));
    // Left alone, cuDNN would use tf32 for fp32.
    const bool tensor_cores = call.tf32 || IsHalf(call.dtype);
    CheckDnn(DnnApi().cudnnSetConvolutionMathType(
        convolution.get(), tensor_cores ? cudnn::kTensorOpMath : cudnn::kFmaMath));
  }

  Descriptor first, second, convolution, result;
};

// A run of samples that one call takes.
struct Part {
  int64_t first_sample;
  Problem problem;
};

int64_t SampleElements(const ConvShape& shape, bool wide) {
  return wide ? shape.wide_channels * Product(shape.wide)
              : shape.narrow_channels * Product(shape.narrow);
}

// Smaller parts keep indices within 32 bits, and bound the workspace.
std::vector<Part> SplitBatch(const ConvCall& call) {
  const ConvShape& shape = call.shape;
  constexpr int64_t kMaxPartElements = int64_t{1} << 29;
  const int64_t sample = std::max(SampleElements(shape, true), SampleElements(shape, false));
  int64_t samples = std::max<int64_t>(kMaxPartElements / sample, 1);
  if (samples > kBufferAlignment) samples -= samples % kBufferAlignment;
  std::vector<Part> parts;
  for (int64_t first = 0; first < shape.batch; first += samples) {
    parts.push_back({first, Problem(call, std::min(samples, shape.batch - first))});
  }
  return parts;
}

struct Algorithm {
  int number;
  int64_t workspace_bytes;
  std::shared_ptr<void> workspace;
};

class ConvLauncher : public Launcher {
 public:
  ConvLauncher(std::shared_ptr<cudnnContext> handle, ConvCall call, std::vector<Part> parts,
               Algorithm algorithm)
      : handle_(std::move(handle)),
        call_(std::move(call)),
        parts_(std::move(parts)),
        algorithm_(std::move(algorithm)) {}

  void Enqueue(const Arguments& arguments, cudaStream_t stream) const override {
    CheckDnn(DnnApi().cudnnSetStream(handle_.get(), stream));
    if (call_.dtype == DType::kF64) return EnqueueAs<double>(arguments);
    EnqueueAs<float>(arguments);
  }

 private:
  template <class Scale>
  void EnqueueAs(const Arguments& arguments) const {
    const bool transposed = call_.shape.transposed;
    const Scale one = 1;
    const Scale zero = 0;
    for (const Part& part : parts_) {
      const auto at = [&](void* base, bool wide) {
        return static_cast<std::byte*>(base) +
               part.first_sample * SampleElements(call_.shape, wide) * ByteWidth(call_.dtype);
      };
      const void* x = at(arguments.buffers[call_.image_argument], !transposed);
      const void* weights = arguments.buffers[call_.weights_argument];
      const Problem& problem = part.problem;
      CheckDnn(
          (transposed ? DnnApi().cudnnConvolutionBackwardData : DnnApi().cudnnConvolutionForward)(
              handle_.get(), &one, problem.first.get(), transposed ? weights : x,
              problem.second.get(), transposed ? x : weights, problem.convolution.get(),
              algorithm_.number, algorithm_.workspace.get(), algorithm_.workspace_bytes, &zero,
              problem.result.get(), at(arguments.buffers.back(), transposed)));
    }
  }

  std::shared_ptr<cudnnContext> handle_;
  ConvCall call_;
  std::vector<Part> parts_;
  Algorithm algorithm_;
};

// The direct, deterministic algorithms, in the order of the library's heuristic.
std::vector<int> RankAlgorithms(cudnnContext* handle, const Problem& problem, bool transposed) {
  std::vector<cudnnAlgorithmInfo> found(cudnn::kMaxAlgorithms);
  int count = 0;
  const auto propose = transposed ? DnnApi().cudnnGetConvolutionBackwardDataAlgorithm_v7
                                  : DnnApi().cudnnGetConvolutionForwardAlgorithm_v7;
  if (propose(handle, problem.first.get(), problem.second.get(), problem.convolution.get(),
              problem.result.get(), cudnn::kMaxAlgorithms, &count, found.data()) != 0) {
    return {};
  }
  std::vector<int> numbers;
  for (const cudnnAlgorithmInfo& info : std::span(found).first(count)) {
    const bool direct =
        info.algorithm <= (transposed ? cudnn::kLastDirectBackward : cudnn::kLastDirectForward);
    if (info.status == 0 && direct && info.deterministic != 0 &&
        std::ranges::count(numbers, info.algorithm) == 0) {
      numbers.push_back(info.algorithm);
    }
  }
  return numbers;
}

std::optional<int64_t> WorkspaceBytes(cudnnContext* handle, const std::vector<Part>& parts,
                                      bool transposed, int algorithm) {
  constexpr size_t kMaxWorkspaceBytes = size_t{6} << 30;
  const auto measure = transposed ? DnnApi().cudnnGetConvolutionBackwardDataWorkspaceSize
                                  : DnnApi().cudnnGetConvolutionForwardWorkspaceSize;
  size_t most = 0;
  for (const auto& [first_sample, problem] : parts) {
    size_t bytes = 0;
    if (measure(handle, problem.first.get(), problem.second.get(), problem.convolution.get(),
                problem.result.get(), algorithm, &bytes) != 0 ||
        bytes > kMaxWorkspaceBytes) {
      return std::nullopt;
    }
    most = std::max(most, bytes);
  }
  return most;
}

}  // namespace

Cudnn::Cudnn() {
  cudnnContext* handle = nullptr;
  CheckDnn(DnnApi().cudnnCreate(&handle));
  handle_.reset(handle, DnnApi().cudnnDestroy);
}

int64_t Cudnn::Version() {
  if (std::getenv("OPFUSE_NO_CUDNN") != nullptr) return 0;
  try {
    return static_cast<int64_t>(DnnApi().cudnnGetVersion());
  } catch (const Error&) {
    return 0;
  }
}

std::shared_ptr<void> Cudnn::WorkspaceOf(int64_t bytes) {
  std::shared_ptr<void> workspace = workspace_.lock();
  if (bytes > 0 && (!workspace || bytes > workspace_bytes_)) {
    workspace_ = workspace = Allocate(bytes, "cuDNN's workspace");
    workspace_bytes_ = bytes;
  }
  return workspace;
}

Launchers Cudnn::Propose(const ConvCall& call, int most) {
  const std::vector<Part> parts = SplitBatch(call);
  Launchers launchers;
  for (const int number : RankAlgorithms(handle_.get(), parts[0].problem, call.shape.transposed)) {
    const std::optional<int64_t> bytes =
        WorkspaceBytes(handle_.get(), parts, call.shape.transposed, number);
    if (!bytes || std::ssize(launchers) == most) continue;
    launchers.push_back(std::make_shared<ConvLauncher>(
        handle_, call, parts, Algorithm{number, *bytes, WorkspaceOf(*bytes)}));
  }
  return launchers;
}

}  // namespace opf
