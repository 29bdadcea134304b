"""The task of the row `search`: a GCN on Cora's public split, for 200 epochs. It runs in the CPU image.

With a setting as its arguments, it is an ordinary script that knows nothing of the launcher.
"""

import argparse

import torch
from cora import Net
from gcn import load_graph
from torch.nn.functional import cross_entropy

EPOCHS = 200


def cora():
    graph = load_graph()
    if graph.name != "Cora":
        raise SystemExit("This needs Cora.")
    graph.x = graph.x.to_sparse()
    return graph


def train(graph, hidden, lr, dropout, decay):
    """Yields the validation and the test accuracy after each epoch."""
    torch.manual_seed(0)
    model = Net(graph, argparse.Namespace(model="gcn", hidden=int(hidden), dropout=float(dropout)))
    optimizer = torch.optim.Adam(model.parameters(), lr=float(lr), weight_decay=float(decay))
    for _ in range(EPOCHS):
        model.train()
        optimizer.zero_grad()
        cross_entropy(model(graph.x, graph.edge_index)[graph.train_mask], graph.y[graph.train_mask]).backward()
        optimizer.step()
        model.eval()
        with torch.no_grad():
            is_right = model(graph.x, graph.edge_index).argmax(dim=-1) == graph.y
        yield tuple(round(is_right[mask].float().mean().item(), 4) for mask in (graph.val_mask, graph.test_mask))


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    for name in ("hidden", "lr", "dropout", "decay"):
        parser.add_argument(f"--{name}", required=True)
    for epoch, (val, test) in enumerate(train(cora(), **vars(parser.parse_args())), 1):
        print(f"Epoch: {epoch:03d}, Val: {val:.4f}, Test: {test:.4f}")
