#include "harness/host_machine.h"

#include <dlfcn.h>
#include <gtest/gtest.h>

#include <cstring>

#include "absl/strings/match.h"
#include "absl/strings/substitute.h"
#include "harness/scratch_folder.h"
#include "ir/eval/evaluator.h"
#include "runtime/launcher.h"
#include "support/error.h"
#include "support/files.h"

namespace opf {
namespace {

bool NeedsFibers(const KernelCall& call) {
  return absl::StrContains(call.source, "GeneratedCode{") ||
         absl::StrContains(call.source, "PointwiseDepthwise");
}

// Only a GPU has TMA, and wgmma on swizzled operands.
bool IsPlainCpp(const KernelCall& call) {
  return NeedsFibers(call) ||
         (call.tensor_maps.empty() && !absl::StrContains(call.source, "wgmma"));
}

std::vector<const Call*> RunnableCalls(const Launch& launch) {
  std::vector<const Call*> calls;
  for (const Call& call : launch.candidates) {
    const auto* kernel = std::get_if<KernelCall>(&call);
    if (kernel == nullptr || IsPlainCpp(*kernel)) calls.push_back(&call);
  }
  return calls;
}

// The library stays loaded for good.
void* CompileLibrary(const std::string& source) {
  const ScratchFolder folder;
  WriteFile(folder / "kernels.cc", source);
  const std::string command = absl::Substitute(
      "'$0' -std=c++20 -O0 -w -ffp-contract=off -fno-exceptions -fvisibility=hidden -shared -fPIC "
      "-pipe -I'$1/kernels' -I'$1/tests/harness' '$2/kernels.cc' -o '$2/kernels.so'",
      OPFUSE_HOST_COMPILER, OPFUSE_SOURCE_DIR, folder.path());
  // NOLINTNEXTLINE(bugprone-command-processor): the build gives the command.
  if (std::system(command.c_str()) != 0) throw InternalError("this failed: ", command);
  void* library = dlopen((folder / "kernels.so").c_str(), RTLD_NOW);
  if (library == nullptr) throw InternalError(dlerror());
  return library;
}

Tensor ReadMatrices(const CublasLtCall& call, const MatrixLayout& layout, int64_t rows,
                    int64_t columns, GuardedBytes& memory) {
  Tensor dense(call.operand_type, {call.batch, rows, columns});
  const int64_t width = ByteWidth(call.operand_type);
  const int64_t row_stride = layout.transposed ? 1 : layout.pitch;
  const int64_t column_stride = layout.transposed ? layout.pitch : 1;
  if (layout.pitch < (layout.transposed ? rows : columns)) throw InternalError("a short pitch");
  for (int64_t i = 0, count = dense.elements(); i < count; ++i) {
    const int64_t at = layout.offset + i / (rows * columns) * layout.batch_stride +
                       i / columns % rows * row_stride + i % columns * column_stride;
    if (at < 0 || (at + 1) * width > memory.size()) throw InternalError("a read out of bounds");
    std::memcpy(dense.mutable_data() + i * width, memory.data() + at * width, width);
  }
  return dense;
}

void RunCublasLt(const CublasLtCall& call, const std::vector<GuardedBytes*>& arguments) {
  const Ints sizes = {call.batch, call.m, call.n};
  std::vector<Tensor> operands = {
      ReadMatrices(call, call.a, call.m, call.k, *arguments[call.a.argument]),
      ReadMatrices(call, call.b, call.k, call.n, *arguments[call.b.argument])};
  if (call.addend != CublasLtCall::Addend::kNone) {
    const Ints own = call.addend == CublasLtCall::Addend::kBias ? Ints{call.n} : sizes;
    GuardedBytes& addend = *arguments[call.addend_argument];
    ASSERT_EQ(addend.size(), ByteSize(call.result_type, own));
    operands.push_back(Tensor::CopyOf(call.result_type, own, addend.data()));
  }
  const Type wide{Widened(call.result_type), ToShape(sizes)};
  Tensor result = EvaluatePrimitive(Op::kMatMul, attr::MatMul{.alpha = call.alpha}, operands, wide);
  if (call.activation != CublasLtCall::Activation::kNone) {
    const Op op = call.activation == CublasLtCall::Activation::kRelu ? Op::kRelu : Op::kGeluTanh;
    result = EvaluatePrimitive(op, {}, {result}, wide);
  }
  result = result.As(call.result_type);
  ASSERT_EQ(arguments.back()->size(), result.bytes());
  std::copy_n(result.data(), result.bytes(), arguments.back()->data());
}

void RunConv(const ConvCall& call, const std::vector<GuardedBytes*>& arguments) {
  const ConvShape& shape = call.shape;
  ASSERT_TRUE(shape.is_symmetric());
  const auto sizes = [](Ints leading, const Ints& spatial) {
    leading.insert(leading.end(), spatial.begin(), spatial.end());
    return leading;
  };
  Ints from = sizes({shape.batch, shape.wide_channels}, shape.wide);
  Ints to = sizes({shape.batch, shape.narrow_channels}, shape.narrow);
  if (shape.transposed) std::swap(from, to);
  const Ints weights =
      sizes({shape.narrow_channels, shape.wide_channels / shape.groups}, shape.kernel);
  const Tensor result = EvaluatePrimitive(
      shape.transposed ? Op::kConvTranspose : Op::kConv,
      attr::Conv{ToShape(shape.pads), shape.strides, shape.dilations},
      {Tensor::CopyOf(call.dtype, from, arguments[call.image_argument]->data()),
       Tensor::CopyOf(call.dtype, weights, arguments[call.weights_argument]->data())},
      {call.dtype, ToShape(to)});
  ASSERT_EQ(arguments.back()->size(), result.bytes());
  std::copy_n(result.data(), result.bytes(), arguments.back()->data());
}

}  // namespace

void HostMachine::Load(const std::vector<const Launch*>& launches) {
  std::string source =
      "#include \"cuda_shim.cuh\"\n#include \"fiber_shim.cuh\"\n#include "
      "\"indexing_shim.cuh\"\n#include "
      "\"scalar/philox.cuh\"\n#include \"scalar/packed.cuh\"\n";
  std::vector<std::string> added;
  for (const KernelCall* call : KernelsOf(launches)) {
    if (!IsPlainCpp(*call) || !entries_.emplace(call->source, nullptr).second) continue;
    absl::SubstituteAndAppend(&source, R"(namespace space$0 {
#define $1 kernel$0
#define $3 finisher$0
$2
extern "C" [[gnu::visibility("default")]] void entry$0(HostLaunch* grid, bool finishes) {
  finishes ? RunGrid(grid, [] { CallKernel($4); }) : $5(grid, [] { CallKernel($1); });
}
#undef $1
#undef $3
}
)",
                              added.size(), call->name, call->source, call->finisher_name(),
                              call->finisher_blocks > 0 ? call->finisher_name() : call->name,
                              NeedsFibers(*call) ? "RunGridOnFibers" : "RunGrid");
    added.push_back(call->source);
  }
  if (added.empty()) return;
  void* library = CompileLibrary(source);
  for (size_t i = 0; i < added.size(); ++i) {
    entries_[added[i]] = reinterpret_cast<void (*)(HostLaunch*, bool)>(
        dlsym(library, absl::StrCat("entry", i).c_str()));
  }
}

