// The model that `compare` holds the first one against. It runs unfused and in its own types, so
// that it stands for what its file says. Its errors name it.
#pragma once

#include <memory>
#include <vector>

#include "diagnostics/compare/referee.h"
#include "engine/engine.h"

namespace opf {

// How two files of one network differ, which says how near their results can be.
enum class Relation { kSameTypes, kConverted, kQuantized };

bool IsQuantized(const SourceModel& model);

// A float may come in any width, as NumPy has no bf16.
void CheckExpectedType(const Tensor& tensor, const Type& type, const std::string& what);

class SecondModel {
 public:
  // Here and below, a sample holds inputs of `first`.
  SecondModel(const SourceModel& first, const Options& options, const Sample& example);

  const SourceModel& model() const { return *model_; }
  const Options& options() const { return options_; }
  Relation relation() const { return relation_; }
  // The error that rounding in the narrowest float type of either model explains.
  double tolerance() const { return tolerance_; }

  Sample InputsFor(const Sample& sample) const;
  // For each of the first model's outputs, which have these types.
  std::vector<Tensor> Run(const Sample& sample, const std::vector<Type>& types);

 private:
  Error Named(const Error& error) const;

  Path path_;
  std::shared_ptr<const SourceModel> model_;
  Options options_;
  std::vector<size_t> sources_;  // Which of its outputs stands for each of the first's.
  std::unique_ptr<Engine> engine_;
  Relation relation_ = Relation::kSameTypes;
  double tolerance_ = 0;
};

}  // namespace opf
