"""The network against PyG's layers, and what a comparison promises."""

import numpy as np
import pytest
import torch
from scipy import sparse, stats
from torch.testing import assert_close
from torch_geometric.data import Batch, Data
from torch_geometric.datasets import KarateClub
from torch_geometric.nn import GCNConv, GINConv

from offprints.graphnormv2 import Comparison, Recipe, compare
from offprints.graphnormv2._adapters import trainer
from offprints.graphnormv2._adapters.network import Block, GraphSource, Network
from offprints.graphnormv2._adapters.sparse import SparseMatrix
from offprints.graphnormv2._method.config import NORMS, Arm
from offprints.graphnormv2._method.result import Run
from offprints.shared.errors import InputError

QUICK = Recipe(epochs=3, width=8)


@pytest.fixture
def club():
    data = KarateClub()[0]
    del data.train_mask
    return data


@pytest.fixture
def shapes(zoo):
    """Paths and stars, which only message passing can tell apart."""
    graphs = [make(nodes) for make in (zoo.path, zoo.star) for nodes in range(6, 16)]
    for number, graph in enumerate(graphs):
        graph.x, graph.y = torch.ones(graph.num_nodes, 1), torch.tensor([7 * (number >= 10)])
    return graphs


def test_the_sparse_product_and_its_gradient_are_the_dense_ones(float64, device):
    matrix = sparse.random_array((9, 6), density=0.3, format="csr", rng=0)
    x = torch.randn(6, 4, device=device, requires_grad=True)
    dropped = SparseMatrix.of(matrix, x).dropout(0.5, training=True)
    assert 0 < dropped.values.count_nonzero() < matrix.nnz
    matrix.data = dropped.values.cpu().numpy()
    assert_close(dropped @ x, torch.tensor(matrix.toarray(), device=device) @ x)
    assert torch.autograd.gradcheck(dropped.__matmul__, x)


def test_blocks_are_pygs_layers_and_the_papers_residual(zoo, scrambled, float64):
    graph, arm, initial = zoo.karate(), Arm.named("residual"), torch.randn(34, 3)
    for layer in ("gcn", "gin"):
        recipe = Recipe(layer=layer, width=3)
        block = scrambled(Block(arm, recipe, "relu"))
        if layer == "gcn":
            conv = GCNConv(3, 3)
            conv.lin.weight.data, conv.bias.data = block.first.T, block.bias
        else:
            conv = GINConv(
                lambda h, block=block: (h @ block.first + block.bias).relu() @ block.second
            )
        expected = (0.8 * conv(graph.x, graph.edge_index) + 0.2 * initial @ block.skip).relu()
        assert_close(block(graph.x, initial, GraphSource(graph, recipe).inputs(arm)), expected)


@pytest.mark.parametrize("layer", ["gcn", "gin", "gat"])
@pytest.mark.parametrize("norm", NORMS)
def test_a_graphs_logits_do_not_depend_on_its_batch(zoo, float64, layer, norm):
    recipe, arm = Recipe(layer=layer, width=4), Arm.named(norm)
    source = GraphSource(Batch.from_data_list([zoo.tree(nodes) for nodes in (5, 9, 7, 8)]), recipe)
    network = Network(source, arm, 2, recipe, classes=2).eval()
    expected = network(source.inputs(arm))[0]
    for chosen in ([1, 3], [2]):
        assert_close(network(source.inputs(arm, np.array(chosen)))[0], expected[chosen])


def test_nodes_and_graphs_are_learned(club, shapes, device):
    recipe = Recipe(epochs=40, learning_rate=0.02, dropout=0.1)
    found = compare(club.to(device), norms=["graphnormv2"], depths=[2], recipe=recipe)
    assert found.accuracy("graphnormv2", 2).mean > 0.7
    assert all(run.departure > 0 for run in found.runs)
    found = compare(shapes, norms=["graphnormv2"], depths=[2], seeds=[0], recipe=recipe)
    assert found.runs[0].accuracy == 1


def test_norms_start_alike_and_a_seed_repeats_without_the_global_stream(club):
    before = torch.get_rng_state()
    options = {"norms": ["graph", "graphnormv2", "orthonormal"], "depths": [3], "seeds": [0, 1]}
    found = compare(club, recipe=Recipe(epochs=1, learning_rate=1e-9), **options)
    assert torch.equal(before, torch.get_rng_state())
    shares = np.array([run.share for run in found.runs]).reshape(2, 3)
    assert np.ptp(shares, axis=1).max() < 1e-5 < np.ptp(shares, axis=0).min()
    torch.manual_seed(5)
    assert compare(club, recipe=Recipe(epochs=1, learning_rate=1e-9), **options) == found


