# PyG's torch.compile example: a GCN on Cora, compiled without graph breaks.
# Written from examples/compile/gcn.py of PyG 2.4.0.
# It ran on an H200; it has never run in NVIDIA's image.
command: python compile/gcn.py
workdir: /workspace/examples
gpus: {memory: 3GiB}
prepare: python /workspace/project/prepare_cora.py
env:
  TORCHINDUCTOR_CACHE_DIR: /workspace/data/torchinductor  # later runs reuse the compiled kernels
