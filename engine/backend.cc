#include "engine/backend.h"

#include <algorithm>

#include "support/error.h"
#include "support/option_spelling.h"

namespace opf {

DeviceChoice ChooseDevice(const Options& options) {
  // Looking for GPUs starts CUDA, which a forked child then cannot use.
  if (options.device == Options::Device::kCpu) return {};
  return ChooseDevice(options, FindGpus());
}

DeviceChoice ChooseDevice(const Options& options, const GpuList& list) {
  if (options.device == Options::Device::kAuto) {
    const auto usable = std::ranges::find_if(list.gpus, IsUsable);
    if (usable != list.gpus.end()) return {static_cast<int>(usable - list.gpus.begin())};
    return {.warning =
                absl::StrCat("no GPU can be used (", list.why_none,
                             "), so the device auto is the slow reference CPU. Choose that with ",
                             SpellOption("device", "cpu"), ", or require a GPU with ",
                             SpellOption("device", "cuda"))};
  }
  if (list.gpus.empty()) throw DeviceError("there is no CUDA GPU: ", list.why_none);
  if (options.ordinal >= std::ssize(list.gpus)) {
    throw DeviceError("there is no GPU cuda:", options.ordinal, "; this machine has ",
                      list.gpus.size());
  }
  const DeviceDescription& gpu = list.gpus[options.ordinal];
  if (!IsUsable(gpu))
    throw DeviceError("cannot use cuda:", options.ordinal, ": ", WhyUnusable(gpu));
  return {options.ordinal};
}

DeviceDescription ChooseTarget(const Options& options) {
  if (!options.target.empty()) return DescribeTarget(options.target);
  if (!options.mimic.empty()) return DescribeTarget(options.mimic);
  const std::optional<int> ordinal = ChooseDevice(options).gpu;
  return ordinal ? FindGpus().gpus[*ordinal] : DescribeTarget("h100");
}

Backend::Backend(const Options& options, const std::shared_ptr<ArtifactStore>& artifacts)
    : seeds_(std::make_shared<std::atomic<uint64_t>>(options.seed)) {
  NextSeed();
  if (const std::optional<int> ordinal = ChooseDevice(options).gpu) {
    const DeviceScope scope(*ordinal);
    gpu_ = std::make_unique<Gpu>(*ordinal, options.progress, artifacts, options.memory);
    if (!options.target.empty()) gpu_->PlanAs(DescribeTarget(options.target));
    if (!options.mimic.empty()) gpu_->Mimic(DescribeTarget(options.mimic));
  }
  target_ = gpu_ ? gpu_->description() : ChooseTarget(options);
  artifacts->Note("device", name());
}

void Backend::NextSeed() {
  // So large that the sequences of neighbouring seeds do not meet.
  constexpr uint64_t kStep = 0x9E3779B97F4A7C15;
  seed_ = seeds_->fetch_add(kStep, std::memory_order_relaxed);
}

void Backend::ExpectGpuNotLost() const {
  if (has_lost_gpu()) throw DeviceError("the engine has lost its GPU: ", kForkedAfterCuda);
}

Backend Backend::NewContext() const {
  ExpectGpuNotLost();
  const auto scope = Enter();
  return {gpu_ ? gpu_->NewContext() : nullptr, target_, seeds_};
}

std::unique_ptr<DeviceScope> Backend::Enter() const {
  return gpu_ ? std::make_unique<DeviceScope>(gpu_->ordinal()) : nullptr;
}

}  // namespace opf
