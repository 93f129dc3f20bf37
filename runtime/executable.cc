#include "runtime/executable.h"

#include <algorithm>
#include <bit>

#include "absl/cleanup/cleanup.h"
#include "runtime/cuda/capture.h"
#include "runtime/cuda/launch_range.h"
#include "runtime/loop_edge.h"
#include "runtime/weights.h"
#include "support/error.h"

namespace opf {
namespace {

const KernelCall* FirstKernel(const Launch& launch) {
  return std::get_if<KernelCall>(&launch.candidates.front());
}

bool ChecksIndices(const Launch& launch) {
  return FirstKernel(launch) != nullptr && FirstKernel(launch)->checks_indices;
}

std::string DescribeArena(const Plan& plan) {
  const auto largest = std::ranges::max_element(plan.buffers, {}, [](const Buffer& buffer) {
    return buffer.kind == Buffer::Kind::kTemporary ? buffer.bytes : -1;
  });
  return absl::StrCat("intermediate values, the largest from ", Describe(largest->origins));
}

int64_t MostScratchOfCandidates(const Plan& plan) {
  int64_t most = 0;
  for (const Launch* launch : plan.launches()) {
    for (const Call& call : launch->candidates) {
      if (const auto* kernel = std::get_if<KernelCall>(&call))
        most = std::max(most, kernel->scratch_bytes);
    }
  }
  return most;
}

bool HoldsLoops(const Plan& plan, size_t start) {
  const int64_t steps = std::get<LoopEdge>(plan.steps[start]).to_other_edge - 1;
  return std::ranges::any_of(std::span(plan.steps).subspan(start + 1, steps), [](const Step& step) {
    return std::holds_alternative<LoopEdge>(step);
  });
}

}  // namespace

Executable::Executable(Plan plan, Gpu& gpu)
    : plan_(std::move(plan)),
      gpu_(gpu),
      temporaries_(PlanMemory(plan_, gpu.description().rates())),
      addresses_(plan_.buffers.size()) {
  gpu_.kernels().Load(plan_.first_kernels());
  if (plan_.has_loops()) edge_kernel_ = gpu_.kernels().Find(LoopEdgeKernel());
  weights_ = LoadWeights(plan_, gpu_);
  for (size_t i = 0; i < weights_.size(); ++i) {
    if (weights_[i]) addresses_[i] = weights_[i]->memory.get();
    if (plan_.buffers[i].kind != Buffer::Kind::kSeed) continue;
    if (!seed_on_gpu_) seed_on_gpu_ = gpu_.memory().Allocate(sizeof(seed_), "a seed");
    addresses_[i] = seed_on_gpu_.get();
  }
  // Equal layers share one.
  absl::flat_hash_map<const KernelCall*, std::shared_ptr<const Launcher>> launchers;
  for (size_t i = 0; i < plan_.steps.size(); ++i) {
    segments_.push_back({.graph = PooledGraph(gpu_.graphs())});
    const auto* edge = std::get_if<LoopEdge>(&plan_.steps[i]);
    if (edge != nullptr && edge->trips > attr::Loop::kMostTrips) {
      has_checks_ = true;
      Merge(index_readers_, edge->origins);
    }
    const auto* segment = std::get_if<Segment>(&plan_.steps[i]);
    if (segment == nullptr) continue;
    for (const Launch& launch : segment->launches) {
      const KernelCall* kernel = FirstKernel(launch);
      std::shared_ptr<const Launcher>& launcher = launchers[kernel];
      if (!launcher || kernel == nullptr) launcher = gpu_.LaunchersFor(launch, 1).front();
      segments_[i].launchers.push_back(launcher);
      has_checks_ |= ChecksIndices(launch);
      if (ChecksIndices(launch)) Merge(index_readers_, launch.origins);
    }
  }
  PlaceScratch();
  Synchronize(gpu_.stream());
}

void Executable::AddFootprint(Footprint& footprint) const {
  for (size_t i = 0; i < weights_.size(); ++i) {
    if (weights_[i] && addresses_[i] != nullptr)
      footprint.push_back({weights_[i].get(), {.device = plan_.buffers[i].bytes}});
  }
}

void Executable::PlaceScratch() {
  constexpr int64_t kScratchAlignment = 256;
  scratch_offsets_.clear();
  arena_bytes_ = temporaries_.bytes;
  for (const LoadedSegment& loaded : segments_) {
    for (const auto& launcher : loaded.launchers) {
      const int64_t bytes = launcher->scratch_bytes();
      if (bytes > 0 && scratch_offsets_.emplace(launcher.get(), arena_bytes_).second)
        arena_bytes_ += RoundUp(bytes, kScratchAlignment);
    }
  }
}

void Executable::Bind(const PortBuffers& ports, cudaStream_t stream) {
  if (seed_on_gpu_) {
    RefuseCapture(stream, "the model draws random numbers, which each replay would repeat");
    Copy(seed_on_gpu_.get(), &seed_, sizeof(seed_), stream);
  }
  auto* const arena = static_cast<std::byte*>(gpu_.memory().Reserve(
      gpu_.arena(), arena_bytes_, stream, [&] { return DescribeArena(plan_); }));
  if (arena == arena_ && bound_to_ == ports) return;
  arena_ = arena;
  bound_to_ = ports;
  ++bindings_;
  aliases_.clear();
  for (size_t output = 0; output < ports.outputs.size(); ++output) {
    for (size_t input = 0; input < ports.inputs.size(); ++input) {
      if (ports.outputs[output] == ports.inputs[input]) aliases_.emplace_back(output, input);
    }
  }
  for (size_t i = 0; i < addresses_.size(); ++i) {
    const Buffer& buffer = plan_.buffers[i];
    if (buffer.kind == Buffer::Kind::kInput) addresses_[i] = ports.inputs[buffer.port];
    if (buffer.kind == Buffer::Kind::kOutput) addresses_[i] = ports.outputs[buffer.port];
    if (buffer.kind == Buffer::Kind::kTemporary) addresses_[i] = arena_ + temporaries_.offsets[i];
  }
  for (int i = 0; i < std::ssize(addresses_); ++i) {
    const auto [whole, offset] = plan_.PlaceOf(i);
    addresses_[i] = static_cast<std::byte*>(addresses_[whole]) + offset;
  }
}

std::vector<void*> Executable::BuffersOf(const Launch& launch) const {
  std::vector<void*> buffers;
  buffers.reserve(launch.inputs.size() + launch.outputs.size());
  for (const int input : launch.inputs) buffers.push_back(addresses_[input]);
  for (const int output : launch.outputs) buffers.push_back(addresses_[output]);
  return buffers;
}

void* Executable::ScratchOf(const Launcher& launcher) const {
  return launcher.scratch_bytes() > 0 ? arena_ + scratch_offsets_.at(&launcher) : nullptr;
}

Arguments Executable::ArgumentsOf(const Launch& launch, const Launcher& launcher) const {
  Arguments arguments = gpu_.ArgumentsFor(BuffersOf(launch));
  arguments.scratch = ScratchOf(launcher);
  return arguments;
}

// Its small weights first, since each would cost a whole trip to memory.
Ahead Executable::WeightsOf(const Launch& launch) const {
  // A kernel fetches larger ones itself, and no sooner than it can use them.
  constexpr int64_t kMostBytes = 512 << 10;
  std::vector<int> buffers = launch.inputs;
  // A gather reads little of its table.
  std::erase_if(buffers, [&](int buffer) {
    const int64_t bytes = plan_.buffers[buffer].bytes;
    return !weights_[buffer] || bytes < kBufferAlignment ||
           bytes > std::min(launch.cost.bytes, kMostBytes);
  });
  std::ranges::sort(buffers, {}, [&](int buffer) { return plan_.buffers[buffer].bytes; });
  Ahead ahead;
  for (size_t i = 0; i < std::min(buffers.size(), ahead.data.size()); ++i) {
    ahead.data[i] = addresses_[buffers[i]];
    ahead.bytes[i] = plan_.buffers[buffers[i]].bytes / kBufferAlignment * kBufferAlignment;
  }
  return ahead;
}

Arguments Executable::ArgumentsInRun(const Segment& segment, const Launchers& launchers,
                                     size_t index) const {
  const std::vector<Launch>& launches = segment.launches;
  Arguments arguments = ArgumentsOf(launches[index], *launchers[index]);
  arguments.uses_pdl = gpu_.description().architecture().has_pdl && launches.size() > 1;
  // A launch that streams much memory would push them out again.
  if (index + 1 < launches.size() &&
      launches[index].cost.bytes <= gpu_.description().architecture().cached_bytes)
    arguments.ahead = WeightsOf(launches[index + 1]);
  return arguments;
}

void Executable::Enqueue(const PortBuffers& ports, cudaStream_t stream) {
  Bind(ports, stream);
  WalkSteps(
      plan_, [&](size_t i) { RunSegment(std::get<Segment>(plan_.steps[i]), segments_[i], stream); },
      [&](size_t i) {
        // A graph with conditional nodes cannot become part of the caller's.
        const bool is_captured = IsCaptured(stream);
        is_captured ? Cross(plan_.steps[i], stream) : RunLoop(i, stream);
        return is_captured;
      });
}

GraphNodes Executable::RecordLoop(size_t start, GraphBuilder& graph, GraphNodes before) const {
  const size_t end = start + std::get<LoopEdge>(plan_.steps[start]).to_other_edge;
  const LoopControl control{graph.NewHandle(), gpu_.ArgumentsFor({}).fault,
                            HoldsLoops(plan_, start)};
  const auto cross = [&](size_t step, GraphBuilder& into, GraphNodes& ends) {
    CrossEdge(plan_, std::get<LoopEdge>(plan_.steps[step]), addresses_, control,
              [&](const cudaLaunchConfig_t& config, void** parameters) {
                ends = into.AddKernel(ends, config, edge_kernel_, parameters);
              });
  };
  cross(start, graph, before);
  return graph.AddWhile(before, control.handle, [&](GraphBuilder& body) {
    GraphNodes ends;
    for (size_t i = start + 1; i < end; ++i) {
      if (const auto* inner = std::get_if<LoopEdge>(&plan_.steps[i])) {
        ends = RecordLoop(i, body, ends);
        i += inner->to_other_edge;
        continue;
      }
      const Launchers& launchers = segments_[i].launchers;
      ends = body.AddChild(ends, GraphBuilder::Build([&](GraphBuilder& own) {
                             Record(std::get<Segment>(plan_.steps[i]), launchers, own);
                           }));
    }
    cross(end, body, ends);
  });
}

void Executable::RunLoop(size_t start, cudaStream_t stream) {
  LoadedSegment& loaded = segments_[start];
  if (loaded.binding != bindings_) {
    loaded.binding.reset();
    const Recording recording =
        GraphBuilder::Build([&](GraphBuilder& graph) { RecordLoop(start, graph, {}); });
    if (!loaded.loop || !TryToUpdate(loaded.loop, recording)) loaded.loop = Instantiate(recording);
    loaded.binding = bindings_;
  }
  LaunchGraph(loaded.loop, stream);
}

void Executable::Cross(const Step& edge, cudaStream_t stream) {
  CrossEdge(plan_, std::get<LoopEdge>(edge), addresses_, std::nullopt,
            [&](cudaLaunchConfig_t config, void** parameters) {
              config.stream = stream;
              Check(cudaLaunchKernelExC(&config, edge_kernel_, parameters),
                    "moving a loop's state");
            });
}

void Executable::CheckIndices(cudaStream_t stream, bool waits) {
  if (!has_checks_) return;
  if (waits) Synchronize(stream);
  gpu_.CheckFault(index_readers_);
}

MemoryUse Executable::UseOf(const Launch& launch, const Launcher& launcher) const {
  MemoryUse use{.runs_alone = RunsAlone(launch, gpu_.description().rates()),
                .time_us = launch.cost.time_us};
  const auto range = [&](int buffer) {
    return MemoryUse::Range::Of(plan_.buffers[buffer], std::bit_cast<intptr_t>(addresses_[buffer]));
  };
  for (const int input : launch.inputs) {
    if (!weights_[input]) use.reads.push_back(range(input));
  }
  for (const int output : launch.outputs) use.writes.push_back(range(output));
  // Equal launches may share a launcher, and so its partial sums.
  if (const auto scratch = std::bit_cast<intptr_t>(ScratchOf(launcher)); scratch != 0)
    use.writes.push_back({scratch, scratch + launcher.scratch_bytes()});
  return use;
}

std::vector<Executable::RecordedLaunch> Executable::Record(const Segment& segment,
                                                           const Launchers& launchers,
                                                           GraphBuilder& graph) const {
  std::vector<size_t> needed;
  std::vector<MemoryUse> uses;
  for (size_t i = 0; i < segment.launches.size(); ++i) {
    const Launch& launch = segment.launches[i];
    if (launch.is_copy && addresses_[launch.inputs[0]] == addresses_[launch.outputs[0]]) continue;
    needed.push_back(i);
    uses.push_back(UseOf(launch, *launchers[i]));
  }
  std::vector<RecordedLaunch> recorded;
  recorded.reserve(needed.size());
  bool has_reserved = false;
  bool was_backward = true;
  for (const std::vector<size_t>& waits : ChooseWaits(uses, gpu_.description().rates())) {
    const size_t index = needed[recorded.size()];
    GraphNodes before;
    for (const size_t earlier : waits)
      std::ranges::copy(recorded[earlier].ends, std::back_inserter(before));
    Arguments arguments = ArgumentsInRun(segment, launchers, index);
    // Two that reserve SMs would not fit side by side.
    arguments.reserves_sms = has_reserved = !has_reserved && launchers[index]->MayReserveSms();
    // A large launch leaves only the last part of its tensors in L2, so the next begins there.
    if (segment.launches[index].cost.bytes > gpu_.description().architecture().cached_bytes / 2)
      arguments.is_backward = was_backward = !was_backward && launchers[index]->IsReversible();
    const LaunchRange range(segment.launches[index]);
    GraphNodes ends = launchers[index]->AddTo(graph, before, arguments);
    recorded.push_back({index, std::move(arguments), std::move(ends)});
  }
  return recorded;
}

bool Executable::UpdateAddresses(const Segment& segment, LoadedSegment& loaded) const {
  for (auto& [index, arguments, ends] : loaded.recorded) {
    const Launcher& launcher = *loaded.launchers[index];
    std::vector<void*> buffers = BuffersOf(segment.launches[index]);
    if (buffers == arguments.buffers && ScratchOf(launcher) == arguments.scratch) continue;
    arguments.buffers = std::move(buffers);
    arguments.scratch = ScratchOf(launcher);
    if (!launcher.Update(arguments, ends, loaded.graph)) return false;
  }
  return true;
}

void Executable::RunSegment(const Segment& segment, LoadedSegment& loaded, cudaStream_t stream) {
  if (loaded.binding != bindings_) {
    // A failure leaves it with no binding.
    const bool can_update = std::exchange(loaded.binding, {}) && loaded.aliases == aliases_;
    if (!can_update || !UpdateAddresses(segment, loaded)) {
      loaded.graph.Replace(GraphBuilder::Build([&](GraphBuilder& graph) {
        loaded.recorded = Record(segment, loaded.launchers, graph);
      }));
      loaded.aliases = aliases_;
    }
    loaded.binding = bindings_;
  }
  loaded.graph.Launch(stream);
}

void Executable::Poison(const PortBuffers& ports) {
  Bind(ports, gpu_.stream());
  for (size_t i = 0; i < addresses_.size(); ++i) {
    const Buffer& buffer = plan_.buffers[i];
    if (buffer.kind == Buffer::Kind::kTemporary || buffer.kind == Buffer::Kind::kOutput) {
      FillWithNaN(addresses_[i], buffer.bytes, gpu_.stream());
    }
  }
}

void Executable::Tune(const PortBuffers& ports, const Chooser& choose) {
  Bind(ports, gpu_.stream());
  const std::shared_ptr<void> scratch =
      gpu_.memory().Allocate(MostScratchOfCandidates(plan_), "partial sums");
  // Also after a failure, which may leave launches in flight and some launchers changed.
  const absl::Cleanup finish = [&] {
    cudaStreamSynchronize(gpu_.stream());
    for (LoadedSegment& loaded : segments_) loaded.binding.reset();
    PlaceScratch();
  };
  for (size_t i = 0; i < plan_.steps.size(); ++i) {
    const auto* segment = std::get_if<Segment>(&plan_.steps[i]);
    if (segment == nullptr) {
      Cross(plan_.steps[i], gpu_.stream());
      continue;
    }
    LoadedSegment& loaded = segments_[i];
    for (size_t j = 0; j < segment->launches.size(); ++j) {
      Arguments arguments = gpu_.ArgumentsFor(BuffersOf(segment->launches[j]));
      arguments.scratch = scratch.get();
      if (auto chosen = choose(segment->launches[j], arguments))
        loaded.launchers[j] = std::move(chosen);
      const LaunchRange range(segment->launches[j]);
      loaded.launchers[j]->Enqueue(arguments, gpu_.stream());
    }
  }
  Synchronize(gpu_.stream());
  gpu_.ClearFault();
}

void Executable::Choose(
    const std::function<std::shared_ptr<const Launcher>(const Launch&)>& choose) {
  const absl::Cleanup finish = [&] { PlaceScratch(); };
  for (size_t i = 0; i < plan_.steps.size(); ++i) {
    const auto* segment = std::get_if<Segment>(&plan_.steps[i]);
    segments_[i].binding.reset();
    for (size_t j = 0; segment != nullptr && j < segment->launches.size(); ++j) {
      if (auto chosen = choose(segment->launches[j])) segments_[i].launchers[j] = std::move(chosen);
    }
  }
}

std::function<std::vector<double>()> Executable::LaunchTimer(const PortBuffers& ports) {
  struct TimedSegment {
    GraphExecutable graph;
    std::vector<Event> marks;  // Around each launch.
  };
  Bind(ports, gpu_.stream());
  const auto timed = std::make_shared<std::vector<TimedSegment>>(plan_.steps.size());
  for (size_t i = 0; i < plan_.steps.size(); ++i) {
    const auto* segment = std::get_if<Segment>(&plan_.steps[i]);
    if (segment == nullptr) continue;
    const Launchers& launchers = segments_[i].launchers;
    std::vector<Event>& marks = (*timed)[i].marks;
    std::generate_n(std::back_inserter(marks), launchers.size() + 1, [] { return MakeEvent(); });
    (*timed)[i].graph = Instantiate(GraphBuilder::Build([&](GraphBuilder& graph) {
      GraphNodes ends = graph.AddEventRecord({}, marks[0].get());
      for (size_t j = 0; j < launchers.size(); ++j) {
        ends = launchers[j]->AddTo(graph, ends, ArgumentsOf(segment->launches[j], *launchers[j]));
        ends = graph.AddEventRecord(ends, marks[j + 1].get());
      }
    }));
  }
  // The graphs have the addresses of this block, even if the arena grows.
  return [this, timed, arena = gpu_.arena().block] {
    for (size_t i = 0; i < plan_.steps.size(); ++i) {
      if (std::holds_alternative<Segment>(plan_.steps[i])) {
        LaunchGraph((*timed)[i].graph, gpu_.stream());
      } else {
        Cross(plan_.steps[i], gpu_.stream());
      }
    }
    Synchronize(gpu_.stream());
    gpu_.ClearFault();
    std::vector<double> times;
    for (const auto& [graph, marks] : *timed) {
      for (size_t j = 1; j < marks.size(); ++j) times.push_back(ElapsedUs(marks[j - 1], marks[j]));
    }
    return times;
  };
}

}  // namespace opf
