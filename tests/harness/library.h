// What the tests of the public API share.
#pragma once

#include <cuda_runtime_api.h>
#include <gmock/gmock.h>

#include "harness/onnx_text.h"
#include "opfuse/opfuse.hpp"

namespace opfuse {

using Floats = std::vector<float>;

// A library call and a generated kernel, with a temporary between them.
inline constexpr const char* kLinear = R"(linear (float[n,2] x) => (float[n,2] y)
    <float[2,2] w = {1, 2, 3, -4}, float[2] b = {1, -1}> {
  product = Gemm(x, w, b)
  y = Abs(product)
})";

inline Floats Linear(const Floats& x) {
  Floats y;
  for (size_t i = 0; i < x.size(); i += 2) {
    y.push_back(std::abs(x[i] + 3 * x[i + 1] + 1));
    y.push_back(std::abs(2 * x[i] - 4 * x[i + 1] - 1));
  }
  return y;
}

inline Model Load(const std::string& text) {
  const std::string bytes = opf::OnnxFromText(text);
  return Model::FromBytes(bytes.data(), bytes.size()).value();
}

// Small whole numbers, on which every result is exact.
inline Floats Numbers(int64_t count, int64_t seed = 0) {
  Floats numbers(count);
  for (int64_t i = 0; i < count; ++i) numbers[i] = static_cast<float>((i * 7 + seed) % 101 - 50);
  return numbers;
}

inline Tensor Rows(const Floats& x, const char* name = "x") {
  return Tensor::OnHost(name, x.data(), {std::ssize(x) / 2, 2});
}

inline Floats RunOnHost(const Engine& engine, const std::vector<Tensor>& inputs) {
  const Tensors outputs = engine.Run(inputs).value();
  const Tensor y = outputs[0];
  int64_t count = 1;
  for (const int64_t size : y.shape()) count *= size;
  return {y.data<float>(), y.data<float>() + count};
}

template <class T>
std::string WhyInvalid(const Result<T>& result) {
  if (result.ok()) return "it succeeded";
  return result.error().code() == OPFUSE_INVALID_INPUT ? result.error().what() : "another code";
}

inline bool HasGpu() {
  int count = 0;
  return cudaGetDeviceCount(&count) == cudaSuccess && count > 0;
}

inline std::string LoadedKernels(const Engine& engine) {
  const std::string report = engine.Describe().value();
  const size_t start = report.find("loaded_kernels");
  return report.substr(start, report.find(',', start) - start);
}

inline void Cuda(cudaError_t status) {
  if (status != cudaSuccess) throw std::runtime_error(cudaGetErrorString(status));
}

class GpuLibrary : public testing::Test {
 protected:
  static constexpr int64_t kCount = 4096;

  void SetUp() override {
    if (!HasGpu()) GTEST_SKIP() << "there is no GPU";
  }
  void TearDown() override {
    for (cudaStream_t stream : streams_) Cuda(cudaStreamDestroy(stream));
    for (void* memory : allocations_) Cuda(cudaFree(memory));
  }

  static Engine Compile(const std::string& text) {
    return Load(text).Compile({{"device", "cuda"}}).value();
  }

  cudaStream_t NewStream() {
    Cuda(cudaStreamCreateWithFlags(&streams_.emplace_back(), cudaStreamNonBlocking));
    return streams_.back();
  }

  // With room to start a few elements in.
  float* NewBuffer() {
    Cuda(cudaMalloc(&allocations_.emplace_back(), 2 * kCount * sizeof(float)));
    return static_cast<float*>(allocations_.back());
  }

  static void Copy(float* to, const float* from, cudaStream_t stream) {
    Cuda(cudaMemcpyAsync(to, from, kCount * sizeof(float), cudaMemcpyDefault, stream));
  }

  static Floats Download(const float* from, cudaStream_t stream) {
    Floats values(kCount);
    Copy(values.data(), from, stream);
    Cuda(cudaStreamSynchronize(stream));
    return values;
  }

  static void Enqueue(const Engine& engine, float* x, float* y, cudaStream_t stream) {
    engine
        .RunInto({Tensor::OnDevice("x", x, {kCount / 2, 2})},
                 {Tensor::OnDevice("y", y, {kCount / 2, 2})}, stream)
        .value();
  }

 private:
  std::vector<cudaStream_t> streams_;
  std::vector<void*> allocations_;
};

}  // namespace opfuse
