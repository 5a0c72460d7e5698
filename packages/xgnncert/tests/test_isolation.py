"""What a certificate rests on, and what it promises, with real models and explainers."""

import itertools
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
from torch_geometric import nn
from torch_geometric.explain import (
    DummyExplainer,
    Explainer,
    Explanation,
    GNNExplainer,
    PGExplainer,
)

from offprints.xgnncert import (
    Certificate,
    EdgeGradient,
    VotingClassifier,
    audit_isolation,
    pair_group,
    search_attack,
    structure_use,
)
from offprints.xgnncert._adapters.graph import Graph
from offprints.xgnncert._method import attack as attack_module
from offprints.xgnncert._method import ensemble as ensemble_module
from offprints.xgnncert._method import isolation as isolation_module
from offprints.xgnncert._method import poll as poll_module

BASES = [EdgeGradient, partial(GNNExplainer, 2), partial(PGExplainer, 1), DummyExplainer]


def flipped(graph, pairs):
    edges = set(map(tuple, graph.edge_index.T.tolist()))
    edges ^= {pair for u, v in pairs for pair in ((u, v), (v, u))}
    return torch.tensor(sorted(edges), device=graph.x.device).long().view(-1, 2).T


@pytest.mark.parametrize("layer", [nn.GCNConv, nn.GATConv])
@pytest.mark.parametrize("base", BASES)
def test_one_flip_changes_one_row_of_votes(base, layer, make_explainer, make_model, make_graph):
    explainer, graph = make_explainer(make_model(layer), base()), make_graph(7, 8)
    graph.x = torch.eye(4)[[0, 0, 0, 0, 0, 1, 2]]  # Like atoms, which make for ties.
    if isinstance(explainer.algorithm.base, PGExplainer):
        explainer.algorithm.fit(explainer.model, [graph])
    poll = partial(poll_module.take_poll, explainer.model, scoring=explainer.algorithm._scoring())
    before, changed = poll(Graph.of(graph.x, graph.edge_index, {})), 0
    for pair in list(itertools.combinations(range(7), 2))[::2]:
        after = poll(Graph.of(graph.x, flipped(graph, [pair]), {}), target=before.target)
        rows = set(np.flatnonzero((after.votes != before.votes).any(axis=1)))
        assert rows <= {pair_group(*pair, num_nodes=7, groups=12)}
        changed += len(rows)
    assert changed > 0


def test_no_two_flips_break_a_real_models_certificate(make_explainer, make_graph):
    explainer, graph = make_explainer(voting={"groups": 30, "padding": 0.6}), make_graph(6, 6)
    certificate = explainer(graph.x, graph.edge_index).certificate
    assert certificate.radii[0] == 2
    pairs, least = list(itertools.combinations(range(6), 2)), {}
    for flips in [*itertools.combinations(pairs, 1), *itertools.combinations(pairs, 2)]:
        after = explainer(graph.x, flipped(graph, flips)).certificate
        assert after.label == certificate.label
        for attacker in ["any"] + ["keeps-explanation"] * set(flips).isdisjoint(certificate.edges):
            kept, key = len(set(after.edges) & set(certificate.edges)), (attacker, len(flips))
            least[key] = min(kept, least.get(key, 3))
    for (attacker, flips), kept in least.items():
        assert kept >= certificate.under(attacker=attacker).edges_kept(flips)


class Dropout(torch.nn.Module):
    def forward(self, x):
        return torch.nn.functional.dropout(x, 0.1)


class Stateful(DummyExplainer):
    """Its generator runs on from one hybrid to the next."""

    def __init__(self):
        super().__init__()
        self.stream = torch.Generator()

    def forward(self, model, x, edge_index, **_):
        return Explanation(edge_mask=torch.rand(edge_index.size(1), generator=self.stream))


MIXING = [partial(nn.GraphNorm, 8), partial(torch.nn.BatchNorm1d, 8, track_running_stats=False)]


@pytest.mark.parametrize("norm", [*MIXING, Dropout])
def test_a_model_that_leaks_gets_no_certificate(norm, make_explainer, make_model, make_graph):
    explainer, graph = make_explainer(make_model(norm=norm())), make_graph()
    for _ in range(2):
        with pytest.raises(ValueError, match=r"No certificate.* model's output changed for \d+"):
            explainer(graph.x, graph.edge_index)
    assert not audit_isolation(explainer.model, graph.x, graph.edge_index)


