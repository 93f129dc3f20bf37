// What the plans of one engine share on a GPU: kernels, weights, scratch memory and a stream.
// It is not thread-safe, and its GPU must be current while it is used.
#pragma once

#include <memory>
#include <optional>
#include <string>

#include "ir/device_description.h"
#include "runtime/cublaslt.h"
#include "runtime/cudnn.h"
#include "runtime/kernel_launcher.h"

namespace opf {

// Device memory that plans share for as long as one of them lives.
struct Weight {
  DeviceMemory memory;  // Null until it is filled, and again once only other weights needed it.
  Tensor source;        // Keeps the host address that identifies it from being reused.
  int64_t serial = 0;
  bool is_read_by_runs = false;
};

// A kernel stored a finite value as an infinite fp16.
struct Fp16Overflow : std::exception {};

class Gpu {
 public:
  explicit Gpu(int ordinal, bool shows_progress = false);

  int ordinal() const { return ordinal_; }
  const DeviceDescription& description() const { return description_; }
  bool shows_progress() const { return shows_progress_; }
  cudaStream_t stream() const { return stream_.get(); }
  KernelStore& kernels() { return kernels_; }

  // The ways to run a launch, the cost model's choice first.
  Launchers LaunchersFor(const Launch& launch, int most);
  Arguments ArgumentsFor(std::vector<void*> buffers) const;
  // Throws if a kernel met an index out of range, or an Fp16Overflow, since the last call.
  void CheckFault(const Origins& suspects);
  void ClearFault() { *fault_ = 0; }

  // The same for equal texts, so that a key need not hold a long one.
  size_t NumberOf(const std::string& text) {
    return numbers_.try_emplace(text, numbers_.size()).first->second;
  }
  // A new one, unless a plan that lives has asked with the same key.
  std::shared_ptr<Weight> FindWeight(const std::string& key);

 private:
  Launchers LibraryLaunchers(const Call& call, int most);

  int ordinal_;
  bool shows_progress_;
  DeviceDescription description_;
  Stream stream_;
  KernelStore kernels_;
  std::optional<CublasLt> cublaslt_;
  std::optional<Cudnn> cudnn_;
  DeviceMemory workspace_;
  std::unique_ptr<int64_t, Destroyer<cudaFreeHost>> fault_;
  absl::flat_hash_map<std::string, std::weak_ptr<Weight>> weights_;
  absl::flat_hash_map<std::string, size_t> numbers_;
  int64_t serials_ = 0;
};

}  // namespace opf
