// One oracle for every kernel. A case only gives a graph. The oracle compiles it, runs every
// candidate of every launch into poisoned buffers between guard zones, and compares the outputs,
// element by element, with the CPU evaluator's for the graph as it was written.
#pragma once

#include <string>
#include <vector>

#include "engine/pipelines.h"

namespace opf {

enum class Data {
  kRandom,   // Normal floats, and integers in [-9, 9].
  kWhole,    // Integers in [-9, 9] in every type, so that sums are exact in any order.
  kShifted,  // Normal floats. Some rows have a large mean, and some hardly differ from it.
  kSpecial,  // The first two inputs hold every pair of edge values.
  kEvery,    // Every 16-bit pattern, which in fp32 is the upper half.
};

// Enough elements for every pair of edge values, and for both a whole block and a tail.
inline constexpr int64_t kSpecialElements = 1301;

struct Case {
  std::string graph;
  Data data = Data::kRandom;
  PassOptions options = {.matmul_backend = MatMulBackend::kLibrary};
  double condition = 1;  // How much the function itself magnifies rounding.
  bool index_out_of_range = false;
};

// Host memory for one buffer of a plan.
class GuardedBytes {
 public:
  static constexpr int64_t kGuard = 4096;

  // The contents start as NaN.
  explicit GuardedBytes(int64_t size);

  std::byte* data() { return with_guards_.data() + kGuard; }
  int64_t size() const { return std::ssize(with_guards_) - 2 * kGuard; }
  std::span<std::byte> with_guards() { return with_guards_; }
  bool guards_are_intact() const;

 private:
  std::vector<std::byte> with_guards_;
};

// Something that runs launches.
class Machine {
 public:
  virtual ~Machine() = default;

  virtual DeviceDescription description() const = 0;
  // Compiles the kernels of many launches at once. It comes before the calls below.
  virtual void Load(const std::vector<const Launch*>& launches) = 0;
  // Zero if this machine cannot run the launch.
  virtual int CountCandidates(const Launch& launch) = 0;
  // `arguments` are the inputs, then the outputs. Returns whether every index was in range.
  virtual bool Run(const Launch& launch, int candidate,
                   const std::vector<GuardedBytes*>& arguments) = 0;
};

// Either direction must give the same result, so half of the runs take each.
inline bool RunsBackward(const Launch& launch, int candidate) {
  return (launch.inputs.size() + candidate) % 2 == 0;
}

Plan PlanFor(const Case& test, const DeviceDescription& device);
// The preparation, then the launches of a run.
std::vector<const Launch*> AllLaunches(const Plan& plan);
std::vector<const KernelCall*> KernelsOf(const std::vector<const Launch*>& launches);

std::vector<Tensor> InputsFor(const Case& test);
std::vector<Tensor> ExpectedOutputs(const Case& test, const std::vector<Tensor>& inputs);
void ExpectOutputs(const Case& test, const std::vector<Tensor>& actual,
                   const std::vector<Tensor>& expected);

// Runs the first candidate of each launch. Returns the outputs, and then the `also` buffers.
std::vector<Tensor> RunPlan(const Plan& plan, const std::vector<Tensor>& inputs, Machine& machine,
                            const std::vector<int>& also);

void CheckCases(const std::vector<Case>& cases, Machine& machine);

}  // namespace opf
