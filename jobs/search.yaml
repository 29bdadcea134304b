# Searches for a GCN's best settings on Cora, and stops the trials that lag. It ends with the command that repeats the best.
# It runs in the CPU image; it has never run on a real GPU or in NVIDIA's image.
code: ..  # jobs/gcn.py is a link into docker/cpu
command: python jobs/cora.py --model gcn --epochs 200 --patience 200 ${{ args }}
gpus: {memory: 2GiB}
cpu_fallback: pyg-launch-cpu
sweep:
  hidden: {values: [16, 32, 64]}
  lr: {min: 1e-4, max: 1e-1, log: true}
  dropout: {min: 0, max: 0.9}
samples: 40
parallel: 4
metrics:
  epoch: 'Epoch: {number}'
  val_loss: 'Val loss: {number}'
  test_acc: 'Test: {number}'
objective: {min: val_loss}
search: tpe
prune: true
