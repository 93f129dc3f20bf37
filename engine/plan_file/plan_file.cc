#include "engine/plan_file/plan_file.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <functional>
#include <ranges>

#include "absl/crc/crc32c.h"
#include "frontend/model/own_files.h"
#include "frontend/model/packed_model.h"
#include "support/error.h"
#include "support/json.h"
#include "support/pending_file.h"

namespace opf {
namespace {

constexpr std::string_view kPlanMagic = "\x8fOPFUSE\n";

// Later formats keep the first two fields.
struct PlanHeader {
  std::array<char, 8> magic;
  uint32_t format;
  uint32_t checksum;  // Of all that follows it.
  uint64_t size;
  uint64_t manifest_offset;
};
static_assert(sizeof(PlanHeader) == 32 && std::endian::native == std::endian::little);
constexpr size_t kCheckedFrom = offsetof(PlanHeader, size);

// What follows the header, in pieces that are not copied until they are written.
class PlanBody {
 public:
  // Returns the span that they take together.
  Json Add(const std::vector<std::string_view>& pieces) {
    static constexpr std::array<char, 64> kZeros{};
    Append({kZeros.data(), static_cast<size_t>(RoundUp(size_, std::ssize(kZeros)) - size_)});
    const int64_t offset = size_;
    for (const std::string_view piece : pieces) Append(piece);
    return {offset, size_ - offset};
  }

  Json AddTable(const Artifacts::Table& table) {
    Json entries = Json::array();
    for (const auto& [key, value] : table)
      entries.push_back({{"key", Add({key})}, {"value", Add({value})}});
    return entries;
  }

  int64_t Write(const Json& manifest, const Path& path, const Readers& readers) && {
    const std::string text = manifest.dump();
    PlanHeader header{.format = kPlanFormat, .manifest_offset = Add({text})[0]};
    std::ranges::copy(kPlanMagic, header.magic.begin());
    header.size = size_;
    const std::string_view head(reinterpret_cast<const char*>(&header), sizeof(header));
    absl::crc32c_t checksum = absl::ComputeCrc32c(head.substr(kCheckedFrom));
    for (const std::string_view piece : pieces_) checksum = absl::ExtendCrc32c(checksum, piece);
    header.checksum = static_cast<uint32_t>(checksum);
    PendingFile file(path, readers);
    file.Append(head);
    for (const std::string_view piece : pieces_) file.Append(piece);
    file.Commit();
    return size_;
  }

 private:
  void Append(std::string_view piece) {
    pieces_.push_back(piece);
    size_ += std::ssize(piece);
  }

