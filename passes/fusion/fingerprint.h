// Repeated layers, and the plans for other shapes, hold equal regions, which are compiled once.
#pragma once

#include <functional>
#include <string>

#include "absl/container/node_hash_map.h"
#include "passes/fusion/region.h"

namespace opf {

// Equal for two regions only if they are the same but for names and the contents of their inputs.
std::string Fingerprint(const Region& region);

// What follows from a region under one set of options.
template <class Result>
class ByRegion {
 public:
  // The result is valid until the next call.
  const Result& Find(const Region& region, const std::function<Result()>& compute) {
    constexpr size_t kMostResults = 2048;
    std::string key = Fingerprint(region);
    if (const auto found = results_.find(key); found != results_.end()) return found->second;
    if (results_.size() >= kMostResults) results_.clear();
    return results_.emplace(std::move(key), compute()).first->second;
  }

 private:
  absl::node_hash_map<std::string, Result> results_;
};

}  // namespace opf
