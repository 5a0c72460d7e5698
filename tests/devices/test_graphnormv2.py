import torch
from torch_geometric import seed_everything
from torch_geometric.datasets import FakeDataset, KarateClub
from torch_geometric.nn import GCN

from offprints.graphnormv2 import AddSpectralBasis, Recipe, compare, swap_norms


def test_a_swapped_models_outputs_and_gradients(assert_as_on_cpu):
    def numbers(device, dtype):
        torch.manual_seed(0)
        model = swap_norms(GCN(34, 16, num_layers=3, out_channels=4, act="tanh"), k=4).to(device)
        data = AddSpectralBasis(k=4)(KarateClub()[0].to(device))
        with torch.autocast(device, torch.bfloat16, enabled=dtype == "bfloat16"):
            logits = model(data.x, data.edge_index, basis=data.basis).float()
        torch.nn.functional.cross_entropy(logits, data.y, reduction="sum").backward()
        return torch.cat([logits.flatten(), model.convs[0].lin.weight.grad.flatten()])

    assert_as_on_cpu(numbers)


def test_the_accuracy_of_a_comparison(assert_as_on_cpu):
    def accuracy(device, dtype):
        seed_everything(0)
        graph = FakeDataset(1, 900, avg_degree=1, num_channels=8, num_classes=3)[0].to(device)
        recipe = Recipe(epochs=40, learning_rate=0.02, dropout=0)
        with torch.autocast(device, torch.bfloat16, enabled=dtype == "bfloat16"):
            found = compare(graph, norms=["graphnormv2"], depths=[2], recipe=recipe)
        return found.accuracy("graphnormv2", 2).mean

    assert_as_on_cpu(accuracy)
