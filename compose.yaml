#   docker compose run --rm smoke                     train a GCN on a GPU
#   docker compose up notebook                        JupyterLab; its address is in the output
#   docker compose run --rm launcher jobs/gcn.yaml    `launch`, with nothing installed on the host
#
# Without a GPU, use smoke-cpu, notebook-cpu and launcher-cpu. Only the launcher queues for its GPUs:
# smoke and notebook take the card that $GPU names, whoever else is on it.
name: pyg-launch

x-pyg: &pyg
  init: true
  ipc: host
  network_mode: host
  volumes: [data:/workspace/data]

x-ngc: &ngc
  <<: *pyg
  image: nvcr.io/nvidia/pyg:23.11-py3
  ulimits: {memlock: -1, stack: 67108864}
  deploy:
    resources:
      reservations:
        devices: [{driver: nvidia, device_ids: ["${GPU:-0}"], capabilities: [gpu]}]

x-cpu: &cpu
  <<: *pyg
  profiles: [cpu]
  image: pyg-launch-cpu
  build: docker/cpu

x-jupyter: &jupyter
  command: jupyter lab --ip=127.0.0.1 --port=${NOTEBOOK_PORT:-8888} --no-browser --allow-root

x-launcher: &launcher
  image: pyg-launch
  build: {context: ., dockerfile: docker/launcher/Dockerfile}
  network_mode: host
  # NVML names processes by the host's PIDs, and the history is kept by host name.
  pid: host
  uts: host
  volumes:
    - ${DOCKER_SOCKET:-/var/run/docker.sock}:/var/run/docker.sock
    - ${PROJECT_DIR:-.}:/project
    - state:/launch/state
    - data:/launch/data
    - /etc/pyg-launch:/etc/pyg-launch:ro
    # These tell how to ask for a GPU, and which card each CDI name gives.
    - /etc/nvidia-container-runtime:/etc/nvidia-container-runtime:ro
    - /etc/cdi:/etc/cdi:ro
    - /var/run/cdi:/var/run/cdi:ro
    # For the queue in /var/tmp/pyg-launch. If that is missing, Docker would make it closed to other users.
    - /var/tmp:/var/tmp

services:
  smoke:
    <<: *ngc
    working_dir: /workspace/examples
    # With a driver that does not suit the image, gcn.py would train on the CPU without a word.
    command: [bash, -c, "python -c 'import torch; torch.cuda.init()' && exec python gcn.py"]

  notebook:
    <<: [*ngc, *jupyter]

  launcher:
    <<: *launcher
    deploy:
      resources:
        reservations:
          # `utility` brings NVML and no CUDA.
          devices: [{driver: nvidia, count: all, capabilities: [gpu, utility]}]

  smoke-cpu:
    <<: *cpu
    working_dir: /workspace/examples
    command: [python, gcn.py]

  notebook-cpu:
    <<: [*cpu, *jupyter]

  launcher-cpu:
    <<: *launcher
    profiles: [cpu]

volumes:
  data:
  state:
