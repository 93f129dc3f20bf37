#include "session_settings.h"

#include <algorithm>
#include <charconv>

#include "common/settings.h"

namespace opfuse::provider {
namespace {

// ONNX Runtime keeps a provider's options among the session's, behind its name in lower case.
constexpr std::string_view kOptionPrefix = "ep.opfuseexecutionprovider.";

size_t ParseContexts(const std::string& text) {
  size_t count = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), count);
  if (error == std::errc() && *end == '\0' && count > 0) return count;
  throw Error(OPFUSE_INVALID_INPUT, "contexts '" + text + "': expected a whole number from 1");
}

std::string NameIn(const std::string& assignment) {
  return assignment.substr(0, assignment.rfind('='));
}

}  // namespace

SessionSettings SessionSettings::Read(const OrtSessionOptions* session) {
  OrtKeyValuePairs* entries = nullptr;
  Ort::ThrowOnError(Ort::GetApi().GetSessionOptionsConfigEntries(session, &entries));
  SessionSettings settings;
  for (const auto& [key, value] : Ort::KeyValuePairs(entries).GetKeyValuePairs()) {
    if (key == "ep.context_enable") settings.writes_ep_context = value == "1";
    if (key == "ep.context_embed_mode") settings.embeds_plans = value == "1";
    if (key == "ep.context_file_path") settings.ep_context_path = value;
    if (!key.starts_with(kOptionPrefix)) continue;
    if (const std::string name = key.substr(kOptionPrefix.size()); name == "contexts") {
      settings.most_contexts = ParseContexts(value);
    } else {
      plugin::AddSetting(settings.options, name, value);
    }
  }
  return settings;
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
