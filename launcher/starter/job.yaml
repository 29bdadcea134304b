# yaml-language-server: $schema=job.schema.json
#
#   launch job.yaml                   run it
#   launch job.yaml -- --epochs 50    pass arguments to train.py
#
# This folder is /workspace/project in the container. Datasets belong in /workspace/data,
# which all runs share, and results in /workspace/output, which is this run's own.
name: starter
image: nvcr.io/nvidia/pyg:23.11-py3
command: python train.py
gpus: {memory: 2GiB}            # a share of one GPU; `gpus: 2` takes two whole ones
cpu_fallback: pyg-launch-cpu    # where the host has no NVIDIA GPU

# pip: [hydra-core]             # extra packages, built once into a cached layer
# secrets: [WANDB_API_KEY]      # taken from your environment
# mounts: [/data/ogb:/data:ro]
# timeout: 12h
# snapshot: true                # later edits do not change a job that waits
