# What ray_serve.py needs besides opfuse. `./dev test` creates this environment.
name: opfuse-ray
channels:
  - conda-forge
dependencies:
  - python=3.12
  - pip
  - pip:
      - ml_dtypes
      - numpy
      - ray[serve]==2.61.0
