# What building opfuse needs. `./dev` creates this environment on first use.
name: opfuse
channels:
  - conda-forge
dependencies:
  - gxx_linux-64=14
  - sysroot_linux-64=2.28
  - cmake>=3.26
  - ninja
  - python=3.12
  - pip
  - libprotobuf=6.33
  - libprotobuf-static=6.33
  - libabseil
  - zlib
  - cli11
  - eigen
  - gtest
  - nlohmann_json
