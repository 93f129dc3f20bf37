// Where models run: one GPU, or the CPU evaluator.
#pragma once

#include <atomic>
#include <memory>
#include <optional>
#include <string>

#include "engine/options.h"
#include "runtime/cuda/devices.h"
#include "runtime/gpu.h"
#include "support/fork.h"

namespace opf {

struct DeviceChoice {
  std::optional<int> gpu;  // None for the CPU.
  std::string warning;     // Set if `auto` found no GPU that it can use.
};

// Asking for a GPU that is absent or too old is an error.
DeviceChoice ChooseDevice(const Options& options);
DeviceChoice ChooseDevice(const Options& options, const GpuList& list);

// What to compile for: the named target, else the GPU that is present, else an H100.
DeviceDescription ChooseTarget(const Options& options);

class Backend {
 public:
  explicit Backend(const Options& options, const std::shared_ptr<ArtifactStore>& artifacts =
                                               std::make_shared<ArtifactStore>());

  // On the same device, and with the same kernels and weights.
  Backend NewContext() const;

  Gpu* gpu() const { return gpu_.get(); }  // Null for the CPU.
  const std::shared_ptr<Gpu>& shared_gpu() const { return gpu_; }
  const DeviceDescription& target() const { return target_; }
  std::string name() const { return gpu_ ? target_.name : "cpu"; }

  // Of the random numbers of the run in hand. Contexts take theirs from one sequence.
  uint64_t seed() const { return seed_; }
  void NextSeed();

  // In a forked child, the parent's GPU can be neither used nor freed.
  bool has_lost_gpu() const { return gpu_ && fork_generation_ != ForkGeneration(); }
  void ExpectGpuNotLost() const;

  // Keep the result while using the GPU.
  std::unique_ptr<DeviceScope> Enter() const;

 private:
  Backend(std::unique_ptr<Gpu> gpu, DeviceDescription target,
          std::shared_ptr<std::atomic<uint64_t>> seeds)
      : gpu_(std::move(gpu)), target_(std::move(target)), seeds_(std::move(seeds)) {
    NextSeed();
  }

  std::shared_ptr<Gpu> gpu_;
  DeviceDescription target_;
  std::shared_ptr<std::atomic<uint64_t>> seeds_;
  uint64_t seed_ = 0;
  uint32_t fork_generation_ = ForkGeneration();
};

}  // namespace opf
