// The families of lowerings, and the formulas that several of them share.
#pragma once

#include "ir/onnx/lowering.h"

namespace opf {

void AddActivations(LoweringTable& table);
void AddArithmetic(LoweringTable& table);
void AddConstants(LoweringTable& table);
void AddIndexing(LoweringTable& table);
void AddMovement(LoweringTable& table);
void AddNormalizations(LoweringTable& table);
void AddPools(LoweringTable& table);
void AddProducts(LoweringTable& table);
void AddReductions(LoweringTable& table);

Expr Gelu(Expr x);
Expr Clamp(Expr x, double low, double high);

// These keep the reduced axes, with size 1.
Expr Mean(Expr x, const Ints& axes);
Expr Softmax(Expr x, const Ints& axes);
Expr Standardize(Expr x, const Ints& axes, double epsilon);

Expr Unsqueeze(Expr x, const Ints& axes);
Expr Squeeze(Expr x, const Ints& axes);
// A vector, shaped to broadcast along `axis` of a tensor of `rank` axes.
Expr AlongAxis(Expr vector, int64_t axis, int rank);
// 0, 1, 2, ... along `axis` of `like`, shaped to broadcast with it.
Expr Positions(Expr like, int64_t axis);

// NumPy's matmul, which also takes vectors.
Expr MatrixProduct(Expr a, Expr b);

}  // namespace opf
