// What a caller decides about an engine's memory.
#include <cuda_runtime_api.h>

#include <map>

#include "harness/library.h"

namespace opfuse {
namespace {

// The second matmul reads a temporary of 16 KB for each row.
constexpr const char* kTwoLayers = R"(g (float[n,2] x) => (float[n,2] y) {
  up_shape = Constant <value_ints = [2, 4096]> ()
  down_shape = Constant <value_ints = [4096, 2]> ()
  up = ConstantOfShape <value = float[1] {1}> (up_shape)
  down = ConstantOfShape <value = float[1] {1}> (down_shape)
  wide = MatMul(x, up)
  y = MatMul(wide, down)
})";

class CountingAllocator {
 public:
  opfuse_allocator functions() { return {Allocate, Free, this}; }
  size_t blocks() const { return lent_.size(); }
  void set_is_full(bool is_full) { is_full_ = is_full; }

 private:
  static void* Allocate(void* self, size_t bytes, void* /*stream*/) {
    auto& own = *static_cast<CountingAllocator*>(self);
    void* memory = nullptr;
    if (own.is_full_ || cudaMalloc(&memory, bytes) != cudaSuccess) return nullptr;
    own.lent_[memory] = bytes;
    return memory;
  }
  static void Free(void* self, void* memory) {
    EXPECT_EQ(static_cast<CountingAllocator*>(self)->lent_.erase(memory), 1);
    cudaFree(memory);
  }

  std::map<void*, size_t> lent_;
  bool is_full_ = false;
};

TEST(Memory, OutputsGoWhereTheCallerPlacesThem) {
  const Engine engine = Load(kLinear).Compile({{"device", "cpu"}}).value();
  const Floats x = Numbers(6);
  Floats y;
  const auto place = [&](size_t position, opfuse_tensor& output) {
    EXPECT_EQ(position, 0);
    y.resize(output.shape[0] * output.shape[1]);
    output.data = y.data();
  };
  engine.RunPlacing({Rows(x)}, place).value();
  EXPECT_EQ(y, Linear(x));
  EXPECT_THAT(WhyInvalid(engine.RunPlacing({Rows(x)}, [](size_t, opfuse_tensor&) {})),
              testing::HasSubstr("no place for output 'y'"));
  const auto refuse = [](size_t, opfuse_tensor&) { throw std::length_error("full"); };
  EXPECT_THROW(engine.RunPlacing({Rows(x)}, refuse).value(), std::length_error);
  engine.ReleaseMemory().value();
  EXPECT_EQ(RunOnHost(engine, {Rows(x)}), Linear(x));
}

TEST_F(GpuLibrary, AnIdleEngineGivesAllBackToTheCallersAllocator) {
  CountingAllocator allocator;
  const Floats x = Numbers(64);
  {
    const Engine engine =
        Load(kLinear)
            .CompileWithAllocator(allocator.functions(), {{"device", "cuda"}}, {Rows(x)})
            .value();
    const Engine context = engine.NewContext().value();
    for (const Floats& rows : {x, Numbers(600)}) {
      EXPECT_EQ(RunOnHost(engine, {Rows(rows)}), Linear(rows));
      EXPECT_EQ(RunOnHost(context, {Rows(rows)}), Linear(rows));
      engine.ReleaseMemory().value();
      EXPECT_GT(allocator.blocks(), 0);
      context.ReleaseMemory().value();
      EXPECT_EQ(allocator.blocks(), 0);
    }
    allocator.set_is_full(true);
    EXPECT_THAT(engine.Run({Rows(x)}).error().what(), testing::HasSubstr("has no room"));
    allocator.set_is_full(false);
    EXPECT_EQ(RunOnHost(engine, {Rows(x)}), Linear(x));
  }
  EXPECT_EQ(allocator.blocks(), 0);
}

TEST_F(GpuLibrary, ARunThatNeedsMoreThanTheWorkspaceLimitFailsAlone) {
  const Engine engine =
      Load(kTwoLayers)
          .Compile({{"device", "cuda"}, {"fuse", "false"}, {"max-workspace-mb", "2"}})
          .value();
  const Result<Tensors> refused = engine.Run({Rows(Floats(2048, 1))});
  EXPECT_EQ(refused.error().code(), OPFUSE_DEVICE_FAILURE);
  EXPECT_THAT(refused.error().what(), testing::HasSubstr("max-workspace-mb"));
  EXPECT_EQ(RunOnHost(engine, {Rows(Floats(16, 1))}), Floats(16, 8192));
}

}  // namespace
}  // namespace opfuse
