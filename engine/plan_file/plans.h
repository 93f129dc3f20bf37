// Making a plan, and using one. Loading goes the way that making it did, but the plans, the kernels
// and the tuner's choices now come from the file.
#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "engine/engine.h"
#include "engine/plan_file/plan_file.h"

namespace opf {

// Where a compilation finds what a plan brings, if it brings any.
std::shared_ptr<ArtifactStore> StoreOf(const PlanFile& plan, Artifacts* used = nullptr);

// The plan with the caller's settings after its own. If those give sizes, its examples no longer
// hold.
PlanFile WithSettings(PlanFile plan, const Settings& settings);

// A plan that was made for a target is loaded for it, and untuned unless its settings say
// otherwise.
Options OptionsOf(const PlanFile& plan);
// With the inputs' shapes fixed as its examples', for making up inputs.
Options SizedOptionsOf(const PlanFile& plan);

// An engine, and if it came from a plan file, why that did not serve as it was.
class LoadedEngine : public Engine {
 public:
  // The examples count only if the plan has none.
  LoadedEngine(const PlanFile& plan, const std::vector<TensorView>& examples);
  LoadedEngine(ContextOf context, std::optional<std::vector<std::string>> differences)
      : Engine(context), differences_(std::move(differences)) {}

  const std::optional<std::vector<std::string>>& differences() const { return differences_; }

 private:
  LoadedEngine(const PlanFile& plan, const std::vector<TensorView>& examples,
               const std::shared_ptr<ArtifactStore>& store);

  std::optional<std::vector<std::string>> differences_;
};

// Compiles and tunes what `request` describes, writes it to `path`, and returns a report.
// With a target, it uses no GPU and tunes nothing.
std::string WritePlan(const PlanFile& request, const std::vector<TensorView>& examples,
                      const Path& path);

}  // namespace opf
