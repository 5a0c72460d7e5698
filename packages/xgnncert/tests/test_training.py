"""Training on hybrids, and fitting PGExplainer."""

import copy
from collections import Counter

import pytest
import torch
from torch_geometric.explain import Explainer, PGExplainer
from torch_geometric.loader import DataLoader

from offprints.xgnncert import VotingClassifier, train_on_hybrids


@pytest.fixture
def graphs(make_graph):
    graphs = [make_graph(6, 5, seed) for seed in range(12)]
    for number, graph in enumerate(graphs):
        graph.y = torch.tensor([int(number % 4 == 0)])
        graph.x += 2 * graph.y - 1
    return graphs


@pytest.mark.usefixtures("float64")
@pytest.mark.parametrize("balance", [False, True])
def test_a_step_follows_the_mean_loss_of_graphs_and_all_hybrids(
    balance, device, make_model, graphs
):
    classifier = VotingClassifier(model := make_model(classes=2).to(device), groups=4)
    twin = copy.deepcopy(model)
    samples = graphs + [classifier.hybrid(graph, i) for graph in graphs for i in range(4)]
    batch = next(iter(DataLoader(samples, 60))).to(device)
    weight = torch.tensor([1 / 9, 1 / 3], device=device) if balance else None
    loss = torch.nn.functional.cross_entropy(
        twin(batch.x, batch.edge_index, batch.batch), batch.y, weight
    )
    loss.backward()
    optimizer = torch.optim.SGD(model.parameters(), lr=1)
    options = {"epochs": 1, "hybrids": 4, "optimizer": optimizer, "balance": balance}
    assert train_on_hybrids(classifier, graphs, **options) == [pytest.approx(loss.item())]
    for after, before in zip(model.parameters(), twin.parameters(), strict=True):
        torch.testing.assert_close(after, before - before.grad)


def test_each_epoch_shows_the_graph_and_other_hybrids(graphs):
    class Watches(torch.nn.Linear):
        def forward(self, x, edge_index, edge_attr):
            seen.append((str(sorted(edge_index.T.tolist())), len(edge_attr) == edge_index.size(1)))
            return super().forward(x.mean(dim=0))

    seen, graph, classifier = [], graphs[0], VotingClassifier(Watches(4, 2), groups=4, padding=0.5)
    graph.edge_attr = torch.ones(10, 3)
    train_on_hybrids(classifier, [graph], epochs=20, hybrids=2, inputs=["edge_attr"])
    expected = [graph, *(classifier.hybrid(graph, number) for number in range(4))]
    counts = [Counter(seen)[str(sorted(hybrid.edge_index.T.tolist())), True] for hybrid in expected]
    assert counts[0] == 20 and sum(counts[1:]) == 40 and 0 < min(counts[1:]) <= max(counts[1:]) < 20


def test_training_learns_and_depends_on_its_seed_alone(make_model, graphs):
    model, steps = make_model(classes=2, norm=torch.nn.Dropout(0.2)).eval(), []
    voters = [VotingClassifier(copy.deepcopy(model), groups=9) for _ in range(3)]
    state, losses = torch.get_rng_state(), []
    for voter, seed in zip(voters, (0, 0, 1), strict=True):
        options = {"epochs": 15, "batch_size": 6, "progress": lambda *step: steps.append(step)}
        losses.append(train_on_hybrids(voter, graphs, seed=seed, **options))
    assert losses[0] == losses[1] != losses[2] and steps[14] == (15, 15)
    assert torch.get_rng_state().equal(state) and not voters[0].model.training
    assert all(voters[0](graph.x, graph.edge_index).argmax() == graph.y for graph in graphs)


@pytest.mark.parametrize(
    ("field", "value", "message"),
    [
        ("y", None, "Graph 2: `y` is None"),
        ("y", torch.tensor([-1]), r"Graph 2: `y` is \[-1\]"),
        ("y", torch.tensor([0.5]), "Give one class"),
        ("y", torch.zeros(6), "Give one class"),
        ("y", torch.tensor([7]), "class 7, but the model knows 0 to 2"),
        ("x", None, "Graph 2: `x` is None"),
        ("x", torch.ones(2000, 4), "Graph 2: The graph has 2,000 nodes"),
        ("x", torch.full((6, 4), torch.nan), "Graph 2: `x` is not finite"),
    ],
)
def test_a_bad_graph_is_named(field, value, message, make_model, graphs):
    setattr(graphs[2], field, value)
    with pytest.raises(ValueError, match=message):
        train_on_hybrids(VotingClassifier(make_model()), graphs)


def test_a_loss_that_is_not_finite_takes_no_step(make_model, graphs):
    model = make_model()
    model.head.bias.data[0] = torch.inf
    with pytest.raises(ValueError, match="loss is not finite"):
        train_on_hybrids(VotingClassifier(model), graphs)
    assert all(weight.isfinite().all() for weight in model.first.parameters())


def test_wrong_arguments_are_refused(make_model, graphs):
    voter = VotingClassifier(make_model())
    for arguments, options, message in [
        ((voter.model, graphs), {}, r"VotingClassifier\(model\)"),
        ((voter, DataLoader(graphs)), {}, "data set or a list"),
        ((voter, []), {}, "data set or a list"),
        ((voter, graphs), {"hybrids": 71}, "from 0 to 70"),
        ((voter, graphs), {"inputs": ["pos"]}, "no `pos`"),
    ]:
        with pytest.raises(ValueError, match=message):
            train_on_hybrids(*arguments, **options)


@pytest.mark.usefixtures("float64")
def test_pgexplainer_is_fitted_to_the_mean_of_its_losses(make_explainer, graphs, monkeypatch):
    monkeypatch.setattr(PGExplainer, "_concrete_sample", lambda _self, logits, _temperature: logits)
    explainer, graph, twin = make_explainer(base=PGExplainer(3)), graphs[0], PGExplainer(3)
    model, base = explainer.model.model, explainer.algorithm.base
    base.mlp(torch.ones(16))
    twin.mlp(torch.ones(16))
    twin.load_state_dict(base.state_dict())
    explainer.algorithm.fit(explainer.model, [graph] * 5)
    assert base.coeffs == twin.coeffs and all(p.grad is None for p in model.parameters())

    config = {"mode": "multiclass_classification", "task_level": "graph", "return_type": "raw"}
    Explainer(model, twin, "phenomenon", config, edge_mask_type="object")
    target = model(graph.x, graph.edge_index).argmax(dim=1)
    for epoch in range(3):
        twin.train(epoch, model, graph.x, graph.edge_index, target=target)
    torch.testing.assert_close(base.state_dict(), twin.state_dict())
