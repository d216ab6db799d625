# Baton and Ray for GPU nodes and their CPU head. See docs/how-to/launch.md.
#   docker build -t baton .                        # NVIDIA drivers for CUDA 13
#   docker build -t baton --build-arg CUDA=12 .
# torch's wheels bring CUDA and NCCL, so the base needs neither.
FROM python:3.11-slim-bookworm

# Triton compiles its launchers with gcc, NCCL does RDMA through libibverbs, and `ray up` uses ssh and rsync.
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install --yes --no-install-recommends \
        gcc libc6-dev libibverbs1 ibverbs-providers openssh-client rsync \
    && rm -rf /var/lib/apt/lists/*

ARG CUDA=13
RUN --mount=type=bind,target=/src,rw \
    if [ "$CUDA" = 12 ]; then pins=constraints-cuda12.txt; else pins=constraints.txt; fi \
    && pip install --no-cache-dir --constraint "/src/$pins" "/src[cuda$CUDA,otel]"

# Some Kubernetes services, such as GKE, mount the driver here and tell no one.
ENV PATH=$PATH:/usr/local/nvidia/bin \
    LD_LIBRARY_PATH=/usr/local/nvidia/lib64 \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility \
    RAY_USAGE_STATS_ENABLED=0 \
    HF_HUB_DISABLE_TELEMETRY=1

# Ray would kill a stopped job after 3 s, in the middle of its drain.
ENV RAY_JOB_STOP_WAIT_TIME_S=40

# It stays root, since IPC_LOCK, which RDMA needs, has no effect for another user.
# There is no ENTRYPOINT, since `ray up` gives the container a command of its own.
# A published port cannot reach the container's loopback. Baton refuses to start unless it is given BATON_API_KEY.
EXPOSE 8000 50051
CMD ["baton", "serve", "--host", "0.0.0.0"]
