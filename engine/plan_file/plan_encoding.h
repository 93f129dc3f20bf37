// A plan as CBOR. It refers to the model's weights and nodes. Kernel sources and other constants
// are parts, which are named by their content, so that plans share them.
#pragma once

#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>

#include "frontend/model/source_model.h"
#include "ir/plan/plan.h"

namespace opf {

// Raise it with any change to the structs of a plan, or to what the runtime makes of them.
inline constexpr int kPlanEncoding = 4;

std::string ContentName(std::string_view bytes);

struct EncodedPlan {
  std::string bytes;
  std::map<std::string, std::string_view> parts;  // They lie in the plan.
};
// See StoredPlans::Keep for the plans that have none.
std::optional<EncodedPlan> EncodePlan(const Plan& plan, const SourceModel& model);

using PartFinder = std::function<std::shared_ptr<const std::string>(const std::string& name)>;
Plan DecodePlan(std::string_view bytes, const SourceModel& model, const PartFinder& find);

}  // namespace opf
