#include "request.h"

#include <algorithm>
#include <functional>
#include <memory>
#include <numeric>
#include <ranges>

#include "common/context.h"
#include "errors.h"

namespace opfuse::triton {
namespace {

// `memory` is that of the server's side.
void CopyBytes(void* to, const void* from, size_t bytes, api::Memory memory) {
  if (memory != api::Memory::kGpu) {
    std::copy_n(static_cast<const std::byte*>(from), bytes, static_cast<std::byte*>(to));
    return;
  }
  const char* doing = "copying a tensor that the server has on a GPU";
  plugin::CheckCuda(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, cudaStreamPerThread),
                    doing);
  plugin::CheckCuda(cudaStreamSynchronize(cudaStreamPerThread), doing);
}

RequestInput ReadInput(api::Input* handle) {
  const char* name = nullptr;
  api::DataType theirs = api::DataType::kBool;
  const int64_t* shape = nullptr;
  uint32_t rank = 0;
  uint32_t pieces = 0;
  Check(TRITONBACKEND_InputProperties(handle, &name, &theirs, &shape, &rank, nullptr, &pieces));
  const auto* type = std::ranges::find(kElementTypes, theirs, &ElementType::theirs);
  if (type == kElementTypes.end())
    throw Error(OPFUSE_INVALID_INPUT, std::string("input '") + name + "' holds no numbers");
  RequestInput input{name, type, {shape, shape + rank}};
  size_t bytes = 0;
  for (uint32_t i = 0; i < pieces; ++i) {
    RequestInput::Piece& piece = input.pieces.emplace_back(nullptr, 0, api::Memory::kCpu);
    int64_t ordinal = 0;
    Check(TRITONBACKEND_InputBuffer(handle, i, &piece.data, &piece.bytes, &piece.memory, &ordinal));
    bytes += piece.bytes;
  }
  if (const size_t needed = ByteSize(*type, input.shape); bytes != needed) {
    throw Error(OPFUSE_INVALID_INPUT, "input '" + input.name + "' has " + std::to_string(bytes) +
                                          " bytes, and its shape needs " + std::to_string(needed));
  }
  return input;
}

void AddOutput(api::Response* response, const Tensor& tensor) {
  const ElementType& type = ElementTypeOf(tensor);
  api::Output* output = nullptr;
  Check(TRITONBACKEND_ResponseOutput(response, &output, tensor.name().c_str(), type.theirs,
                                     tensor.shape().data(), tensor.shape().size()));
  const size_t bytes = ByteSize(type, tensor.shape());
  void* data = nullptr;
  api::Memory memory = api::Memory::kCpu;
  int64_t ordinal = 0;
  Check(TRITONBACKEND_OutputBuffer(output, &data, bytes, &memory, &ordinal));
  CopyBytes(data, tensor.data(), bytes, memory);
}

}  // namespace

size_t ByteSize(const ElementType& type, std::span<const int64_t> shape) {
  return std::accumulate(shape.begin(), shape.end(), type.bytes, std::multiplies<>());
}

void RequestInput::AppendTo(std::vector<std::byte>& buffer) const {
  for (const Piece& piece : pieces) {
    const size_t offset = buffer.size();
    buffer.resize(offset + piece.bytes);
    CopyBytes(buffer.data() + offset, piece.data, piece.bytes, piece.memory);
  }
}

Request Request::Read(api::Request* handle) {
  Request request{handle};
  uint32_t count = 0;
  Check(TRITONBACKEND_RequestInputCount(handle, &count));
  for (uint32_t i = 0; i < count; ++i) {
    api::Input* input = nullptr;
    Check(TRITONBACKEND_RequestInputByIndex(handle, i, &input));
    request.inputs.push_back(ReadInput(input));
  }
  std::ranges::sort(request.inputs, {}, &RequestInput::name);
  Check(TRITONBACKEND_RequestOutputCount(handle, &count));
  for (uint32_t i = 0; i < count; ++i) {
    const char* name = nullptr;
    Check(TRITONBACKEND_RequestOutputName(handle, i, &name));
    request.wanted_outputs.insert(name);
  }
  return request;
}

bool Request::JoinsWith(const Request& other) const {
  return std::ranges::equal(inputs, other.inputs, [](const RequestInput& a, const RequestInput& b) {
    return a.name == b.name &&
           std::ranges::equal(a.shape | std::views::drop(1), b.shape | std::views::drop(1));
  });
}

void Request::Respond(const std::vector<Tensor>& outputs) const {
  api::Response* response = nullptr;
  Check(TRITONBACKEND_ResponseNew(&response, handle));
  std::unique_ptr<api::Response, decltype(&api::TRITONBACKEND_ResponseDelete)> unsent(
      response, api::TRITONBACKEND_ResponseDelete);
  for (const Tensor& output : outputs) AddOutput(response, output);
  LogIfFailed(TRITONBACKEND_ResponseSend(unsent.release(), api::kFinalResponse, nullptr));
}

void RespondWithError(api::Request* handle, const std::exception& error) {
  api::Response* response = nullptr;
  LogIfFailed(TRITONBACKEND_ResponseNew(&response, handle));
  if (response == nullptr) return;
  api::Error* theirs = ToServerError(error);
  LogIfFailed(TRITONBACKEND_ResponseSend(response, api::kFinalResponse, theirs));
  TRITONSERVER_ErrorDelete(theirs);
}

}  // namespace opfuse::triton
