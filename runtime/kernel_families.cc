#include "runtime/kernel_families.h"

#include <algorithm>
#include <functional>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"

namespace opf {
namespace {

// Parameters are limited to 4 KB on older drivers.
constexpr size_t kMostSizeArguments = 128;

// The source with other texts in place of its sizes.
std::string Respelled(const KernelCall& call, const std::function<std::string(size_t)>& spell) {
  std::string source;
  source.reserve(call.source.size());
  size_t done = 0;
  for (size_t i = 0; i < call.sizes.size(); ++i) {
    source.append(call.source, done, call.sizes[i].offset - done);
    source += spell(i);
    done = call.sizes[i].offset + absl::AlphaNum(call.sizes[i].value).size();
  }
  return source.append(call.source, done);
}

std::string FamilyOf(const KernelCall& call) {
  return Respelled(call, [](size_t /*size*/) { return "#"; });
}

std::vector<std::optional<int64_t>> SizesOf(const KernelCall& call) {
  std::vector<std::optional<int64_t>> values;
  values.reserve(call.sizes.size());
  for (const KernelCall::Size& size : call.sizes) values.emplace_back(size.value);
  return values;
}

}  // namespace

void KernelFamilies::Add(const KernelCall& call) {
  shared_.try_emplace(FamilyOf(call), SizesOf(call));
}

KernelForm KernelFamilies::Generalize(const KernelCall& call) {
  auto& shared = shared_.try_emplace(FamilyOf(call), SizesOf(call)).first->second;
  KernelForm form;
  form.source = Respelled(call, [&](size_t i) {
    const int64_t value = call.sizes[i].value;
    if (shared[i] == value) return absl::StrCat(value);
    shared[i].reset();
    form.sizes.push_back(value);
    return absl::StrCat("Index(sizes.lanes[", form.sizes.size() - 1, "])");
  });
  if (form.sizes.empty() || form.sizes.size() > kMostSizeArguments) return {call.source};
  const std::string with_sizes =
      absl::StrCat("const Ahead ahead,\n    const Vector<i64, ", form.sizes.size(), "> sizes");
  absl::StrReplaceAll({{"const Ahead ahead", with_sizes}}, &form.source);
  return form;
}

}  // namespace opf
