# Twelve GCN runs on Cora, packed onto the GPUs by memory; ends with a table of their accuracies.
# It runs in the CPU image, and ran on an H100. It has never run in NVIDIA's image.
code: ..  # jobs/gcn.py is a link into docker/cpu
command: python jobs/gcn.py --lr ${{ lr }} --hidden_channels ${{ hidden }} --seed ${{ seed }}
gpus: {memory: 2GiB}
cpu_fallback: pyg-launch-cpu
sweep:
  lr: [0.01, 0.005]
  hidden: [16, 64]
  seed: [0, 1, 2]