def test_test_labels_do_not_reach_the_training_or_the_choice_of_epoch(club):
    place = torch.arange(34) % 3
    club.train_mask, club.val_mask, club.test_mask = place == 0, place == 1, place == 2
    options = {"norms": ["none"], "depths": [2], "seeds": [0], "recipe": Recipe(epochs=40)}
    first = compare(club, **options).runs[0]
    club.y = torch.where(club.test_mask, (club.y + 1) % 4, club.y)
    second = compare(club, **options).runs[0]
    assert first.accuracy > second.accuracy
    assert vars(first) | {"accuracy": 0} == vars(second) | {"accuracy": 0}


def test_a_split_parts_each_class_and_leaves_out_the_unlabelled(club):
    club.y = torch.tensor([0] * 20 + [1] * 10 + [-1] * 4)
    parts = trainer.split(club, 0)
    assert [club.y[part].bincount().tolist() for part in parts] == [[12, 6], [4, 2], [4, 2]]
    assert sorted(np.concatenate(parts)) == list(range(30))
    assert (parts[2] != trainer.split(club, 1)[2]).any()


def test_a_lead_is_paired_by_seed(club):
    found = compare(club, norms=["none", "pair"], depths=[1], seeds=range(4), recipe=QUICK)
    scores = np.array([run.accuracy for run in found.runs]).reshape(4, 2)
    lead = found.lead("none", "pair", 1)
    expected = stats.ttest_rel(scores[:, 0], scores[:, 1]).confidence_interval()
    assert (lead.mean - lead.margin, lead.mean + lead.margin) == pytest.approx(expected)
    assert f"{found.accuracy('pair', 1):.3f}" in repr(found)


def test_divergence_is_reported(club):
    club.x = 1e30 * club.x
    recipe = Recipe(layer="gin", epochs=10)
    (run,) = compare(club, norms=["none"], depths=[40], seeds=[0], recipe=recipe).runs
    assert (run.diverged, run.epoch, run.accuracy, run.share) == (True, 0, 0, None)


def test_the_cache_resumes_and_knows_its_data_and_recipe(club, tmp_path, monkeypatch):
    trained = []
    monkeypatch.setattr(
        "offprints.graphnormv2._adapters.compare.train",
        lambda *a: trained.append(a) or trainer.train(*a),
    )
    options = {"norms": ["none"], "depths": [1], "cache": tmp_path}
    first = compare(club, seeds=[0], recipe=QUICK, **options)
    assert compare(club, seeds=[0, 1], recipe=QUICK, **options).runs[0] == first.runs[0]
    assert len(trained) == 2
    compare(club, seeds=[0], recipe=Recipe(epochs=2, width=8), **options)
    club.x[0, 0] = 2
    compare(club, seeds=[0], recipe=QUICK, **options)
    assert len(trained) == 4


def test_absurd_sizes_are_refused(club):
    for call in (
        lambda: Recipe(width=10**10),
        lambda: Recipe(epochs=10**10),
        lambda: Recipe(k=10**10),
        lambda: compare(club, depths=[10**10], ignore_size=True),
        lambda: compare(club, seeds=range(10**10)),
    ):
        with pytest.raises(ValueError, match="the limit is"):
            call()


def test_what_cannot_be_trained_is_refused(club):
    everyone = torch.ones(34, dtype=torch.bool)
    masks = dict.fromkeys(trainer.MASKS, everyone)
    mistakes = {
        "no norm 'layer'": ({}, {"norms": ["layer"]}),
        "depth of 1 or more": ({}, {"depths": [0]}),
        "Leave out the batch size": ({}, {"recipe": Recipe(batch_size=8)}),
        "GiB.*ignore-size": ({}, {"recipe": Recipe(width=2**14), "depths": [9000]}),
        "finite features": ({"x": club.x / 0}, {}),
        "whole number": ({"y": club.y + 0.5}, {}),
        "fewer than two classes": ({"y": 0 * club.y}, {}),
        "Give all of train_mask": ({"train_mask": everyone}, {}),
        "overlap": (masks, {}),
        "validation set has no labels": (
            masks | {"val_mask": ~everyone, "test_mask": ~everyone},
            {},
        ),
    }
    for message, (changes, options) in mistakes.items():
        with pytest.raises(InputError, match=message):
            compare(club.clone().update(changes), **options)
    with pytest.raises(InputError, match="`dropout` is 1"):
        Recipe(dropout=1)


