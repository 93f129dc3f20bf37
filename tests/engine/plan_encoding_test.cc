// A stored plan is the plan that was compiled.
#include "engine/plan_file/plan_encoding.h"

#include <gmock/gmock.h>

#include "engine/pipelines.h"
#include "harness/onnx_text.h"
#include "support/error.h"

namespace opf {
namespace {

class PlanEncoding : public testing::Test {
 protected:
  Plan PlanOf(const std::string& text, MatMulBackend backend) {
    model = SourceModel::FromBytes(OnnxFromText(text));
    return Compile(Import(*model, {}).graph, {.passes = {.matmul_backend = backend}},
                   DescribeTarget("h100"))
        .plan;
  }

  static PartFinder PartsOf(const EncodedPlan& encoded) {
    return [&](const std::string& name) {
      return std::make_shared<std::string>(encoded.parts.at(name));
    };
  }

  std::shared_ptr<const SourceModel> model;
};

constexpr const char* kTwoLayers = R"(g (float16[200,64] x, float16[64,64] w, float[4] z)
    => (float16[200,64] y, float[4] s) <float[4] c = {1, 2, 3, 4}, float[4] d = {5, 6, 7, 8}> {
    a = MatMul(x, w) b = Relu(a) e = MatMul(b, w) y = Relu(e)
    f = Neg(d) g = Pow(z, f) s = Max(g, c) })";

TEST_F(PlanEncoding, KeepsKernelsCallsConstantsAndOrigins) {
  for (const MatMulBackend backend : {MatMulBackend::kGenerated, MatMulBackend::kLibrary}) {
    const Plan plan = PlanOf(kTwoLayers, backend);
    const EncodedPlan encoded = *EncodePlan(plan, *model);
    const Plan decoded = DecodePlan(encoded.bytes, *model, PartsOf(encoded));
    EXPECT_EQ(EncodePlan(decoded, *model)->bytes, encoded.bytes);
    ASSERT_EQ(decoded.launches().size(), plan.launches().size());
    for (size_t i = 0; i < plan.launches().size(); ++i) {
      const Launch& launch = *decoded.launches()[i];
      EXPECT_EQ(launch.origins, plan.launches()[i]->origins);
      EXPECT_EQ(Describe(launch.candidates.front()),
                Describe(plan.launches()[i]->candidates.front()));
    }
    EXPECT_EQ(decoded.first_kernels().back()->source, plan.first_kernels().back()->source);
    std::vector<const std::byte*> constants;
    for (size_t i = 0; i < plan.buffers.size(); ++i) {
      if (!plan.buffers[i].constant.has_value()) continue;
      EXPECT_EQ(decoded.buffers[i].constant.view(), plan.buffers[i].constant.view());
      constants.push_back(decoded.buffers[i].constant.data());
    }
    EXPECT_THAT(constants, testing::Contains(model->initializers().at("c").data()));
  }
}

TEST_F(PlanEncoding, LeavesOutAPlanWithALoop) {
  const Plan plan = PlanOf("g (float[40,40] x) => (float y) { y = Det(x) }", MatMulBackend::kAuto);
  EXPECT_FALSE(EncodePlan(plan, *model));
}

TEST_F(PlanEncoding, AMissingPartIsAnError) {
  const Plan plan = PlanOf(kTwoLayers, MatMulBackend::kGenerated);
  const std::string bytes = EncodePlan(plan, *model)->bytes;
  EXPECT_THROW(DecodePlan(bytes, *model, [](const std::string&) { return nullptr; }), Error);
}

}  // namespace
}  // namespace opf
