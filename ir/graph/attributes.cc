#include "ir/graph/attributes.h"

#include <algorithm>

#include "absl/strings/escaping.h"
#include "absl/strings/str_cat.h"
#include "support/shortest_text.h"

namespace opf {

Attributes DefaultAttributes(Op op) {
  if (IsReduce(op)) return attr::Reduce{};
  if (op == Op::kPartsGemm) return attr::Parts{};
  if (op == Op::kMatMul || IsGemm(op)) return attr::MatMul{};
  switch (op) {
    case Op::kConstant: return attr::Constant{};
    case Op::kDims: return attr::Dims{};
    case Op::kTranspose: return attr::Transpose{};
    case Op::kSlice: return attr::Slice{};
    case Op::kWindow: return attr::Window{};
    case Op::kConcat: return attr::Concat{};
    case Op::kPad: return attr::Pad{};
    case Op::kTake: return attr::Take{};
    case Op::kTopK: return attr::TopK{};
    case Op::kNonZero: return attr::NonZero{};
    case Op::kSuppress: return attr::Suppress{};
    case Op::kRoiAlign: return attr::RoiAlign{};
    case Op::kRowStatistics: return attr::Norm{};
    case Op::kConv:
    case Op::kConvTranspose: return attr::Conv{};
    case Op::kLoop: return attr::Loop{};
    case Op::kComposite: return attr::Composite{};
    case Op::kFusion: return attr::Fusion{};
    case Op::kOpaque: return attr::Opaque{};
    default: return attr::None{};
  }
}

bool HasSymbols(const Attributes& attributes) {
  bool found = false;
  ForEachField(attributes, [&]<class Field>(std::string_view, const Field& field) {
    if constexpr (std::is_same_v<Field, Shape>)
      found |= !std::ranges::all_of(field, &Dim::is_constant);
    if constexpr (std::is_same_v<Field, Dim>) found |= !field.is_constant();
  });
  return found;
}

std::string ToText(const Attributes& attributes) {
  std::string text;
  ForEachField(attributes, [&]<class Field>(std::string_view name, const Field& field) {
    if constexpr (std::is_same_v<Field, bool>) {
      if (field) absl::StrAppend(&text, " ", name);
    } else if constexpr (std::is_same_v<Field, double>) {
      if (field != 1) absl::StrAppend(&text, " ", name, "=", ShortestText(field));
    } else if constexpr (std::is_same_v<Field, int64_t> || std::is_same_v<Field, Dim>) {
      absl::StrAppend(&text, " ", name, "=", field);
    } else if constexpr (std::is_same_v<Field, std::string>) {
      if (!field.empty()) absl::StrAppend(&text, " \"", absl::CEscape(field), "\"");
    } else if (!field.empty()) {
      absl::StrAppend(&text, " ", name, "=", ToString(field));
    }
  });
  return text;
}

}  // namespace opf
