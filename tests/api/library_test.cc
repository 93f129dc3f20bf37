// The library as a user sees it: through its public headers, and with a CUDA runtime of their own.
#include <cuda_runtime_api.h>
#include <gmock/gmock.h>

#include <future>
#include <thread>

#include "harness/library.h"
#include "opfuse/opfuse.hpp"

namespace opfuse {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;

class Library : public testing::TestWithParam<const char*> {
 protected:
  void SetUp() override {
    if (GetParam() != std::string_view("cpu") && !HasGpu()) GTEST_SKIP() << "there is no GPU";
  }

  // The model is gone by the time that the engine runs.
  static Engine Compile(const std::string& text, Options options = {}) {
    options.emplace_back("device", GetParam());
    return Load(text).Compile(options).value();
  }
};

INSTANTIATE_TEST_SUITE_P(Cpu, Library, testing::Values("cpu"));
INSTANTIATE_TEST_SUITE_P(Gpu, Library, testing::Values("cuda"));

TEST_P(Library, RunsOnHostBuffers) {
  const Engine engine = Compile(kLinear, {{"dim", "n=5"}});
  const Floats x = Numbers(10);
  EXPECT_EQ(RunOnHost(engine, {Rows(x)}), Linear(x));
  Floats y(x.size());
  engine.RunInto({Rows(x, "")}, {Rows(y, "")}).value();
  EXPECT_EQ(y, Linear(x));
}

TEST_P(Library, OneEngineServesManyShapes) {
  const Engine engine = Compile(kLinear);
  for (const int64_t rows : {3, 1000, 0, 1, 3, 1000}) {
    const Floats x = Numbers(2 * rows, rows);
    EXPECT_THAT(engine.OutputShapes({Rows(x)}).value()[0].shape(), ElementsAre(rows, 2));
    EXPECT_EQ(RunOnHost(engine, {Rows(x)}), Linear(x));
  }
}

TEST_P(Library, AnInputMayDecideAShape) {
  const Engine engine =
      Compile("g (float[2] x, int64[2] s) => (float[a,b] y) { y = Expand(x, s) }");
  const Floats x = {1, 2};
  for (const int64_t rows : {1, 3, 1}) {
    const std::array<int64_t, 2> shape = {rows, 2};
    const Floats y = RunOnHost(
        engine, {Tensor::OnHost("x", x.data(), {2}), Tensor::OnHost("s", shape.data(), {2})});
    EXPECT_EQ(y, rows == 1 ? x : Floats({1, 2, 1, 2, 1, 2}));
  }
}

TEST_P(Library, ThreadsShareAnEngine) {
  const Engine engine = Compile(kLinear);
  std::vector<std::jthread> threads;
  threads.reserve(4);
  for (int thread = 0; thread < 4; ++thread) {
    threads.emplace_back([&, thread] {
      for (int run = 0; run < 20; ++run) {
        const Floats x = Numbers(run % 2 == 0 ? 64 : 6, thread * 20 + run);
        EXPECT_EQ(RunOnHost(engine, {Rows(x)}), Linear(x));
      }
    });
  }
}

TEST_P(Library, BadInputsAreErrorsAndTheEngineLivesOn) {
  const Engine engine = Compile(kLinear, {{"dim", "n=1:2:4"}});
  const Floats x = Numbers(12);
  const auto run = [&](const std::vector<Tensor>& inputs) {
    return WhyInvalid(engine.Run(inputs));
  };
  const Tensor good = Tensor::OnHost("x", x.data(), {2, 2});
  EXPECT_THAT(run({}), HasSubstr("input 'x' is missing"));
  EXPECT_THAT(run({Rows(x, "z")}), HasSubstr("no input 'z'; it has 'x'"));
  EXPECT_THAT(run({good, good}), HasSubstr("given twice"));
  EXPECT_THAT(run({good, Rows(x, "")}), HasSubstr("only 1 input"));
  EXPECT_THAT(run({Rows(x)}), HasSubstr("'n' is 6, outside its range"));
  EXPECT_THAT(run({Tensor::OnHost("x", x.data(), {2, 3})}), HasSubstr("shape [2,3]"));
  EXPECT_THAT(run({Tensor::OnHost("x", x.data(), {4})}), HasSubstr("shape [4]"));
  EXPECT_THAT(run({Tensor::OnHost("x", x.data(), {-2, 2})}), HasSubstr("negative"));
  EXPECT_THAT(run({Tensor::OnHost<float>("x", nullptr, {2, 2})}), HasSubstr("no data"));
  EXPECT_THAT(run({{"x", OPFUSE_I32, x.data(), {2, 2}, OPFUSE_HOST}}), HasSubstr("is i32[2,2]"));
  EXPECT_THAT(WhyInvalid(engine.RunInto({good}, {})), HasSubstr("output 'y' is missing"));
  EXPECT_THAT(WhyInvalid(engine.RunInto({good}, {Rows(x, "y")})), HasSubstr("expected f32[2,2]"));
  EXPECT_EQ(RunOnHost(engine, {good}), Linear(Numbers(4)));
}

TEST_P(Library, AnIndexOutOfRangeIsAnErrorOfThatRunAlone) {
  const Engine engine = Compile("g (float[3] x, int64[2] i) => (float[2] y) { y = Gather(x, i) }");
  const Floats x = {10, 20, 30};
  std::array<int64_t, 2> indices = {0, 3};
  const std::vector<Tensor> inputs = {Tensor::OnHost("x", x.data(), {3}),
                                      Tensor::OnHost("i", indices.data(), {2})};
  EXPECT_THAT(WhyInvalid(engine.Run(inputs)), HasSubstr("out of range"));
  indices[1] = -1;
  EXPECT_THAT(RunOnHost(engine, inputs), ElementsAre(10, 30));
}

TEST(LibraryModel, DescribesItsPorts) {
  const Tensors inputs = Load(kLinear).Inputs().value();
  ASSERT_EQ(inputs.size(), 1);
  EXPECT_EQ(inputs[0].name(), "x");
  EXPECT_EQ(inputs[0].dtype(), OPFUSE_F32);
  EXPECT_THAT(inputs[0].shape(), ElementsAre(-1, 2));
  EXPECT_EQ(Load(kLinear).Outputs().value()[0].name(), "y");
}

TEST(LibraryModel, BadModelsAndOptionsAreErrors) {
  EXPECT_THAT(WhyInvalid(Model::Load("no-such-model.onnx")), HasSubstr("no-such-model.onnx"));
  EXPECT_THAT(WhyInvalid(Model::FromBytes("text", 4)), HasSubstr("not an ONNX model"));
  EXPECT_THROW(Model::FromBytes("text", 4).value(), Error);
  const Model model = Load(kLinear);
  EXPECT_THAT(WhyInvalid(model.Compile({{"colour", "red"}})), HasSubstr("no such option"));
  EXPECT_THAT(WhyInvalid(model.Compile({{"dim", "m=3"}})), HasSubstr("no dimension 'm'"));
  EXPECT_THAT(WhyInvalid(model.Explain()), HasSubstr("'n' of input 'x' has no size"));
  EXPECT_FALSE(model.Compile({{"device", "cuda:4096"}}).ok());
}

TEST(LibraryModel, TheCpuRefusesDeviceMemory) {
  const Engine engine = Load(kLinear).Compile({{"device", "cpu"}}).value();
  const Floats x = Numbers(4);
  EXPECT_THAT(WhyInvalid(engine.Run({Tensor::OnDevice("x", x.data(), {2, 2})})),
              HasSubstr("GPU memory"));
}

TEST(LibraryInC, NullArgumentsAreErrors) {
  const Model model = Load(kLinear);
  opfuse_model* no_model = nullptr;
  opfuse_engine* no_engine = nullptr;
  opfuse_tensors* no_tensors = nullptr;
  opfuse_report* no_report = nullptr;
  for (opfuse_error* error : {
           opfuse_options_create(nullptr),
           opfuse_options_set(nullptr, "strict", "true"),
           opfuse_model_load(nullptr, &no_model),
           opfuse_model_load("model.onnx", nullptr),
           opfuse_model_load_bytes(nullptr, 8, &no_model),
           opfuse_model_inputs(nullptr, &no_tensors),
           opfuse_model_outputs(model.handle(), nullptr),
           opfuse_optimize(model.handle(), nullptr, nullptr, &no_report),
           opfuse_explain(nullptr, nullptr, nullptr, 0, &no_report),
           opfuse_compare(model.handle(), nullptr, nullptr, 1, &no_report),
           opfuse_devices(nullptr),
           opfuse_compile(nullptr, nullptr, nullptr, 0, &no_engine),
           opfuse_write_plan(model.handle(), nullptr, nullptr, 0, nullptr, &no_report),
           opfuse_engine_new_context(nullptr, &no_engine),
           opfuse_engine_run_to_device(nullptr, nullptr, 0, nullptr, &no_tensors),
           opfuse_engine_describe(nullptr, &no_report),
           opfuse_engine_output_shapes(nullptr, nullptr, 0, nullptr, &no_tensors),
           opfuse_engine_run(nullptr, nullptr, 0, nullptr, &no_tensors),
           opfuse_engine_run_into(nullptr, nullptr, 0, nullptr, 0, nullptr),
           opfuse_tensors_create(nullptr),
           opfuse_tensors_read_file(nullptr, "x", "x.npy"),
           opfuse_tensors_read_folder(nullptr, nullptr, nullptr),
           opfuse_tensors_fill_random(nullptr, model.handle(), nullptr),
           opfuse_tensors_write_folder(nullptr, "outputs", "pb"),
           opfuse_tensors_describe(nullptr, &no_report),
       }) {
    EXPECT_EQ(opfuse_error_code(error), OPFUSE_INVALID_INPUT);
    EXPECT_THAT(opfuse_error_message(error), HasSubstr("is null"));
    opfuse_error_free(error);
  }
  EXPECT_FALSE(no_model || no_engine || no_tensors || no_report);
  EXPECT_EQ(opfuse_tensors_count(nullptr), 0);
  opfuse_error_free(nullptr);
  opfuse_options_free(nullptr);
  opfuse_model_free(nullptr);
  opfuse_engine_free(nullptr);
  opfuse_tensors_free(nullptr);
  opfuse_report_free(nullptr);
}

TEST(LibraryInC, MalformedTensorsAreErrors) {
  const Model model = Load(kLinear);
  Floats x = Numbers(4);
  const std::array<int64_t, 2> shape = {2, 2};
  const std::array<int64_t, 2> huge = {INT64_MAX, 2};
  for (const opfuse_tensor& tensor : std::initializer_list<opfuse_tensor>{
           {"x", x.data(), nullptr, 2, OPFUSE_F32, OPFUSE_HOST},
           {"x", x.data(), shape.data(), -1, OPFUSE_F32, OPFUSE_HOST},
           {"x", x.data(), huge.data(), 2, OPFUSE_F32, OPFUSE_HOST},
           {"x", x.data(), shape.data(), 2, 0, OPFUSE_HOST},
           {"x", x.data(), shape.data(), 2, 999, OPFUSE_HOST},
           {"x", x.data(), shape.data(), 2, -1, OPFUSE_HOST},
           {"x", x.data(), shape.data(), 2, OPFUSE_F32, 7},
       }) {
    opfuse_report* report = nullptr;
    opfuse_error* error = opfuse_explain(model.handle(), nullptr, &tensor, 1, &report);
    EXPECT_EQ(opfuse_error_code(error), OPFUSE_INVALID_INPUT) << opfuse_error_message(error);
    opfuse_error_free(error);
  }
}

TEST_F(GpuLibrary, RunsInTheOrderOfTheCallersStream) {
  const Engine engine = Compile(kLinear);
  cudaStream_t stream = NewStream();
  float* staged = NewBuffer();
  float* x = NewBuffer();
  float* y = NewBuffer();
  Copy(staged, Numbers(kCount).data(), stream);
  Cuda(cudaMemsetAsync(x, 0, kCount * sizeof(float), stream));
  Enqueue(engine, x, y, stream);

  // The stream is held up before the input arrives, until the call has returned.
  std::promise<void> returned;
  std::future<void> gate = returned.get_future();
  const auto wait = [](void* future) {
    EXPECT_EQ(static_cast<std::future<void>*>(future)->wait_for(std::chrono::seconds(10)),
              std::future_status::ready);
  };
  Cuda(cudaLaunchHostFunc(stream, wait, &gate));
  Copy(x, staged, stream);
  Enqueue(engine, x, y, stream);
  returned.set_value();
  EXPECT_EQ(Download(y, stream), Linear(Numbers(kCount)));
}

TEST_F(GpuLibrary, BuffersAndStreamsMayChangeBetweenRunsInFlight) {
  constexpr int kRuns = 8;
  const Engine engine = Compile(kLinear);
  const std::array streams = {NewStream(), NewStream()};
  std::array<float*, kRuns> x{};
  std::array<float*, kRuns> y{};
  for (int run = 0; run < kRuns; ++run) {
    x[run] = NewBuffer();
    y[run] = NewBuffer();
    Copy(x[run], Numbers(kCount, run).data(), streams[run % 2]);
  }
  for (int run = 0; run < kRuns; ++run) Enqueue(engine, x[run], y[run], streams[run % 2]);
  for (int run = 0; run < kRuns; ++run) {
    EXPECT_EQ(Download(y[run], streams[run % 2]), Linear(Numbers(kCount, run)));
  }
}

TEST_F(GpuLibrary, PointersMayBeMisaligned) {
  const Engine engine = Compile(kLinear);
  cudaStream_t stream = NewStream();
  for (const auto& [in, out] : {std::pair(1, 0), {0, 3}, {2, 1}, {4, 4}, {0, 0}}) {
    float* x = NewBuffer() + in;
    float* y = NewBuffer() + out;
    Copy(x, Numbers(kCount, in).data(), stream);
    Enqueue(engine, x, y, stream);
    EXPECT_EQ(Download(y, stream), Linear(Numbers(kCount, in)));
  }
}

TEST_F(GpuLibrary, AnOutputMayOverlapItsInput) {
  const Engine engine = Compile(R"(reverse (float[n,2] x) => (float[n,2] y)
      <int64[2] back = {-1, -1}, int64[2] end = {-99999, -99999}, int64[2] axes = {0, 1}> {
    y = Slice(x, back, end, axes, back)
  })");
  const Floats numbers = Numbers(kCount);
  for (const int shift : {0, 64}) {
    float* x = NewBuffer();
    Copy(x, numbers.data(), nullptr);
    Enqueue(engine, x, x + shift, nullptr);
    EXPECT_EQ(Download(x + shift, nullptr), Floats(numbers.rbegin(), numbers.rend()));
  }
}

// Zero keys weigh all rows alike, so the result is the mean of the cache.
TEST_F(GpuLibrary, ACacheGrowsInPlaceAndCompilesNothing) {
  const Model model =
      Load(R"(step (float[n,8] past, float[1,8] row) => (float[m,8] present, float[1,8] y)
      <float[1,8] query = {0, 0, 0, 0, 0, 0, 0, 0}> {
    present = Concat <axis = 0> (past, row)
    keys = Transpose(present)
    scores = MatMul(query, keys)
    weights = Softmax(scores)
    y = MatMul(weights, present)
  })");
  const Engine engine = model.Compile({{"device", "cuda"}, {"dim", "n=1:20:300"}}).value();
  const std::string kernels = LoadedKernels(engine);
  cudaStream_t stream = NewStream();
  const Floats rows = Numbers(kCount);
  float* cache = NewBuffer();
  Cuda(cudaMemcpy(cache, rows.data(), 8 * sizeof(float), cudaMemcpyDefault));
  double sum = rows[0];
  for (int64_t n = 1; n <= 300; ++n) {
    Floats y(8);
    engine
        .RunInto(
            {Tensor::OnDevice("past", cache, {n, 8}), Tensor::OnHost("row", &rows[8 * n], {1, 8})},
            {Tensor::OnDevice("present", cache, {n + 1, 8}), Tensor::OnHost("y", y.data(), {1, 8})},
            stream)
        .value();
    sum += rows[8 * n];
    ASSERT_NEAR(y[0], sum / static_cast<double>(n + 1), 1e-4) << n;
  }
  const Floats held = Download(cache, stream);
  EXPECT_TRUE(std::equal(held.begin(), held.begin() + 301L * 8, rows.begin()));
  EXPECT_EQ(LoadedKernels(engine), kernels);
}

TEST_F(GpuLibrary, ACacheOfFixedSizeIsUpdatedInPlaceOrIntoAnother) {
  const Engine engine = Compile(R"(update (float[2048,2] x) => (float[2048,2] y)
      <int64[1] at = {7}, int64 first = {0}, int64 end = {2048}, int64 one = {1},
       int64[2] column = {2048, 1}, float[2] row = {100, 200}> {
    flat = Range(first, end, one)
    rows = Reshape(flat, column)
    here = Equal(rows, at)
    y = Where(here, row, x)
  })");
  cudaStream_t stream = NewStream();
  Floats expected = Numbers(kCount);
  float* x = NewBuffer();
  Copy(x, expected.data(), stream);
  expected[14] = 100;
  expected[15] = 200;
  for (float* y : {NewBuffer(), x}) {
    Enqueue(engine, x, y, stream);
    EXPECT_EQ(Download(y, stream), expected);
  }
}

TEST_F(GpuLibrary, SizesThatHaveChangedBecomeArguments) {
  const Engine engine = Compile(R"(roll (float[2,n] x) => (float[2,m] y) {
    y = Concat <axis = 1> (x, x)
  })");
  std::string kernels;
  for (const int64_t n : {1001, 1003, 1009, 1013}) {
    if (n == 1009) kernels = LoadedKernels(engine);
    const Floats x = Numbers(2 * n);
    const Floats y = RunOnHost(engine, {Tensor::OnHost("x", x.data(), {2, n})});
    for (int64_t i = 0; i < 4 * n; ++i) ASSERT_EQ(y[i], x[i / (2 * n) * n + i % n]) << i;
  }
  EXPECT_EQ(LoadedKernels(engine), kernels);
}

