# PyG's DataParallel on two GPUs, in one process. A retry, or `launch rerun --resume`, goes on
# from the last checkpoint. For speed, prefer ddp.yaml.
# It ran on one H100; it has never run on two cards or in NVIDIA's image.
command: python data_parallel.py
gpus:
  count: 2
  memory: 2GiB
  order: fastest  # results are gathered on cuda:0
retries: 1
