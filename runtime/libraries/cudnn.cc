// A Conv is cuDNN's forward convolution, and a ConvTranspose its backward pass for data.
#include "runtime/libraries/cudnn.h"

#include <cudnn_frontend.h>

#include <algorithm>
#include <bit>
#include <cstdlib>
#include <numeric>

#include "absl/container/flat_hash_set.h"
#include "ir/sizes/index_map.h"
#include "runtime/cuda/cuda_library.h"
#include "support/error.h"

// Where the frontend looks up cuDNN's functions.
void* cudnn_frontend::cudnn_dlhandle = nullptr;

namespace opf {
namespace {

namespace fe = cudnn_frontend;

struct DnnFunctions {
  DnnFunctions() { fe::cudnn_dlhandle = library.handle(); }

  CudaLibrary library{"libcudnn.so.9"};
  OPFUSE_CUDA_FUNCTION(library, cudnnCreate);
  OPFUSE_CUDA_FUNCTION(library, cudnnDestroy);
  OPFUSE_CUDA_FUNCTION(library, cudnnGetErrorString);
  OPFUSE_CUDA_FUNCTION(library, cudnnGetVersion);
  OPFUSE_CUDA_FUNCTION(library, cudnnSetStream);
};

const DnnFunctions& DnnApi() {
  static const DnnFunctions kApi;
  return kApi;
}

void CheckDnn(cudnnStatus_t status) {
  if (status != CUDNN_STATUS_SUCCESS)
    throw DeviceError("cuDNN failed: ", DnnApi().cudnnGetErrorString(status));
}

fe::DataType_t DnnType(DType dtype) {
  if (dtype == DType::kF16) return fe::DataType_t::HALF;
  if (dtype == DType::kBF16) return fe::DataType_t::BFLOAT16;
  return dtype == DType::kF64 ? fe::DataType_t::DOUBLE : fe::DataType_t::FLOAT;
}

// `leading`, then `spatial`. cuDNN has no 1-D convolution, so a single axis gets `unit` in front.
Ints Axes(Ints leading, const Ints& spatial, int64_t unit) {
  if (spatial.size() == 1) leading.push_back(unit);
  leading.insert(leading.end(), spatial.begin(), spatial.end());
  return leading;
}

// The ids of a graph's tensors.
enum ConvTensor : int64_t { kImage = 1, kWeights, kResult };

Ints SizesOf(ConvTensor tensor, const ConvShape& shape, int64_t batch) {
  if (tensor == kWeights)
    return Axes({shape.narrow_channels, shape.wide_channels / shape.groups}, shape.kernel, 1);
  const bool is_wide = (tensor == kResult) == shape.transposed;
  return is_wide ? Axes({batch, shape.wide_channels}, shape.wide, 1)
                 : Axes({batch, shape.narrow_channels}, shape.narrow, 1);
}

int64_t SampleElements(ConvTensor tensor, const ConvShape& shape) {
  return Product(SizesOf(tensor, shape, 1));
}

// A batch runs in parts, which keeps indices within 32 bits and bounds the workspace.
int64_t SamplesPerPart(const ConvShape& shape) {
  constexpr int64_t kMaxPartElements = int64_t{1} << 29;
  const int64_t sample = std::max(SampleElements(kImage, shape), SampleElements(kResult, shape));
  int64_t samples = std::max<int64_t>(kMaxPartElements / sample, 1);
  if (samples > kBufferAlignment) samples -= samples % kBufferAlignment;
  return std::min(samples, shape.batch);
}

// From one part of the batch to the next, or 0 if there is only one.
int64_t PartStrideBytes(ConvTensor tensor, const ConvCall& call) {
  const int64_t samples = SamplesPerPart(call.shape);
  if (tensor == kWeights || samples == call.shape.batch) return 0;
  return samples * SampleElements(tensor, call.shape) * ByteWidth(call.dtype);
}

template <class ConvAttributes>
ConvAttributes WindowOf(const ConvShape& shape) {
  ConvAttributes window;
  window.set_padding(Axes({}, shape.pads, 0))
      .set_stride(Axes({}, shape.strides, 1))
      .set_dilation(Axes({}, shape.dilations, 1));
  return window;
}

// The convolution of `batch` samples. cuDNN infers the groups from the numbers of channels.
std::shared_ptr<fe::graph::Graph> ConvGraph(const ConvCall& call, int64_t batch) {
  const auto describe = [&](fe::graph::Tensor_attributes& tensor, ConvTensor id) {
    const Ints sizes = SizesOf(id, call.shape, batch);
    tensor.set_uid(id)
        .set_dim(sizes)
        .set_stride(RowMajorStrides(sizes))
        .set_alignment(std::gcd(kBufferAlignment, PartStrideBytes(id, call)));
  };
  auto graph = std::make_shared<fe::graph::Graph>();
  graph->set_io_data_type(DnnType(call.dtype)).set_compute_data_type(DnnType(Widened(call.dtype)));
  const auto image = graph->tensor({});
  const auto weights = graph->tensor({});
  describe(*image, kImage);
  describe(*weights, kWeights);
  const auto result =
      call.shape.transposed
          ? graph->conv_dgrad(image, weights,
                              WindowOf<fe::graph::Conv_dgrad_attributes>(call.shape))
          : graph->conv_fprop(image, weights,
                              WindowOf<fe::graph::Conv_fprop_attributes>(call.shape));
  describe(result->set_output(true), kResult);
  return graph;
}

void DeselectUnfitEngines(fe::graph::Graph& graph, const ConvCall& call,
                          int64_t most_workspace_bytes) {
  using enum fe::NumericalNote_t;
  constexpr int64_t kMaxWorkspaceBytes = int64_t{6} << 30;
  graph.deselect_workspace_greater_than(std::min(most_workspace_bytes, kMaxWorkspaceBytes));
  graph.deselect_numeric_notes(
      {NONDETERMINISTIC, DOWN_CONVERT_INPUTS, REDUCED_PRECISION_REDUCTION});
  // These lose precision and spread NaN.
  graph.deselect_numeric_notes(
      {FFT, WINOGRAD, WINOGRAD_TILE_4x4, WINOGRAD_TILE_6x6, WINOGRAD_TILE_13x13});
  // Tensor cores round fp32 to tf32.
  if (call.dtype == DType::kF32 && !call.tf32) graph.deselect_numeric_notes({TENSOR_CORE});
  // These would compile at every start, and the frontend needs a shared libcudart to capture them.
  graph.deselect_behavior_notes({fe::BehaviorNote_t::RUNTIME_COMPILATION});
}

// One of a graph's execution plans, built.
struct DnnPlan {
  std::shared_ptr<const fe::graph::Graph> graph;
  int64_t index;

