// A plan's kernels, and the remarks of its passes, as the reports list them.
#pragma once

#include <initializer_list>
#include <optional>
#include <vector>

#include "ir/plan/plan.h"
#include "passes/pass.h"
#include "support/json.h"

namespace opf {

struct Details {
  bool sources = false;
  bool positions = false;  // Of the ONNX nodes, whose names need not be unique.
};

template <class T>
Json OrNull(const std::optional<T>& value) {
  return value ? Json(*value) : Json();
}

Json RemarkJson(const Remark& remark, Details details = {});
Json RemarksJson(const std::vector<Remark>& remarks, std::initializer_list<Remark::Kind> kinds,
                 Details details = {});

// `kernels`, `prepared` and `host_steps`.
Json StepsJson(const Plan& plan, const DeviceDescription& device, Details details = {});
// `rewrites`, `fusions` and `refused`.
Json DecisionsJson(const std::vector<Remark>& remarks, Details details = {});

// The rates that no kernel can pass.
Json CeilingsJson(const DeviceDescription& device);

}  // namespace opf
