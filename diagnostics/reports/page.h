// The page that `--report` writes: the files of diagnostics/page/, and what they show as JSON.
#pragma once

#include <string_view>
#include <vector>

#include "engine/inputs/inputs.h"
#include "ir/plan/plan.h"
#include "support/json.h"

namespace opf {

// Does nothing unless the options ask for a report.
class Page {
 public:
  // Checks the file, so that a bad path fails before the work that the page is about.
  Page(const SourceModel& model, const Options& options);

  void Write(std::string_view command, const Json& report, const std::vector<TensorView>& inputs,
             const Plan& plan, const std::vector<Remark>& remarks, const DeviceDescription& target);

 private:
  const SourceModel& model_;
  const Options& options_;
};

}  // namespace opf
