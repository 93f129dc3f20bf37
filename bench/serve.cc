// One model as a server runs it, on a GPU that nothing else uses: what a call costs the host, many
// threads over mixed shapes, and running out of memory. It fails on a wrong result, on memory that
// grows, and on a call that allocates.
#include <cuda_runtime_api.h>
#include <dlfcn.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <barrier>
#include <chrono>
#include <cstdio>
#include <cstring>
#include <fstream>
#include <span>
#include <sstream>
#include <thread>

#include "opfuse/opfuse.hpp"

namespace {

struct Allocations {
  int ours = 0, drivers = 0;
};
thread_local Allocations* allocations = nullptr;  // Set while they are counted.

}  // namespace

// It takes the place of the C library's, also for opfuse and the driver.
// NOLINTBEGIN(bugprone-reserved-identifier, readability-*)
extern "C" void* __libc_malloc(size_t bytes);
extern "C" __attribute__((visibility("default"))) void* malloc(size_t bytes) noexcept {
  if (Dl_info caller; allocations != nullptr && dladdr(__builtin_return_address(0), &caller) != 0) {
    const bool in_driver = std::strstr(caller.dli_fname, "libcuda.so") != nullptr;
    ++(in_driver ? allocations->drivers : allocations->ours);
  }
  return __libc_malloc(bytes);
}
// NOLINTEND(bugprone-reserved-identifier, readability-*)

