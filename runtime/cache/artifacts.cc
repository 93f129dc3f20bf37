#include "runtime/cache/artifacts.h"

#include "absl/strings/numbers.h"
#include "runtime/cache/disk_cache.h"
#include "runtime/cuda/nvrtc.h"
#include "support/error.h"

namespace opf {
namespace {

std::string TunedStageKey(const std::string& run) {
  return absl::StrCat("tuned stage ", std::hash<std::string>()(run));
}

}  // namespace

std::optional<std::string> ArtifactStore::Shipped(Artifacts::Table Artifacts::* table,
                                                  const std::string& key) {
  const Artifacts::Table& entries = (*shipped_).*table;
  const auto found = entries.find(key);
  if (found == entries.end()) return std::nullopt;
  const std::scoped_lock lock(mutex_);
  if (used_ != nullptr) (used_->*table).insert(*found);
  return found->second;
}

void ArtifactStore::Add(Artifacts::Table Artifacts::* table, const std::string& key,
                        const std::string& value) {
  const std::scoped_lock lock(mutex_);
  if (used_ != nullptr) (used_->*table)[key] = value;
  new_kernels_ += table == &Artifacts::kernels;
  if (table == &Artifacts::choices) new_choices_[key] = value;
}

std::string ArtifactStore::Kernel(const std::string& source, int capability) {
  const std::string key = KernelKey(source, capability);
  if (auto shipped = Shipped(&Artifacts::kernels, key)) return std::move(*shipped);
  std::string cubin = CompileKernel(source, capability);
  Add(&Artifacts::kernels, key, cubin);
  return cubin;
}

std::optional<std::string> ArtifactStore::FindChoice(const std::string& key) {
  if (auto shipped = Shipped(&Artifacts::choices, key)) return shipped;
  {
    const std::scoped_lock lock(mutex_);
    if (new_choices_.contains(key)) return new_choices_.at(key);
  }
  std::optional<std::string> cached = ReadCache(kTuningEntries, key);
  if (cached) Add(&Artifacts::choices, key, *cached);
  return cached;
}

void ArtifactStore::KeepChoice(const std::string& key, const std::string& choice) {
  WriteCache(kTuningEntries, key, choice);
  Add(&Artifacts::choices, key, choice);
}

int64_t ArtifactStore::Recall(const std::string& key, int64_t here) {
  int64_t shipped = 0;
  if (absl::SimpleAtoi(Shipped(&Artifacts::choices, key).value_or(""), &shipped)) return shipped;
  Add(&Artifacts::choices, key, absl::StrCat(here));
  return here;
}

void ArtifactStore::NoteTunedStage(const std::string& run) {
  const std::scoped_lock lock(mutex_);
  if (used_ != nullptr) used_->choices.try_emplace(TunedStageKey(run));
}

bool ArtifactStore::WasStageTuned(const std::string& run) {
  return Shipped(&Artifacts::choices, TunedStageKey(run)).has_value();
}

std::shared_ptr<const std::string> ArtifactStore::FindPlanPart(const std::string& key) {
  const auto found = shipped_->plans.find(key);
  if (found == shipped_->plans.end()) return nullptr;
  KeepPlanPart(key, found->second);
  return {shipped_, &found->second};
}

void ArtifactStore::KeepPlanPart(const std::string& key, std::string_view bytes) {
  if (used_ == nullptr) return;
  const std::scoped_lock lock(mutex_);
  used_->plans.try_emplace(key, bytes);
}

void ArtifactStore::Note(const std::string& fact, const std::string& value) {
  const std::string shipped = Shipped(&Artifacts::facts, fact).value_or(value);
  Add(&Artifacts::facts, fact, value);
  if (shipped == value) return;
  const std::scoped_lock lock(mutex_);
  changed_facts_.push_back(absl::StrCat(fact, " was ", Quoted(shipped), " and is ", Quoted(value)));
}

std::vector<std::string> ArtifactStore::Differences() const {
  const std::scoped_lock lock(mutex_);
  std::vector<std::string> differences = changed_facts_;
  if (new_kernels_ > 0) differences.push_back(absl::StrCat("it lacked kernels: ", new_kernels_));
  if (!new_choices_.empty())
    differences.push_back(absl::StrCat("it lacked tuning choices: ", new_choices_.size()));
  return differences;
}

}  // namespace opf
