// Generated kernels with no GPU: run on the CPU, and assembled for three generations of GPU.
#include <gmock/gmock.h>
#include <gtest/gtest-spi.h>

#include <random>

#include "harness/host_machine.h"
#include "harness/kernel_cases.h"
#include "harness/split_accuracy.h"
#include "runtime/cuda/nvrtc.h"
#include "support/parallel.h"

namespace opf {
namespace {

using HostKernels = testing::TestWithParam<Family>;

TEST_P(HostKernels, MatchTheEvaluator) {
  HostMachine machine;
  CheckCases(GetParam().cases(), machine);
}

INSTANTIATE_TEST_SUITE_P(Small, HostKernels, testing::ValuesIn(SmallFamilies()),
                         testing::PrintToStringParamName());
// These take minutes on a CPU, and run with --gtest_also_run_disabled_tests.
INSTANTIATE_TEST_SUITE_P(DISABLED_Large, HostKernels, testing::ValuesIn(LargeFamilies()),
                         testing::PrintToStringParamName());

TEST(HostClusters, ALongRowIsRightWithAndWithoutThem) {
  const Case test = Softmax("f32[2,20001]", 1);
  for (const char* target : {"h100", "a100"}) {
    HostMachine machine(target);
    const Plan plan = PlanFor(test, machine.description());
    EXPECT_EQ(KernelsOf(plan.launches())[0]->cluster > 1,
              machine.description().architecture().has_clusters);
    CheckCases({test}, machine);
  }
}

TEST(Stencils, TakeSeveralRowsThoughNoBandDividesThem) {
  const std::vector<Family> families = SmallFamilies();
  for (const Case& test : std::ranges::find(families, "Stencils", &Family::name)->cases()) {
    const Plan plan = PlanFor(test, DescribeTarget("h100"));
    EXPECT_TRUE(std::ranges::any_of(plan.launches()[0]->candidates, [](const Call& call) {
      return std::get<KernelCall>(call).variant.find(" rows of ") != std::string::npos;
    })) << test.graph;
  }
}

TEST(HostSplitGemms, AreAsExactAsFp32InEveryElement) {
  HostMachine machine;
  CheckSplitAccuracy(machine, /*mma_sync=*/true, Fp32Parts::kHalves, 7, 16, {16, 200});
  CheckSplitConvAccuracy(machine, /*mma_sync=*/true, 7, 16, {3, 20});
}

// Spoils what a right kernel has written.
class FaultyMachine : public HostMachine {
 public:
  bool Run(const Launch& launch, int candidate,
           const std::vector<GuardedBytes*>& arguments) override {
    const bool in_range = HostMachine::Run(launch, candidate, arguments);
    auto* output = reinterpret_cast<float*>(arguments.back()->data());
    output[position] *= factor;
    return in_range;
  }

  int position = 0;
  float factor = 1;
};

TEST(Oracle, SeesAWrongElementAndAStrayWrite) {
  const std::vector<Case> cases = {{"graph(%x: f32[100]) { %y = exp(%x) return %y }"}};
  FaultyMachine machine;
  machine.position = 99;
  for (const float factor : {1.001F, NAN}) {
    machine.factor = factor;
    EXPECT_NONFATAL_FAILURE(CheckCases(cases, machine), "element 99 of output 0");
  }
  machine.position = 100;
  EXPECT_NONFATAL_FAILURE(CheckCases(cases, machine), "a stray write");
}

using Assembly = testing::TestWithParam<const char*>;

// Each target takes other cases from every family.
TEST_P(Assembly, KernelsCompileToCubins) {
  constexpr size_t kCasesPerFamily = 4;
  const DeviceDescription device = DescribeTarget(GetParam());
  std::vector<Case> sample = {Softmax("f16[600,32768]", 1), Softmax("f64[2,20001]", 1)};
  std::mt19937 random(device.capability);
  for (const Family& family : SmallFamilies()) {
    std::ranges::sample(family.cases(), std::back_inserter(sample), kCasesPerFamily, random);
  }
  ParallelFor(std::ssize(sample), [&](int64_t i) {
    const Plan plan = PlanFor(sample[i], device);
    for (const KernelCall* call : KernelsOf(AllLaunches(plan))) {
      EXPECT_THAT(CompileKernel(call->source, device.capability), testing::StartsWith("\177ELF"));
    }
  });
}

INSTANTIATE_TEST_SUITE_P(Targets, Assembly, testing::Values("a100", "h100", "rtx5090"));

}  // namespace
}  // namespace opf
