// The operands here are whole numbers, so an engine that keeps its promises is exact: any rounding
// of an operand or of a partial sum shows.
#include <gmock/gmock.h>

#include <fstream>
#include <random>

#include "ir/eval/evaluator.h"
#include "runtime/cuda/devices.h"
#include "runtime/gpu.h"

namespace opf {
namespace {

// As many as the tuner tries.
constexpr int kMostEngines = 8;

Tensor WholeNumbers(DType dtype, const Ints& sizes, int64_t limit) {
  std::mt19937 random(limit);
  std::vector<int64_t> values(Product(sizes));
  for (int64_t& value : values) value = std::uniform_int_distribution(-limit, limit)(random);
  return Tensor::Of(dtype, sizes, values);
}

// A batch of 2, with 3 taps and a pad of 1 on each axis.
ConvShape PaddedConv(bool transposed, int rank, int64_t channels, int64_t groups, int64_t stride) {
  const int64_t size = rank == 3 ? 4 : 8;
  return {.transposed = transposed,
          .batch = 2,
          .groups = groups,
          .wide_channels = channels,
          .narrow_channels = 32,
          .wide = Ints(rank, size),
          .narrow = Ints(rank, size / stride),
          .kernel = Ints(rank, 3),
          .strides = Ints(rank, stride),
          .dilations = Ints(rank, 1),
          .pads = Ints(rank, 1)};
}

class GpuCudnn : public testing::Test {
 protected:
  void SetUp() override {
    if (FindGpus().gpus.empty()) GTEST_SKIP() << FindGpus().why_none;
    if (Cudnn::Version() == 0) GTEST_SKIP() << "cuDNN is not installed";
    gpu_.emplace(0);
    workspace_.emplace(gpu_->memory(), MemoryPolicy().most_workspace_bytes);
  }

  cudaStream_t stream() const { return gpu_->stream(); }

  DeviceMemory Upload(const Tensor& tensor) const {
    DeviceMemory memory = Allocate(tensor.bytes(), "a test");
    Copy(memory.get(), tensor.data(), tensor.bytes(), stream());
    Synchronize(stream());
    return memory;
  }

  Launchers Propose(const ConvShape& shape, DType dtype, int most) {
    return Cudnn().Propose({.shape = shape, .dtype = dtype, .weights_argument = 1}, most,
                           *workspace_);
  }

  // Each engine's first launch is in a CUDA graph, as in a run that is not tuned.
  void ExpectExactEngines(const ConvShape& shape, DType dtype) {
    SCOPED_TRACE(absl::StrCat(Name(dtype), " ", shape.ToString()));
    const auto sizes = [](Ints leading, const Ints& spatial) {
      leading.insert(leading.end(), spatial.begin(), spatial.end());
      return leading;
    };
    Ints from = sizes({shape.batch, shape.wide_channels}, shape.wide);
    Ints to = sizes({shape.batch, shape.narrow_channels}, shape.narrow);
    if (shape.transposed) std::swap(from, to);
    // In fp32 they have more bits than tf32 holds.
    const Tensor image = WholeNumbers(dtype, from, IsHalf(dtype) ? 255 : 8191);
    const Tensor weights = WholeNumbers(
        dtype, sizes({shape.narrow_channels, shape.wide_channels / shape.groups}, shape.kernel), 2);
    const Tensor expected =
        EvaluatePrimitive(shape.transposed ? Op::kConvTranspose : Op::kConv,
                          attr::Conv{ToShape(shape.pads), shape.strides, shape.dilations},
                          {image, weights}, {dtype, ToShape(to)});

    const std::array memory = {Upload(image), Upload(weights), Upload(expected)};
    const Arguments arguments{.buffers = {memory[0].get(), memory[1].get(), memory[2].get()}};
    const Launchers launchers = Propose(shape, dtype, kMostEngines);
    EXPECT_FALSE(launchers.empty());
    for (size_t i = 0; i < launchers.size(); ++i) {
      FillWithNaN(memory[2].get(), expected.bytes(), stream());
      LaunchGraph(GraphOf(*launchers[i], arguments, 1), stream());
      const Tensor actual = Download(memory[2].get(), expected.type(), stream());
      EXPECT_EQ(actual.ToVector<double>(), expected.ToVector<double>()) << "engine " << i;
    }
  }

