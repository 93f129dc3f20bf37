#include "session_settings.h"

#include <algorithm>
#include <bit>
#include <charconv>

#include "common/settings.h"

namespace opfuse::provider {
namespace {

// ONNX Runtime keeps a provider's options among the session's, behind its name in lower case.
std::string OptionPrefixOf(std::string_view factory) {
  std::string prefix = "ep." + std::string(factory) + ".";
  std::ranges::transform(prefix, prefix.begin(), [](unsigned char c) { return std::tolower(c); });
  return prefix;
}

size_t ParseWholeNumber(const std::string& name, const std::string& text, size_t least) {
  size_t number = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), number);
  if (error == std::errc() && *end == '\0' && number >= least) return number;
  throw Error(OPFUSE_INVALID_INPUT,
              name + " '" + text + "': expected a whole number from " + std::to_string(least));
}

std::string NameIn(const std::string& assignment) {
  return assignment.substr(0, assignment.rfind('='));
}

}  // namespace

SessionSettings SessionSettings::Read(const OrtSessionOptions* session, std::string_view factory,
                                      std::optional<int> memory_gpu) {
  const std::string prefix = OptionPrefixOf(factory);
  OrtKeyValuePairs* entries = nullptr;
  Ort::ThrowOnError(Ort::GetApi().GetSessionOptionsConfigEntries(session, &entries));
  SessionSettings settings{.memory_gpu = memory_gpu};
  for (const auto& [key, value] : Ort::KeyValuePairs(entries).GetKeyValuePairs()) {
    if (key == "ep.context_enable") settings.writes_ep_context = value == "1";
    if (key == "ep.context_embed_mode") settings.embeds_plans = value == "1";
    if (key == "ep.context_file_path") settings.ep_context_path = value;
    if (!key.starts_with(prefix)) continue;
    if (const std::string name = key.substr(prefix.size()); name == "contexts") {
      settings.most_contexts = ParseWholeNumber(name, value, 1);
    } else if (name == "stream") {
      settings.stream = std::bit_cast<cudaStream_t>(ParseWholeNumber(name, value, 0));
    } else {
      plugin::AddSetting(settings.options, name, value);
    }
  }
  return settings;
}

void SessionSettings::RunWhereTheMemoryIs() {
  if (!memory_gpu) return;
  const std::string own = "cuda:" + std::to_string(*memory_gpu);
  const auto other = std::ranges::find_if(options, [&](const auto& entry) {
    const auto& [option, value] = entry;
    return option == "device" && value != "auto" && value != "cuda" && value != own;
  });
  if (other != options.end())
    throw Error(OPFUSE_INVALID_INPUT, "device '" + other->second + "': the tensors are on " + own);
  options.emplace_back("device", own);
  CheckDevice(options).value();
}

bool SessionSettings::Has(std::string_view option) const {
  return std::ranges::count(options, option, &Options::value_type::first) > 0;
}

std::set<std::string> SessionSettings::SizedDims() const {
  std::set<std::string> names;
  for (const auto& [option, value] : options) {
    if (option == "dim") names.insert(NameIn(value));
  }
  return names;
}

Options SessionSettings::OptionsFor(const std::vector<Ort::ConstValueInfo>& inputs) const {
  std::set<std::string> names;
  std::set<std::string> dims;
  for (const Ort::ConstValueInfo& input : inputs) {
    names.insert(input.GetName());
    const auto symbols = input.TypeInfo().GetTensorTypeAndShapeInfo().GetSymbolicDimensions();
    for (size_t axis = 0; axis < symbols.size(); ++axis)
      dims.insert({symbols[axis], input.GetName() + "[" + std::to_string(axis) + "]"});
  }
  Options own = options;
  std::erase_if(own, [&](const Options::value_type& setting) {
    const auto& [option, value] = setting;
    return (option == "dim" && !dims.contains(NameIn(value))) ||
           (option == "shape" && !names.contains(NameIn(value)));
  });
  return own;
}

}  // namespace opfuse::provider
