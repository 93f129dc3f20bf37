"""Optimizes a model with fixed sizes, checks it, and runs it. Usage: run_model.py MODEL.onnx"""

import sys

import numpy as np

import opfuse

model = opfuse.Model(sys.argv[1])

report = opfuse.optimize(model, "optimized.onnx")
print(f"{report['before']['nodes']} nodes became {report['after']['nodes']}")
print("fused against unfused:", opfuse.compare(model)["verdict"])

inputs = {}
for name, dtype, shape in model.inputs:
    inputs[name] = np.ones([size or 1 for size in shape or ()], dtype)
for name, output in opfuse.compile(model).run(inputs).items():
    print(name, output.shape, output.mean())
