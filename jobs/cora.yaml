# A GCN and a GAT on Cora, each at its paper's settings and over ten seeds. The papers report 81.5% and 83.0%.
#   launch jobs/cora.yaml
#   launch results cora --mean-over seed --columns model.name,test --percent --digits 1
# It runs in the CPU image; it has never run on a real GPU or in NVIDIA's image.
code: ..  # jobs/gcn.py is a link into docker/cpu
command: >
  python jobs/cora.py --model ${{ model.name }} --hidden ${{ model.hidden }} --lr ${{ model.lr }}
  --dropout ${{ model.dropout }} --epochs ${{ model.epochs }} --patience ${{ model.patience }} --seed ${{ seed }}
gpus: {memory: 2GiB}
cpu_fallback: pyg-launch-cpu
sweep:
  model:
    - {name: gcn, hidden: 16, lr: 0.01, dropout: 0.5, epochs: 200, patience: 10}
    - {name: gat, hidden: 8, lr: 0.005, dropout: 0.6, epochs: 1000, patience: 100}
  seed: {from: 0, to: 9}
metrics:
  val: 'Val: {number}'
  test: 'Test: {number}'
