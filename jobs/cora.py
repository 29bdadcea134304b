"""Train a GCN (Kipf and Welling, 2017) or a GAT (Veličković et al., 2018) as their papers did."""

import argparse
import copy

import torch
from gcn import CORA, load_graph
from torch import Tensor
from torch.nn.functional import cross_entropy, dropout, elu
from torch_geometric.data import Data
from torch_geometric.datasets import Planetoid
from torch_geometric.nn import GATConv, GCNConv
from torch_geometric.transforms import NormalizeFeatures


class Net(torch.nn.Module):
    """Two layers, with dropout before each."""

    def __init__(self, graph: Data, args: argparse.Namespace) -> None:
        super().__init__()
        features, classes, self.dropout = graph.num_features, int(graph.y.max()) + 1, args.dropout
        if args.model == "gcn":
            self.activation = torch.relu
            self.conv1 = GCNConv(features, args.hidden, cached=True)
            self.conv2 = GCNConv(args.hidden, classes, cached=True)
        else:
            self.activation = elu
            self.conv1 = GATConv(features, args.hidden, heads=8, dropout=args.dropout)
            self.conv2 = GATConv(8 * args.hidden, classes, dropout=args.dropout)

    def forward(self, x: Tensor, edge_index: Tensor) -> Tensor:
        x = self.activation(self.conv1(self.drop_features(x), edge_index))
        return self.conv2(dropout(x, self.dropout, self.training), edge_index)

    def drop_features(self, x: Tensor) -> Tensor:
        """Dropout on the input, which stays sparse. Its zeros would take most of an epoch."""
        values = dropout(x.values(), self.dropout, self.training)
        return torch.sparse_coo_tensor(x.indices(), values, x.shape, check_invariants=False, is_coalesced=True)


def train(model: Net, graph: Data, args: argparse.Namespace) -> None:
    """Train until the validation loss has not fallen for `patience` epochs, and keep the weights of its lowest."""
    # The GCN's paper decays only the first layer.
    second_decay = 0 if args.model == "gcn" else 5e-4
    groups = [{"params": model.conv1.parameters()}, {"params": model.conv2.parameters(), "weight_decay": second_decay}]
    optimizer = torch.optim.Adam(groups, lr=args.lr, weight_decay=5e-4)
    best_loss, best_epoch, best_weights = float("inf"), 0, model.state_dict()
    for epoch in range(1, args.epochs + 1):
        model.train()
        optimizer.zero_grad()
        cross_entropy(model(graph.x, graph.edge_index)[graph.train_mask], graph.y[graph.train_mask]).backward()
        optimizer.step()
        loss, accuracy = evaluate(model, graph, graph.val_mask)
        print(f"Epoch: {epoch:03d}, Val loss: {loss:.4f}, Val: {accuracy:.4f}")
        if loss < best_loss:
            best_loss, best_epoch, best_weights = loss, epoch, copy.deepcopy(model.state_dict())
        elif epoch >= best_epoch + args.patience:
            break
    model.load_state_dict(best_weights)


@torch.no_grad()
def evaluate(model: Net, graph: Data, mask: Tensor) -> tuple[float, float]:
    """Return the loss and the accuracy on these nodes."""
    model.eval()
    scores, labels = model(graph.x, graph.edge_index)[mask], graph.y[mask]
    return cross_entropy(scores, labels).item(), (scores.argmax(dim=-1) == labels).float().mean().item()


def load_citeseer() -> Data:
    """CiteSeer from the dataset cache or the network."""
    return Planetoid(str(CORA.parents[1]), "CiteSeer", transform=NormalizeFeatures())[0].update({"name": "CiteSeer"})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=["gcn", "gat"], required=True)
    for name, kind in (("hidden", int), ("lr", float), ("dropout", float), ("epochs", int), ("patience", int)):
        parser.add_argument(f"--{name}", type=kind, required=True)
    parser.add_argument("--dataset", choices=["Cora", "CiteSeer"], default="Cora")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--allow-generated", action="store_true", help="without Cora, train on a generated graph")
    args = parser.parse_args()

    torch.manual_seed(args.seed)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    graph = (load_graph() if args.dataset == "Cora" else load_citeseer()).to(device)
    if graph.name != args.dataset and not args.allow_generated:
        raise SystemExit("Without Cora there is no result for the table.")
    graph.x = graph.x.to_sparse()
    model = Net(graph, args).to(device)
    train(model, graph, args)
    val, test = (evaluate(model, graph, mask)[1] for mask in (graph.val_mask, graph.test_mask))
    print(f"Best epoch, on {graph.name} and {device}: Val: {val:.4f}, Test: {test:.4f}")


if __name__ == "__main__":
    main()
