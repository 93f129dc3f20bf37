// How near one output stays to a second model's, over any number of samples in bounded memory.
#pragma once

#include <map>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "engine/options.h"

namespace opf {

// Of two tensors. Elements that are not finite count only in `wrong_kind`.
struct Distance {
  double relative = 0;  // ||got - wanted|| / ||wanted||
  double cosine = 1;
  double largest = 0;      // Of one element.
  double scale = 0;        // The largest magnitude that is wanted.
  int64_t wrong_kind = 0;  // Elements that differ in being NaN or infinite.
};
Distance DistanceOf(std::span<const double> got, std::span<const double> wanted);

struct Fidelity {
  bool is_float = true;
  double least_cosine = 1, mean_cosine = 1;  // Of the samples.
  // The share of each row's largest elements that are the second model's too. A row runs along the
  // last axis that is longer than 1, other than a batch. For integers, `top_1` is the share that
  // are equal.
  std::optional<double> top_1, top_k;
  // As Thresholds names them. The relative one is the worst sample's. The percentiles are of all
  // elements' absolute errors, and right to 1%.
  std::map<std::string, double> errors;
  int64_t wrong_kind = 0;
};

class FidelityMeter {
 public:
  explicit FidelityMeter(int64_t k) : k_(k) {}

  Distance Add(const Tensor& got, const Tensor& wanted);
  Fidelity Result() const;

 private:
  struct Share {
    int64_t hits = 0, trials = 0;
    std::optional<double> value() const;
  };

  static void AddRows(std::span<const double> got, std::span<const double> wanted, int64_t width,
                      int64_t k, Share& share);
  double Percentile(double percent) const;

  int64_t k_;
  bool is_float_ = true;
  int64_t samples_ = 0;
  double cosines_ = 0;
  Distance worst_;
  Share top_1_, top_k_;
  std::vector<int64_t> histogram_;  // Of absolute errors, by their leading bits as floats.
};

// One phrase for each threshold that it misses.
std::vector<std::string> Shortfalls(const Fidelity& fidelity, const Thresholds& thresholds);

}  // namespace opf
