// Which executable a CUDA graph gets, and how the memory of runs grows. Neither needs a GPU.
#include "runtime/cuda/graph_pool.h"

#include <gmock/gmock.h>

#include <set>

#include "runtime/run_memory.h"

namespace opf {
namespace {

// The topologies alternate between 0 and 1, and later ones were launched earlier.
std::vector<ExecutableUse> PoolOfExecutables(size_t count, int64_t nodes) {
  std::vector<ExecutableUse> pool;
  pool.reserve(count);
  for (size_t i = 0; i < count; ++i) pool.push_back({{i % 2, nodes}, -std::ssize(pool)});
  return pool;
}

TEST(GraphPool, TheFirstGraphsGetAnExecutableEach) {
  const auto pool = PoolOfExecutables(kLeastExecutables - 1, kMostExecutableNodes);
  EXPECT_EQ(ChooseExecutable(pool, {0, 1}, /*has_run_before=*/false), std::nullopt);
  EXPECT_EQ(ChooseExecutableToDrop(pool), std::nullopt);
}

TEST(GraphPool, ANewGraphTakesTheOldestOfItsTopology) {
  const auto pool = PoolOfExecutables(kLeastExecutables, 1);
  EXPECT_EQ(ChooseExecutable(pool, {0, 1}, /*has_run_before=*/false), pool.size() - 2);
  EXPECT_EQ(ChooseExecutable(pool, {1, 1}, /*has_run_before=*/false), pool.size() - 1);
  EXPECT_EQ(ChooseExecutable(pool, {2, 1}, /*has_run_before=*/false), std::nullopt);
}

TEST(GraphPool, AGraphThatComesBackGetsItsOwnWhileThereIsRoom) {
  const auto roomy = PoolOfExecutables(kLeastExecutables + 2, 1);
  EXPECT_EQ(ChooseExecutable(roomy, {1, 1}, /*has_run_before=*/true), std::nullopt);
  EXPECT_EQ(ChooseExecutableToDrop(roomy), std::nullopt);
  const auto full = PoolOfExecutables(kLeastExecutables + 2, 1000);
  EXPECT_EQ(ChooseExecutable(full, {1, 1000}, /*has_run_before=*/true), full.size() - 1);
  EXPECT_EQ(ChooseExecutableToDrop(full), full.size() - 1);
}

TEST(GraphPool, TheLastOfATopologyStaysLongest) {
  auto full = PoolOfExecutables(kLeastExecutables + 2, 1000);
  full.back().shape.topology = 7;
  EXPECT_EQ(ChooseExecutableToDrop(full), full.size() - 2);
}

TEST(RunMemory, SizesThatCreepUpSeldomMoveItAndWasteLittle) {
  std::set<int64_t> sizes;
  for (int64_t bytes = 1 << 20; bytes <= 1 << 30; bytes += 99'991) {
    const int64_t grown = GrownSize(bytes);
    ASSERT_GE(grown, bytes);
    ASSERT_LE(grown, bytes + bytes / 16);
    sizes.insert(grown);
  }
  EXPECT_LE(sizes.size(), 161);
}

}  // namespace
}  // namespace opf
