// What takes the compiler or a stopwatch to make. It comes from a plan file, else from the disk
// cache.
#pragma once

#include <atomic>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

namespace opf {

// A key holds all that its value depends on, so one from elsewhere is right or is never asked for.
struct Artifacts {
  using Table = std::map<std::string, std::string>;

  Table kernels;  // Cubins, by KernelKey.
  Table choices;  // The tuner's.
  Table facts;    // The device and the versions that they were made with.
  Table plans;    // And their parts. See engine/plan_file/stored_plans.h.
};

// One engine's way to them. Threads may share it.
class ArtifactStore {
 public:
  // All that is used is also added to `used`, if there is one. `settings` spells what plans depend
  // on besides the model.
  explicit ArtifactStore(
      std::shared_ptr<const Artifacts> shipped = std::make_shared<const Artifacts>(),
      Artifacts* used = nullptr, std::string settings = {})
      : shipped_(std::move(shipped)), used_(used), settings_(std::move(settings)) {}

  bool is_recording() const { return used_ != nullptr; }
  const std::string& settings() const { return settings_; }

  std::string Kernel(const std::string& source, int capability);
  // Once found or kept, a choice stays, whatever becomes of the disk cache.
  std::optional<std::string> FindChoice(const std::string& key);
  void KeepChoice(const std::string& key, const std::string& choice);
  // The shipped number if there is one, else `here`. It never comes from the disk cache.
  int64_t Recall(const std::string& key, int64_t here);
  // A plan has no data to repeat a run with whose data chose its stages. It knows those stages by
  // a digest of their runs' keys instead.
  void NoteTunedStage(const std::string& run);
  bool WasStageTuned(const std::string& run);
  // Null unless it is shipped. These never come from the disk cache.
  std::shared_ptr<const std::string> FindPlanPart(const std::string& key);
  void KeepPlanPart(const std::string& key, std::string_view bytes);
  void CountStoredPlan() { ++stored_plans_; }
  // How many plans were taken as they were shipped.
  int stored_plans() const { return stored_plans_; }
  void Note(const std::string& fact, const std::string& value);

  // In words: the facts that are not as shipped, and how much was needed that was not shipped.
  std::vector<std::string> Differences() const;

 private:
  std::optional<std::string> Shipped(Artifacts::Table Artifacts::* table, const std::string& key);
  // For what was not shipped.
  void Add(Artifacts::Table Artifacts::* table, const std::string& key, const std::string& value);

  std::shared_ptr<const Artifacts> shipped_;
  mutable std::mutex mutex_;
  Artifacts* used_;
  std::string settings_;
  std::atomic<int> stored_plans_ = 0;
  std::vector<std::string> changed_facts_;
  Artifacts::Table new_choices_;
  int new_kernels_ = 0;
};

}  // namespace opf