def test_the_best_validation_epoch_is_reported(club, monkeypatch):
    accuracies = iter([0.3, 0.31, 0.9, 0.91, 0.1, 0.11])  # Validation, then test if it is the best.
    monkeypatch.setattr(trainer, "_CHECK_EVERY", 1)
    monkeypatch.setattr(trainer, "_score", lambda *_: (next(accuracies), 0.0))
    (run,) = compare(club, norms=["none"], depths=[1], seeds=[0], recipe=QUICK).runs
    assert (run.epoch, run.accuracy) == (2, 0.91)


def test_tau_gets_no_weight_decay(club):
    network = Network(GraphSource(club, QUICK), Arm.named("graphnormv2"), 1, QUICK)
    decayed, spared = trainer._adam(network, Recipe(weight_decay=0.1)).param_groups
    assert (decayed["weight_decay"], spared["weight_decay"]) == (0.1, 0)
    assert network.blocks[0].norm.tau in set(spared["params"])


@pytest.mark.parametrize(
    ("validation", "words"),
    [
        (
            {"graphnormv2": [0.70, 0.72, 0.71], "residual": [0.80, 0.79, 0.81]},
            "an initial residual and no norm at depth 8.",
        ),
        (  # A lead of a third of a point, within the noise, does not pay for the basis.
            {"graphnormv2": [0.82, 0.79, 0.80], "graph": [0.80, 0.80, 0.80]},
            "the norm 'graph' at depth 8. An initial residual was not tried",
        ),
        (  # A lead of ten points does, however noisy.
            {"graphnormv2": [0.95, 0.65, 0.80], "residual": [0.70, 0.70, 0.70]},
            "the norm 'graphnormv2' at depth 8.",
        ),
        ({"graphnormv2": [0.9], "none": [0.5]}, "at least two seeds"),
    ],
)
def test_the_recommendation_goes_by_validation_and_prefers_the_plainer(validation, words):
    runs = [
        Run(norm, 8, seed, 1 - accuracy, accuracy, 5, diverged=False, share=None, departure=None)
        for norm, accuracies in validation.items()
        for seed, accuracy in enumerate(accuracies)
    ]
    assert words in repr(Comparison(tuple(runs))).splitlines()[-1]


def test_the_recommendation_covers_the_greatest_depth_too():
    accuracies = {("none", 2): 0.8, ("none", 20): 0.2, ("residual", 2): 0.8, ("residual", 20): 0.7}
    runs = [
        Run(*choice, seed, accuracy, accuracy, 5, diverged=False, share=None, departure=None)
        for choice, accuracy in accuracies.items()
        for seed in (0, 1)
    ]
    assert Comparison(tuple(runs)).recommendation.endswith(
        ": no norm at depth 2. If you need depth 20: an initial residual and no norm."
    )


def test_nothing_is_recommended_unless_a_network_beats_the_commonest_class():
    options = {"norms": ["none", "residual"], "depths": [2], "recipe": Recipe(epochs=30, width=8)}
    nodes = torch.arange(200)
    ring = torch.stack([nodes, nodes.roll(1)])
    data = Data(edge_index=torch.hstack([ring, ring.flip(0)]), y=(nodes >= 150).long())
    data.x = torch.randn(200, 4, generator=torch.Generator().manual_seed(0))
    found = compare(data, **options)
    assert found.chance == pytest.approx(
        0.75 + stats.norm.ppf(0.95) * (0.75 * 0.25 / 40) ** 0.5, 1e-3
    )
    assert found.recommendation.startswith("No recommendation: the best validation accuracy")
    data.x[:, 0] += 5 * data.y
    assert compare(data, **options).recommendation.startswith("Recommendation")


@pytest.mark.parametrize("option", [{"seeds": 3}, {"depths": 8}, {"norms": "graph"}])
def test_one_value_where_a_list_belongs_is_named(club, option):
    with pytest.raises(InputError, match=f"`{next(iter(option))}` is .* Give a list"):
        compare(club, **option)
