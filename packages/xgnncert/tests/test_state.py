"""What is saved with a classifier or an explainer, and what is left as the user had it."""

import pytest
import torch
from safetensors.torch import load, save
from torch_geometric.explain import Explainer, PGExplainer

from offprints.xgnncert import EdgeGradient, VotingClassifier, label_radius


def test_a_state_dict_brings_the_table_and_the_hash(make_model, make_graph):
    saved, graph = VotingClassifier(make_model(), groups=9, hash="sha1", seed=3), make_graph()
    loaded, state = VotingClassifier(make_model()), load(save(saved.state_dict()))
    loaded.load_state_dict(state)
    assert loaded.table.equal(saved.table)
    assert loaded.hybrid(graph, 4).edge_index.equal(saved.hybrid(graph, 4).edge_index)
    state["_extra_state"] = torch.tensor(list(b'{"version": 3}'))
    with pytest.raises(ValueError, match="Upgrade"):
        loaded.load_state_dict(state)


def test_a_fitted_pgexplainer_loads_as_fitted(make_explainer, make_model, make_graph):
    model, graph = make_model(), make_graph()
    old, new = (make_explainer(model, PGExplainer(2)) for _ in range(2))
    with pytest.raises(ValueError, match=r"algorithm\.fit"):
        old.algorithm.train(0, model, graph.x, graph.edge_index, target=torch.tensor([0]))
    old.algorithm.fit(old.model, [graph])
    new.algorithm.load_state_dict(old.algorithm.state_dict())
    assert new(graph.x, graph.edge_index).edge_mask.equal(old(graph.x, graph.edge_index).edge_mask)


def test_one_algorithm_serves_a_plain_explainer_too(make_explainer, make_model, make_graph):
    model, base, graph = make_model(), EdgeGradient(), make_graph()
    config = {"mode": "multiclass_classification", "task_level": "graph", "return_type": "probs"}
    plain = Explainer(model, base, "model", config, edge_mask_type="object")
    certified, fresh = (
        make_explainer(model, algorithm, voting={"batched": False})
        for algorithm in (base, EdgeGradient())
    )
    masks = [explainer(graph.x, graph.edge_index).edge_mask for explainer in (certified, fresh)]
    assert base.model_config is plain.model_config and masks[0].equal(masks[1])


def test_a_sigmoid_at_the_end_is_refused(make_model, make_graph, make_explainer):
    model, graph = make_model(classes=1), make_graph()
    model.head = torch.nn.Sequential(model.head, torch.nn.Sigmoid())
    with pytest.raises(ValueError, match="sigmoid"):
        VotingClassifier(model)(graph.x, graph.edge_index)
    with pytest.raises(ValueError, match="sigmoid"):
        make_explainer(model, kind="phenomenon")(
            graph.x, graph.edge_index, target=torch.tensor([1])
        )
    model.head.append(torch.nn.Linear(1, 1))  # A logit that happens to lie between 0 and 1.
    torch.nn.init.constant_(model.head[2].weight, 0.5)
    torch.nn.init.zeros_(model.head[2].bias)
    assert VotingClassifier(model)(graph.x, graph.edge_index).tolist() == [[0, 1]]


def test_a_batch_under_another_name_is_named(make_graph):
    class Odd(torch.nn.Module):
        def forward(self, x, edge_index, graph_ids):
            return x[graph_ids]

    with pytest.raises(ValueError, match=r"`graph_ids`.* starts with `batch`"):
        VotingClassifier(Odd())(make_graph().x, make_graph().edge_index)


def test_shares_give_a_radius_only_when_multiplied_out():
    for votes in range(71):
        counts = torch.tensor([votes, 70 - votes])
        assert label_radius(counts / 70 * 70) == label_radius(counts)
        with pytest.raises(ValueError, match="whole counts"):
            label_radius(counts / 70)
