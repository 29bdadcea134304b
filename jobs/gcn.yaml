# A two-layer GCN on Cora. Arguments: `launch jobs/gcn.yaml -- --lr 0.005 --epochs 100`.
# It runs in the CPU image, and ran PyG 2.4.0's own gcn.py on an H100.
# It has never run in NVIDIA's image.
image: nvcr.io/nvidia/pyg:23.11-py3
command: python gcn.py
workdir: /workspace/examples
gpus: {memory: 2GiB}
cpu_fallback: pyg-launch-cpu
# The CPU image's gcn.py fills the cache safely by itself, and also runs without Cora.
prepare: test -n "$PYG_LAUNCH_CPU_IMAGE" || python /workspace/project/prepare_cora.py
