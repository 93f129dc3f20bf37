// The library's entry points. The name under which it is registered decides where tensors pass
// between ONNX Runtime and opfuse: OpfuseCudaN in the memory of that GPU, any other on the host.
#include <algorithm>
#include <charconv>
#include <span>

#include "data_transfer.h"
#include "gpu_allocator.h"
#include "provider.h"

namespace opfuse::provider {
namespace {

std::optional<int> GpuIn(std::string_view name) {
  constexpr std::string_view kStart = "OpfuseCuda";
  if (!name.starts_with(kStart)) return std::nullopt;
  uint16_t ordinal = 0;
  const auto [end, error] = std::from_chars(name.begin() + kStart.size(), name.end(), ordinal);
  return error == std::errc() && end == name.end() ? std::optional(ordinal) : std::nullopt;
}

// As Python's `bind_input` describes "cuda" memory, so that a bound tensor is not copied.
// Before 1.30, only the GPU build names a vendor.
uint32_t VendorOfCudaMemory() {
  const bool is_gpu_build =
      std::ranges::count(Ort::GetAvailableProviders(), "CUDAExecutionProvider") > 0;
  return is_gpu_build || minor_version >= 30 ? kNvidia : kNoVendor;
}

class Factory : public OrtEpFactory {
 public:
  explicit Factory(std::string_view registered_as)
      : OrtEpFactory{.ort_version_supported = kApiVersion},
        gpu_(GpuIn(registered_as)),
        name_(gpu_ ? registered_as : kProviderName) {
    if (gpu_) {
      memory_ = {"Cuda",
                 OrtMemoryInfoDeviceType_GPU,
                 VendorOfCudaMemory(),
                 static_cast<uint32_t>(*gpu_),
                 OrtDeviceMemoryType_DEFAULT,
                 0,
                 OrtDeviceAllocator};
    }
    GetName = [](const OrtEpFactory* self) noexcept { return Of(self).name_.c_str(); };
    GetVendor = [](const OrtEpFactory*) noexcept { return "opfuse"; };
    GetVendorId = [](const OrtEpFactory*) noexcept { return kNoVendor; };
    GetVersion = [](const OrtEpFactory*) noexcept { return opfuse_version(); };
    GetSupportedDevices = [](OrtEpFactory* self, auto... arguments) noexcept {
      return Guarded([&] { static_cast<Factory*>(self)->Offer(arguments...); });
    };
    CreateEp = [](OrtEpFactory* self, const OrtHardwareDevice* const*,
                  const OrtKeyValuePairs* const*, size_t, const OrtSessionOptions* session,
                  const OrtLogger* logger, OrtEp** provider) noexcept {
      return Guarded([&] {
        SessionSettings settings = SessionSettings::Read(session, Of(self).name_, Of(self).gpu_);
        *provider = std::make_unique<Provider>(std::move(settings), logger).release();
      });
    };
    ReleaseEp = [](OrtEpFactory*, OrtEp* provider) noexcept {
      delete static_cast<Provider*>(provider);
    };
    CreateAllocator = [](OrtEpFactory* self, const OrtMemoryInfo*, const OrtKeyValuePairs*,
                         OrtAllocator** allocator) noexcept {
      const Factory& own = Of(self);
      return Guarded([&] {
        *allocator =
            own.gpu_ ? std::make_unique<GpuAllocator>(own.memory_, *own.gpu_).release() : nullptr;
      });
    };
    ReleaseAllocator = [](OrtEpFactory*, OrtAllocator* allocator) noexcept {
      delete static_cast<GpuAllocator*>(allocator);
    };
    CreateDataTransfer = [](OrtEpFactory* self, OrtDataTransferImpl** transfer) noexcept {
      const std::optional<int> gpu = Of(self).gpu_;
      return Guarded([&] { *transfer = gpu ? NewDataTransfer(*gpu) : nullptr; });
    };
    // A session has one maker of GPU streams, and the CUDA provider takes any stream for its own.
    IsStreamAware = [](const OrtEpFactory*) noexcept { return false; };
    CreateSyncStreamForDevice = [](OrtEpFactory*, const OrtMemoryDevice*, const OrtKeyValuePairs*,
                                   OrtSyncStreamImpl** stream) noexcept -> OrtStatus* {
      *stream = nullptr;
      return nullptr;
    };
  }

 private:
  static const Factory& Of(const OrtEpFactory* self) { return *static_cast<const Factory*>(self); }

  // For the CPU, since ONNX Runtime lists no GPU in most containers, nor in CUDA's order.
  void Offer(const OrtHardwareDevice* const* devices, size_t count, OrtEpDevice** offers,
             size_t room, size_t* offered) {
    const std::span all(devices, count);
    const auto cpu =
        std::ranges::find(all, OrtHardwareDeviceType_CPU, Ort::GetApi().HardwareDevice_Type);
    *offered = room > 0 && cpu != all.end() ? 1 : 0;
    if (*offered == 0) return;
    Ort::ThrowOnError(Ort::GetEpApi().CreateEpDevice(this, *cpu, nullptr, nullptr, offers));
    if (gpu_) Ort::ThrowOnError(Ort::GetEpApi().EpDevice_AddAllocatorInfo(*offers, memory_));
  }

  std::optional<int> gpu_;
  std::string name_;
  Ort::MemoryInfo memory_{nullptr};
};

}  // namespace
}  // namespace opfuse::provider

extern "C" OPFUSE_API OrtStatus* CreateEpFactories(const char* name, const OrtApiBase* base,
                                                   const OrtLogger* /*logger*/,
                                                   OrtEpFactory** factories, size_t room,
                                                   size_t* count) {
  const OrtApi* api = base->GetApi(opfuse::provider::kApiVersion);
  if (api == nullptr)
    return base->GetApi(1)->CreateStatus(ORT_FAIL, "opfuse needs ONNX Runtime 1.23 or later");
  Ort::InitApi(api);
  const std::string_view version = base->GetVersionString();
  std::from_chars(version.begin() + version.find('.') + 1, version.end(),
                  opfuse::provider::minor_version);
  *count = std::min<size_t>(room, 1);
  return opfuse::provider::Guarded([&] {
    if (*count > 0) *factories = new opfuse::provider::Factory(name);
  });
}

extern "C" OPFUSE_API OrtStatus* ReleaseEpFactory(OrtEpFactory* factory) {
  delete static_cast<opfuse::provider::Factory*>(factory);
  return nullptr;
}
