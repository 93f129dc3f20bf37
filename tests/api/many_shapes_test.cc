// The plans of many shapes in one context, which share its arena and its graph executables.
#include <future>
#include <random>

#include "harness/library.h"

namespace opfuse {
namespace {

// The sums need the rows as a temporary, or as partial sums.
constexpr const char* kCentered = R"(centered (float[n,2] x) => (float[n,2] y)
    <float[2,2] w = {1, 2, 3, -4}, int64[1] rows = {0}> {
  product = MatMul(x, w)
  size = Abs(product)
  most = ReduceMax(size, rows)
  y = Sub(size, most)
})";

Floats Centered(const Floats& x) {
  Floats y;
  std::array<float, 2> most = {0, 0};
  for (size_t i = 0; i < x.size(); i += 2) {
    y.insert(y.end(), {std::abs(x[i] + 3 * x[i + 1]), std::abs(2 * x[i] - 4 * x[i + 1])});
    most = {std::max(most[0], y[i]), std::max(most[1], y[i + 1])};
  }
  for (size_t i = 0; i < y.size(); ++i) y[i] -= most[i % 2];
  return y;
}

// A context reads the limit when it is made.
Engine ContextWithNoRoomForPlans(const Engine& engine) {
  setenv("OPFUSE_PLANS_MB", "0", 1);
  Result<Engine> context = engine.NewContext();
  unsetenv("OPFUSE_PLANS_MB");
  return context.value();
}

TEST(ManyShapes, TheCpuMakesDroppedPlansAgain) {
  const Engine engine =
      ContextWithNoRoomForPlans(Load(kCentered).Compile({{"device", "cpu"}}).value());
  for (int run = 0; run < 60; ++run) {
    const Floats x = Numbers(int64_t{2} * (1 + run % 25), run);
    ASSERT_EQ(RunOnHost(engine, {Rows(x)}), Centered(x));
  }
}

TEST(ManyShapes, ABadLimitIsAnError) {
  setenv("OPFUSE_PLANS_MB", "much", 1);
  const Result<Engine> engine = Load(kCentered).Compile({{"device", "cpu"}});
  unsetenv("OPFUSE_PLANS_MB");
  EXPECT_THAT(WhyInvalid(engine), testing::HasSubstr("OPFUSE_PLANS_MB is 'much'"));
}

class HeldUpRuns : public GpuLibrary, public testing::WithParamInterface<int> {};

// With more runs, plans are dropped too, and then executables are taken over.
INSTANTIATE_TEST_SUITE_P(Gpu, HeldUpRuns, testing::Values(12, 30, 60));

// Another context has loaded the kernels, so no call has a reason to wait.
TEST_P(HeldUpRuns, PlansLoadAndTheArenaGrowsMeanwhile) {
  const int runs = GetParam();
  const auto rows_of = [](int run) { return int64_t{34} * (run + 1); };
  const Engine first =
      Load(kCentered).Compile({{"device", "cuda"}, {"products", "generated"}}).value();
  for (const Engine& warm : {first, first.NewContext().value()}) {
    for (int run = 0; run < runs; ++run) RunOnHost(warm, {Rows(Numbers(2 * rows_of(run)))});
  }
  const Engine engine = ContextWithNoRoomForPlans(first);
  const std::array streams = {NewStream(), NewStream()};
  float* x = NewBuffer();
  std::vector<float*> y(runs);
  for (float*& buffer : y) buffer = NewBuffer();
  Copy(x, Numbers(kCount).data(), streams[0]);

  std::promise<void> returned;
  std::future<void> gate = returned.get_future();
  const auto wait = [](void* future) {
    EXPECT_EQ(static_cast<std::future<void>*>(future)->wait_for(std::chrono::seconds(10)),
              std::future_status::ready);
  };
  Cuda(cudaLaunchHostFunc(streams[0], wait, &gate));
  for (int run = 0; run < runs; ++run) {
    engine
        .RunInto({Tensor::OnDevice("x", x, {rows_of(run), 2})},
                 {Tensor::OnDevice("y", y[run], {rows_of(run), 2})}, streams[run % 2])
        .value();
    ASSERT_EQ(cudaStreamQuery(streams[0]), cudaErrorNotReady) << "it waited in run " << run;
  }
  returned.set_value();
  engine.Wait().value();
  for (int run = 0; run < runs; ++run) {
    Floats actual = Download(y[run], nullptr);
    actual.resize(2 * rows_of(run));
    ASSERT_EQ(actual, Centered(Numbers(2 * rows_of(run)))) << run;
  }
}

TEST_F(GpuLibrary, HostBuffersOfRandomSizesShareTheStagingBuffers) {
  const Engine engine = Compile(kCentered);
  std::mt19937 random(1);
  for (int run = 0; run < 300; ++run) {
    const Floats x = Numbers(int64_t{2} * 257 * static_cast<int64_t>(1 + random() % 60), run);
    ASSERT_EQ(RunOnHost(engine, {Rows(x)}), Centered(x)) << run;
  }
}

}  // namespace
}  // namespace opfuse
