#include "harness/oracle.h"

#include <gtest/gtest.h>

#include <cmath>
#include <cstring>
#include <limits>
#include <random>

#include "absl/strings/str_format.h"
#include "engine/tuning/judge.h"
#include "ir/eval/evaluator.h"
#include "ir/graph/text.h"
#include "support/error.h"
#include "support/parallel.h"

namespace opf {
namespace {

// As a float it is huge or NaN, so a stray read shows as well as a stray write.
constexpr int kGuardByte = 0xfe;
constexpr int kPoisonByte = 0xff;
// A gate that is subnormal counts as zero, and it multiplies an x of up to about 100.
constexpr double kFlushed = 0x1p-119;

Tensor EdgeValues(DType dtype) {
  if (IsFloat(dtype)) {
    const double infinity = std::numeric_limits<double>::infinity();
    const double tiny = SmallestNormal(dtype);
    std::vector<double> values = {std::nan(""), 255, 65504, 0x1p63};
    for (const double magnitude : {0.0, tiny / 4, tiny, 1e-4, 0.3, 0.5, 1.0, 1.5, 2.0, 2.5, 3.0,
                                   7.25, 100.0, 0x1p31, 3e38, infinity}) {
      values.insert(values.end(), {magnitude, -magnitude});
    }
    return Tensor::Of(dtype, {std::ssize(values)}, values);
  }
  const uint64_t bits = BitWidth(dtype);
  const uint64_t sign = uint64_t{1} << (bits - 1);
  std::vector<uint64_t> values;
  for (const uint64_t magnitude : std::initializer_list<uint64_t>{
           0, 1, 2, 3, 7, 100, 257, 2049, 16777217, bits - 1, bits, sign / 2, sign - 1, sign}) {
    values.insert(values.end(), {magnitude, -magnitude});
  }
  return Tensor::Of(dtype, {std::ssize(values)}, values);
}

Tensor SpecialInput(const Type& type, size_t port) {
  const Tensor edges = EdgeValues(type.dtype);
  const int64_t width = ByteWidth(type.dtype);
  Tensor tensor(type.dtype, type.sizes());
  for (int64_t i = 0; i < type.elements(); ++i) {
    const int64_t edge = (port == 1 ? i / edges.elements() : i) % edges.elements();
    std::memcpy(tensor.mutable_data() + i * width, edges.data() + edge * width, width);
  }
  return tensor;
}

Tensor EveryPattern(const Type& type) {
  Tensor patterns(DType::kU16, type.sizes());
  patterns.Write<int64_t>(0, Range(0, type.elements()));
  return Tensor::CopyOf(type.dtype == DType::kF16 ? DType::kF16 : DType::kBF16, type.sizes(),
                        patterns.data())
      .As(type.dtype);
}

Tensor RandomInput(const Type& type, size_t port, bool whole) {
  std::mt19937 random(port);
  std::normal_distribution<double> normal;
  std::uniform_int_distribution<int64_t> small(type.dtype == DType::kBool ? 0 : -9,
                                               type.dtype == DType::kBool ? 1 : 9);
  const int64_t count = type.elements();
  if (whole) {
    Ints values(count);
    for (int64_t& value : values) value = small(random);
    return Tensor::Of(type.dtype, type.sizes(), values);
  }
  std::vector<double> values(count);
  for (double& value : values) value = normal(random);
  return Tensor::Of(type.dtype, type.sizes(), values);
}

Tensor ShiftedInput(const Type& type, size_t port) {
  constexpr std::array<std::array<double, 2>, 8> kMeanAndSpread = {
      {{0.6, 1}, {-3, 1}, {15, 1}, {-40, 1}, {1000, 1}, {5, 0}, {0, 0}, {100, 0.012}}};
  constexpr size_t kRowsApart = 37;
  std::vector<double> values = RandomInput(type, port, false).ToVector<double>();
  for (size_t i = 0; i < values.size(); ++i) {
    const size_t row = i / type.sizes().back();
    const auto [mean, spread] = kMeanAndSpread[row / kRowsApart % kMeanAndSpread.size()];
    if (row % kRowsApart == 0) values[i] = mean + spread * values[i];
  }
  return Tensor::Of(type.dtype, type.sizes(), values);
}

double RootMeanSquare(const std::vector<double>& values) {
  double squares = 0;
  for (const double value : values) squares += std::isfinite(value) ? value * value : 0;
  return std::sqrt(squares / static_cast<double>(values.size()));
}

// The position of the first wrong element, or the number of elements.
int64_t FirstMismatch(const Case& test, const Tensor& actual, const Tensor& expected) {
  if (actual.view() == expected.view()) return expected.elements();
  const DType dtype = expected.dtype();
  if (!IsFloat(dtype)) {
    const std::string_view bytes = actual.view();
    return (std::ranges::mismatch(bytes, expected.view()).in1 - bytes.begin()) / ByteWidth(dtype);
  }
  const std::vector<double> got = actual.ToVector<double>();
  const std::vector<double> want = expected.ToVector<double>();
  // A sum may cancel, so its error is measured against the size of its neighbours too.
  const bool sums = test.data != Data::kSpecial && test.data != Data::kEvery;
  const double relative =
      (sums ? 5 : 1) * test.condition * Tolerance(dtype, test.options.precision);
  const double absolute = SmallestNormal(dtype) + (sums ? relative * RootMeanSquare(want) : 0) +
                          (test.data == Data::kEvery ? kFlushed : 0);
  for (int64_t i = 0, count = std::ssize(want); i < count; ++i) {
    const double a = got[i];
    const double b = want[i];
    const bool agrees = std::isfinite(b) ? std::abs(a - b) <= relative * std::abs(b) + absolute
                                         : a == b || (std::isnan(a) && std::isnan(b));
    if (!agrees) return i;
  }
  return expected.elements();
}

// One run of a plan, in which every buffer has memory and guards of its own.
class PlanRun {
 public:
  PlanRun(const Plan& plan, const std::vector<Tensor>& inputs) : plan_(plan) {
    for (const Buffer& buffer : plan.buffers) {
      GuardedBytes& memory = memory_.emplace_back(buffer.bytes);
      const Tensor& value =
          buffer.kind == Buffer::Kind::kInput ? inputs[buffer.port] : buffer.constant;
      if (value.has_value()) std::copy_n(value.data(), buffer.bytes, memory.data());
    }
  }