  int64_t workspace_bytes() const { return graph->get_workspace_size_plan_at_index(index); }
};

// The first `most` plans for `batch` samples, in the order of the library's heuristic.
std::vector<DnnPlan> BuildPlans(cudnnHandle_t handle, const ConvCall& call, int64_t batch, int most,
                                int64_t most_workspace_bytes) {
  const std::shared_ptr<fe::graph::Graph> graph = ConvGraph(call, batch);
  if (graph->validate().is_bad() || graph->build_operation_graph(handle).is_bad() ||
      graph->create_execution_plans({fe::HeurMode_t::A, fe::HeurMode_t::FALLBACK}).is_bad()) {
    return {};
  }
  DeselectUnfitEngines(*graph, call, most_workspace_bytes);
  std::vector<DnnPlan> plans;
  absl::flat_hash_set<std::string> names;  // The two modes list some engines alike.
  for (int64_t i = 0; i < graph->get_execution_plan_count() && std::ssize(plans) < most; ++i) {
    std::string name;
    if (graph->get_plan_name_at_index(i, name).is_good() && names.insert(name).second &&
        graph->build_plan_at_index(i).is_good()) {
      plans.push_back({graph, i});
    }
  }
  return plans;
}

class ConvLauncher : public Launcher {
 public:
  // `parts` has a plan for each part of the batch.
  ConvLauncher(std::shared_ptr<cudnnContext> handle, ConvCall call, std::vector<DnnPlan> parts,
               std::shared_ptr<void> workspace)
      : handle_(std::move(handle)),
        call_(std::move(call)),
        parts_(std::move(parts)),
        workspace_(std::move(workspace)) {}

  void Enqueue(const Arguments& arguments, cudaStream_t stream) const override {
    CheckDnn(DnnApi().cudnnSetStream(handle_.get(), stream));
    std::unordered_map<int64_t, void*> addresses = {
        {kImage, arguments.buffers[call_.image_argument]},
        {kWeights, arguments.buffers[call_.weights_argument]},
        {kResult, arguments.buffers.back()}};
    for (const auto& [graph, index] : parts_) {
      // Graph::execute would open every shared libcudart that it finds, and warn if there are two.
      fe::error_t status = graph->execute_cudnn_plan_with_uid(handle_.get(), addresses,
                                                              workspace_.get(), index, {}, {}, {});
      if (status.is_bad()) throw DeviceError("cuDNN failed: ", status.get_message());
      for (const ConvTensor id : {kImage, kResult})
        addresses[id] = static_cast<std::byte*>(addresses[id]) + PartStrideBytes(id, call_);
    }
  }

 private:
  std::shared_ptr<cudnnContext> handle_;  // It must outlive the plans.
  ConvCall call_;
  std::vector<DnnPlan> parts_;
  std::shared_ptr<void> workspace_;
};

}  // namespace

Cudnn::Cudnn() {
  cudnnHandle_t handle = nullptr;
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

Launchers Cudnn::Propose(const ConvCall& call, int most, LibraryWorkspace& workspace) const {
  const int64_t samples = SamplesPerPart(call.shape);
  // A shorter last part always runs on its own favourite.
  std::vector<DnnPlan> last_part;
  if (const int64_t rest = call.shape.batch % samples; rest > 0) {
    last_part = BuildPlans(handle_.get(), call, rest, 1, workspace.most_bytes());
    if (last_part.empty()) return {};
  }
  Launchers launchers;
  for (const DnnPlan& plan :
       BuildPlans(handle_.get(), call, samples, most, workspace.most_bytes())) {
    std::vector<DnnPlan> parts(call.shape.batch / samples, plan);
    parts.insert(parts.end(), last_part.begin(), last_part.end());
    const int64_t bytes = std::max(parts.front().workspace_bytes(), parts.back().workspace_bytes());
    launchers.push_back(
        std::make_shared<ConvLauncher>(handle_, call, std::move(parts), workspace.Of(bytes)));
  }
  return launchers;
}

}  // namespace opf
