// Sends an engine one request after another, as a server's threads do, and times each on the clock.
#pragma once

#include <chrono>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "engine/engine.h"

namespace opf {

using BenchClock = std::chrono::steady_clock;
double SecondsSince(BenchClock::time_point start);

// A context, with a stream and buffers of its own. Its GPU must be current.
class Client {
 public:
  // It runs once. The inputs must outlive it.
  Client(std::shared_ptr<Engine> engine, const std::vector<NamedTensor>& inputs);

  const Engine& engine() const { return *engine_; }
  cudaStream_t stream() const { return stream_.get(); }

  // With `copies` the inputs and outputs are in host memory, and otherwise on the GPU.
  void Enqueue(bool copies);
  // Returns once the outputs are ready.
  void Request(bool copies);

 private:
  std::vector<TensorView> CopiesOnDevice(std::vector<TensorView> views);

  Stream stream_;
  std::vector<DeviceMemory> memory_;
  std::vector<NamedTensor> results_;
  std::vector<TensorView> host_inputs_, host_outputs_, device_inputs_, device_outputs_;
  std::shared_ptr<Engine> engine_;  // It goes first, as it waits for its work on the stream.
};

struct RequestTimes {
  std::optional<bool> copies;  // None on a CPU.
  int64_t contexts = 0;
  double seconds = 0;
  std::vector<double> latencies_us;  // Of every request.
};

// Warms each up, and then gives each a thread.
RequestTimes MeasureClients(std::span<const std::unique_ptr<Client>> clients,
                            std::optional<bool> copies, const Workload& workload);

}  // namespace opf
