# Tunes a GCN and a GAT on Cora and CiteSeer, from the lines that the script prints, and repeats the winners.
#   launch jobs/tune.yaml
#   launch rerun tune --best-per model.name,dataset --set 'sweep.seed={from: 0, to: 9}'
#   launch results tune --mean-over seed --pivot dataset --columns model.name,test_acc --percent --digits 1
# It runs in the CPU image; it has never run on a real GPU or in NVIDIA's image.
code: ..  # jobs/gcn.py is a link into docker/cpu
command: >
  python jobs/cora.py --dataset ${{ dataset }} --model ${{ model.name }} --hidden ${{ model.hidden }} --lr ${{ lr }}
  --dropout ${{ model.dropout }} --epochs ${{ model.epochs }} --patience ${{ model.patience }} --seed ${{ seed }}
gpus: {memory: 2GiB}
cpu_fallback: pyg-launch-cpu
sweep:
  model:
    - {name: gcn, hidden: 16, dropout: 0.5, epochs: 200, patience: 10}
    - {name: gat, hidden: 8, dropout: 0.6, epochs: 1000, patience: 100}
  dataset: [Cora, CiteSeer]
  lr: [0.005, 0.01, 0.02]
  seed: [0]
metrics:
  epoch: 'Epoch: {number}'
  val_loss: 'Val loss: {number}'
  val_acc: ', Val: {number}'
  test_acc: 'Test: {number}'
objective: {min: val_loss}
