// The families of rewrite rules.
#pragma once

#include <vector>

#include "passes/rewriter.h"

namespace opf {

Rule FoldConstantsRule();
using FoldingTest = bool (*)(const Node&, const PassOptions&);
Rule FoldConstantsRule(FoldingTest is_worth_it);
// Operations that cancel or change nothing.
std::vector<Rule> IdentityRules();
// Transposes, scales and biases that become part of a MatMul.
std::vector<Rule> ProductRules();
// Padding, scales and biases that become part of a convolution.
std::vector<Rule> ConvRules();
std::vector<Rule> ActivationRules();
Rule SumThroughProductRule();
Rule MonotoneAfterExtremeRule();
// Not for export: these leave primitives that ONNX cannot spell.
std::vector<Rule> LegalizingRules();
std::vector<Rule> ConvLegalizingRules();
Rule ConvAsTilesRule();
Rule PatchesAsProductRule();
// Three of the legalizing rules.
Rule NarrowProductRule();
Rule ProductAsTilesRule();
Rule ReduceInTilesRule();

}  // namespace opf