  bool Execute(const Launch& launch, int candidate, Machine& machine) {
    for (const int input : launch.inputs) FetchPart(input);
    std::vector<GuardedBytes*> arguments;
    for (const auto& buffers : {launch.inputs, launch.outputs}) {
      for (const int buffer : buffers) arguments.push_back(&memory_[buffer]);
    }
    const bool in_range = machine.Run(launch, candidate, arguments);
    for (const GuardedBytes* argument : arguments) {
      EXPECT_TRUE(argument->guards_are_intact()) << "a stray write by " << Describe(launch.origins);
    }
    for (const int output : launch.outputs) SpreadPart(output);
    return in_range;
  }

  std::vector<Tensor> Outputs() {
    std::vector<Tensor> outputs;
    outputs.reserve(plan_.output_types.size());
    for (const Type& type : plan_.output_types) outputs.emplace_back(type.dtype, type.sizes());
    for (size_t i = 0; i < memory_.size(); ++i) {
      const Buffer& buffer = plan_.buffers[i];
      if (buffer.kind != Buffer::Kind::kOutput) continue;
      std::copy_n(memory_[i].data(), buffer.bytes, outputs[buffer.port].mutable_data());
    }
    return outputs;
  }

  Tensor Contents(int buffer) {
    const DType dtype = plan_.buffers[buffer].dtype;
    return Tensor::CopyOf(dtype, {memory_[buffer].size() / ByteWidth(dtype)},
                          memory_[buffer].data());
  }

 private:
  void FetchPart(int part) {
    const auto [whole, offset] = plan_.PlaceOf(part);
    const auto [width, pitch] = RowBytesOf(plan_.buffers[part]);
    for (int64_t row = 0; whole != part && row < memory_[part].size(); row += pitch)
      std::copy_n(memory_[whole].data() + offset + row, width, memory_[part].data() + row);
  }

  static RowSpacing RowBytesOf(const Buffer& buffer) {
    if (!buffer.spacing) return {buffer.bytes, buffer.bytes};
    const int64_t element = ByteWidth(buffer.dtype);
    return {buffer.spacing->width * element, buffer.spacing->pitch * element};
  }

  void SpreadPart(int part) {
    const Buffer& buffer = plan_.buffers[part];
    if (buffer.kind != Buffer::Kind::kPart) return;
    const auto [whole, offset] = buffer.place;
    const auto [width, pitch] = RowBytesOf(buffer);
    for (int64_t row = 0; row < buffer.bytes; row += pitch) {
      const std::byte* own = memory_[part].data() + row;
      std::copy_n(own, width, memory_[whole].data() + offset + row);
      const std::byte* end = own + std::min(pitch, buffer.bytes - row);
      ASSERT_EQ(std::count(own + width, end, std::byte{kPoisonByte}), end - own - width)
          << "a write into a gap";
    }
    SpreadPart(whole);
  }

