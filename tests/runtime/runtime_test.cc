// The parts of the runtime that need no GPU: the memory plan and the disk cache.
#include <gmock/gmock.h>

#include <fstream>
#include <random>
#include <set>

#include "harness/expect_error.h"
#include "harness/scratch_folder.h"
#include "runtime/cache/disk_cache.h"
#include "runtime/cuda/nvrtc.h"
#include "runtime/launch_order.h"
#include "runtime/memory_plan.h"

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

// Launches on random earlier buffers. Some results are never read.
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
    plan.steps.emplace_back(Segment{{Launch{.inputs = inputs, .outputs = outputs}}});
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

TEST(LaunchOrder, KeepsEveryConflictAndNothingElseNearby) {
  const auto use = [](const std::vector<intptr_t>& reads, intptr_t write) {
    MemoryUse use{.writes = {{write, write + 1}}};
    for (const intptr_t read : reads) use.reads.push_back({read, read + 1});
    return use;
  };
  using Waits = std::vector<std::vector<size_t>>;
  // A diamond, and then a write to what both sides have read.
  EXPECT_EQ(FindWaits({use({}, 0), use({0}, 1), use({0}, 2), use({1, 2}, 3), use({}, 0)}),
            (Waits{{}, {0}, {0}, {2, 1}, {2, 1}}));

  std::mt19937 random(0);
  std::vector<MemoryUse> uses;
  uses.reserve(300);
  for (int i = 0; i < 300; ++i) {
    const auto place = [&] { return static_cast<intptr_t>(random() % 150); };
    uses.push_back(use({place()}, place()));
  }
  std::vector<std::set<size_t>> over;
  for (const std::vector<size_t>& waits : FindWaits(uses)) {
    std::set<size_t> own(waits.begin(), waits.end());
    for (const size_t earlier : waits) own.insert(over[earlier].begin(), over[earlier].end());
    const MemoryUse& next = uses[over.size()];
    for (size_t i = 0; i < over.size(); ++i) {
      const intptr_t written = uses[i].writes[0].begin;
      if (written == next.reads[0].begin || written == next.writes[0].begin ||
          uses[i].reads[0].begin == next.writes[0].begin) {
        ASSERT_TRUE(own.contains(i)) << i << " before " << over.size();
      }
    }
    over.push_back(std::move(own));
  }
}

TEST(LaunchOrder, BranchesOnlyWhereThatSavesTime) {
  const auto second_waits = [](double time_us) {
    return ChooseWaits({{.time_us = time_us}, {.time_us = time_us}}, Rates{})[1];
  };
  EXPECT_THAT(second_waits(2), testing::ElementsAre(0));
  EXPECT_THAT(second_waits(20), testing::IsEmpty());
}

TEST(LaunchOrder, PartsOfOneBufferMeetOnlyInTheirColumns) {
  const MemoryUse::Range left{0, 964, 64, 100};
  EXPECT_FALSE(left.Overlaps({64, 1000, 36, 100}));
  EXPECT_TRUE(left.Overlaps({60, 1000, 40, 100}));
  EXPECT_TRUE(left.Overlaps({80, 1000, 40, 100}));
  EXPECT_TRUE(left.Overlaps({64, 1000}));
}

TEST(MemoryPlanning, BranchesThatRunSideBySideShareNoMemory) {
  const auto bytes = [](double time_us) {
    Plan plan{.buffers = {{.kind = Buffer::Kind::kInput, .bytes = 1024}}};
    Segment segment;
    for (int branch = 0; branch < 2; ++branch) {
      const int inner = AddTemporary(plan, 1024);
      plan.buffers.push_back({.kind = Buffer::Kind::kOutput, .bytes = 1024});
      const Cost cost{.time_us = time_us};
      segment.launches.push_back({.cost = cost, .inputs = {0}, .outputs = {inner}});
      segment.launches.push_back({.cost = cost, .inputs = {inner}, .outputs = {inner + 1}});
    }
    plan.steps = {segment};
    return PlanMemory(plan).bytes;
  };
  EXPECT_EQ(bytes(20), 2048);
  EXPECT_EQ(bytes(2), 1024);
  EXPECT_EQ(bytes(200), 1024);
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
