// One body of an If, a Loop or a Scan, as a model of its own.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "frontend/import/importer.h"
#include "frontend/model/proto.h"

namespace opf {

struct BodyModel {
  std::shared_ptr<const SourceModel> model;
  Imported imported;
};

// `operands` are those that `holder` lists, with null for an omitted one. `captured` has the values
// that the body reads by name, of which the constants become its initializers. The sizes of what a
// loop carries are fixed only if each iteration is shown to keep them.
BodyModel ImportBody(const SourceModel& outer, const pb::NodeProto& holder,
                     const pb::GraphProto& body, const std::vector<const Value*>& operands,
                     const std::map<std::string, Value*>& captured);

}  // namespace opf
