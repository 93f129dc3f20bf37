// The bodies of If, Loop and Scan. Each is imported as a model of its own, whose inputs are its
// arguments and what it reads of the graphs around it, and is written back once it is rewritten.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include "frontend/model/source_model.h"

namespace opf {

// Whether a body may change its copy of weights that another body reads too.
enum class SharedWeights {
  kMayChange,  // Bodies that change them alike still share the result.
  kStay,
};

using BodyRewriter = std::function<void(const SourceModel& body, Graph& graph)>;

// A body that is left as it was.
struct SkippedBody {
  Origins origins;
  std::string reason;
};

bool HasBodies(const Graph& graph);

// The bodies' weights become constants of `graph`, and equal ones one constant.
std::vector<SkippedBody> RewriteBodies(Graph& graph, const SourceModel& model, SharedWeights shared,
                                       const BodyRewriter& rewrite);

// With those of subgraphs.
Origins AllNodes(const SourceModel& model);

// The bytes of weights and subgraphs in a file.
int64_t StoredBytes(const SourceModel& model);
int64_t StoredBytes(const Graph& graph);

}  // namespace opf
