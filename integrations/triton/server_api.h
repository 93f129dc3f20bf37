// The part of Triton's C API that the backend calls, as of backend API 1. No package has the
// server's own headers. The names of the functions and the numbers are its ABI.
#pragma once

#include <cstddef>
#include <cstdint>

namespace opfuse::triton::api {

struct Error;
struct Input;
struct Instance;
struct Message;
struct Model;
struct Output;
struct Request;
struct Response;

inline constexpr uint32_t kMajorVersion = 1, kConfigVersion = 1;
inline constexpr uint32_t kReleaseAll = 1, kFinalResponse = 1;

// NOLINTBEGIN(performance-enum-size, readability-identifier-naming)
enum class DataType {
  kBool = 1,
  kU8 = 2,
  kU16 = 3,
  kU32 = 4,
  kU64 = 5,
  kI8 = 6,
  kI16 = 7,
  kI32 = 8,
  kI64 = 9,
  kF16 = 10,
  kF32 = 11,
  kF64 = 12,
  kBF16 = 14,
};
enum class ErrorCode { kInternal = 1, kInvalidArgument = 3, kUnsupported = 5 };
enum class InstanceKind { kCpu = 1, kGpu = 2 };
enum class LogLevel { kWarning = 1 };
enum class Memory { kCpu = 0, kGpu = 2 };

extern "C" {
Error* TRITONSERVER_ErrorNew(ErrorCode, const char* message);
ErrorCode TRITONSERVER_ErrorCode(Error*);
const char* TRITONSERVER_ErrorMessage(Error*);
void TRITONSERVER_ErrorDelete(Error*);
Error* TRITONSERVER_LogMessage(LogLevel, const char* file, int line, const char* message);
Error* TRITONSERVER_MessageNewFromSerializedJson(Message**, const char* text, size_t size);
Error* TRITONSERVER_MessageSerializeToJson(Message*, const char** text, size_t* size);
Error* TRITONSERVER_MessageDelete(Message*);
Error* TRITONBACKEND_ApiVersion(uint32_t* major, uint32_t* minor);

Error* TRITONBACKEND_ModelRepository(Model*, int* kind, const char** folder);
Error* TRITONBACKEND_ModelVersion(Model*, uint64_t* version);
Error* TRITONBACKEND_ModelConfig(Model*, uint32_t version, Message** config);
Error* TRITONBACKEND_ModelAutoCompleteConfig(Model*, bool* completes);
Error* TRITONBACKEND_ModelSetConfig(Model*, uint32_t version, Message* config);
Error* TRITONBACKEND_ModelState(Model*, void** state);
Error* TRITONBACKEND_ModelSetState(Model*, void* state);

Error* TRITONBACKEND_ModelInstanceModel(Instance*, Model**);
Error* TRITONBACKEND_ModelInstanceKind(Instance*, InstanceKind*);
Error* TRITONBACKEND_ModelInstanceDeviceId(Instance*, int32_t* ordinal);
Error* TRITONBACKEND_ModelInstanceState(Instance*, void** state);
Error* TRITONBACKEND_ModelInstanceSetState(Instance*, void* state);
Error* TRITONBACKEND_ModelInstanceReportStatistics(Instance*, Request*, bool succeeded,
                                                   uint64_t start_ns, uint64_t run_start_ns,
                                                   uint64_t run_end_ns, uint64_t end_ns);
Error* TRITONBACKEND_ModelInstanceReportBatchStatistics(Instance*, uint64_t rows, uint64_t start_ns,
                                                        uint64_t run_start_ns, uint64_t run_end_ns,
                                                        uint64_t end_ns);

Error* TRITONBACKEND_RequestInputCount(Request*, uint32_t* count);
Error* TRITONBACKEND_RequestInputByIndex(Request*, uint32_t index, Input**);
Error* TRITONBACKEND_RequestOutputCount(Request*, uint32_t* count);
Error* TRITONBACKEND_RequestOutputName(Request*, uint32_t index, const char** name);
Error* TRITONBACKEND_RequestRelease(Request*, uint32_t flags);
Error* TRITONBACKEND_InputProperties(Input*, const char** name, DataType*, const int64_t** shape,
                                     uint32_t* rank, uint64_t* bytes, uint32_t* pieces);
Error* TRITONBACKEND_InputBuffer(Input*, uint32_t piece, const void** data, uint64_t* bytes,
                                 Memory*, int64_t* ordinal);

Error* TRITONBACKEND_ResponseNew(Response**, Request*);
Error* TRITONBACKEND_ResponseOutput(Response*, Output**, const char* name, DataType,
                                    const int64_t* shape, uint32_t rank);
Error* TRITONBACKEND_OutputBuffer(Output*, void** data, uint64_t bytes, Memory*, int64_t* ordinal);
Error* TRITONBACKEND_ResponseSend(Response*, uint32_t flags, Error*);
Error* TRITONBACKEND_ResponseDelete(Response*);
}
// NOLINTEND(performance-enum-size, readability-identifier-naming)

}  // namespace opfuse::triton::api