namespace opfuse {
namespace {

constexpr int kThreads = 16;
constexpr int kRuns = 1'000'000;
constexpr int kRunsForEachBadOne = 100;
using Clock = std::chrono::steady_clock;
using Bytes = std::vector<std::byte>;
using Memory = std::shared_ptr<void>;

void Cuda(cudaError_t status) {
  if (status != cudaSuccess) throw std::runtime_error(cudaGetErrorString(status));
}

std::shared_ptr<CUstream_st> NewStream() {
  cudaStream_t stream = nullptr;
  Cuda(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
  return {stream, cudaStreamDestroy};
}

Bytes BytesOf(const Tensor& tensor) {
  // By opfuse_dtype.
  constexpr std::array kWidths = {0, 4, 1, 1, 2, 2, 4, 8, 0, 1, 2, 8, 4, 8, 0, 0, 2};
  int64_t count = kWidths.at(tensor.dtype());
  for (const int64_t size : tensor.shape()) count *= size;
  const auto* first = static_cast<const std::byte*>(tensor.data());
  return {first, first + count};
}

// `sizes` is as in "batch=2,seq=16".
Tensors RandomInputs(const Model& model, const std::string& sizes, int seed) {
  Options options = {{"seed", std::to_string(seed)}};
  std::istringstream list(sizes);
  for (std::string dim; std::getline(list, dim, ',');) options.emplace_back("dim", dim);
  Tensors inputs = Tensors::Create().value();
  inputs.FillRandom(model, options).value();
  return inputs;
}

// Inputs on the GPU, and what the engine made of them while it ran alone.
class Request {
 public:
  Request(const Engine& engine, const Tensors& given) {
    for (const Tensor& input : given.views()) inputs_.push_back(Upload(input));
    const Tensors results = engine.Run(given.views()).value();
    for (const Tensor& result : results.views()) {
      outputs_.push_back(Upload(result));
      expected_.push_back(BytesOf(result));
    }
    actual_ = expected_;
  }

  Result<> Enqueue(const Engine& engine, cudaStream_t stream) const {
    return engine.RunInto(inputs_, outputs_, stream);
  }

  // Its first input has an axis too many.
  bool IsRefusedIfSpoilt(const Engine& engine, cudaStream_t stream) const {
    std::vector<Tensor> inputs = inputs_;
    std::vector<int64_t> shape = inputs[0].shape();
    shape.push_back(1);
    inputs[0] = {inputs[0].name(), inputs[0].dtype(), inputs[0].data(), shape, OPFUSE_DEVICE};
    const Result<> ran = engine.RunInto(inputs, outputs_, stream);
    return !ran && ran.error().code() == OPFUSE_INVALID_INPUT;
  }

  bool GivesTheSameBits(const Engine& engine, cudaStream_t stream) {
    for (size_t i = 0; i < outputs_.size(); ++i)
      Cuda(cudaMemsetAsync(outputs_[i].c_view().data, 0xff, actual_[i].size(), stream));
    Enqueue(engine, stream).value();
    for (size_t i = 0; i < outputs_.size(); ++i) {
      Cuda(cudaMemcpyAsync(actual_[i].data(), outputs_[i].data(), actual_[i].size(),
                           cudaMemcpyDefault, stream));
    }
    Cuda(cudaStreamSynchronize(stream));
    return actual_ == expected_;
  }

 private:
  Tensor Upload(const Tensor& tensor) {
    const Bytes bytes = BytesOf(tensor);
    void* memory = nullptr;
    Cuda(cudaMalloc(&memory, bytes.size()));
    memory_.emplace_back(memory, cudaFree);
    Cuda(cudaMemcpy(memory, bytes.data(), bytes.size(), cudaMemcpyDefault));
    Cuda(cudaStreamSynchronize(nullptr));
    return {tensor.name(), tensor.dtype(), memory, tensor.shape(), OPFUSE_DEVICE};
  }

  std::vector<Memory> memory_;
  std::vector<Tensor> inputs_, outputs_;
  std::vector<Bytes> expected_, actual_;
};

struct Megabytes {
  double host, device;

  static Megabytes InUse() {
    double pages = 0;
    std::ifstream("/proc/self/statm") >> pages >> pages;
    size_t free = 0;
    size_t total = 0;
    Cuda(cudaMemGetInfo(&free, &total));
    return {pages * getpagesize() / 1e6, static_cast<double>(total - free) / 1e6};
  }
};

// Takes the requests in turn, and returns how often opfuse allocated in the last call.
int TimeCalls(const char* label, const Engine& engine, std::span<const Request> requests) {
  constexpr int kCalls = 501;
  const auto stream = NewStream();
  std::vector<double> times(kCalls);
  Allocations counted;
  for (int call = 0; call < kCalls; ++call) {
    if (call + 1 == kCalls) allocations = &counted;
    const auto start = Clock::now();
    requests[call % requests.size()].Enqueue(engine, stream.get()).value();
    times[call] = std::chrono::duration<double, std::micro>(Clock::now() - start).count();
    allocations = nullptr;
    Cuda(cudaStreamSynchronize(stream.get()));
  }
  std::ranges::sort(times);
  std::printf("a call on %s: %.1f us of host time, %d allocations, and %d by the driver\n", label,
              times[kCalls / 2], counted.ours, counted.drivers);
  return counted.ours;
}

bool Soak(const Engine& engine, std::vector<std::vector<Request>>& requests) {
  std::vector<Megabytes> used = {Megabytes::InUse()};
  std::vector<Clock::time_point> times;
  std::barrier together(kThreads + 1);
  std::atomic<int> wrong = 0;
  std::vector<std::jthread> threads;
  threads.reserve(kThreads);
  for (std::vector<Request>& own : requests) {
    threads.emplace_back([&] {
      const Engine context = engine.NewContext().value();
      const auto stream = NewStream();
      // The first round loads the plans.
      for (const int runs : {kRuns / 100, kRuns}) {
        for (int run = 1; run <= runs / kThreads; ++run) {
          Request& request = own[run % own.size()];
          wrong += run % kRunsForEachBadOne == 0 ? !request.IsRefusedIfSpoilt(context, stream.get())
                                                 : !request.GivesTheSameBits(context, stream.get());
        }
        together.arrive_and_wait();
        together.arrive_and_wait();  // For the measurement.
      }
    });
  }
  for (int round = 0; round < 2; ++round) {
    together.arrive_and_wait();
    used.push_back(Megabytes::InUse());
    times.push_back(Clock::now());
    together.arrive_and_wait();
  }
  threads.clear();
  std::printf("%d threads, %d runs over %zu shapes, 1%% of them invalid: %.1f s, %d wrong\n",
              kThreads, kRuns, requests[0].size(),
              std::chrono::duration<double>(times[1] - times[0]).count(), wrong.load());
  std::printf("host memory: %.1f MB, then %.1f\n", used[1].host, used[2].host);
  std::printf("device memory: %.1f MB, then %.1f; each context took %.1f\n", used[1].device,
              used[2].device, (used[1].device - used[0].device) / kThreads);
  // A leak of 4 bytes a run would be more.
  return wrong == 0 && used[2].host - used[1].host < 3 && used[2].device <= used[1].device;
}

bool OutlivesAFullGpu(const Engine& engine, Request& request) {
  const Engine context = engine.NewContext().value();
  const auto stream = NewStream();
  std::vector<Memory> hoard;
  for (size_t bytes = size_t{1} << 36; bytes >= 256; bytes /= 2) {
    for (void* memory = nullptr; cudaMalloc(&memory, bytes) == cudaSuccess;)
      hoard.emplace_back(memory, cudaFree);
  }
  const Result<> refused = request.Enqueue(context, stream.get());
  hoard.clear();
  const bool goes_on = request.GivesTheSameBits(context, stream.get());
  std::printf("on a full GPU: %s; afterwards: %s\n", refused ? "it ran" : refused.error().what(),
              goes_on ? "the same bits" : "other bits");
  return goes_on && (refused || refused.error().code() == OPFUSE_DEVICE_FAILURE);
}

bool Serve(const std::string& path, std::span<char*> shapes) {
  const Model model = Model::Load(path).value();
  const Tensors examples = RandomInputs(model, shapes[0], 0);
  // With `async`, a call does not wait for the checks of its indices.
  const Engine engine =
      model.Compile({{"device", "cuda"}, {"async", "true"}}, examples.views()).value();
  std::puts(engine.Describe().value().c_str());
  std::vector<std::vector<Request>> requests(kThreads);
  for (int thread = 0; thread < kThreads; ++thread) {
    for (const char* sizes : shapes)
      requests[thread].emplace_back(engine, RandomInputs(model, sizes, thread));
  }
  bool passed = TimeCalls("the same buffers", engine, {requests[0].data(), 1}) == 0;
  TimeCalls("new addresses", engine, std::array{requests[0][0], requests[1][0]});
  passed &= Soak(engine, requests);
  return OutlivesAFullGpu(engine, requests[0][0]) && passed;
}

}  // namespace
}  // namespace opfuse

int main(int argc, char** argv) try {
  if (argc < 3) throw std::invalid_argument("usage: serve MODEL.onnx NAME=SIZE[,NAME=SIZE]...");
  const bool passed = opfuse::Serve(argv[1], std::span(argv, argc).subspan(2));
  std::puts(passed ? "passed" : "failed");
  return passed ? 0 : 1;
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 2;
}