int HostMachine::CountCandidates(const Launch& launch) {
  return static_cast<int>(RunnableCalls(launch).size());
}

bool HostMachine::Run(const Launch& launch, int candidate,
                      const std::vector<GuardedBytes*>& arguments) {
  const Call& call = *RunnableCalls(launch)[candidate];
  if (const auto* kernel = std::get_if<KernelCall>(&call)) {
    return RunKernel(*kernel, static_cast<int>(launch.inputs.size()), arguments,
                     RunsBackward(launch, candidate));
  }
  if (const auto* conv = std::get_if<ConvCall>(&call)) {
    RunConv(*conv, arguments);
  } else {
    RunCublasLt(std::get<CublasLtCall>(call), arguments);
  }
  return true;
}

bool HostMachine::RunKernel(const KernelCall& call, int inputs,
                            const std::vector<GuardedBytes*>& arguments, bool is_backward) {
  for (const Guard& guard : call.guards) {
    if (guard.kind == Guard::Kind::kExtentAtMost && call.extent > guard.value) {
      throw InternalError(call.name, " needs ", ToString(guard));
    }
  }
  EXPECT_LE(call.threads, 1024);
  GuardedBytes scratch(call.scratch_bytes);
  std::vector<HostRange> buffers(arguments.size());
  buffers.push_back({scratch.data(), scratch.data() + scratch.size()});
  std::vector<void*> parameters;
  for (size_t i = 0; i < arguments.size(); ++i) {
    buffers[i] = {arguments[i]->data(), arguments[i]->data() + arguments[i]->size()};
    parameters.push_back(static_cast<void*>(&buffers[i].first));
  }
  int64_t extent = call.extent;
  int64_t fault = 0;
  int64_t* fault_address = &fault;
  Ahead ahead;
  parameters.push_back(&extent);
  parameters.push_back(&ahead);
  parameters.push_back(&is_backward);
  Ints sizes = call.sizes;
  if (!sizes.empty()) parameters.push_back(sizes.data());
  if (call.scratch_bytes > 0) parameters.push_back(static_cast<void*>(&buffers.back().first));
  parameters.push_back(static_cast<void*>(&fault_address));
  HostLaunch launch{.parameters = parameters.data(),
                    .buffers = buffers.data(),
                    .inputs = inputs,
                    .outputs = static_cast<int>(arguments.size()) - inputs,
                    .blocks = static_cast<unsigned>(call.blocks),
                    .threads = static_cast<unsigned>(call.threads),
                    .cluster = static_cast<unsigned>(call.cluster)};
  // The stand-ins for the main loops run the threads themselves, and a product's the blocks too.
  const bool attends = call.name.starts_with("attention_");
  const bool has_phases = call.name.starts_with("indexing_");
  if (attends || has_phases || (call.name.starts_with("tile_") && !NeedsFibers(call)))
    launch.threads = 1;
  if (attends || absl::StrContains(call.source, "Gemm<Tile>")) launch.blocks = launch.cluster = 1;
  entries_.at(call.source)(&launch, false);
  launch.blocks = static_cast<unsigned>(call.finisher_blocks);
  launch.threads = has_phases ? 1 : KernelCall::kFinisherThreads;
  entries_.at(call.source)(&launch, true);
  EXPECT_STREQ(launch.violation, nullptr) << call.name << ", " << call.variant;
  return fault == 0;
}

}  // namespace opf
