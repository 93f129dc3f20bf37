// A few nodes of a model, as a model of their own.
#pragma once

#include <map>
#include <set>
#include <string>
#include <vector>

#include "frontend/model/source_model.h"

namespace opf {

// With those that its subgraphs read.
std::vector<std::string> NamesReadBy(const Origin& node);
// The position of the node that gives each value.
std::map<std::string, int> WritersIn(const SourceModel& model);

// The bytes of a model that has the nodes at `positions`, and gives out what other nodes read of
// them. What they read of `cuts` becomes an input. For anything else, its node or its initializer
// comes along.
std::string Excerpt(const SourceModel& model, const std::set<int>& positions,
                    const std::map<std::string, Type>& cuts);

}  // namespace opf
