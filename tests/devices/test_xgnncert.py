import torch
from torch_geometric import seed_everything
from torch_geometric.datasets import FakeDataset
from torch_geometric.explain import Explainer
from torch_geometric.nn import GCN, global_mean_pool

from offprints.xgnncert import CertifiedExplainer, EdgeGradient, VotingClassifier, train_on_hybrids

CONFIG = {"mode": "multiclass_classification", "task_level": "graph", "return_type": "probs"}


class Model(GCN):
    def forward(self, x, edge_index, batch):
        return global_mean_pool(super().forward(x, edge_index), batch)


def test_a_certificate(assert_as_on_cpu):
    seed_everything(0)
    graph, *graphs = FakeDataset(60, avg_num_nodes=16, avg_degree=2, num_channels=8, num_classes=2)
    voter = VotingClassifier(Model(8, 32, num_layers=2, out_channels=2))
    train_on_hybrids(voter, graphs, epochs=5)

    def radius_and_edges(device, dtype):
        algorithm, moved = CertifiedExplainer(EdgeGradient(), k=4), graph.to(device)
        explainer = Explainer(voter.to(device), algorithm, "model", CONFIG, edge_mask_type="object")
        with torch.autocast(device, torch.bfloat16, enabled=dtype == "bfloat16"):
            certificate = explainer(moved.x, moved.edge_index).certificate
        return [certificate.label_radius, *torch.tensor(certificate.edges).flatten()]

    assert_as_on_cpu(radius_and_edges)


def test_the_fall_in_the_training_loss(assert_as_on_cpu):
    def fall(device, dtype):
        seed_everything(0)
        graphs = list(FakeDataset(60, avg_num_nodes=16, num_channels=8, num_classes=2))
        voter = VotingClassifier(Model(8, 32, num_layers=2, out_channels=2).to(device))
        with torch.autocast(device, torch.bfloat16, enabled=dtype == "bfloat16"):
            first, *_, last = train_on_hybrids(voter, graphs, epochs=8)
        return first - last

    assert_as_on_cpu(fall)
