// What a bucket's plan reads and launches.
#include <gmock/gmock.h>

#include <cmath>

#include "absl/strings/substitute.h"
#include "engine/buckets/buckets.h"
#include "harness/host_machine.h"
#include "harness/onnx_text.h"
#include "ir/eval/evaluator.h"
#include "ir/graph/text.h"
#include "passes/padding/pad_graph.h"

namespace opf {
namespace {

std::string AttentionOver(std::string_view keys, int queries) {
  return absl::Substitute(R"(graph(%q: f16[2,$1,16], %k: f16[2,$0,16], %v: f16[2,$0,16]) {
      %s = matmul(%q, %k) transpose_b %top = reducemax(%s) axes=[2] %d = sub(%s, %top) %e = exp(%d)
      %sum = reducesum(%e) axes=[2] %p = div(%e, %sum) %y = matmul(%p, %v) return %y })",
                          keys, queries);
}

// [2, rows, 16], with NaN behind its own rows.
Tensor WithRowsOfNaN(const Tensor& x, int64_t rows) {
  const std::vector<double> own = x.ToVector<double>();
  const int64_t half = std::ssize(own) / 2;
  std::vector<double> all(2 * rows * 16, std::nan(""));
  std::copy_n(own.begin(), half, all.begin());
  std::copy_n(own.begin() + half, half, all.begin() + rows * 16);
  return Tensor::Of(x.dtype(), {2, rows, 16}, all);
}

TEST(PaddedAttention, ReadsNoKeyBeyondTheFilledOnes) {
  constexpr int64_t kFilled = 37;
  constexpr int64_t kCapacity = 128;
  for (const int queries : {1, 40}) {
    const Case exact{AttentionOver(std::to_string(kFilled), queries)};
    const Graph symbolic = ParseGraph(AttentionOver("n", queries));
    PaddedGraph padded = PadGraph(symbolic, {}, {{{"n", 33}}, {{"n", kCapacity}}}, {});
    ASSERT_EQ(ToString(padded.sizes), "[n]");
    HostMachine machine;
    // The host has no wgmma.
    const Options options{.passes = {.mma_sync = queries > 1}};
    const Plan plan = Compile(std::move(padded.graph), options, machine.description()).plan;
    machine.Load(AllLaunches(plan));
    const std::vector<Tensor> inputs = InputsFor(exact);
    const std::vector<Tensor> stored = {inputs[0], WithRowsOfNaN(inputs[1], kCapacity),
                                        WithRowsOfNaN(inputs[2], kCapacity),
                                        Tensor::Vector({kFilled})};
    ExpectOutputs(exact, RunPlan(plan, stored, machine, {}), ExpectedOutputs(exact, inputs));
  }
}

// The emitters in the plan of the bucket that has these sizes.
std::vector<EmitterKind> EmittersOfBucket(const std::string& text, const SizeValues& sizes) {
  const std::shared_ptr<const SourceModel> model = SourceModel::FromBytes(OnnxFromText(text));
  const DeviceDescription device = DescribeTarget("h100");
  Buckets buckets(*model, {}, device);
  const std::optional<BucketedRun> run =
      buckets.Find(ViewsWithoutData(*model, BindInputTypes(*model, {.dims = sizes})));
  std::vector<EmitterKind> emitters;
  if (!run) return emitters;
  const Plan plan = Compile(run->bucket->PaddedGraph(), {}, device).plan;
  for (const Launch* launch : plan.launches()) emitters.push_back(launch->emitter);
  return emitters;
}

TEST(PaddedRecurrences, AreOneKernelWhateverTheBatchAndTheLength) {
  for (const std::string_view steps : {"100", "steps"}) {
    SizeValues sizes = {{"batch", 5}};
    if (steps == "steps") sizes["steps"] = 100;
    const std::vector<EmitterKind> emitters = EmittersOfBucket(
        absl::Substitute(R"(g (float[$0,batch,32] x, float[2,256,32] w, float[2,256,64] r)
            => (float[$0,2,batch,64] y) {
          y = LSTM <hidden_size = 64, direction = "bidirectional"> (x, w, r) })",
                         steps),
        sizes);
    EXPECT_THAT(emitters, testing::Contains(EmitterKind::kRecurrent).Times(1));
    EXPECT_LT(emitters.size(), 12);
  }
}

}  // namespace
}  // namespace opf
