// Holds the inputs of a comparison and their results unfused and in fp64, and judges others by
// those.
#pragma once

#include <optional>
#include <vector>

#include "engine/program.h"
#include "engine/tuning/judge.h"

namespace opf {

using Sample = std::vector<NamedTensor>;

// The narrowest float type that a graph computes in.
DType NarrowestFloat(const Graph& graph);

// Of a model whose narrowest float type this is, as in "tf32".
std::string PrecisionName(DType narrowest, Precision precision);

// Takes the outputs for each sample. Gives each output as a vector: from the first sample, or from
// all of them if it is small.
std::vector<Tensor> Pooled(const std::vector<std::vector<Tensor>>& results);

// The backend's GPU is current for as long as it lives.
class Referee {
 public:
  // Inputs that are not given are random.
  Referee(const SourceModel& model, Options options, const std::vector<TensorView>& given);

  const SourceModel& model() const { return model_; }
  const Options& options() const { return options_; }
  const Backend& backend() const { return backend_; }
  const std::vector<Sample>& samples() const { return samples_; }
  DType narrowest() const { return narrowest_; }
  const std::vector<Type>& output_types() const { return output_types_; }

  std::vector<TensorView> Matched(const Sample& sample) const;
  Graph Import(FloatTypes floats = FloatTypes::kAsWritten) const;
  // The baseline's. Of the switches, they keep only those that choose a precision.
  Options UnfusedOptions() const;
  Program Build(const Options& options) const;
  std::vector<Tensor> RunPooled(Program& program) const { return RunPooled(program, samples_); }

  // The error that rounding alone explains.
  double ToleranceOf(size_t output) const;
  void SetUnfused(std::vector<Tensor> pooled) { unfused_ = std::move(pooled); }
  const std::vector<Tensor>& unfused() const { return unfused_; }
  // It needs the unfused results.
  Judgement JudgeOutput(size_t output, const Tensor& pooled, double tolerance);

 private:
  // Then the programs hold for the first sample alone.
  bool DependsOnData() const;
  void AddSeeds(const std::vector<TensorView>& given);
  std::vector<Tensor> RunPooled(Program& program, const std::vector<Sample>& samples) const;
  std::vector<Sensitivity> Probe(double noise);

  const SourceModel& model_;
  Options options_;
  Backend backend_;
  std::unique_ptr<DeviceScope> scope_;
  std::vector<Sample> samples_;
  DType narrowest_;
  std::vector<Type> output_types_;
  std::optional<Program> in_fp64_;
  std::vector<Tensor> reference_, unfused_;
  std::vector<Sensitivity> sensitivities_;
};

}  // namespace opf
