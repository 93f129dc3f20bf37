// The table of ONNX operators. A lowering writes one operator in primitives:
//   table.Add("Softsign", Form::kWidened, [](OnnxOp& op) {
//     return op.input() / (Apply(Op::kAbs, op.input()) + 1);
//   });
// It throws InvalidInput for a broken node. It throws Unsupported for one that it cannot express,
// or that needs a size still symbolic; `optimize` then keeps the node as it is.
#pragma once

#include <functional>
#include <map>
#include <string>
#include <vector>

#include "frontend/import/onnx_op.h"

namespace opf {

enum class Form {
  kPrimitive,  // Becomes primitives that `optimize` can write back.
  kComposite,  // Stays one node, under its ONNX name.
  kWidened,    // A composite that computes in fp32 when its operands are 16-bit floats.
};

// One expression for each output. Optional outputs at the end may be left out.
struct Results : std::vector<Expr> {
  using std::vector<Expr>::vector;
  Results(Expr only) : std::vector<Expr>{only} {}  // NOLINT(google-explicit-constructor)
  Results(std::vector<Expr> all)                   // NOLINT(google-explicit-constructor)
      : std::vector<Expr>(std::move(all)) {}
};

struct Lowering {
  Form form;
  std::function<Results(OnnxOp&)> lower;
};

class LoweringTable {
 public:
  static const LoweringTable& Get();

  // An operator outside the standard domain is named "domain.Operator".
  void Add(const std::string& name, Form form, std::function<Results(OnnxOp&)> lower);
  const Lowering* Find(const std::string& name) const;
  const std::map<std::string, Lowering>& all() const { return lowerings_; }

 private:
  std::map<std::string, Lowering> lowerings_;
};

}  // namespace opf
