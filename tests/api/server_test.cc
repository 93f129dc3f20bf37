// The library in a server: contexts, threads, and failures that the process outlives.
// bench/serve.cc has the checks that need a GPU to themselves.
#include <future>
#include <thread>

#include "harness/library.h"

namespace opfuse {
namespace {

class Server : public testing::TestWithParam<const char*> {
 protected:
  void SetUp() override {
    if (GetParam() != std::string_view("cpu") && !HasGpu()) GTEST_SKIP() << "there is no GPU";
  }

  static void InEightThreads(const std::function<void(int thread)>& work) {
    std::array<std::jthread, 8> threads;
    for (int thread = 0; thread < std::ssize(threads); ++thread)
      threads[thread] = std::jthread(work, thread);
  }
};

INSTANTIATE_TEST_SUITE_P(Cpu, Server, testing::Values("cpu"));
INSTANTIATE_TEST_SUITE_P(Gpu, Server, testing::Values("cuda"));

// Contexts go while others work.
TEST_P(Server, ThreadsMakeUseAndFreeContextsAtOnce) {
  const Floats example = Numbers(64);
  const Engine engine = Load(kLinear).Compile({{"device", GetParam()}}, {Rows(example)}).value();
  InEightThreads([&](int thread) {
    Engine context = engine.NewContext().value();
    for (int run = 0; run < 40; ++run) {
      if (run == 20 + thread) context = context.NewContext().value();
      const Floats x = Numbers(int64_t{32} * ((run + thread) % 20), thread);
      EXPECT_EQ(RunOnHost(context, {Rows(x)}), Linear(x));
    }
  });
}

TEST_P(Server, ThreadsCompileAndRunSeveralModelsOnSeveralDevices) {
  const std::array models = {Load(kLinear),
                             Load("g (float[n,2] x) => (float[n,2] y) { y = Add(x, x) }")};
  InEightThreads([&](int thread) {
    const Floats x = Numbers(12, thread);
    Floats twice = x;
    for (float& value : twice) value *= 2;
    const Engine engine =
        models[thread % 2].Compile({{"device", thread < 4 ? GetParam() : "cpu"}}).value();
    EXPECT_EQ(RunOnHost(engine, {Rows(x)}), thread % 2 == 0 ? Linear(x) : twice);
  });
}

TEST_P(Server, AContextOutlivesItsEngineAndHasItsOwnErrors) {
  const Model model = Load("g (float[3] x, int64[1] i) => (float[1] y) { y = Gather(x, i) }");
  const Engine context = model.Compile({{"device", GetParam()}}).value().NewContext().value();
  const Floats x = {10, 20, 30};
  InEightThreads([&](int thread) {
    const Engine own = context.NewContext().value();
    const int64_t index = thread;
    const std::vector inputs = {Tensor::OnHost("x", x.data(), {3}),
                                Tensor::OnHost("i", &index, {1})};
    for (int run = 0; run < 20; ++run) {
      if (thread < 3) {
        EXPECT_EQ(RunOnHost(own, inputs), Floats{x[thread]});
      } else {
        EXPECT_THAT(WhyInvalid(own.Run(inputs)), testing::HasSubstr("out of range"));
      }
    }
  });
}

TEST_F(GpuLibrary, AContextRunsWhileAnotherWaitsAndCompilesNothing) {
  const Engine engine = Load(kLinear).Compile({{"device", "cuda"}, {"dim", "n=2048"}}).value();
  const std::string kernels = LoadedKernels(engine);
  const Engine context = engine.NewContext().value();
  const std::array streams = {NewStream(), NewStream()};
  const std::array y = {NewBuffer(), NewBuffer()};
  float* x = NewBuffer();
  Cuda(cudaMemcpy(x, Numbers(kCount).data(), kCount * sizeof(float), cudaMemcpyDefault));
  Cuda(cudaDeviceSynchronize());
  Enqueue(engine, x, y[0], streams[0]);
  Enqueue(context, x, y[1], streams[1]);
  EXPECT_EQ(LoadedKernels(context), kernels);

  std::promise<void> finished;
  std::future<void> gate = finished.get_future();
  const auto wait = [](void* future) {
    EXPECT_EQ(static_cast<std::future<void>*>(future)->wait_for(std::chrono::seconds(10)),
              std::future_status::ready);
  };
  Cuda(cudaLaunchHostFunc(streams[0], wait, &gate));
  Enqueue(engine, x, y[0], streams[0]);
  Enqueue(context, x, y[1], streams[1]);
  Cuda(cudaStreamSynchronize(streams[1]));
  finished.set_value();
  for (const int i : {0, 1}) EXPECT_EQ(Download(y[i], streams[i]), Linear(Numbers(kCount)));
}

TEST_F(GpuLibrary, ARepeatedCallReadsNewValuesAndIsStillChecked) {
  const Engine engine = Compile(kLinear);
  float* x = NewBuffer();
  float* y = NewBuffer();
  for (const int seed : {0, 1, 2}) {
    Copy(x, Numbers(kCount, seed).data(), nullptr);
    Enqueue(engine, x, y, nullptr);
    EXPECT_EQ(Download(y, nullptr), Linear(Numbers(kCount, seed)));
    // The same plan runs on other buffers in between.
    if (seed == 1) RunOnHost(engine, {Rows(Floats(kCount))});
  }
  const Tensor input = Tensor::OnDevice("x", x, {kCount / 2, 2});
  EXPECT_THAT(WhyInvalid(engine.RunInto({input}, {Tensor::OnDevice("y", y, {kCount / 4, 2})})),
              testing::HasSubstr("expected f32[2048,2]"));
}

TEST_F(GpuLibrary, RunningOutOfMemoryIsAnErrorOfThatRunAlone) {
  const Engine engine = Compile(R"(g (float[n,1] x) => (float[n,n] y) {
    row = Transpose(x)
    y = Add(x, row)
  })");
  const Floats x = Numbers(int64_t{1} << 19);
  const auto terabyte = engine.RunToDevice({Tensor::OnHost("x", x.data(), {std::ssize(x), 1})});
  ASSERT_FALSE(terabyte.ok());
  EXPECT_EQ(terabyte.error().code(), OPFUSE_DEVICE_FAILURE);
  EXPECT_THAT(terabyte.error().what(), testing::HasSubstr("out of memory"));
  EXPECT_THAT(RunOnHost(engine, {Tensor::OnHost("x", x.data(), {2, 1})}),
              testing::ElementsAre(-100, -93, -93, -86));
}

}  // namespace
}  // namespace opfuse
