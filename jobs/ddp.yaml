# A GCN with DistributedDataParallel, one process per GPU.
#   four processes on a host without GPUs:  launch jobs/ddp.yaml --set torchrun=4
#   two Slurm nodes:                        launch jobs/ddp.yaml --on slurm --set nodes=2
# It runs in the CPU image with gloo, and ran with NCCL on one H100.
# It has never run on two real cards or in NVIDIA's image.
code: ..  # jobs/gcn.py is a link into docker/cpu
command: python jobs/ddp.py
torchrun: true
gpus: {count: 2, memory: 2GiB}
cpu_fallback: pyg-launch-cpu
