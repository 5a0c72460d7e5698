"""Tiny graphs and models."""

import itertools

import pytest
import torch
from torch_geometric.data import Data
from torch_geometric.explain import Explainer
from torch_geometric.nn import GCNConv, global_mean_pool

from offprints.xgnncert import CertifiedExplainer, EdgeGradient, VotingClassifier


class Net(torch.nn.Module):
    """Two layers. With tanh and random features, no two edges have the same score."""

    def __init__(self, conv, classes, norm):
        super().__init__()
        self.first, self.second, self.norm = conv(4, 8), conv(8, 8), norm
        self.head = torch.nn.Linear(8, classes)

    def forward(self, x, edge_index, batch=None, **inputs):
        x = self.norm(self.first(x, edge_index, **inputs)).tanh()
        return self.head(global_mean_pool(self.second(x, edge_index, **inputs).tanh(), batch))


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


@pytest.fixture
def make_model():
    def make(conv=GCNConv, classes=3, norm=None):
        return Net(conv, classes, norm or torch.nn.Identity())

    return make


@pytest.fixture
def make_graph():
    def make(nodes=9, edges=12, seed=0):
        stream = torch.Generator().manual_seed(seed)
        pairs = torch.tensor(list(itertools.combinations(range(nodes), 2))).long().view(-1, 2)
        chosen = pairs[torch.randperm(len(pairs), generator=stream)[:edges]].T
        x = torch.randn(nodes, 4, generator=stream)
        return Data(x=x, edge_index=torch.cat([chosen, chosen.flip(0)], dim=1))

    return make


@pytest.fixture
def make_explainer(make_model):
    def make(model=None, base=None, *, k=3, kind="model", voting=(), **options):
        return Explainer(
            VotingClassifier(
                model or make_model(), **{"groups": 12, "trained_on_hybrids": True, **dict(voting)}
            ),
            CertifiedExplainer(base or EdgeGradient(), k=k, **options),
            explanation_type=kind,
            edge_mask_type="object",
            model_config={
                "mode": "multiclass_classification",
                "task_level": "graph",
                "return_type": "probs",
            },
        )

    return make
