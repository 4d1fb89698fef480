# A vLLM server on GPU 1 and a trainer on GPU 0. docs/install.md has the command.
# No port is published: the server's routes can replace its model.

name: rlcli

x-common: &common
  image: rlcli:cuda
  init: true
  environment:
    RLCLI_VLLM_TOKEN: ${RLCLI_VLLM_TOKEN:?Set it to any random text}
    CUDA_VISIBLE_DEVICES: "0"  # Tells the server that its container's GPU is its own.
    HF_TOKEN:
    WANDB_API_KEY:
  volumes:
    - ${PROJECT:?Set it to the full path of the folder with config.yaml}:/project
    - cache:/home/ubuntu/.cache

services:
  vllm:
    <<: *common
    command: [vllm-serve, config.yaml, --host=0.0.0.0, --port=8000]
    ipc: shareable
    shm_size: 32gb  # Weights pass through it.
    healthcheck:
      test: [CMD, python, -c, "import httpx; httpx.get('http://localhost:8000/health').raise_for_status()"]
      interval: 10s
      start_period: 20m
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, device_ids: ["1"], capabilities: [gpu]}]

  trainer:
    <<: *common
    command: [train, config.yaml, --resume, --trl.use_vllm=true, --vllm.servers=vllm:8000]
    ipc: service:vllm
    stop_grace_period: 5m  # To save a checkpoint.
    depends_on:
      vllm: {condition: service_healthy}
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, device_ids: ["0"], capabilities: [gpu]}]

volumes:
  cache:
