# CUDA for a machine that has none of its own. `./dev` creates this environment if it must.
name: opfuse-cuda
channels:
  - conda-forge
dependencies:
  - cuda-version=13.0
  - cuda-cudart-dev
  - cuda-cudart-static
  - cuda-nvrtc-dev
  - cuda-nvtx-dev
  - libcublas-dev
  # It compiles nothing here: CMake asks it where the toolkit is.
  - cuda-nvcc-impl
