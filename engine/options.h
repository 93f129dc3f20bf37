// What a user can ask for. The command line and the library both set options by name.
#pragma once

#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "frontend/import/importer.h"
#include "passes/pass.h"
#include "runtime/run_memory.h"

namespace opf {

struct DimRange {
  int64_t least, typical, most;
};

struct Compiled;

// What `explain` shows in place of everything.
struct Selection {
  NodeNames nodes;
  std::optional<int64_t> kernel;  // Its source. They count from 1.
  std::string ir_after;           // A pass.
};

// What every output must reach, over all samples, against a second model.
struct Thresholds {
  std::optional<double> min_cosine, min_top_1, min_top_k;
  std::map<std::string, double> max_errors;  // By statistic: relative, p50, p90, p99 or max.

  bool empty() const { return !min_cosine && !min_top_1 && !min_top_k && max_errors.empty(); }
};

// What `compare` holds the outputs against, besides the unfused ones.
struct Expectations {
  Path folder;
  std::map<std::string, Path> files;  // By output.
  Path model;
  std::optional<double> tolerance;
  Thresholds thresholds;
  int64_t top_k = 5;
};

// The tensors between which `optimize` keeps a model. An empty side is the model's own ports.
struct CutPoints {
  std::vector<std::string> from, to;
};

// What `bench` measures.
struct Workload {
  std::vector<std::pair<std::string, Ints>>
      sweeps;  // Every combination of these dimensions' sizes.
  Ints contexts = {1};
  double seconds = 1;             // Of each measurement.
  std::optional<int64_t> runs;    // Of each context, in place of that.
  std::vector<std::string> peer;  // The words of a command that times another runtime.
};

struct Options {
  enum class Device { kAuto, kCpu, kCuda };

  Device device = Device::kAuto;
  int ordinal = 0;
  std::string target;  // Compile for this GPU instead of the one that is present.
  std::string mimic;   // Run on the GPU that is present, but within this one's limits.
  PassOptions passes;
  bool tune = true;
  bool async =
      false;  // A run on GPU buffers does not wait for its checks. A later run reports them.
  bool warm_up = true;           // Otherwise each plan of a range is loaded when it first runs.
  bool inline_functions = true;  // Otherwise an optimized file has a function for each fusion.
  bool with_source = false;
  bool assemble = false;
  bool progress = false;  // Long work counts its steps on stderr.
  uint64_t seed = 0;
  MemoryPolicy memory;
  Bindings pinned;
  std::map<std::string, DimRange> ranges;
  bool exact_shapes = false;  // Each shape gets a plan of its own, and none is padded to a bucket.
  // Inputs that an engine takes from the outputs of its last run: INPUT=OUTPUT, or "auto".
  std::vector<std::string> state;
  // These run on the fused side, after the built-in rewrites.
  std::vector<Pass> extra_passes;
  Selection selection;
  Expectations expected;
  Path samples;       // A folder of many sets of inputs.
  NodeNames fetched;  // Inner tensors that become outputs too.
  CutPoints cut;
  Workload workload;
  bool bisect = false;
  Path reproducer, report, trace;  // Each is written if it is set.
  // Files, and folders of inputs, that the caller read for this request. No output replaces them.
  std::vector<Path> protected_paths;
  // These see every compilation.
  PassObserver after_pass;
  std::function<void(Compiled&, const PassOptions&)> on_compiled;

  // The names and values are the command line's, as in Set("dim", "batch=8").
  void Set(std::string_view name, std::string_view value);
};

std::string_view Name(Precision precision);

}  // namespace opf
