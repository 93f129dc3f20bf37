# What builds the wheel in a checkout.
name: opfuse-wheel
channels:
  - conda-forge
dependencies:
  - python=3.12
  - pip
  - pkg-config # For the tests of an installation.
  - pip:
      - auditwheel==6.8.2
      - nanobind==2.15.0
      - patchelf
      - scikit-build-core==1.2.1
