#include "engine/tuning/matmul_race.h"

#include <algorithm>
#include <map>

#include "absl/strings/numbers.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "engine/tuning/tuner.h"
#include "runtime/cuda/timing.h"
#include "support/error.h"

namespace opf {
namespace {

// Where the cost model gives a side this lead, the other is not even loaded.
constexpr double kClearLead = 1.5;
constexpr double kMinRaceGain = 0.01;
// Both sides take as long as launching does.
constexpr double kMinRacedUs = 2.5;
// A second plan doubles the compile time, so a launch must be long, or much of the whole.
constexpr double kLongRacedUs = 500;
constexpr double kLeastRacedShare = 0.125;

// The launches of two plans that do the same work, as their times.
struct Heat {
  std::set<int> matmuls;  // Their ONNX nodes.
  std::array<double, 2> time_us = {0, 0};
  std::array<std::multiset<EmitterKind>, 2> emitters;
};

std::set<int> MatMulsOf(const Launch& launch) {
  std::set<int> positions;
  if (launch.emitter != EmitterKind::kGemm && launch.emitter != EmitterKind::kConv &&
      launch.emitter != EmitterKind::kMatVec && !IsLibrary(launch.emitter))
    return positions;
  for (const auto& origin : launch.origins) positions.insert(origin->position);
  return positions;
}

// Sets of ONNX nodes, joined wherever a launch has several.
class NodeSets {
 public:
  void Join(const Plan& plan) {
    for (const Launch* launch : plan.launches()) {
      for (const auto& origin : launch->origins) {
        const int first = Root(launch->origins[0]->position);
        if (Root(origin->position) != first) joined_to_[Root(origin->position)] = first;
      }
    }
  }

  int Root(int position) const {
    while (joined_to_.contains(position)) position = joined_to_.at(position);
    return position;
  }

 private:
  std::map<int, int> joined_to_;
};

// Launches belong together if they share an ONNX node. Only those that differ are returned. Without
// `times`, they have their predicted ones.
std::vector<Heat> MatchLaunches(const std::array<const Plan*, 2>& plans,
                                const std::vector<std::vector<double>>& times) {
  NodeSets sets;
  for (const Plan* plan : plans) sets.Join(*plan);
  std::map<int, Heat> by_root;
  for (const int side : {0, 1}) {
    const std::vector<const Launch*> launches = plans[side]->launches();
    for (size_t i = 0; i < launches.size(); ++i) {
      if (launches[i]->origins.empty()) continue;
      Heat& heat = by_root[sets.Root(launches[i]->origins[0]->position)];
      if (side == 0) heat.matmuls.merge(MatMulsOf(*launches[i]));
      heat.time_us[side] += times.empty() ? launches[i]->cost.time_us : times[side][i];
      heat.emitters[side].insert(launches[i]->emitter);
    }
  }
  std::vector<Heat> heats;
  for (auto& [position, heat] : by_root) {
    if (heat.emitters[0] != heat.emitters[1]) heats.push_back(std::move(heat));
  }
  return heats;
}

// The matmuls of the heats in which the second plan takes less than `share` of the first's time.
std::set<int> Within(std::vector<Heat> heats, double share) {
  std::set<int> matmuls;
  for (Heat& heat : heats) {
    if (heat.time_us[0] > kMinRacedUs && heat.time_us[1] < share * heat.time_us[0])
      matmuls.merge(heat.matmuls);
  }
  return matmuls;
}

std::set<int> ParsePositions(std::string_view text) {
  std::set<int> positions;
  for (const std::string_view word : absl::StrSplit(text, ' ')) {
    if (int position = 0; absl::SimpleAtoi(word, &position)) positions.insert(position);
  }
  return positions;
}

std::set<int> Winners(Executable& predicted, Plan other, const PortBuffers& ports, Gpu& gpu) {
  try {
    Executable rival(std::move(other), gpu);
    Tune(predicted, ports, gpu, {.shows_progress = gpu.shows_progress()});
    Tune(rival, ports, gpu, {.shows_progress = gpu.shows_progress()});
    if (!GiveTheSame(predicted, rival, ports, gpu)) return {};
    const auto times = Stopwatch(gpu.stream())
                           .MedianPartsUs({predicted.LaunchTimer(ports), rival.LaunchTimer(ports)},
                                          {.least = 5, .most = 15, .budget_us = 10e3});
    return Within(MatchLaunches({&predicted.plan(), &rival.plan()}, times), 1 - kMinRaceGain);
  } catch (const Error& error) {
    // There may be no room for both, or no algorithm in the library.
    if (error.code() == ErrorCode::kInternal) throw;
    return {};
  }
}

}  // namespace

void RaceMatMuls(std::optional<Executable>& executable, const Recompile& recompile,
                 const PortBuffers& ports, Gpu& gpu) {
  // Elsewhere the cost model always picks the libraries, so the race alone can do better.
  const bool trusts_costs = gpu.description().architecture().is_measured;
  if (!gpu.description().architecture().has_mma) return;
  const double whole_us = executable->plan().predicted_us();
  std::set<int> all;
  std::string key = "overruled\n";
  for (const Launch* launch : executable->plan().launches()) {
    if (trusts_costs && launch->cost.time_us < std::min(kLongRacedUs, kLeastRacedShare * whole_us))
      continue;
    all.merge(MatMulsOf(*launch));
    absl::StrAppend(&key, TuningKey(*launch, gpu), absl::StrJoin(MatMulsOf(*launch), " "), "\n");
  }
  std::optional<std::string> known = all.empty() ? "" : gpu.artifacts().FindChoice(key);
  if (!known) {
    std::set<int> doubtful = all;
    if (trusts_costs) {
      const Plan opposite = recompile(all);
      doubtful = Within(MatchLaunches({&executable->plan(), &opposite}, {}), kClearLead);
    }
    if (!doubtful.empty()) doubtful = Winners(*executable, recompile(doubtful), ports, gpu);
    gpu.artifacts().KeepChoice(key, known.emplace(absl::StrJoin(doubtful, " ")));
  }
  // It is loaded beside the first, so that it finds the weights that they share.
  if (!known->empty()) executable.emplace(Executable(recompile(ParsePositions(*known)), gpu));
}

}  // namespace opf