TEST_F(GpuLibrary, WithAsyncALaterRunReportsABadIndex) {
  const Model model =
      Load(R"(pick (float[2048,2] x) => (float[2048,2] y) <float[2] table = {5, 6}> {
    indices = Cast <to = 7> (x)
    y = Gather(table, indices)
  })");
  const Engine engine =
      model.Compile({{"device", "cuda"}, {"async", "true"}, {"tune", "false"}}).value();
  cudaStream_t stream = NewStream();
  float* x = NewBuffer();
  float* y = NewBuffer();
  Copy(x, Floats(kCount, 9).data(), stream);
  EXPECT_THAT(
      [&] {
        Enqueue(engine, x, y, stream);
        Copy(x, Floats(kCount, 1).data(), stream);
        Cuda(cudaStreamSynchronize(stream));
        Enqueue(engine, x, y, stream);
      },
      testing::ThrowsMessage<Error>(HasSubstr("out of range")));
}

TEST_F(GpuLibrary, HostAndDeviceBuffersMix) {
  const Engine engine = Compile(kLinear);
  const Floats numbers = Numbers(kCount);
  float* memory = NewBuffer();
  engine.RunInto({Rows(numbers)}, {Tensor::OnDevice("y", memory, {kCount / 2, 2})}).value();
  EXPECT_EQ(RunOnHost(engine, {Tensor::OnDevice("x", memory, {kCount / 2, 2})}),
            Linear(Linear(numbers)));
}

TEST_F(GpuLibrary, AnEngineMayGoWhileItsWorkIsInFlight) {
  cudaStream_t stream = NewStream();
  float* x = NewBuffer();
  float* y = NewBuffer();
  Copy(x, Numbers(kCount).data(), stream);
  Enqueue(Compile(kLinear), x, y, stream);
  EXPECT_EQ(Download(y, stream), Linear(Numbers(kCount)));
}

}  // namespace
}  // namespace opfuse
