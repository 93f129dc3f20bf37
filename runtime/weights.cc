#include "runtime/weights.h"

#include <algorithm>
#include <bit>
#include <map>
#include <ranges>

#include "absl/cleanup/cleanup.h"
#include "support/error.h"

namespace opf {
namespace {

// Folding makes such tensors anew for each plan, so they are known by their bytes.
constexpr int64_t kMaxBytesKnownByContent = int64_t{1} << 19;

class WeightLoader {
 public:
  WeightLoader(const Plan& plan, Gpu& gpu)
      : plan_(plan), gpu_(gpu), weights_(plan.buffers.size()) {}

  std::vector<std::shared_ptr<Weight>> Load() && {
    // Also after a failure, since freeing a weight does not wait for its upload.
    const absl::Cleanup wait = [&] { cudaStreamSynchronize(gpu_.stream()); };
    Identify();
    const std::vector<int> kept = ReadByRuns();
    for (const int buffer : kept) {
      weights_[buffer]->is_read_by_runs = true;
      ++ReadersOf(buffer);
    }
    const std::vector<const Launch*> missing = FindMissing();
    for (const Launch* launch : missing) Run(*launch);
    for (const int buffer : kept) UploadIfMissing(buffer);
    return std::move(weights_);
  }

 private:
  void Identify() {
    for (size_t i = 0; i < plan_.buffers.size(); ++i) {
      if (plan_.buffers[i].kind != Buffer::Kind::kConstant) continue;
      const Tensor& tensor = plan_.buffers[i].constant;
      weights_[i] = gpu_.FindWeight(
          tensor.bytes() <= kMaxBytesKnownByContent
              ? absl::StrCat("bytes ", tensor.view())
              : absl::StrCat("at ", std::bit_cast<uintptr_t>(tensor.data()), " ", tensor.bytes()));
      if (!weights_[i]->source.has_value()) weights_[i]->source = tensor;
    }
    for (const Launch& launch : plan_.preparation) {
      const auto* kernel = std::get_if<KernelCall>(&launch.candidates.front());
      std::string key = kernel != nullptr
                            ? absl::StrCat(gpu_.NumberOf(kernel->source), " ", kernel->extent)
                            : Describe(launch.candidates.front());
      for (const int input : launch.inputs) absl::StrAppend(&key, " ", weights_[input]->serial);
      for (const int output : launch.outputs) weights_[output] = gpu_.FindWeight(key += "+");
    }
  }

  std::vector<int> ReadByRuns() const {
    std::vector<int> buffers;
    const auto add = [&](const std::vector<int>& inputs) {
      std::ranges::copy_if(inputs, std::back_inserter(buffers),
                           [&](int buffer) { return weights_[buffer] != nullptr; });
    };
    for (const Launch* launch : plan_.launches()) add(launch->inputs);
    for (const Step& step : plan_.steps) {
      if (const auto* edge = std::get_if<LoopEdge>(&step)) add(edge->inputs);
    }
    return buffers;
  }

  // The launches that give a weight which is needed and not there.
  std::vector<const Launch*> FindMissing() {
    const auto is_missing = [&](int buffer) {
      return ReadersOf(buffer) > 0 && !weights_[buffer]->memory;
    };
    std::vector<const Launch*> missing;
    for (const Launch& launch : plan_.preparation | std::views::reverse) {
      if (std::ranges::none_of(launch.outputs, is_missing)) continue;
      missing.push_back(&launch);
      for (const int input : launch.inputs) ++ReadersOf(input);
    }
    std::ranges::reverse(missing);
    return missing;
  }

  void UploadIfMissing(int buffer) {
    const Buffer& wanted = plan_.buffers[buffer];
    std::shared_ptr<void>& memory = weights_[buffer]->memory;
    if (memory || wanted.kind != Buffer::Kind::kConstant) return;
    memory = gpu_.memory().Allocate(wanted.bytes, "a weight");
    Copy(memory.get(), wanted.constant.data(), wanted.bytes, gpu_.stream());
  }

  void Run(const Launch& launch) {
    // A weight gets its memory only once that is filled, so a failure leaves nothing half made.
    // The results come first in the pool, so that the inputs leave no hole in front of them.
    std::vector<std::shared_ptr<void>> results;
    results.reserve(launch.outputs.size());
    for (const int output : launch.outputs) {
      results.push_back(
          gpu_.memory().Allocate(plan_.buffers[output].bytes, Describe(launch.origins)));
    }
    std::vector<void*> addresses;
    for (const int input : launch.inputs) {
      UploadIfMissing(input);
      addresses.push_back(weights_[input]->memory.get());
    }
    for (const std::shared_ptr<void>& result : results) addresses.push_back(result.get());
    // A library has one workspace, which a run may still be using.
    if (!std::holds_alternative<KernelCall>(launch.candidates.front())) gpu_.memory().WaitForRuns();
    const Launchers launchers = gpu_.LaunchersFor(launch, 1);
    launchers.front()->Enqueue(gpu_.ArgumentsFor(std::move(addresses)), gpu_.stream());
    Synchronize(gpu_.stream());
    gpu_.CheckFault(launch.origins);
    for (size_t i = 0; i < results.size(); ++i) {
      std::shared_ptr<void>& memory = weights_[launch.outputs[i]]->memory;
      if (!memory && ReadersOf(launch.outputs[i]) > 0) memory = std::move(results[i]);
    }
    for (const int input : launch.inputs) Release(input);
  }

  // Equal buffers of one plan share a weight.
  int& ReadersOf(int buffer) { return readers_[weights_[buffer].get()]; }

  void Release(int buffer) {
    Weight& weight = *weights_[buffer];
    if (--ReadersOf(buffer) == 0 && !weight.is_read_by_runs) weight.memory.reset();
  }

  const Plan& plan_;
  Gpu& gpu_;
  std::vector<std::shared_ptr<Weight>> weights_;
  std::map<const Weight*, int> readers_;
};

}  // namespace

std::vector<std::shared_ptr<Weight>> LoadWeights(const Plan& plan, Gpu& gpu) {
  return WeightLoader(plan, gpu).Load();
}

}  // namespace opf
