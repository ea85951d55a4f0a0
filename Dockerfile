# docker build --target control -t setpoint:0.2.0 .          the operator and the gateway
# docker build --target engine -t setpoint-engine:0.2.0 .    the engine, for CPUs
# docker build --target cuda -t setpoint-engine-cuda:0.2.0 . the engine, for NVIDIA GPUs

FROM python:3.12 AS wheel
COPY . /source
RUN pip wheel --no-deps --wheel-dir /wheels /source

FROM python:3.12-slim AS base
# Copied, since buildah 1.28 can't mount a stage that came from its cache.
COPY --from=wheel /wheels /wheels
RUN pip install --no-cache-dir /wheels/*.whl
# Pods have a read-only root, and an emptyDir at /scratch.
RUN useradd --uid 65532 --create-home --home-dir /scratch setpoint
ENV HOME=/scratch TMPDIR=/scratch
ENTRYPOINT ["setpoint"]

FROM base AS engine
COPY constraints.txt scripts/install_torch.py /build/
RUN export PIP_NO_CACHE_DIR=1 \
    && python /build/install_torch.py /build/constraints.txt \
    && pip install "$(echo /wheels/*.whl)[engine]"
USER 65532

# torch's wheels bring CUDA's libraries, and the node's container runtime brings the driver.
FROM base AS cuda
# Triton compiles its launcher with a C compiler at run time.
RUN apt-get update && apt-get install --yes --no-install-recommends gcc libc6-dev && rm -rf /var/lib/apt/lists/*
COPY constraints.txt /build/
RUN pip install --no-cache-dir --constraint /build/constraints.txt "$(echo /wheels/*.whl)[engine]" triton
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility LD_LIBRARY_PATH=/usr/local/nvidia/lib64
USER 65532

FROM base AS control
USER 65532
