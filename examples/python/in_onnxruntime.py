"""Runs a model in ONNX Runtime, on opfuse's provider.

Usage: in_onnxruntime.py MODEL.onnx [DEVICE]
"""

import sys

import numpy as np
import onnxruntime

import opfuse.onnxruntime

FREE_SIZE = 8  # For a size that the model leaves free, such as the batch.

path, device = sys.argv[1], sys.argv[2] if len(sys.argv) > 2 else "auto"
session = onnxruntime.InferenceSession(path, opfuse.onnxruntime.session_options(device=device))

inputs = {}
for name, dtype, shape in opfuse.Model(path).inputs:
    inputs[name] = np.ones([FREE_SIZE if size is None else size for size in shape or ()], dtype)
print(session.get_providers()[0], session.run(None, inputs)[0].mean())
