# Triton Inference Server with opfuse's backend. The host needs an NVIDIA driver for CUDA 13.
#
#   docker build -t opfuse .
#   docker run --gpus all -p 127.0.0.1:8000-8002:8000-8002 -v "$PWD/repository:/models:ro" opfuse
#
# It also has the command: docker run --gpus all --entrypoint opfuse opfuse devices

FROM condaforge/miniforge3 AS build
WORKDIR /source
COPY . .
RUN ./dev wheel

FROM python:3.12-slim-bookworm
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility PIP_NO_CACHE_DIR=1 PIP_ROOT_USER_ACTION=ignore
# Only the server of nvidia-pytriton is used, and that needs none of the package's dependencies.
RUN --mount=from=build,source=/source/build/wheel,target=/wheel \
    pip install "$(echo /wheel/*.whl)[cuda,cudnn]" && \
    pip install --no-deps nvidia-pytriton==0.7.0 && \
    packages="$(python -c 'import site; print(site.getsitepackages()[0])')" && \
    mkdir /opt/tritonserver && \
    ln -s "$packages/pytriton/tritonserver/bin" "$packages/opfuse/backends" /opt/tritonserver && \
    useradd --create-home opfuse
USER opfuse
# HTTP, gRPC and metrics.
EXPOSE 8000 8001 8002
ENTRYPOINT ["/opt/tritonserver/bin/tritonserver"]
CMD ["--model-repository=/models"]
