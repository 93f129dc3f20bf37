// Which device runs a model, on machines that are only described.
#include "engine/backend.h"

#include "harness/expect_error.h"

namespace opf {
namespace {

const DeviceDescription kV100{.name = "Tesla V100", .capability = 70};
const DeviceDescription kT4{.name = "Tesla T4", .capability = 75};

TEST(DeviceChoices, AutoTakesTheFirstGpuThatCudaCompilesFor) {
  const DeviceChoice choice = ChooseDevice({}, {.gpus = {kV100, kT4, DescribeTarget("h100")}});
  EXPECT_EQ(choice.gpu, 1);
  EXPECT_EQ(choice.warning, "");
}

TEST(DeviceChoices, AutoSaysWhyItFallsToTheCpu) {
  const DeviceChoice choice = ChooseDevice({}, {{kV100}, WhyUnusable(kV100)});
  EXPECT_EQ(choice.gpu, std::nullopt);
  EXPECT_THAT(choice.warning, testing::HasSubstr("Tesla V100 has compute capability 7.0"));
  EXPECT_EQ(ChooseDevice({.device = Options::Device::kCpu}).warning, "");
}

TEST(DeviceChoices, AskingForAGpuThatCannotBeUsedIsAnError) {
  const GpuList both{.gpus = {kV100, kT4}};
  const auto cuda = [](int ordinal) {
    return Options{.device = Options::Device::kCuda, .ordinal = ordinal};
  };
  EXPECT_EQ(ChooseDevice(cuda(1), both).gpu, 1);
  EXPECT_ERROR(ChooseDevice(cuda(0), both),
               "cuda:0: the Tesla V100 has compute capability 7.0, and opfuse needs 7.5 or later");
  EXPECT_ERROR(ChooseDevice(cuda(2), both), "no GPU cuda:2; this machine has 2");
  EXPECT_ERROR(ChooseDevice(cuda(0), {.why_none = "no driver"}), "no CUDA GPU: no driver");
}

}  // namespace
}  // namespace opf
