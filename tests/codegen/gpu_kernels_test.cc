#include <gmock/gmock.h>

#include <random>

#include "absl/strings/substitute.h"
#include "engine/program.h"
#include "harness/kernel_cases.h"
#include "harness/random_graph.h"
#include "harness/split_accuracy.h"
#include "ir/graph/text.h"
#include "runtime/cuda/devices.h"

namespace opf {
namespace {

constexpr int kMostCandidates = 64;

class GpuMachine : public Machine {
 public:
  DeviceDescription description() const override { return gpu_.description(); }

  void Load(const std::vector<const Launch*>& launches) override {
    gpu_.kernels().Load(KernelsOf(launches));
    for (const Launch* launch : launches) launchers_[launch] = EveryLauncher(*launch);
  }

  int CountCandidates(const Launch& launch) override {
    return static_cast<int>(launchers_.at(&launch).size());
  }

  bool Run(const Launch& launch, int candidate,
           const std::vector<GuardedBytes*>& arguments) override {
    std::vector<DeviceMemory> memory;
    std::vector<void*> buffers;
    for (GuardedBytes* argument : arguments) {
      const std::span<std::byte> bytes = argument->with_guards();
      void* start = memory.emplace_back(Allocate(std::ssize(bytes), "a test")).get();
      Copy(start, bytes.data(), std::ssize(bytes), gpu_.stream());
      buffers.push_back(static_cast<std::byte*>(start) + GuardedBytes::kGuard);
    }
    Arguments on_gpu = gpu_.ArgumentsFor(buffers);
    on_gpu.is_backward = RunsBackward(launch, candidate);
    launchers_.at(&launch)[candidate]->Enqueue(on_gpu, gpu_.stream());
    for (size_t i = 0; i < arguments.size(); ++i) {
      const std::span<std::byte> bytes = arguments[i]->with_guards();
      Copy(bytes.data(), memory[i].get(), std::ssize(bytes), gpu_.stream());
    }
    Synchronize(gpu_.stream());
    return std::exchange(*on_gpu.fault, 0) == 0;
  }

 private:
  // The library's algorithms, and also the kernels that stand behind them.
  Launchers EveryLauncher(const Launch& launch) {
    Launchers all;
    const bool has_library = std::ranges::any_of(launch.candidates, [](const Call& call) {
      return !std::holds_alternative<KernelCall>(call);
    });
    if (has_library) all = gpu_.LaunchersFor(launch, kMostCandidates);
    for (const KernelCall* call : KernelsOf({&launch})) {
      all.push_back(gpu_.kernels().LauncherFor(*call));
    }
    return all;
  }

  Gpu gpu_{0};
  std::map<const Launch*, Launchers> launchers_;
};

class NeedsGpu : public testing::Test {
 protected:
  void SetUp() override {
    if (FindGpus().gpus.empty()) GTEST_SKIP() << FindGpus().why_none;
  }
};

class GpuKernels : public NeedsGpu, public testing::WithParamInterface<Family> {};

TEST_P(GpuKernels, MatchTheEvaluator) {
  GpuMachine machine;
  CheckCases(GetParam().cases(), machine);
}

std::vector<Family> AllFamilies() {
  std::vector<Family> families = SmallFamilies();
  std::ranges::copy(LargeFamilies(), std::back_inserter(families));
  return families;
}

INSTANTIATE_TEST_SUITE_P(, GpuKernels, testing::ValuesIn(AllFamilies()),
                         testing::PrintToStringParamName());

class GpuSplitGemms : public NeedsGpu, public testing::WithParamInterface<bool> {};

TEST_P(GpuSplitGemms, AreAsExactAsFp32InEveryElement) {
  GpuMachine machine;
  CheckSplitAccuracy(machine, GetParam(), Fp32Parts::kHalves, 130, 200, {16, 200, 1000});
  // No number of parts divides this depth, so each sum is one tile's.
  CheckSplitAccuracy(machine, GetParam(), Fp32Parts::kHalves, 9, 24, {32768 + 32});
  CheckSplitConvAccuracy(machine, GetParam(), 130, 40, {4, 40, 2048});
}

INSTANTIATE_TEST_SUITE_P(MmaSync, GpuSplitGemms, testing::Bool());

using GpuTf32Parts = NeedsGpu;

TEST_F(GpuTf32Parts, AreAsExactAsFp32InEveryElement) {
  GpuMachine machine;
  CheckSplitAccuracy(machine, false, Fp32Parts::kTf32, 130, 200, {16, 200, 1000});
  CheckSplitAccuracy(machine, false, Fp32Parts::kTf32, 9, 24, {8192 - 32});
}

using GpuSplitBias = NeedsGpu;

// Without the correction they are 3.5e-7 and 9e-8.
TEST_F(GpuSplitBias, DoesNotAddUpOverLayers) {
  GpuMachine of_halves;
  CheckSplitBias(of_halves, Fp32Parts::kHalves, 8e-8);
  GpuMachine of_parts;
  CheckSplitBias(of_parts, Fp32Parts::kTf32, 3e-8);
}

using GpuPrograms = NeedsGpu;

// The oracle gives each buffer its own memory. This is the real way: an arena and a CUDA graph.
TEST_F(GpuPrograms, MatchTheEvaluatorBeforeAndAfterTuning) {
  std::vector<Case> cases = {Softmax("f32[1400,768]", 1), Softmax("f16[9,300000]", 1)};
  for (int seed = 0; seed < 20; ++seed) cases.push_back({RandomGraph(seed), Data::kWhole});
  // Towers that run side by side, each of them kernels that start early.
  std::string towers = "graph(%x: f32[300,64], %w: f32[64,64]) { %y0 = neg(%x)";
  for (int i = 1; i <= 8; ++i) {
    absl::SubstituteAndAppend(&towers, R"( %w$0 = constant() : f32[64,64] %a$0 = matmul(%x, %w$0)
        %b$0 = relu(%a$0) %c$0 = matmul(%b$0, %w) %m$0 = reducemax(%c$0) axes=[0]
        %y$0 = add(%y$1, %m$0))",
                              i, i - 1);
  }
  cases.push_back(
      {towers + " return %y8 }", Data::kRandom, {.matmul_backend = MatMulBackend::kGenerated}});
  const Backend backend({.device = Options::Device::kCuda});
  cudaStream_t stream = backend.gpu()->stream();
  for (const Case& test : cases) {
    SCOPED_TRACE(test.graph);
    const std::vector<Tensor> inputs = InputsFor(test);
    const std::vector<Tensor> expected = ExpectedOutputs(test, inputs);
    std::vector<TensorView> views;
    views.reserve(inputs.size());
    for (const Tensor& input : inputs) views.push_back(TensorView::Of({"", input}));
    Program program(ParseGraph(test.graph), {.passes = test.options}, backend);
    ExpectOutputs(test, program.Run(views, stream), expected);
    program.Tune(views);
    program.Poison();
    ExpectOutputs(test, program.Run(views, stream), expected);
  }
}

// One input and one output of over 2^31 bytes each, checked at sampled positions.
class GpuHugeTensors : public NeedsGpu {
 protected:
  static constexpr int64_t kRows = 46403;
  static constexpr int64_t kColumns = 46400;
  static constexpr int64_t kElements = kRows * kColumns;
  // A prime, so that an index that wraps around finds another value.
  static constexpr int64_t kPeriod = 1000003;

