#include "config.h"

#include "common/settings.h"
#include "element_types.h"

namespace opfuse::triton {
namespace {

using Sizes = std::vector<int64_t>;

bool HasRank(const Tensors& ports, size_t index) {
  return opfuse_tensors_data(ports.handle())[index].rank >= 0;
}

// Those that a config gives: without the batch, and for a lone scalar, which Triton lacks, [1].
Sizes ConfiguredSizes(const Tensor& port, bool batches) {
  const Sizes& sizes = port.shape();
  if (!batches) return sizes.empty() ? Sizes{1} : sizes;
  if (sizes.empty() || sizes[0] >= 0) {
    throw Error(OPFUSE_INVALID_INPUT,
                "max_batch_size needs a free first axis, and '" + port.name() + "' has none");
  }
  return {sizes.begin() + 1, sizes.end()};
}

Config DescribePorts(const Tensors& ports, bool batches) {
  Config entries = Config::array();
  for (size_t i = 0; i < ports.size(); ++i) {
    const Tensor port = ports[i];
    if (!HasRank(ports, i)) {
      throw Error(OPFUSE_INVALID_INPUT,
                  "the model gives '" + port.name() + "' no rank, so the config must list it");
    }
    const Sizes sizes = ConfiguredSizes(port, batches);
    Config entry = {{"name", port.name()},
                    {"data_type", ElementTypeOf(port).in_config},
                    {"dims", sizes.empty() ? Sizes{1} : sizes}};
    if (sizes.empty()) entry["reshape"]["shape"] = Config::array();
    entries.push_back(std::move(entry));
  }
  return entries;
}

void CheckPort(const Config& entry, const Tensors& ports, const std::string& role, bool batches) {
  const std::vector<Tensor> all = ports.views();
  const std::string name = entry.at("name");
  const auto port = std::ranges::find(all, name, &Tensor::name);
  if (port == all.end())
    throw Error(OPFUSE_INVALID_INPUT, "the model has no " + role + " '" + name + "'");
  const auto mismatch = [&](const Config& configured, const Config& actual) {
    return Error(OPFUSE_INVALID_INPUT, role + " '" + name + "' is " + configured.dump() +
                                           " in the config, and " + actual.dump() +
                                           " in the model");
  };
  const char* type = ElementTypeOf(*port).in_config;
  if (entry.at("data_type") != type) throw mismatch(entry.at("data_type"), type);
  if (!HasRank(ports, port - all.begin())) return;
  const Config& sizes = entry.contains("reshape") ? entry["reshape"].at("shape") : entry.at("dims");
  const Sizes actual = ConfiguredSizes(*port, batches);
  const auto fits = [](int64_t a, int64_t b) { return a == b || a < 0 || b < 0; };
  if (!std::ranges::equal(sizes.get<Sizes>(), actual, fits)) throw mismatch(sizes, actual);
}

}  // namespace

void CompleteConfig(Config& config, const Model& model) {
  const bool batches = Batches(config);
  if (config["input"].empty()) {
    config["input"] = DescribePorts(model.Inputs().value(), batches);
    // Else the server ends a batch at the first request of another length.
    for (Config& input : config["input"]) {
      if (batches && std::ranges::count(input.at("dims").get<Sizes>(), -1) > 0)
        input["allow_ragged_batch"] = true;
    }
  }
  if (config["output"].empty()) config["output"] = DescribePorts(model.Outputs().value(), batches);
  if (batches && !config.contains("dynamic_batching") && !config.contains("sequence_batching"))
    config["dynamic_batching"] = Config::object();
}

void CheckConfig(const Config& config, const Model& model) {
  const Tensors inputs = model.Inputs().value();
  const Tensors outputs = model.Outputs().value();
  for (const Config& entry : config.at("input")) CheckPort(entry, inputs, "input", Batches(config));
  for (const Config& entry : config.at("output"))
    CheckPort(entry, outputs, "output", Batches(config));
}

Options OptionsIn(const Config& config) {
  const Config parameters = config.value("parameters", Config::object());
  if (parameters.contains("device"))
    throw Error(OPFUSE_INVALID_INPUT, "instance_group chooses the device, and no parameter does");
  Options options;
  for (const auto& [name, parameter] : parameters.items())
    plugin::AddSetting(options, name, parameter.at("string_value"));
  return options;
}

}  // namespace opfuse::triton
