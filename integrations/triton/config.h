// A model's configuration, which the server gives as JSON.
#pragma once

#include <nlohmann/json.hpp>

#include "opfuse/opfuse.hpp"

namespace opfuse::triton {

using Config = nlohmann::json;

inline bool Batches(const Config& config) { return config.value("max_batch_size", 0) > 0; }

// Lists the model's inputs and outputs where the config has none, and adds the dynamic batcher
// where it batches and has no scheduler. It never turns batching on: no port tells whether the rows
// along a free axis are independent.
void CompleteConfig(Config& config, const Model& model);
// Throws if the config's ports are not the model's.
void CheckConfig(const Config& config, const Model& model);
// opfuse's options, from its `parameters`.
Options OptionsIn(const Config& config);

}  // namespace opfuse::triton
