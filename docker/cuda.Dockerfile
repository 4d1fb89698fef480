# From the repository's root: docker build -f docker/cuda.Dockerfile -t rlcli:cuda .
# A devel image, since flash-attn is compiled here and vLLM compiles some kernels as it starts.
FROM nvidia/cuda:13.0.2-devel-ubuntu24.04

# Ubuntu drops a package's old versions, so a pin would soon fail.
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install -y --no-install-recommends git python3-dev python3-venv \
    && rm -rf /var/lib/apt/lists/* \
    && python3 -m venv /opt/venv
ENV PATH=/opt/venv/bin:$PATH

# flash-attn takes an hour or more to compile, so it comes before the source. Each job needs about 8 GB.
ARG MAX_JOBS=4
ARG FLASH_ATTN_CUDA_ARCHS="80;90"
COPY docker/cuda-constraints.txt /opt/constraints.txt
# hadolint ignore=DL3013
RUN pip install --no-cache-dir --constraint /opt/constraints.txt vllm ninja packaging setuptools wheel \
    && FLASH_ATTENTION_FORCE_BUILD=TRUE \
    pip install --no-cache-dir --constraint /opt/constraints.txt --no-build-isolation flash-attn \
    && vllm download-kernels

COPY . /opt/rlcli
RUN pip install --no-cache-dir --constraint /opt/constraints.txt "/opt/rlcli[vllm,flash-attn,qlora,ray,tensorboard,wandb]" \
    && install -d -o ubuntu -g ubuntu /project /home/ubuntu/.cache

# The base image's `ubuntu`.
USER 1000:1000
WORKDIR /project
ENTRYPOINT ["rlcli"]
CMD ["--help"]
