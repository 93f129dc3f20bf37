#include "diagnostics/benchmark/clients.h"

#include <algorithm>
#include <atomic>
#include <future>

#include "absl/cleanup/cleanup.h"
#include "support/interrupt.h"

namespace opf {
namespace {

// The first runs record a graph, and an idle GPU takes a while to raise its clock.
void WarmUp(std::span<const std::unique_ptr<Client>> clients, bool copies,
            const Workload& workload) {
  constexpr int kLeastRounds = 3;
  const double seconds = workload.runs ? 0 : std::min(workload.seconds / 5, 0.5);
  const BenchClock::time_point start = BenchClock::now();
  for (int round = 0; round < kLeastRounds || SecondsSince(start) < seconds; ++round) {
    ThrowIfInterrupted();
    for (const auto& client : clients) client->Request(copies);
  }
}

struct Served {
  std::vector<double> latencies_us;
  double end_s = 0;
};

}  // namespace

double SecondsSince(BenchClock::time_point start) {
  return std::chrono::duration<double>(BenchClock::now() - start).count();
}

Client::Client(std::shared_ptr<Engine> engine, const std::vector<NamedTensor>& inputs)
    : host_inputs_(ViewsOf(inputs)), engine_(std::move(engine)) {
  if (engine_->backend().gpu() != nullptr) stream_ = MakeStream();
  results_ = engine_->Run(host_inputs_, stream());
  host_outputs_ = ViewsOf(results_);
  if (!stream_) return;
  device_inputs_ = CopiesOnDevice(host_inputs_);
  device_outputs_ = CopiesOnDevice(host_outputs_);
  Synchronize(stream());
}

std::vector<TensorView> Client::CopiesOnDevice(std::vector<TensorView> views) {
  for (TensorView& view : views) {
    const int64_t bytes = view.type().bytes();
    // An empty tensor has an address too.
    void* copy =
        memory_.emplace_back(Allocate(std::max<int64_t>(bytes, 1), "a benchmark's buffers")).get();
    Copy(copy, view.data, bytes, stream());
    view.data = copy;
    view.on_device = true;
  }
  return views;
}

void Client::Enqueue(bool copies) {
  engine_->Run(copies ? host_inputs_ : device_inputs_, copies ? host_outputs_ : device_outputs_,
               stream());
}

void Client::Request(bool copies) {
  Enqueue(copies);
  if (stream_) Synchronize(stream());
}

RequestTimes MeasureClients(std::span<const std::unique_ptr<Client>> clients,
                            std::optional<bool> copies, const Workload& workload) {
  if (copies) WarmUp(clients, *copies, workload);
  std::atomic<bool> is_abandoned = false;
  const BenchClock::time_point start = BenchClock::now();
  const auto serve = [&](Client* client) {
    const auto scope = client->engine().backend().Enter();
    Served served;
    for (bool is_done = false; !is_done && !is_abandoned;) {
      const BenchClock::time_point sent = BenchClock::now();
      client->Request(copies.value_or(true));
      served.latencies_us.push_back(1e6 * SecondsSince(sent));
      served.end_s = SecondsSince(start);
      is_done = workload.runs ? std::ssize(served.latencies_us) >= *workload.runs
                              : served.end_s >= workload.seconds;
    }
    return served;
  };
  std::vector<std::future<Served>> threads;
  const absl::Cleanup abandon = [&] { is_abandoned = true; };
  for (const auto& client : clients)
    threads.push_back(std::async(std::launch::async, serve, client.get()));
  RequestTimes measurement{copies, std::ssize(clients)};
  for (std::future<Served>& thread : threads) {
    while (thread.wait_for(std::chrono::milliseconds(100)) != std::future_status::ready)
      ThrowIfInterrupted();
    const Served served = thread.get();
    measurement.seconds = std::max(measurement.seconds, served.end_s);
    measurement.latencies_us.insert(measurement.latencies_us.end(), served.latencies_us.begin(),
                                    served.latencies_us.end());
  }
  return measurement;
}

}  // namespace opf