  void ExpectExactEngines(DType dtype) {
    for (const bool transposed : {false, true}) {
      for (const int rank : {1, 2, 3}) {
        // The passes keep these from the releases whose kernels for them are faulty.
        if (rank == 3 && IsHalf(dtype) && Cudnn::Version() >= 90800 && Cudnn::Version() < 91600)
          continue;
        ExpectExactEngines(PaddedConv(transposed, rank, 32, 1, 1), dtype);
        ExpectExactEngines(PaddedConv(transposed, rank, 3, 1, 2), dtype);
        ExpectExactEngines(PaddedConv(transposed, rank, 64, 4, 2), dtype);
        ExpectExactEngines(PaddedConv(transposed, rank, 32, 32, 1), dtype);
      }
    }
  }

 private:
  std::optional<Gpu> gpu_;
  std::optional<LibraryWorkspace> workspace_;
};

TEST_F(GpuCudnn, IsExactInFp16) { ExpectExactEngines(DType::kF16); }
TEST_F(GpuCudnn, IsExactInBf16) { ExpectExactEngines(DType::kBF16); }
TEST_F(GpuCudnn, IsExactInFp32) { ExpectExactEngines(DType::kF32); }
TEST_F(GpuCudnn, IsExactInFp64) { ExpectExactEngines(DType::kF64); }

TEST_F(GpuCudnn, OpensNoSharedCudaRuntime) {
  const auto is_open = [] {
    std::ifstream maps("/proc/self/maps");
    return std::string(std::istreambuf_iterator(maps), {}).find("libcudart") != std::string::npos;
  };
  if (is_open()) GTEST_SKIP() << "something else has opened it";
  ExpectExactEngines(PaddedConv(false, 2, 32, 1, 1), DType::kF16);
  EXPECT_FALSE(is_open());
}

// The parts have 3, 3 and 1 samples, and the second starts at an odd element.
TEST_F(GpuCudnn, RunsAHugeBatchInParts) {
  constexpr int64_t kSide = 12001;
  constexpr int64_t kSample = kSide * kSide;
  const ConvShape shape{.batch = 7,
                        .wide_channels = 1,
                        .narrow_channels = 1,
                        .wide = {kSide, kSide},
                        .narrow = {kSide, kSide},
                        .kernel = {1, 1},
                        .strides = {1, 1},
                        .dilations = {1, 1},
                        .pads = {0, 0}};
  const int64_t bytes = shape.batch * kSample * ByteWidth(DType::kF16);
  const DeviceMemory image = Allocate(bytes, "a test");
  const DeviceMemory result = Allocate(bytes, "a test");
  const DeviceMemory weights = Upload(Tensor::Scalar(DType::kF16, 3));
  const auto at = [](const DeviceMemory& memory, int64_t element) {
    return static_cast<uint16_t*>(memory.get()) + element;
  };
  // Both ends of each sample get a value of their own.
  std::map<int64_t, double> marks;
  Check(cudaMemsetAsync(image.get(), 0, bytes, stream()), "a test");
  for (int end = 0; end < 2 * shape.batch; ++end) {
    const int64_t element = (end + 1) / 2 * kSample - end % 2;
    Copy(at(image, element), Tensor::Scalar(DType::kF16, marks[element] = end + 1).data(), 2,
         stream());
  }
  const Launchers launchers = Propose(shape, DType::kF16, 2);
  EXPECT_FALSE(launchers.empty());
  for (const auto& launcher : launchers) {
    FillWithNaN(result.get(), bytes, stream());
    launcher->Enqueue({.buffers = {image.get(), weights.get(), result.get()}}, stream());
    for (const auto& [element, value] : marks)
      EXPECT_EQ(Download(at(result, element), {DType::kF16, {}}, stream()).At<double>(0),
                3 * value);
  }
}

}  // namespace
}  // namespace opf
