# The lossd server and lossd-load, for a GPU or a CPU. docs/deployment.md says how to run it.

FROM nvidia/cuda:13.0.2-devel-ubuntu22.04 AS cuda

FROM debian:12-slim AS build
COPY scripts/install-system-packages /src/scripts/
RUN /src/scripts/install-system-packages --build-only
COPY --from=cuda /usr/local/cuda-13.0 /usr/local/cuda
ENV PATH=/usr/local/cuda/bin:$PATH
COPY . /src
RUN python3 -m venv /venv \
 && /src/scripts/bundle /venv/bin/python /lossd.tar.xz \
 && mkdir /opt/lossd \
 && tar -C /opt/lossd --no-overwrite-dir -xf /lossd.tar.xz \
 && /venv/bin/pip install --no-deps --target /nccl nvidia-nccl-cu13==2.28.9 \
 && cp --dereference /usr/local/cuda/lib64/libcublasLt.so.13 /nccl/nvidia/nccl/lib/libnccl.so.2 \
      /opt/lossd/lib/ \
 && rm /opt/lossd/lib/libibverbs.so.1

FROM debian:12-slim
# What scripts/bundle leaves to the host; and for NCCL over RDMA, libibverbs with providers of its
# own version.
RUN apt-get update \
 && apt-get install --yes --no-install-recommends ca-certificates libgomp1 libssl3 libstdc++6 zlib1g \
      ibverbs-providers libibverbs1 \
 && rm -rf /var/lib/apt/lists/* \
 && useradd --uid 10001 --user-group --no-create-home --shell /usr/sbin/nologin lossd
COPY --from=build /opt/lossd /opt/lossd
# Some clusters mount the driver under /usr/local/nvidia.
ENV PATH=/opt/lossd/lossd:$PATH \
    LD_LIBRARY_PATH=/opt/lossd/lib:/usr/local/nvidia/lib64 \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility \
    CUDA_CACHE_PATH=/tmp/cuda
USER 10001:10001
EXPOSE 50051 9464
ENTRYPOINT ["lossd"]
# The server refuses this address until it is also given credentials, or --insecure.
CMD ["serve", "--listen", "0.0.0.0:50051", "--metrics-listen", "0.0.0.0:9464"]
