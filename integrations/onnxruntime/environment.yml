# ONNX Runtime's headers. The provider calls the copy that loads it, so nothing here is linked.
name: opfuse-onnxruntime
channels:
  - conda-forge
dependencies:
  - onnxruntime-cpp=1.24.2=*_cpu
