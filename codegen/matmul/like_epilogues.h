// A quantized layer is a matmul of bytes and then elementwise work with its own scales. Siblings
// can be one GEMM only if that work becomes one too.
#pragma once

#include <vector>

#include "ir/graph/builder.h"

namespace opf {

// The elementwise nodes that follow each of some matmuls of one shape, as far as they differ only
// in constants.
class LikeEpilogues {
 public:
  explicit LikeEpilogues(const std::vector<Node*>& matmuls);

  const std::vector<Value*>& results() const { return results_; }
  // Those, or the last bytes on the way to them, which take less memory.
  const std::vector<Value*>& ends() const { return steps_.back(); }
  Origins origins() const;
  // The ends of all of them at once, on the matmuls' results side by side.
  Expr Apply(Expr sums) const;

 private:
  std::vector<std::vector<Value*>> steps_;  // From the matmuls' results to the ends.
  std::vector<Value*> results_;
};

}  // namespace opf