  std::vector<std::string_view> pieces_;
  int64_t size_ = sizeof(PlanHeader);
};

// These are up to the process that loads a plan. Above all, a plan names no file to read or write.
bool IsOfTheProcess(const Settings::value_type& setting) {
  constexpr auto kNames = std::to_array<std::string_view>(
      {"device", "target", "async", "warm-up", "progress", "protect", "report", "trace",
       "reproducer", "expected", "expect", "against", "tolerance"});
  return std::ranges::count(kNames, setting.first) > 0;
}

template <class... Parts>
Error CorruptPlan(const Parts&... why) {
  return InvalidInput("the plan is corrupt: ", why...);
}

std::string_view CheckedManifest(std::string_view bytes) {
  PlanHeader header{};
  if (bytes.size() < sizeof(header)) throw InvalidInput("the plan is truncated within its header");
  std::memcpy(&header, bytes.data(), sizeof(header));
  if (header.format > kPlanFormat) {
    throw Unsupported("the plan has format ", header.format, ", and opfuse " OPFUSE_VERSION,
                      " reads none newer than ", kPlanFormat, "; it needs a newer opfuse");
  }
  if (header.format == 0) throw CorruptPlan("there is no format 0");
  if (bytes.size() < header.size)
    throw InvalidInput("the plan is truncated: it has ", bytes.size(), " bytes of ", header.size);
  if (absl::ComputeCrc32c(bytes.substr(kCheckedFrom)) != absl::crc32c_t(header.checksum))
    throw CorruptPlan("its checksum does not match");
  return bytes.substr(std::min(header.manifest_offset, bytes.size()));
}

std::string_view BytesAt(const Json& span, std::string_view bytes) {
  const auto [offset, size] = span.get<std::pair<uint64_t, uint64_t>>();
  if (offset > bytes.size() || size > bytes.size() - offset)
    throw CorruptPlan("a part lies past its end");
  return bytes.substr(offset, size);
}

Artifacts::Table ReadTable(const Json& entries, std::string_view bytes) {
  Artifacts::Table table;
  for (const Json& entry : entries)
    table.emplace(BytesAt(entry.at("key"), bytes), BytesAt(entry.at("value"), bytes));
  return table;
}

NamedTensor ReadExample(const Json& example, const SourceModel& model, std::string_view bytes) {
  const auto input = example.at("input").get<size_t>();
  const auto sizes = example.at("shape").get<Ints>();
  if (input >= model.inputs().size() || sizes.size() > kMaxRank ||
      std::ranges::any_of(sizes, [](int64_t size) { return size < 0; })) {
    throw CorruptPlan("an example fits no input");
  }
  const Port& port = model.inputs()[input];
  if (!example.contains("data")) return {port.name, Tensor(port.type.dtype, sizes, nullptr)};
  const std::string_view data = BytesAt(example.at("data"), bytes);
  if (std::ssize(data) != ByteSize(port.type.dtype, sizes))
    throw CorruptPlan("an example's data does not fit its shape");
  return {port.name, Tensor::CopyOf(port.type.dtype, sizes, data.data())};
}

}  // namespace

void PlanFile::Define(std::string_view text) {
  if (definitions.empty()) undefined_model = model;
  model = model->WithDefinitions(text);
  definitions.emplace_back(text);
}

std::string PlanFile::SettingsText() const {
  constexpr std::array kOfRunsAlone = {"seed", "state", "max-workspace-mb"};
  Json text = definitions;
  for (const auto& setting : settings) {
    if (!IsOfTheProcess(setting) && std::ranges::count(kOfRunsAlone, setting.first) == 0)
      text.push_back(Json::array({setting.first, setting.second}));
  }
  return Dump(text);
}

bool IsPlanFile(std::string_view bytes) {
  return !bytes.empty() && kPlanMagic.starts_with(bytes.substr(0, kPlanMagic.size()));
}

PlanFile ReadPlanFile(const FileBytes& file) try {
  const Json manifest = Json::parse(CheckedManifest(file.bytes));
  PlanFile plan;
  plan.model = SourceModel::FromBytes(
      BytesAt(manifest.at("model"), file.bytes),
      FileBytes{file.owner, BytesAt(manifest.at("weights"), file.bytes), file.path});
  for (const Json& text : manifest.at("definitions")) plan.Define(BytesAt(text, file.bytes));
  for (const Json& option : manifest.at("options"))
    plan.settings.emplace_back(option.at("name"), BytesAt(option.at("value"), file.bytes));
  std::erase_if(plan.settings, IsOfTheProcess);
  plan.depends_on_data = manifest.value("depends_on_data", false);
  for (const Json& example : manifest.at("examples"))
    plan.examples.push_back(ReadExample(example, *plan.model, file.bytes));
  plan.artifacts = std::make_shared<const Artifacts>(
      ReadTable(manifest.at("kernels"), file.bytes), ReadTable(manifest.at("choices"), file.bytes),
      manifest.at("made_with").get<Artifacts::Table>(),
      ReadTable(manifest.value("plans", Json::array()), file.bytes));
  return plan;
} catch (const Json::exception& error) {
  throw CorruptPlan("its manifest is not valid: ", Quoted(error.what()));
}

int64_t WritePlanFile(const PlanFile& plan, const Path& path) {
  const PackedModel model = PackModel(plan.model_as_loaded());
  PlanBody body;
  Json manifest = {{"made_with", plan.artifacts->facts},
                   {"model", body.Add({model.message})},
                   {"weights", body.Add(model.weights)},
                   {"definitions", Json::array()},
                   {"options", Json::array()},
                   {"examples", Json::array()},
                   {"kernels", body.AddTable(plan.artifacts->kernels)},
                   {"choices", body.AddTable(plan.artifacts->choices)},
                   {"plans", body.AddTable(plan.artifacts->plans)}};
  for (const std::string& text : plan.definitions)
    manifest["definitions"].push_back(body.Add({text}));
  if (plan.depends_on_data) manifest["depends_on_data"] = true;
  for (const auto& [name, value] : plan.settings | std::views::filter(std::not_fn(IsOfTheProcess)))
    manifest["options"].push_back({{"name", name}, {"value", body.Add({value})}});
  const std::vector<Port>& inputs = plan.model->inputs();
  for (const auto& [name, tensor] : plan.examples) {
    manifest["examples"].push_back(
        {{"input", std::ranges::find(inputs, name, &Port::name) - inputs.begin()},
         {"shape", tensor.sizes()}});
  }
  return std::move(body).Write(manifest, path, Readers::Of(FilesOf(*plan.model)));
}

}  // namespace opf
