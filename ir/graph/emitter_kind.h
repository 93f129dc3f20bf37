// Who computes a fusion.
#pragma once

#include <string_view>

namespace opf {

enum class EmitterKind {
  kLoop,
  kRow,
  kScan,
  kIndexing,
  kMatVec,
  kGemm,
  kConv,
  kAttention,
  kCublasLt,
  kCudnn,
  kRecurrent,
};

inline bool IsLibrary(EmitterKind kind) {
  return kind == EmitterKind::kCublasLt || kind == EmitterKind::kCudnn;
}

// As reports and options know it. Related emitters share one.
inline std::string_view Name(EmitterKind kind) {
  using enum EmitterKind;
  if (kind == kLoop) return "loop";
  if (kind == kRow || kind == kScan || kind == kMatVec) return "row";
  if (kind == kIndexing) return "indexing";
  if (kind == kRecurrent) return "recurrent";
  if (kind == kAttention) return "attention";
  return IsLibrary(kind) ? "library" : "tile";
}

}  // namespace opf
