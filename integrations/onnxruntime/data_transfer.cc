#include "data_transfer.h"

#include "common/context.h"

namespace opfuse::provider {
namespace {

class DataTransfer : public OrtDataTransferImpl {
 public:
  explicit DataTransfer(int ordinal)
      : OrtDataTransferImpl{.ort_version_supported = kApiVersion}, ordinal_(ordinal) {
    Release = [](OrtDataTransferImpl* self) noexcept { delete static_cast<DataTransfer*>(self); };
    CanCopy = [](const OrtDataTransferImpl* self, const OrtMemoryDevice* from,
                 const OrtMemoryDevice* to) noexcept {
      const auto& own = *static_cast<const DataTransfer*>(self);
      return (own.IsOwn(from) && (own.IsOwn(to) || own.IsHost(to))) ||
             (own.IsHost(from) && own.IsOwn(to));
    };
    CopyTensors = [](OrtDataTransferImpl* self, const OrtValue** from, OrtValue** to,
                     OrtSyncStream** streams, size_t count) noexcept {
      return Guarded([&] {
        const plugin::CurrentGpu current(static_cast<DataTransfer*>(self)->ordinal_);
        for (size_t i = 0; i < count; ++i)
          Copy(Ort::ConstValue(from[i]), Ort::UnownedValue(to[i]), streams ? streams[i] : nullptr);
      });
    };
  }

 private:
  bool IsHost(const OrtMemoryDevice* device) const {
    return api_.MemoryDevice_GetDeviceType(device) == OrtMemoryInfoDeviceType_CPU ||
           api_.MemoryDevice_GetMemoryType(device) == OrtDeviceMemoryType_HOST_ACCESSIBLE;
  }

  bool IsOwn(const OrtMemoryDevice* device) const {
    const uint32_t vendor = api_.MemoryDevice_GetVendorId(device);
    return api_.MemoryDevice_GetDeviceType(device) == OrtMemoryInfoDeviceType_GPU &&
           (vendor == kNvidia || vendor == kNoVendor) &&
           std::cmp_equal(api_.MemoryDevice_GetDeviceId(device), ordinal_);
  }

  // It always waits: what reads the copy may be on the host, or on a context's own stream.
  static void Copy(Ort::ConstValue from, Ort::UnownedValue to, OrtSyncStream* given) {
    constexpr const char* kDoing = "copying a tensor";
    void* handle = given == nullptr ? nullptr : Ort::GetApi().SyncStream_GetHandle(given);
    cudaStream_t stream =
        handle == nullptr ? cudaStreamPerThread : static_cast<cudaStream_t>(handle);
    const size_t bytes = from.GetTensorSizeInBytes();
    if (bytes == 0) return;
    plugin::CheckCuda(cudaMemcpyAsync(to.GetTensorMutableRawData(), from.GetTensorRawData(), bytes,
                                      cudaMemcpyDefault, stream),
                      kDoing);
    plugin::CheckCuda(cudaStreamSynchronize(stream), kDoing);
  }

  const OrtEpApi& api_ = Ort::GetEpApi();
  int ordinal_;
};

}  // namespace

OrtDataTransferImpl* NewDataTransfer(int ordinal) { return new DataTransfer(ordinal); }

}  // namespace opfuse::provider
