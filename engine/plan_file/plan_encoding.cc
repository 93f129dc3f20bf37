#include "engine/plan_file/plan_encoding.h"

#include <algorithm>

#include "absl/container/flat_hash_map.h"
#include "absl/crc/crc32c.h"
#include "absl/strings/str_cat.h"
#include "support/error.h"
#include "support/json.h"

namespace opf {
namespace {

// A struct is the list of its fields. The binding fails to compile once the struct has another.
#define OPFUSE_FIELDS(Struct, ...)                             \
  template <class Self>                                        \
    requires std::is_same_v<std::remove_const_t<Self>, Struct> \
  auto FieldsOf(Self& self) {                                  \
    auto& [__VA_ARGS__] = self;                                \
    return std::tie(__VA_ARGS__);                              \
  }
OPFUSE_FIELDS(Guard, kind, value, argument)
OPFUSE_FIELDS(TensorMap::Windows, image, counts, taps, strides, dilations, pads, patch)
OPFUSE_FIELDS(TensorMap, argument, dtype, matrices, rows, columns, offset, matrix_stride, pitch,
              box_rows, box_bytes, rounds_to_tf32, windows)
OPFUSE_FIELDS(KernelCall, name, source, sizes, variant, extent, blocks, threads, cluster,
              resident_blocks, shared_bytes, scratch_bytes, finisher_blocks, is_one_light_wave,
              is_reversible, checks_indices, tf32, splits_fp32, is_long_shot, tensor_maps, guards)
OPFUSE_FIELDS(MatrixLayout, argument, offset, batch_stride, pitch, transposed)
OPFUSE_FIELDS(CublasLtCall, batch, m, n, k, a, b, operand_type, result_type, tf32, alpha, addend,
              addend_argument, activation)
OPFUSE_FIELDS(Cost, bytes, flops, time_us, arithmetic_us, least_arithmetic_us)
OPFUSE_FIELDS(Launch, emitter, origins, cost, inputs, outputs, candidates, kept_inputs, is_copy,
              fusion, served, repeats)
OPFUSE_FIELDS(Segment, launches)
OPFUSE_FIELDS(Buffer::Place, whole, offset)
OPFUSE_FIELDS(RowSpacing, width, pitch)
OPFUSE_FIELDS(Buffer, kind, dtype, bytes, port, place, spacing, constant, origins)
OPFUSE_FIELDS(Plan, buffers, input_types, output_types, preparation, steps)
#undef OPFUSE_FIELDS

template <class T>
concept HasFields = requires(T& value) { FieldsOf(value); };

constexpr size_t kShortestPart = 256;

class PlanEncoder {
 public:
  explicit PlanEncoder(const SourceModel& model) : model_(model) {
    for (const auto& [name, weight] : model.initializers()) weights_.emplace(weight.data(), &name);
  }

  std::optional<EncodedPlan> Run(const Plan& plan) && {
    // The file would hold those weights twice.
    constexpr int64_t kMostPartBytes = 64 << 20;
    Json::to_cbor(Encode(plan), encoded_.bytes);
    int64_t bytes = 0;
    for (const auto& [name, part] : encoded_.parts) bytes += std::ssize(part);
    if (!is_whole_ || bytes > kMostPartBytes) return std::nullopt;
    return std::move(encoded_);
  }

 private:
  Json Part(std::string_view bytes) {
    return encoded_.parts.emplace(ContentName(bytes), bytes).first->first;
  }

  template <class T>
  Json Encode(const T& value) {
    if constexpr (HasFields<const T>) {
      Json fields = Json::array();
      std::apply([&](const auto&... field) { (fields.push_back(Encode(field)), ...); },
                 FieldsOf(value));
      return fields;
    } else {
      return value;
    }
  }

  template <class T>
  Json Encode(const std::vector<T>& list) {
    Json entries = Json::array();
    for (const T& entry : list) entries.push_back(Encode(entry));
    return entries;
  }

  template <class T>
  Json Encode(const std::optional<T>& value) {
    return value ? Encode(*value) : Json();
  }

  Json Encode(const std::string& text) {
    return text.size() < kShortestPart ? Json(text) : Json::array({Part(text)});
  }

  static Json Encode(const Type& type) { return Json::array({type.dtype, type.sizes()}); }

  Json Encode(const Tensor& tensor) {
    if (!tensor.has_value()) return {};
    const auto weight = weights_.find(tensor.data());
    const bool is_weight = weight != weights_.end() &&
                           model_.initializers().at(*weight->second).bytes() == tensor.bytes();
    return Json::array({tensor.dtype(), tensor.sizes(), is_weight,
                        is_weight ? Json(*weight->second) : Part(tensor.view())});
  }

  // A node inside a body is not among the model's.
  Json Encode(const std::shared_ptr<const Origin>& origin) {
    const Origins& nodes = model_.nodes();
    const auto own = std::ranges::lower_bound(nodes, origin->position, {}, &Origin::position);
    if (own != nodes.end() && *own == origin) return own - nodes.begin();
    return Json::array({origin->position, origin->name, origin->op_type});
  }

