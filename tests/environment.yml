# What the Python tests and the linters need. It is apart from the build environment because
# PyTorch brings a Protobuf of its own.
name: opfuse-test
channels:
  - conda-forge
dependencies:
  - python=3.12
  - pip
  - pytorch-cpu=2.10
  - torchvision=0.25
  - clang-format=22
  - clang-tools=22
  - clang-22 # It has the built-in headers that clang-tidy needs.
  # For the page of --report. Firefox's package does not name the libraries that it loads.
  - firefox>=140
  - geckodriver
  - gtk3
  - alsa-lib
  - pip:
      - expecttest==0.3.0 # PyTorch's own samples import it.
      - mypy==1.19.1
      - onnx==1.21.0
      - onnxruntime==1.24.4
      - onnxscript==0.6.2
      - pytest==9.0.2
      - pytest-xdist==3.8.0
      - ruff==0.15.0
      - selenium==4.38.0
      - transformers==5.17.0
