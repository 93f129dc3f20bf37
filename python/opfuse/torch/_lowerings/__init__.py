"""ATen operators as ONNX nodes. One that is not here goes through PyTorch's decomposition.

A lowering follows ATen where ONNX differs, and refuses with `require` what it cannot match. Its
results are converted to the traced types afterwards.
"""

from opfuse.torch._lowerings import elementwise, indexing, layers, movement, reductions

__all__ = ["elementwise", "indexing", "layers", "movement", "reductions"]
