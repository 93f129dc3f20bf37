"""Optimizes a model, checks it, and runs it. Usage: run_model.py MODEL.onnx"""

import sys

import numpy as np

import opfuse

FREE_SIZE = 8  # For a size that the model leaves free, such as the batch.

model = opfuse.Model(sys.argv[1])

report = opfuse.optimize(model, "optimized.onnx")
print(f"{report['before']['nodes']} nodes became {report['after']['nodes']}")

inputs = {}
for name, dtype, shape in model.inputs:
    inputs[name] = np.ones([FREE_SIZE if size is None else size for size in shape or ()], dtype)

print("fused against unfused:", opfuse.compare(model, inputs)["verdict"])
for name, output in opfuse.compile(model, inputs).run(inputs).items():
    print(name, output.shape, output.mean())
