// The parts of the runtime that need no GPU: the memory plan and the disk cache.
#include <gmock/gmock.h>

#include <fstream>
#include <random>

#include "runtime/disk_cache.h"
#include "runtime/memory_plan.h"
#include "runtime/nvrtc.h"
#include "support/expect_error.h"
#include "support/scratch_folder.h"

namespace opf {
namespace {

int AddTemporary(Plan& plan, int64_t bytes) {
  plan.buffers.push_back({.kind = Buffer::Kind::kTemporary, .bytes = bytes});
  return static_cast<int>(plan.buffers.size()) - 1;
}

TEST(MemoryPlanning, AChainAlternatesBetweenTwoPlaces) {
  Plan plan{.buffers = {{.kind = Buffer::Kind::kInput, .bytes = 1 << 20}}};
  Segment segment;
  for (int i = 0; i < 10; ++i) {
    segment.launches.push_back({.inputs = {i}, .outputs = {AddTemporary(plan, 1024)}});
  }
  plan.steps = {segment};
  EXPECT_EQ(PlanMemory(plan).bytes, 2048);
}

struct Lifetime {
  int first, last;
};

// Launches and host steps on random earlier buffers. Some results are never read.
Plan RandomPlan(std::mt19937& random, std::vector<Lifetime>& lifetimes) {
  Plan plan;
  for (int time = 0; time < 30; ++time) {
    std::vector<int> inputs(time == 0 ? 0 : random() % 4);
    for (int& input : inputs) {
      input = static_cast<int>(random() % plan.buffers.size());
      lifetimes[input].last = time;
    }
    std::vector<int> outputs(1 + random() % 3);
    for (int& output : outputs) {
      output = AddTemporary(plan, static_cast<int64_t>(random() % 5000));
      lifetimes.push_back({time, time});
    }
    if (random() % 5 == 0) {
      plan.steps.emplace_back(HostStep{.inputs = inputs, .outputs = outputs});
    } else {
      plan.steps.emplace_back(Segment{{Launch{.inputs = inputs, .outputs = outputs}}});
    }
  }
  return plan;
}

TEST(MemoryPlanning, BuffersThatAreAliveTogetherNeverOverlap) {
  for (int seed = 0; seed < 100; ++seed) {
    std::mt19937 random(seed);
    std::vector<Lifetime> lifetimes;
    const Plan plan = RandomPlan(random, lifetimes);
    const MemoryPlan memory = PlanMemory(plan);
    const auto end = [&](size_t i) { return memory.offsets[i] + plan.buffers[i].bytes; };
    for (size_t i = 0; i < plan.buffers.size(); ++i) {
      ASSERT_EQ(memory.offsets[i] % 256, 0);
      ASSERT_LE(end(i), memory.bytes);
      for (size_t earlier = 0; earlier < i; ++earlier) {
        const bool apart = end(i) <= memory.offsets[earlier] || end(earlier) <= memory.offsets[i];
        ASSERT_TRUE(apart || lifetimes[earlier].last < lifetimes[i].first) << "seed " << seed;
      }
    }
  }
}

class DiskCache : public testing::Test {
 protected:
  static constexpr const char* kVariable = "OPFUSE_CACHE_DIR";

  DiskCache() {
    if (const char* value = std::getenv(kVariable)) before_ = value;
    setenv(kVariable, folder.path().c_str(), 1);
  }
  ~DiskCache() override { setenv(kVariable, before_.c_str(), 1); }

  std::filesystem::path OnlyEntry(const std::string& kind) const {
    return std::filesystem::directory_iterator(folder / kind)->path();
  }

  ScratchFolder folder;

 private:
  std::string before_;
};

TEST_F(DiskCache, GivesBackWhatWasWrittenUnderTheSameKey) {
  const std::string value("a\0b", 3);
  EXPECT_EQ(ReadCache("kind", "key"), std::nullopt);
  WriteCache("kind", "key", value);
  EXPECT_EQ(ReadCache("kind", "key"), value);
  EXPECT_EQ(ReadCache("kind", "another key"), std::nullopt);
  EXPECT_EQ(ReadCache("another kind", "key"), std::nullopt);
}

TEST_F(DiskCache, ADamagedEntryIsAMiss) {
  WriteCache("kind", "key", "value");
  const auto size = static_cast<int64_t>(std::filesystem::file_size(OnlyEntry("kind")));
  for (int64_t at = 0; at < size; ++at) {
    WriteCache("kind", "key", "value");
    std::fstream(OnlyEntry("kind")).seekp(at).put('#');
    EXPECT_EQ(ReadCache("kind", "key"), std::nullopt) << "changed at " << at;
    WriteCache("kind", "key", "value");
    ASSERT_EQ(ReadCache("kind", "key"), "value");
    std::filesystem::resize_file(OnlyEntry("kind"), at);
    EXPECT_EQ(ReadCache("kind", "key"), std::nullopt) << "cut at " << at;
  }
}

TEST_F(DiskCache, AFolderThatCannotBeMadeIsNoError) {
  std::ofstream(folder / "kind") << "a file in the way";
  WriteCache("kind", "key", "value");
  EXPECT_EQ(ReadCache("kind", "key"), std::nullopt);
}

TEST_F(DiskCache, HoldsAKernelForEachArchitecture) {
  const std::string source = R"(extern "C" __global__ void fill(int* out) { *out = 1; })";
  const std::string cubin = CompileKernel(source, 80);
  const std::filesystem::path entry = OnlyEntry("kernels");
  const auto written = std::filesystem::last_write_time(entry);
  EXPECT_EQ(CompileKernel(source, 80), cubin);
  EXPECT_EQ(std::filesystem::last_write_time(entry), written);
  EXPECT_NE(CompileKernel(source, 90), cubin);
  EXPECT_ERROR(CompileKernel("not_a_type x;", 80), "not_a_type");
}

}  // namespace
}  // namespace opf
