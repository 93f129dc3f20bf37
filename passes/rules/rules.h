// The families of rewrite rules.
#pragma once

#include <vector>

#include "passes/rewrite/rewriter.h"

namespace opf {

Rule FoldConstantsRule();
using FoldingTest = bool (*)(const Node&, const PassOptions&);
Rule FoldConstantsRule(FoldingTest is_worth_it);
// Operations that cancel or change nothing.
std::vector<Rule> IdentityRules();
// Transposes, scales and biases that become part of a MatMul.
std::vector<Rule> MatMulRules();
// Padding, scales and biases that become part of a layer in a file, or of a convolution in a plan.
Rule PadIntoLayerRule();
Rule PadIntoConvRule();
Rule AffineAfterLayerRule();
Rule AffineIntoConvRule();
std::vector<Rule> ActivationRules();
Rule BoundedSoftmaxRule();
Rule SumThroughLayerRule();
Rule SumThroughNormRule();
Rule MonotoneAfterExtremeRule();

}  // namespace opf
