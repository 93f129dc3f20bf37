"""Runs a model in ONNX Runtime, on opfuse's provider. Usage: in_onnxruntime.py MODEL.onnx"""

import sys

import numpy as np
import onnxruntime

import opfuse.onnxruntime

session = onnxruntime.InferenceSession(sys.argv[1], opfuse.onnxruntime.session_options())

inputs = {port.name: np.ones(port.shape, np.float32) for port in session.get_inputs()}
print(session.get_providers()[0], session.run(None, inputs)[0].mean())