  GpuHugeTensors() : pattern_(kPeriod) { std::ranges::generate(pattern_, std::mt19937()); }

  uint8_t Input(int64_t position) const { return pattern_[position % kPeriod]; }

  void Check(const std::string& body, const std::function<uint8_t(int64_t)>& expected) {
    Gpu gpu(0);
    const Case test{
        absl::Substitute("graph(%x: u8[$0,$1]) { $2 return %y }", kRows, kColumns, body)};
    const Plan plan = PlanFor(test, gpu.description());
    ASSERT_EQ(plan.launches().size(), 1);
    const DeviceMemory input = MakeInput(gpu.stream());
    const DeviceMemory output = Allocate(kElements, "a test");
    for (const auto& launcher : gpu.LaunchersFor(*plan.launches()[0], kMostCandidates)) {
      FillWithNaN(output.get(), kElements, gpu.stream());
      launcher->Enqueue(gpu.ArgumentsFor({input.get(), output.get()}), gpu.stream());
      for (const int64_t first : {int64_t{0}, kElements / 2, (int64_t{1} << 31) - kSample / 2,
                                  kElements - kColumns - kSample / 2, kElements - kSample}) {
        std::vector<uint8_t> got(kSample);
        Copy(got.data(), static_cast<uint8_t*>(output.get()) + first, kSample, gpu.stream());
        Synchronize(gpu.stream());
        for (int64_t i = 0; i < kSample; ++i) ASSERT_EQ(got[i], expected(first + i)) << first + i;
      }
    }
  }

 private:
  static constexpr int64_t kSample = 4096;

  DeviceMemory MakeInput(cudaStream_t stream) const {
    DeviceMemory memory = Allocate(kElements, "a test");
    auto* start = static_cast<uint8_t*>(memory.get());
    Copy(start, pattern_.data(), kPeriod, stream);
    for (int64_t filled = kPeriod; filled < kElements; filled *= 2) {
      Copy(start + filled, start, std::min(filled, kElements - filled), stream);
    }
    return memory;
  }

  std::vector<uint8_t> pattern_;
};

TEST_F(GpuHugeTensors, Loop) {
  Check("%n = bitwisenot(%x) %y = mul(%n, %x)", [&](int64_t i) { return ~Input(i) * Input(i); });
}

TEST_F(GpuHugeTensors, Transpose) {
  Check("%y = transpose(%x) order=[1,0]",
        [&](int64_t i) { return Input(i % kRows * kColumns + i / kRows); });
}

TEST_F(GpuHugeTensors, Row) {
  std::map<int64_t, uint8_t> sums;
  Check("%s = reducesum(%x) axes=[1] %y = sub(%x, %s)", [&](int64_t i) {
    const auto [sum, is_new] = sums.emplace(i / kColumns, 0);
    for (int64_t j = 0; is_new && j < kColumns; ++j) sum->second += Input(i - i % kColumns + j);
    return Input(i) - sum->second;
  });
}

}  // namespace
}  // namespace opf