def test_a_large_graph_does_not_vouch_for_smaller_ones(
    make_explainer, make_model, make_graph, monkeypatch
):
    monkeypatch.setattr(
        ensemble_module, "_ENTRIES_AT_ONCE", 300
    )  # From 13 nodes, hybrids run alone.
    explainer = make_explainer(make_model(norm=nn.GraphNorm(8)))
    large, small = make_graph(13), make_graph(6)
    assert explainer(large.x, large.edge_index).certificate
    with pytest.raises(ValueError, match="No certificate"):
        explainer(small.x, small.edge_index)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("norm", [*MIXING, torch.nn.Identity])
def test_half_precision_hides_no_leak(norm, dtype, make_model, make_graph):
    classifier, graph = VotingClassifier(make_model(norm=norm()).to(dtype)), make_graph()
    audit = audit_isolation(classifier, graph.x.to(dtype), graph.edge_index)
    assert bool(audit) == (norm is torch.nn.Identity)


@pytest.mark.parametrize("norm", MIXING)
def test_alone_hybrids_share_no_statistics(norm, make_explainer, make_model, make_graph):
    explainer = make_explainer(make_model(norm=norm()), voting={"batched": False})
    graph = make_graph()
    audit = audit_isolation(explainer, graph.x, graph.edge_index)
    assert audit and (audit.leak, audit.flips) == (None, 36)


def test_norms_and_dropout_in_eval_mode_do_not_leak(make_explainer, make_model, make_graph):
    norm, graph = torch.nn.Sequential(torch.nn.BatchNorm1d(8), torch.nn.Dropout()), make_graph()
    assert audit_isolation(make_explainer(make_model(norm=norm)), graph.x, graph.edge_index)


def test_a_model_that_answers_otherwise_in_a_batch_is_found(make_model, make_graph):
    class ByPosition(torch.nn.Module):
        def forward(self, x):
            return x + torch.arange(len(x))[:, None] / 10

    classifier, graph = VotingClassifier(make_model(norm=ByPosition())), make_graph()
    assert "alone" in audit_isolation(classifier, graph.x, graph.edge_index).leak


def test_an_explainer_that_leaks_gets_no_certificate(make_explainer, make_graph):
    explainer, graph = make_explainer(base=Stateful()), make_graph()
    assert audit_isolation(explainer.model, graph.x, graph.edge_index)
    with pytest.raises(ValueError, match=r"No certificate.* explainer's scores"):
        explainer(graph.x, graph.edge_index)


def test_pygs_gnnexplainer_would_leak_on_a_batch(make_explainer, make_graph, monkeypatch):
    def on_the_batch(base, run, target, _could_hold, seed):
        hybrids, logits, targets = run.hybrids, run(), torch.full((12,), target)
        torch.manual_seed(seed)
        found = base(run.model, hybrids.x, hybrids.edge_index, target=targets, batch=hybrids.batch)
        return logits, hybrids.scatter(found.edge_mask)

    explainer, graph = make_explainer(base=GNNExplainer(2)), make_graph()
    monkeypatch.setattr(poll_module, "batched_scores", on_the_batch)
    assert "explainer's scores" in audit_isolation(explainer, graph.x, graph.edge_index).leak


def test_a_layer_that_caches_its_edges_is_refused(make_explainer, make_model, make_graph):
    explainer, graph = make_explainer(make_model(partial(nn.GCNConv, cached=True))), make_graph()
    with pytest.raises(ValueError, match="GCNConv has `cached=True`"):
        explainer(graph.x, graph.edge_index)


@pytest.mark.parametrize(("always", "audited"), [(False, [8, 9, 7]), (True, [8, 8, 7, 9, 7])])
def test_which_graphs_are_audited(
    always, audited, make_explainer, make_model, make_graph, monkeypatch
):
    seen, audit = {"model": [], "base": []}, isolation_module.audit

    def recorded(classifier, graph, scoring, poll):
        seen["base" if scoring else "model"].append(graph.num_nodes)
        return audit(classifier, graph, scoring, poll)

    monkeypatch.setattr(isolation_module, "audit", recorded)
    explainer = make_explainer(audit_always=always)
    for nodes in (8, 8, 7, 9):
        explainer(make_graph(nodes).x, make_graph(nodes).edge_index)
    explainer.model.model = make_model()
    explainer(make_graph(7).x, make_graph(7).edge_index)
    assert seen == {"model": [8, 9, 7], "base": audited}