  const Plan& plan_;
  std::vector<GuardedBytes> memory_;
};

struct Prepared {
  Plan plan;
  std::vector<Tensor> inputs, expected;
};

Prepared Prepare(const Case& test, const DeviceDescription& device) {
  try {
    Prepared prepared{PlanFor(test, device), InputsFor(test)};
    if (!test.index_out_of_range) prepared.expected = ExpectedOutputs(test, prepared.inputs);
    return prepared;
  } catch (const Error& error) {
    throw error.Within(test.graph);
  }
}

// In round n, each launch takes its nth candidate, or its last.
void CheckCase(const Case& test, const Prepared& prepared, Machine& machine) {
  const std::vector<const Launch*> launches = AllLaunches(prepared.plan);
  std::vector<int> counts;
  counts.reserve(launches.size());
  for (const Launch* launch : launches) counts.push_back(machine.CountCandidates(*launch));
  if (std::ranges::count(counts, 0) > 0) return;
  for (int round = 0; round < (counts.empty() ? 1 : std::ranges::max(counts)); ++round) {
    SCOPED_TRACE(absl::StrCat("candidate ", round, " of\n", test.graph));
    PlanRun run(prepared.plan, prepared.inputs);
    bool in_range = true;
    for (size_t i = 0; i < launches.size(); ++i) {
      in_range &= run.Execute(*launches[i], std::min(round, counts[i] - 1), machine);
    }
    EXPECT_EQ(in_range, !test.index_out_of_range);
    if (!test.index_out_of_range) ExpectOutputs(test, run.Outputs(), prepared.expected);
  }
}

}  // namespace

GuardedBytes::GuardedBytes(int64_t size) : with_guards_(size + 2 * kGuard) {
  std::memset(with_guards_.data(), kGuardByte, with_guards_.size());
  std::memset(data(), kPoisonByte, size);
}

bool GuardedBytes::guards_are_intact() const {
  static const std::string kIntact(kGuard, static_cast<char>(kGuardByte));
  return std::memcmp(with_guards_.data(), kIntact.data(), kGuard) == 0 &&
         std::memcmp(with_guards_.data() + kGuard + size(), kIntact.data(), kGuard) == 0;
}

Plan PlanFor(const Case& test, const DeviceDescription& device) {
  return Compile(ParseGraph(test.graph), {.passes = test.options}, device).plan;
}

std::vector<const Launch*> AllLaunches(const Plan& plan) {
  std::vector<const Launch*> launches;
  launches.reserve(plan.preparation.size());
  for (const Launch& launch : plan.preparation) launches.push_back(&launch);
  std::ranges::copy(plan.launches(), std::back_inserter(launches));
  return launches;
}

std::vector<const KernelCall*> KernelsOf(const std::vector<const Launch*>& launches) {
  std::vector<const KernelCall*> kernels;
  for (const Launch* launch : launches) {
    for (const Call& call : launch->candidates) kernels.push_back(std::get_if<KernelCall>(&call));
  }
  std::erase(kernels, nullptr);
  return kernels;
}

std::vector<Tensor> InputsFor(const Case& test) {
  const Graph graph = ParseGraph(test.graph);
  std::vector<Tensor> inputs;
  for (const Value* input : graph.inputs()) {
    if (test.data == Data::kEvery) {
      inputs.push_back(EveryPattern(input->type));
      continue;
    }
    if (test.data == Data::kShifted) {
      inputs.push_back(ShiftedInput(input->type, inputs.size()));
      continue;
    }
    const bool whole = test.data == Data::kWhole || !IsFloat(input->dtype());
    inputs.push_back(test.data == Data::kSpecial ? SpecialInput(input->type, inputs.size())
                                                 : RandomInput(input->type, inputs.size(), whole));
  }
  return inputs;
}

std::vector<Tensor> ExpectedOutputs(const Case& test, const std::vector<Tensor>& inputs) {
  // As the body of a node, its 16-bit values are rounded only by a Cast and at the end.
  const Node whole{
      .op = Op::kFusion,
      .attributes = attr::Fusion{.body = std::make_shared<Graph>(ParseGraph(test.graph))}};
  return EvaluateNode(whole, inputs);
}

void ExpectOutputs(const Case& test, const std::vector<Tensor>& actual,
                   const std::vector<Tensor>& expected) {
  ASSERT_EQ(actual.size(), expected.size());
  for (size_t port = 0; port < expected.size(); ++port) {
    ASSERT_EQ(actual[port].type().ToString(), expected[port].type().ToString());
    const int64_t at = FirstMismatch(test, actual[port], expected[port]);
    if (at == expected[port].elements()) continue;
    ADD_FAILURE() << absl::StrFormat("element %d of output %d is %.17g, expected %.17g", at, port,
                                     actual[port].At<double>(at), expected[port].At<double>(at));
  }
}

std::vector<Tensor> RunPlan(const Plan& plan, const std::vector<Tensor>& inputs, Machine& machine,
                            const std::vector<int>& also) {
  PlanRun run(plan, inputs);
  for (const Launch* launch : AllLaunches(plan)) run.Execute(*launch, 0, machine);
  std::vector<Tensor> results = run.Outputs();
  for (const int buffer : also) results.push_back(run.Contents(buffer));
  return results;
}

void CheckCases(const std::vector<Case>& cases, Machine& machine) {
  std::vector<Prepared> prepared(cases.size());
  const DeviceDescription device = machine.description();
  ParallelFor(std::ssize(cases), [&](int64_t i) { prepared[i] = Prepare(cases[i], device); });
  std::vector<const Launch*> launches;
  for (const Prepared& one : prepared) {
    std::ranges::copy(AllLaunches(one.plan), std::back_inserter(launches));
  }
  machine.Load(launches);
  for (size_t i = 0; i < cases.size(); ++i) {
    EXPECT_NO_THROW(CheckCase(cases[i], prepared[i], machine)) << cases[i].graph;
  }
}

}  // namespace opf
