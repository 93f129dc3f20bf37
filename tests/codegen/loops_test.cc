// Plans with loops, run with no GPU in the arena that a GPU would have.
#include <gtest/gtest.h>

#include <cstring>
#include <list>

#include "engine/pipelines.h"
#include "harness/host_machine.h"
#include "harness/onnx_text.h"
#include "ir/eval/evaluator.h"
#include "runtime/memory_plan.h"

namespace opf {
namespace {

class ArenaRun {
 public:
  ArenaRun(const Plan& plan, const Tensor& input) : plan_(plan) {
    MemoryPlan memory = PlanMemory(plan);
    offsets_ = memory.offsets;
    for (size_t i = 0; i < offsets_.size(); ++i) {
      if (plan.buffers[i].kind != Buffer::Kind::kTemporary)
        offsets_[i] = std::exchange(memory.bytes, memory.bytes + plan.buffers[i].bytes);
    }
    bytes_.resize(memory.bytes, std::byte{0xff});
    for (int i = 0; i < std::ssize(offsets_); ++i) {
      const Buffer& buffer = plan.buffers[i];
      const Tensor& value = buffer.kind == Buffer::Kind::kInput ? input : buffer.constant;
      if (value.has_value()) std::copy_n(value.data(), buffer.bytes, At(i));
    }
  }

  std::vector<Tensor> Run() {
    machine_.Load(AllLaunches(plan_));
    for (const Launch& launch : plan_.preparation) Execute(launch);
    const auto run = [&](size_t step) {
      for (const Launch& launch : std::get<Segment>(plan_.steps[step]).launches) Execute(launch);
    };
    WalkSteps(plan_, run,
              [&](size_t step) { return Cross(std::get<LoopEdge>(plan_.steps[step])); });
    std::vector<Tensor> outputs(plan_.output_types.size());
    for (int i = 0; i < std::ssize(offsets_); ++i) {
      const Buffer& buffer = plan_.buffers[i];
      if (buffer.kind == Buffer::Kind::kOutput)
        outputs[buffer.port] =
            Tensor::CopyOf(buffer.dtype, plan_.output_types[buffer.port].sizes(), At(i));
    }
    return outputs;
  }

 private:
  std::byte* At(int buffer) {
    const auto [whole, offset] = plan_.PlaceOf(buffer);
    return bytes_.data() + offsets_[whole] + offset;
  }

  void Execute(const Launch& launch) {
    std::list<GuardedBytes> memory;
    std::vector<GuardedBytes*> arguments;
    for (const auto& buffers : {launch.inputs, launch.outputs}) {
      for (const int buffer : buffers) {
        arguments.push_back(&memory.emplace_back(plan_.buffers[buffer].bytes));
        std::copy_n(At(buffer), memory.back().size(), memory.back().data());
      }
    }
    EXPECT_TRUE(machine_.Run(launch, 0, arguments));
    for (size_t i = launch.inputs.size(); const int buffer : launch.outputs)
      std::copy_n(arguments[i++]->data(), plan_.buffers[buffer].bytes, At(buffer));
  }

  // The number first, and the copies one by one, so that any which reads another's target shows.
  bool Cross(const LoopEdge& edge) {
    int64_t done = 0;
    std::memcpy(&done, At(edge.iteration), sizeof(done));
    done = edge.is_end() ? done + 1 : 0;
    std::memcpy(At(edge.iteration), &done, sizeof(done));
    for (const LoopEdge::Copy& copy : edge.copies) {
      const int64_t bytes = plan_.buffers[copy.from].bytes;
      std::copy_n(At(copy.from), bytes, At(copy.to) + (copy.stacks ? (done - 1) * bytes : 0));
    }
    return !edge.condition || *At(*edge.condition) != std::byte{0};
  }

  const Plan& plan_;
  HostMachine machine_;
  Ints offsets_;
  std::vector<std::byte> bytes_;
};

void ExpectAsEvaluated(const std::string& text) {
  const std::shared_ptr<const SourceModel> model = SourceModel::FromBytes(OnnxFromText(text));
  const Graph graph = Import(*model).graph;
  std::vector<double> values(64);
  for (size_t i = 0; i < values.size(); ++i) values[i] = 0.1 + 0.02 * static_cast<double>(i);
  const Tensor x = Tensor::Of(DType::kF32, {4, 16}, values);
  const Plan plan = Compile(graph.Copy(), {.passes = Case().options}, DescribeTarget("a100")).plan;
  ASSERT_TRUE(plan.has_loops());
  ExpectOutputs({.condition = 20}, ArenaRun(plan, x).Run(), Evaluate(graph, {x}));
}

TEST(Loops, CarrySwapAndStackWhileTheirOtherInputsStay) {
  ExpectAsEvaluated(R"(
    g (float[4,16] x) => (float[4,16] y, float[8,16] z, float[1000,4,16] olds, int64[1000] numbers)
        <int64 trips = {1000}> {
      fixed = Exp(x)  first = Softmax(x)
      y, other, olds, numbers = Loop(trips, "", first, x)
          <body = b (int64 i, bool go, float[4,16] a, float[4,16] c)
          => (bool go, float[4,16] c, float[4,16] next, float[4,16] a, int64 i) {
        mixed = Mul(a, fixed)  rows = Softmax <axis = 0> (mixed)  turned = Transpose(rows)
        pairs = MatMul(rows, turned)  next = MatMul(pairs, x) }>
      z = Concat <axis = 0> (other, y)
    })");
}

TEST(Loops, NestAndEndOnTheirConditions) {
  ExpectAsEvaluated(R"(
    g (float[4,16] x) => (float[4,16] y) <int64 trips = {600}, bool yes = {1}, float most = {9}> {
      y = Loop(trips, yes, x) <body = c (int64 j, bool more, float[4,16] u)
          => (bool more, float[4,16] small) {
        least = ReduceMin <keepdims = 0> (u)  starts = Less(least, most)
        large = Loop("", starts, u) <body = b (int64 i, bool go, float[4,16] v)
            => (bool on, float[4,16] next) {
          next = Add(v, u)  peak = ReduceMax <keepdims = 0> (next)  on = Less(peak, most) }>
        small = Sqrt(large) }>
    })");
}

}  // namespace
}  // namespace opf
