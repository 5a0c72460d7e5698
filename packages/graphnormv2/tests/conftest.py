"""Small graphs, and the slow twins of the basis and the layer."""

import numpy as np
import pytest
import torch
from torch_geometric.data import Data
from torch_geometric.datasets import KarateClub
from torch_geometric.utils import to_undirected


@pytest.fixture(autouse=True)
def _seed_and_precision():
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    torch.manual_seed(0)
    yield
    torch.set_default_dtype(torch.float32)
    torch.set_num_threads(threads)


@pytest.fixture
def float64():
    torch.set_default_dtype(torch.float64)


class Zoo:
    """Graphs with three random features."""

    @staticmethod
    def of(nodes, pairs):
        edges = torch.tensor(list(pairs), dtype=torch.long).reshape(-1, 2).T
        return Data(x=torch.randn(nodes, 3), edge_index=to_undirected(edges, num_nodes=nodes))

    def path(self, nodes):
        return self.of(nodes, ((n, n + 1) for n in range(nodes - 1)))

    def cycle(self, nodes):
        return self.of(nodes, ((n, (n + 1) % nodes) for n in range(nodes)))

    def star(self, nodes):
        return self.of(nodes, ((0, n) for n in range(1, nodes)))

    def tree(self, nodes):
        return self.of(nodes, ((n, int(torch.randint(n, ()))) for n in range(1, nodes)))

    def random(self, nodes, edges):
        pairs = torch.randint(nodes, (edges, 2))
        return self.of(nodes, pairs[pairs[:, 0] != pairs[:, 1]].tolist())

    def karate(self):
        return self.of(34, KarateClub()[0].edge_index.T.tolist())

    def union(self, *graphs):
        pairs, offset = [], 0
        for graph in graphs:
            pairs += (graph.edge_index.T + offset).tolist()
            offset += graph.num_nodes
        return self.of(offset, pairs)

    def awkward(self):
        """Tiny, edgeless, regular, bipartite, symmetric and disconnected ones, and plain ones."""
        return [
            *(self.path(nodes) for nodes in (1, 2, 3, 4, 9)),
            *(self.of(3, []), self.cycle(6), self.star(7), self.tree(9), self.karate()),
            self.union(self.star(4), self.star(4), self.cycle(3), self.path(1), self.path(5)),
            *(self.random(12, 20) for _ in range(3)),
        ]

    @staticmethod
    def renumbered(graph):
        """A twin whose node i is the graph's node order[i], and that order."""
        order = torch.randperm(graph.num_nodes)
        return Data(x=graph.x[order], edge_index=order.argsort()[graph.edge_index]), order


class Slow:
    """The definitions, with dense matrices and loops."""

    @staticmethod
    def operator(graph, name="gcn"):
        matrix = np.zeros((graph.num_nodes, graph.num_nodes))
        matrix[tuple(graph.edge_index.numpy())] = 1
        if name == "gcn":
            matrix += np.eye(len(matrix))
            return matrix / np.sqrt(np.outer(matrix.sum(1), matrix.sum(1)))
        return matrix if name == "adjacency" else matrix / matrix.sum(1, keepdims=True).clip(1)

    @staticmethod
    def anchored(matrix, k):
        """For a symmetric matrix."""
        values, vectors = np.linalg.eigh(matrix)
        e, columns = np.full(len(matrix), len(matrix) ** -0.5), []
        for value in sorted(set(values.round(9)), key=lambda value: (-abs(value), -value)):
            space = vectors[:, values.round(9) == value]
            if np.linalg.norm(part := space @ (space.T @ e)) >= 1e-7:
                columns.append(part)
        columns = (columns + [0 * e] * k)[:k]
        return torch.tensor(np.column_stack([*columns, e - sum(columns)]))

    @staticmethod
    def layer(norm, x, basis):
        channels = []
        for j in range(x.shape[1]):
            u = basis @ norm.tau[j]
            z = (torch.eye(len(x)).to(x) - torch.outer(u, u)) @ x[:, j]
            channels.append(norm.weight[j] * z / (z.pow(2).mean() + norm.eps).sqrt() + norm.bias[j])
        return torch.stack(channels, dim=1)


@pytest.fixture
def zoo():
    return Zoo()


@pytest.fixture
def slow():
    return Slow()


@pytest.fixture
def scrambled():
    """Give a module random parameters, as training would."""

    def scramble(module):
        with torch.no_grad():
            for parameter in module.parameters():
                parameter.normal_()
        return module

    return scramble
