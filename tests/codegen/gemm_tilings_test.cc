#include <gmock/gmock.h>

#include <random>

#include "codegen/matmul/tilings.h"
#include "engine/pipelines.h"
#include "harness/kernel_cases.h"

namespace opf {
namespace {

using testing::Contains;
using testing::HasSubstr;

std::vector<GemmTiling> TilingsOnHopper(const GemmProblem& problem) {
  return ChooseGemmTilings(problem, {.device = DescribeTarget("h100")});
}

TEST(GemmTilings, RowsThatFillOneWaveOfTallTilesTakeThem) {
  const GemmProblem problem = GemmProblem::Bare(GemmForm::k16Bit, 1, 6300, 768, 3072);
  const GemmTiling best = TilingsOnHopper(problem).front();
  EXPECT_EQ(best.rows, 192);
  EXPECT_EQ(CountTiles(problem, best), 132);
}

TEST(GemmTilings, ABlockThatKeepsBStaysInItsColumn) {
  const DeviceDescription device = DescribeTarget("h100");
  std::mt19937 random(1);
  const auto up_to = [&](int64_t most) {
    return std::uniform_int_distribution<int64_t>(1, most)(random);
  };
  int kept = 0;
  for (int i = 0; i < 300; ++i) {
    const GemmProblem problem = GemmProblem::Bare(
        GemmForm::k16Bit, 1, up_to(60000), 8 * up_to(i % 8 == 0 ? 6000 : 300), 8 * up_to(70));
    for (const GemmTiling& tiling : TilingsOnHopper(problem)) {
      SCOPED_TRACE(tiling.ToString());
      EXPECT_LE(tiling.shared_bytes(), tiling.room);
      if (tiling.kept_steps == 0) continue;
      ++kept;
      const int64_t clusters = CountResidentBlocks(problem, tiling, 1, device) / tiling.cluster();
      const int64_t together = tiling.pairing == GemmTiling::Pairing::kSideBySide ? 2 : 1;
      EXPECT_GT(clusters, 0);
      EXPECT_EQ(clusters % CeilDiv(problem.n, together * tiling.columns), 0);
      EXPECT_EQ(tiling.stages() % problem.steps(), 0);
    }
  }
  EXPECT_GT(kept, 100);
}

TEST(GemmTilings, TheGpuTestsReachEachKind) {
  std::vector<std::string> variants;
  const std::vector<Family> families = LargeFamilies();
  for (const Case& test : std::ranges::find(families, "TunedTallMatMuls", &Family::name)->cases()) {
    const Plan plan = PlanFor(test, DescribeTarget("h100"));
    for (const Launch* launch : plan.launches()) {
      for (const Call& call : launch->candidates) variants.push_back(Describe(call));
    }
  }
  for (const char* kind : {"192 x 192 tiles, multicast", "192 x 128 tiles, multicast of B",
                           "192 x 128 tiles, ping-pong", "of 3, B kept", "B kept, multicast of A"})
    EXPECT_THAT(variants, Contains(HasSubstr(kind)));
}

}  // namespace
}  // namespace opf