@pytest.mark.parametrize("attacker", ["any", "keeps-explanation"])
def test_the_search_finds_the_best_flip_and_reports_it_truly(attacker, make_explainer, make_graph):
    explainer, graph = make_explainer(attacker=attacker, voting={"groups": 20}), make_graph(6, 7)
    certificate = explainer(graph.x, graph.edge_index).certificate

    def kept(flips):
        after = explainer(graph.x, flipped(graph, flips)).certificate
        return len(set(after.edges) & set(certificate.edges))

    attack = search_attack(explainer, graph.x, graph.edge_index, flips=2)
    spared = set() if attacker == "any" else set(certificate.edges)
    allowed = set(itertools.combinations(range(6), 2)) - spared
    assert attack.violation is None and attack.tried == 2 * len(allowed) - 1
    assert set(attack.flips) <= allowed
    assert attack.kept == (kept(attack.flips[:1]), kept(attack.flips))
    assert attack.kept[0] == min(kept([pair]) for pair in allowed) < 3


def test_the_search_catches_a_false_certificate(make_explainer, make_graph, monkeypatch):
    explainer, graph = make_explainer(), make_graph()
    monkeypatch.setattr(Certificate, "radii", (1, 1, 1))
    attack = search_attack(explainer, graph.x, graph.edge_index, flips=1, tries=2)
    assert attack.tried == 2
    assert attack.violation[0] in explainer(graph.x, graph.edge_index).certificate.edges


def test_the_search_catches_a_label_that_changes_too_soon(make_explainer, make_graph, monkeypatch):
    explainer, graph, read = make_explainer(), make_graph(), attack_module.run_explainer

    def fickle(explainer, source, *rest):
        reading = read(explainer, source, *rest)
        return reading if len(source.edges) == 12 else replace(reading, label=reading.label + 1)

    monkeypatch.setattr(attack_module, "run_explainer", fickle)
    attack = search_attack(explainer, graph.x, graph.edge_index, flips=1, tries=3)
    assert attack.violation is not None and attack.flips == ()


def test_the_search_takes_an_explainer_without_voting(make_model, make_graph):
    config = {"mode": "multiclass_classification", "task_level": "graph", "return_type": "raw"}
    explainer = Explainer(make_model(), EdgeGradient(), "model", config, edge_mask_type="object")
    graph = make_graph()

    def best(edge_index):
        scores = torch.zeros(9, 9)
        scores[tuple(edge_index)] = explainer(graph.x, edge_index).edge_mask + 10
        return set((scores + scores.T).triu().flatten().topk(3).indices.tolist())

    attack = search_attack(explainer, graph.x, graph.edge_index, flips=2, k=3, tries=10)
    assert attack.kept[-1] == len(best(graph.edge_index) & best(flipped(graph, attack.flips))) < 3
    with pytest.raises(ValueError, match="`k` is None"):
        search_attack(explainer, graph.x, graph.edge_index, flips=1)
    with pytest.raises(ValueError, match="does not certify"):
        structure_use(explainer, graph.x, graph.edge_index)


class CountsEdges(torch.nn.Module):
    """Class 1 if there is any edge."""

    def __init__(self):
        super().__init__()
        self.layer = nn.SimpleConv()

    def forward(self, x, edge_index, batch):
        return nn.global_add_pool(self.layer(torch.ones(len(x), 1), edge_index), batch) - 0.5


def test_structure_use_shows_a_model_that_reads_edges(make_explainer, make_graph):
    explainer = make_explainer(CountsEdges(), voting={"groups": 3, "padding": 0})
    graph = make_graph(9, 20)
    use = structure_use(explainer, graph.x, graph.edge_index)
    assert (use.label, use.label_without_edges, use.hybrids_changed) == (1, 0, 3)
    explainer = make_explainer(base=DummyExplainer(), voting={"groups": 3, "padding": 0})
    use = structure_use(explainer, graph.x, graph.edge_index)
    first = sorted(map(tuple, graph.edge_index[:, :20].T.tolist()))[:3]  # None has a vote.
    assert list(use.edges_without_edges) == first and use.shared_edges < 3


def test_structure_use_shows_an_explainer_that_reads_nodes(make_explainer, make_graph):
    class ByNodes(DummyExplainer):
        def forward(self, model, x, edge_index, **_):
            return Explanation(edge_mask=(edge_index > 2).all(dim=0).float())

    explainer, x = make_explainer(base=ByNodes(), voting={"groups": 70}), make_graph().x
    path = torch.tensor([[0, 1, 2, 3, 4, 5], [1, 2, 3, 4, 5, 6]])
    use = structure_use(explainer, x, path)
    assert use.edges == explainer(x, path).certificate.edges
    assert set(use.edges_without_edges) == {(3, 4), (4, 5), (5, 6)}
    assert (use.shared_edges, use.label_without_edges) == (3, use.label)
