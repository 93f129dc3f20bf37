#include "ir/plan/plan.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "ir/graph/loop.h"
#include "support/error.h"
#include "support/interrupt.h"

namespace opf {
namespace {

std::string LayoutText(const MatrixLayout& layout, bool batched) {
  std::string text = absl::StrCat(layout.transposed ? "T" : "N", layout.pitch);
  if (batched) absl::StrAppend(&text, "/", layout.batch_stride);
  if (layout.offset != 0) absl::StrAppend(&text, "+", layout.offset);
  return text;
}

}  // namespace

std::string CublasLtCall::ToString() const {
  std::string text = absl::StrCat("cuBLASLt ", tf32 ? "tf32" : Name(operand_type));
  if (result_type != operand_type) absl::StrAppend(&text, " to ", result_type);
  absl::StrAppend(&text, " ", batch > 1 ? absl::StrCat(batch, "x") : "", m, "x", n, "x", k,
                  " a=", LayoutText(a, batch > 1), " b=", LayoutText(b, batch > 1));
  if (alpha != 1) absl::StrAppend(&text, " alpha=", alpha);
  if (addend != Addend::kNone) text += addend == Addend::kBias ? " +bias" : " +matrix";
  if (activation != Activation::kNone) text += activation == Activation::kRelu ? " relu" : " gelu";
  return text;
}

std::string ConvCall::ToString() const {
  return absl::StrCat("cuDNN ", tf32 ? "tf32" : Name(dtype), " ", shape.ToString());
}

std::string Describe(const Call& call) {
  if (const auto* kernel = std::get_if<KernelCall>(&call)) return kernel->variant;
  const auto* conv = std::get_if<ConvCall>(&call);
  return conv != nullptr ? conv->ToString() : std::get<CublasLtCall>(call).ToString();
}

bool UsesTf32(const Call& call) {
  return std::visit([](const auto& any) { return any.tf32; }, call);
}

int Launch::kernels() const {
  const auto* kernel = std::get_if<KernelCall>(&candidates.front());
  return kernel != nullptr && kernel->finisher_blocks > 0 ? 2 : 1;
}

Origins Launch::nodes() const {
  Origins own = origins;
  std::erase_if(own, [&](const auto& origin) { return std::ranges::count(served, origin) > 0; });
  return own.empty() ? origins : own;
}

std::string Launch::name() const {
  if (const auto* kernel = std::get_if<KernelCall>(&candidates.front())) return kernel->name;
  return std::holds_alternative<ConvCall>(candidates.front()) ? "cudnn" : "cublaslt";
}

std::vector<const Launch*> Plan::launches() const {
  std::vector<const Launch*> all;
  for (const Step& step : steps) {
    if (const auto* segment = std::get_if<Segment>(&step)) {
      for (const Launch& launch : segment->launches) all.push_back(&launch);
    }
  }
  return all;
}

std::vector<const KernelCall*> Plan::first_kernels() const {
  std::vector<const KernelCall*> kernels;
  const auto add = [&](const Launch& launch) {
    if (const auto* kernel = std::get_if<KernelCall>(&launch.candidates.front()))
      kernels.push_back(kernel);
  };
  std::ranges::for_each(preparation, add);
  for (const Launch* launch : launches()) add(*launch);
  return kernels;
}

double Plan::predicted_us() const {
  double time_us = 0;
  for (const Launch* launch : launches()) time_us += launch->cost.time_us;
  return time_us;
}

bool Plan::has_loops() const {
  return std::ranges::any_of(
      steps, [](const Step& step) { return std::holds_alternative<LoopEdge>(step); });
}

Buffer::Place Plan::PlaceOf(int buffer) const {
  Buffer::Place place{buffer};
  while (buffers[place.whole].kind == Buffer::Kind::kPart) {
    place.offset += buffers[place.whole].place.offset;
    place.whole = buffers[place.whole].place.whole;
  }
  return place;
}

void WalkSteps(const Plan& plan, absl::FunctionRef<void(size_t step)> run,
               absl::FunctionRef<bool(size_t step)> cross) {
  Ints done;  // For each loop that the run is in.
  for (int64_t step = 0; step < std::ssize(plan.steps); ++step) {
    const auto* edge = std::get_if<LoopEdge>(&plan.steps[step]);
    if (edge == nullptr) {
      run(step);
      continue;
    }
    ThrowIfInterrupted();
    const int64_t count = edge->is_end() ? ++done.back() : done.emplace_back();
    const bool goes_on = cross(step) && count < edge->trips;
    if (goes_on == edge->is_end()) step += edge->to_other_edge;
    if (!goes_on) done.pop_back();
    try {
      if (goes_on) ExpectLoopToEnd(count);
    } catch (const Error& error) {
      throw error.Within(Describe(edge->origins));
    }
  }
}

std::string ToString(const Guard& guard) {
  if (guard.kind == Guard::Kind::kExtentAtMost) return absl::StrCat("extent <= ", guard.value);
  return absl::StrCat("argument ", guard.argument, " aligned to ", guard.value, " bytes");
}

}  // namespace opf
