// Every target's kernels assemble, and keep within its shared memory.
#include <elf.h>
#include <gmock/gmock.h>

#include <cstring>

#include "harness/attention_cases.h"
#include "harness/kernel_cases.h"
#include "runtime/cuda/nvrtc.h"
#include "support/parallel.h"

namespace opf {
namespace {

struct TargetLimit {
  const char* target;
  int shared_kib;  // That one block may have, from CUDA's programming guide.

  friend void PrintTo(const TargetLimit& limit, std::ostream* out) { *out << limit.target; }
};

// The largest that a kernel of the cubin declares.
int64_t StaticSharedBytes(const std::string& cubin) {
  Elf64_Ehdr header{};
  std::memcpy(&header, cubin.data(), sizeof(header));
  std::vector<Elf64_Shdr> sections(header.e_shnum);
  std::memcpy(sections.data(), cubin.data() + header.e_shoff, sections.size() * sizeof(Elf64_Shdr));
  const char* names = cubin.data() + sections[header.e_shstrndx].sh_offset;
  uint64_t most = 0;
  for (const Elf64_Shdr& section : sections) {
    if (std::string_view(names + section.sh_name).starts_with(".nv.shared."))
      most = std::max(most, section.sh_size);
  }
  // From sm_90 on, the section also counts the kilobyte that the system keeps for itself.
  const bool counts_reserve = std::ranges::any_of(sections, [&](const Elf64_Shdr& section) {
    return std::string_view(names + section.sh_name).starts_with(".nv.shared.reserved");
  });
  return std::max<int64_t>(static_cast<int64_t>(most) - (counts_reserve ? 1024 : 0), 0);
}

std::vector<Case> OneOfEachEmitter(const DeviceDescription& device) {
  const PassOptions matmuls{.matmul_backend = device.architecture().has_mma
                                                  ? MatMulBackend::kGenerated
                                                  : MatMulBackend::kAuto};
  return {
      {"graph(%x: f32[512,512]) { %t = transpose(%x) order=[1,0] %y = exp(%t) return %y }"},
      Softmax("f16[600,4096]", 1),
      {.graph = "graph(%a: f16[2048,512], %b: f16[512,2048]) { %y = matmul(%a, %b) return %y }",
       .options = matmuls},
      {.graph = R"(graph(%x: f16[4,128,28,28], %w: f16[128,128,3,3]) {
         %y = conv(%x, %w) pads=[1,1] strides=[1,1] dilations=[1,1] : f16[4,128,28,28]
         return %y })",
       .options = matmuls},
      AttentionForm{.queries = 256, .keys = 256, .depth = 128}.ToCase(),
  };
}

using EachTarget = testing::TestWithParam<TargetLimit>;

TEST_P(EachTarget, AssemblesEachEmitterWithinSharedMemory) {
  const DeviceDescription device = DescribeTarget(GetParam().target);
  const int64_t limit = GetParam().shared_kib << 10;
  std::vector<Plan> plans;
  std::vector<const Launch*> launches;
  for (const Case& test : OneOfEachEmitter(device)) plans.push_back(PlanFor(test, device));
  for (const Plan& plan : plans) std::ranges::copy(AllLaunches(plan), std::back_inserter(launches));

  std::set<EmitterKind> emitters;
  for (const Launch* launch : launches) emitters.insert(launch->emitter);
  using enum EmitterKind;
  if (device.architecture().has_mma) {
    EXPECT_THAT(emitters, testing::IsSupersetOf({kLoop, kRow, kGemm, kConv, kAttention}));
  } else {
    EXPECT_THAT(emitters, testing::IsSupersetOf({kLoop, kRow, kCublasLt, kCudnn}));
  }

  for (const KernelCall* call : KernelsOf(launches))
    EXPECT_LE(call->shared_bytes, limit) << call->name << ": " << call->variant;
  ParallelFor(std::ssize(launches), [&](int64_t i) {
    const auto* call = std::get_if<KernelCall>(&launches[i]->candidates.front());
    if (call == nullptr) return;
    const std::string cubin = CompileKernel(call->source, device.capability);
    ASSERT_THAT(cubin, testing::StartsWith(ELFMAG));
    EXPECT_LE(StaticSharedBytes(cubin) + call->shared_bytes, limit) << call->name;
  });
}

INSTANTIATE_TEST_SUITE_P(Targets, EachTarget,
                         testing::ValuesIn<std::vector<TargetLimit>>({{"t4", 64},
                                                                      {"a100", 163},
                                                                      {"a10", 99},
                                                                      {"l4", 99},
                                                                      {"l40s", 99},
                                                                      {"h100", 227},
                                                                      {"h200", 227},
                                                                      {"b200", 227},
                                                                      {"rtx5090", 99}}),
                         testing::PrintToStringParamName());

}  // namespace
}  // namespace opf
