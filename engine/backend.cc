#include "engine/backend.h"

#include "runtime/cuda/devices.h"
#include "support/error.h"

namespace opf {

std::optional<int> ChooseGpu(const Options& options) {
  if (options.device == Options::Device::kCpu) return std::nullopt;
  const GpuList& list = FindGpus();
  if (options.ordinal < std::ssize(list.gpus)) return options.ordinal;
  if (options.device == Options::Device::kAuto) return std::nullopt;
  if (list.gpus.empty()) throw DeviceError("there is no CUDA GPU: ", list.why_none);
  throw DeviceError("there is no GPU cuda:", options.ordinal, "; this machine has ",
                    list.gpus.size());
}

DeviceDescription ChooseTarget(const Options& options) {
  if (!options.target.empty()) return DescribeTarget(options.target);
  const std::optional<int> ordinal = ChooseGpu(options);
  return ordinal ? FindGpus().gpus[*ordinal] : DescribeTarget("h100");
}

Backend::Backend(const Options& options, const std::shared_ptr<ArtifactStore>& artifacts) {
  if (const std::optional<int> ordinal = ChooseGpu(options)) {
    const DeviceScope scope(*ordinal);
    gpu_ = std::make_unique<Gpu>(*ordinal, options.progress, artifacts);
  }
  target_ = gpu_ ? gpu_->description() : ChooseTarget(options);
  artifacts->Note("device", name());
}

Backend Backend::NewContext() const {
  const auto scope = Enter();
  return {gpu_ ? gpu_->NewContext() : nullptr, target_};
}

std::unique_ptr<DeviceScope> Backend::Enter() const {
  return gpu_ ? std::make_unique<DeviceScope>(gpu_->ordinal()) : nullptr;
}

}  // namespace opf