  // Equal launches go on sharing them.
  Json Encode(const Candidates& candidates) {
    const auto [known, is_new] = candidates_.try_emplace(&candidates.front(), candidates_.size());
    if (!is_new) return known->second;
    Json calls = Json::array();
    for (const Call& call : candidates) {
      if (const auto* kernel = std::get_if<KernelCall>(&call)) {
        calls.push_back(Json::array({true, Encode(*kernel)}));
      } else if (const auto* matmul = std::get_if<CublasLtCall>(&call)) {
        calls.push_back(Json::array({false, Encode(*matmul)}));
      } else {
        is_whole_ = false;
      }
    }
    return calls;
  }

  Json Encode(const Step& step) {
    is_whole_ &= std::holds_alternative<Segment>(step);
    return is_whole_ ? Encode(std::get<Segment>(step)) : Json();
  }

  const SourceModel& model_;
  absl::flat_hash_map<const std::byte*, const std::string*> weights_;
  absl::flat_hash_map<const Call*, size_t> candidates_;
  EncodedPlan encoded_;
  bool is_whole_ = true;
};

class PlanDecoder {
 public:
  PlanDecoder(const SourceModel& model, const PartFinder& find) : model_(model), find_(find) {}

  template <class T>
  T Decoded(const Json& json) {
    T value{};
    Decode(json, value);
    return value;
  }

 private:
  std::shared_ptr<const std::string> Part(const Json& name) const {
    std::shared_ptr<const std::string> part = find_(name.get<std::string>());
    if (part == nullptr) throw std::out_of_range("a part is missing");
    return part;
  }

  template <class T>
  void Decode(const Json& json, T& value) {
    if constexpr (HasFields<T>) {
      size_t next = 0;
      std::apply([&](auto&... field) { (Decode(json.at(next++), field), ...); }, FieldsOf(value));
    } else {
      json.get_to(value);
    }
  }

  template <class T>
  void Decode(const Json& json, std::vector<T>& list) {
    list.reserve(json.size());
    for (const Json& entry : json) list.push_back(Decoded<T>(entry));
  }

  template <class T>
  void Decode(const Json& json, std::optional<T>& value) {
    if (!json.is_null()) value = Decoded<T>(json);
  }

  void Decode(const Json& json, std::string& text) {
    text = json.is_string() ? json.get<std::string>() : *Part(json.at(0));
  }

  static void Decode(const Json& json, Type& type) {
    type = {json.at(0).get<DType>(), ToShape(json.at(1).get<Ints>())};
  }

  void Decode(const Json& json, Tensor& tensor) {
    if (json.is_null()) return;
    std::shared_ptr<const void> data;
    int64_t bytes = 0;
    if (json.at(2).get<bool>()) {
      const auto weight = std::make_shared<Tensor>(model_.initializers().at(json.at(3)));
      data = {weight, weight->data()};
      bytes = weight->bytes();
    } else {
      const std::shared_ptr<const std::string> part = Part(json.at(3));
      data = {part, part->data()};
      bytes = std::ssize(*part);
    }
    tensor = Tensor(json.at(0).get<DType>(), json.at(1).get<Ints>(), std::move(data));
    if (tensor.bytes() != bytes) throw std::out_of_range("a constant does not fit its shape");
  }

  void Decode(const Json& json, std::shared_ptr<const Origin>& origin) {
    origin = json.is_number()
                 ? model_.nodes().at(json.get<size_t>())
                 : std::make_shared<Origin>(Origin{json.at(0), json.at(1), json.at(2)});
  }

  void Decode(const Json& json, Candidates& candidates) {
    if (json.is_number()) {
      candidates = candidates_.at(json.get<size_t>());
      return;
    }
    std::vector<Call> calls;
    for (const Json& call : json) {
      calls.push_back(call.at(0).get<bool>() ? Call(Decoded<KernelCall>(call.at(1)))
                                             : Call(Decoded<CublasLtCall>(call.at(1))));
    }
    candidates = candidates_.emplace_back(std::move(calls));
  }

  void Decode(const Json& json, Step& step) { step = Decoded<Segment>(json); }

  const SourceModel& model_;
  const PartFinder& find_;
  std::vector<Candidates> candidates_;
};

}  // namespace

std::string ContentName(std::string_view bytes) {
  return absl::StrCat(absl::Hex(std::hash<std::string_view>()(bytes)), "-",
                      absl::Hex(static_cast<uint32_t>(absl::ComputeCrc32c(bytes))), "-",
                      bytes.size());
}

std::optional<EncodedPlan> EncodePlan(const Plan& plan, const SourceModel& model) {
  return PlanEncoder(model).Run(plan);
}

Plan DecodePlan(std::string_view bytes, const SourceModel& model, const PartFinder& find) {
  const auto corrupt = [](const std::exception& error) {
    return InvalidInput("the plan is corrupt: ", Quoted(error.what()));
  };
  try {
    return PlanDecoder(model, find).Decoded<Plan>(Json::from_cbor(bytes));
  } catch (const Json::exception& error) {
    throw corrupt(error);
  } catch (const std::out_of_range& error) {
    throw corrupt(error);
  }
}

}  // namespace opf
