# Both images, from the repository's root:
#   docker build -f docker/Dockerfile -t aquaserve:cuda .
#   docker build -f docker/Dockerfile -t aquaserve:cpu --build-arg DEVICE=cpu .
# torch's wheels bring CUDA's libraries and the container runtime brings the driver, so neither needs a CUDA base.
# Debian's packages are not pinned (DL3008), since its archive drops a version once there is a newer one.
# hadolint global ignore=DL3008

ARG BASE=python:3.11.15-slim-bookworm

FROM ${BASE} AS build
RUN apt-get update \
    && apt-get install --yes --no-install-recommends g++ \
    && rm -rf /var/lib/apt/lists/*
RUN python -m venv /opt/aquaserve
# pip reads the constraints for a build's own environment from one variable or the other, by its version.
ENV PATH=/opt/aquaserve/bin:$PATH \
    PIP_CONSTRAINT=/src/constraints.txt \
    PIP_BUILD_CONSTRAINT=/src/constraints.txt \
    PIP_NO_CACHE_DIR=1
WORKDIR /src

# torch is most of the download, so it has a layer that a change to the source leaves alone.
ARG DEVICE=cuda
# The address of an index with torch's CPU build. Without one, the CPU image has the CUDA build, which is much larger.
ARG TORCH_CPU_INDEX=
COPY constraints.txt .
# hadolint ignore=DL3013
RUN case "$DEVICE" in \
        cuda) pip install torch ;; \
        cpu) PIP_INDEX_URL="$TORCH_CPU_INDEX" pip install --no-deps torch ;; \
        *) echo "DEVICE must be cuda or cpu, not $DEVICE." >&2; exit 1 ;; \
    esac

# If the C++ fails to compile, pip installs the package without it. The import makes that fail the build.
COPY . .
# hadolint ignore=DL3013
RUN pip install '.[ray,otel]' \
    && python -I -c 'import aquaserve.kernels.cpu._native' \
    && if [ "$DEVICE" = cpu ]; then pip uninstall --yes triton; fi

FROM ${BASE}
# wget is for the health check and for KubeRay's probes. Triton compiles a launcher at run time, with gcc and the
# Python headers that the base has.
ARG DEVICE=cuda
RUN apt-get update \
    && apt-get install --yes --no-install-recommends wget \
    && if [ "$DEVICE" = cuda ]; then apt-get install --yes --no-install-recommends gcc libc6-dev; fi \
    && rm -rf /var/lib/apt/lists/*
RUN useradd --uid 10001 --user-group --home-dir /data --no-create-home aquaserve \
    && install --directory --owner aquaserve --group aquaserve /data
COPY --from=build /opt/aquaserve /opt/aquaserve

# Some clusters, such as GKE's, mount the driver in /usr/local/nvidia and don't tell the linker.
ENV PATH=/opt/aquaserve/bin:$PATH \
    LD_LIBRARY_PATH=/usr/local/nvidia/lib64 \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility \
    HOME=/data \
    HF_HOME=/data/huggingface \
    TRITON_CACHE_DIR=/data/triton \
    AQUASERVE_CACHE_DIR=/data \
    AQUASERVE_HOST=0.0.0.0
USER 10001:10001
WORKDIR /data
VOLUME /data
EXPOSE 8000

# The port opens after a first start's download, and any calibration that it waits for.
# The first success ends the start period.
HEALTHCHECK --start-period=2h --interval=10s --timeout=5s --retries=3 \
    CMD ["sh", "-c", "wget -q --no-proxy --tries 1 -O - http://127.0.0.1:${AQUASERVE_PORT:-8000}/health || exit 1"]
ENTRYPOINT ["aquaserve"]
CMD ["serve"]
