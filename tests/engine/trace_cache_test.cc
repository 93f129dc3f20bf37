#include "engine/trace_cache.h"

#include <gmock/gmock.h>

namespace opf {
namespace {

class TraceCacheTest : public testing::Test {
 protected:
  static std::string KeyOf(int64_t size) { return absl::StrCat("[", size, "]"); }
  static std::vector<TensorView> ViewOfSize(int64_t size, void* data = nullptr) {
    return {{"x", DType::kF32, {size}, data, true}};
  }

  // Each trace has the model's weights, and a block of its own. Returns the keys that then go.
  std::vector<std::string> Add(int64_t size, MemoryBytes own) {
    Trace& trace = cache.Add({KeyOf(size)}, {{&weights, {1 << 30, 1 << 30}}, {&blocks[size], own}});
    cache.SetLastCall(trace, {ViewOfSize(size), ViewOfSize(size)});
    std::vector<std::string> keys;
    for (const Trace& dropped : cache.TakeExcess()) keys.push_back(dropped.key);
    return keys;
  }

  TraceCache cache{{.host = 1000, .device = 100}};
  char weights = 0;
  std::array<char, 2000> blocks{};
};

TEST_F(TraceCacheTest, MemoryLimitsItAndNoCount) {
  for (int size = 0; size < 1016; ++size) ASSERT_THAT(Add(size, {.host = 1}), testing::IsEmpty());
  cache.MarkAsUsed(*cache.FindStartingWith(KeyOf(0)));
  EXPECT_THAT(Add(1016, {.host = 1}), testing::ElementsAre(KeyOf(1)));
  EXPECT_EQ(cache.FindStartingWith(KeyOf(1)), nullptr);
  EXPECT_EQ(cache.FindByLastCall(ViewOfSize(1), ViewOfSize(1)), nullptr);
  EXPECT_EQ(cache.latest()->key, KeyOf(1016));
}

TEST_F(TraceCacheTest, TheLastTracesStayWhateverTheyTake) {
  for (int size = 0; size < 50; ++size) Add(size, {.device = 101});
  EXPECT_EQ(cache.size(), TraceCache::kAlwaysKept);
  for (int size = 50; size < 100; ++size) Add(size, {.device = 10});
  EXPECT_EQ(cache.size(), TraceCache::kAlwaysKept + 10);
}

TEST_F(TraceCacheTest, AKeyFindsATraceThatBeginsWithIt) {
  for (const char* key : {"[1]a", "[12]", "[2]b"}) cache.Add({key}, {});
  EXPECT_EQ(cache.FindStartingWith("[1]")->key, "[1]a");
  EXPECT_EQ(cache.FindStartingWith("[2]b")->key, "[2]b");
  EXPECT_EQ(cache.FindStartingWith("[1]b"), nullptr);
  EXPECT_EQ(cache.FindStartingWith("[3]"), nullptr);
}

TEST_F(TraceCacheTest, OnlyTheSameCallIsARepeat) {
  for (const int size : {3, 4}) Add(size, {});
  EXPECT_EQ(cache.FindByLastCall(ViewOfSize(3), ViewOfSize(3))->key, KeyOf(3));
  EXPECT_EQ(cache.FindByLastCall(ViewOfSize(3), ViewOfSize(4)), nullptr);
  EXPECT_EQ(cache.FindByLastCall(ViewOfSize(3, &weights), ViewOfSize(3)), nullptr);
}

}  // namespace
}  // namespace opf
