"""Label, explanation and certificate, beside a loop over hybrids through PyG's `Explainer`.

    python benchmarks/speed.py --data DIR

DIR holds the TU-format folder Benzene. The loop is given every help that does not batch: its
hybrids are built beforehand, the weights are frozen, hybrids that disagree with the label are not
explained, and it counts votes and certifies with this package's code.
"""

import argparse
import copy
import os
import statistics
import time
from pathlib import Path

import numpy as np
import torch
from torch.profiler import ProfilerActivity, profile
from torch_geometric.data import Batch, Data
from torch_geometric.explain import (
    Explainer,
    ExplainerAlgorithm,
    Explanation,
    GNNExplainer,
)
from torch_geometric.explain.algorithm.utils import clear_masks, set_masks

from offprints.shared.cli.report import Table, print_tables
from offprints.shared.progress import note
from offprints.xgnncert import (
    Certificate,
    CertifiedExplainer,
    EdgeGradient,
    VotingClassifier,
    train_on_hybrids,
)
from offprints.xgnncert._adapters.graph import Graph, column_ranks
from offprints.xgnncert._adapters.seeds import derived_seed
from offprints.xgnncert._cli.inputs import read_dataset
from offprints.xgnncert._cli.load import Encoding, Network, fitted_pgexplainer
from offprints.xgnncert._math.votes import cast_votes
from offprints.xgnncert._method.certificate import Ballots, claims
from offprints.xgnncert._method.evaluation import certify
from offprints.xgnncert._method.explainer import edge_explainer

K, LOGITS = 6, {"mode": "multiclass_classification", "task_level": "graph", "return_type": "raw"}


class BareGradient(ExplainerAlgorithm):
    """`EdgeGradient` for two classes, without its care for the model's state."""

    def forward(self, model, x, edge_index, *, target, **_):
        mask = torch.ones(edge_index.size(1), requires_grad=True)
        set_masks(model, mask, edge_index, apply_sigmoid=False)
        logits = model(x, edge_index)[0]
        (gradient,) = torch.autograd.grad(logits[target] - logits[1 - target], mask)
        clear_masks(model)
        return Explanation(edge_mask=gradient)

    def supports(self):
        return True


def looped(classifier, base, graph):
    """Give a function that certifies the graph one hybrid at a time."""
    plain = Explainer(classifier.model, base, "phenomenon", LOGITS, edge_mask_type="object")
    nodes, edges = graph.num_nodes, Graph.of(graph.x, graph.edge_index, {}).edges
    hybrids = [classifier.hybrid(graph, i).edge_index for i in range(classifier.groups)]
    ranks = [column_ranks(hybrid, nodes) for hybrid in hybrids]
    held = classifier._partition.held(nodes, edges)

    def run():
        with torch.no_grad():
            classes = torch.cat([plain.model(graph.x, hybrid) for hybrid in hybrids]).argmax(dim=1)
        label, scores = classes.bincount().argmax(), np.zeros(held.shape, np.float32)
        agrees = (classes == label).numpy()
        for i in np.flatnonzero(agrees):
            torch.default_generator.manual_seed(derived_seed(0, i))
            mask = plain(graph.x, hybrids[i], target=label.view(1)).edge_mask.numpy()
            scores[i] = np.bincount(ranks[i], mask, held.shape[1]) / 2
        votes = cast_votes(scores, held & agrees[:, None], 0.3)
        ballots = Ballots(classifier._partition, nodes, edges, 2, classes.numpy(), 0.3, votes)
        return Certificate(ballots, K, "any", "pairwise")

    return run


def timed(run):
    started = time.perf_counter()
    certificate = run()
    claims(certificate)  # The radii are computed when they are first read.
    return certificate, time.perf_counter() - started


def peak_mib(run):
    """The most that torch's tensors took at once."""
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        run()
    events = [e for e in profiler.profiler.kineto_results.events() if e.name() == "[memory]"]
    sizes = [event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())]
    return np.cumsum(sizes).max() / 2**20


def compare(name, classifier, base, graphs):
    classifier = copy.deepcopy(classifier)  # PyG's GNNExplainer leaves a parameter behind.
    explainer = edge_explainer(classifier, CertifiedExplainer(base, k=K))
    peer = BareGradient() if isinstance(base, EdgeGradient) else base
    largest = max(graphs, key=lambda graph: graph.num_nodes)
    _, audited = timed(lambda: certify(explainer, largest))
    seconds, same_votes, same_claims = [], [], 0
    for graph in graphs:
        theirs, slow = timed(looped(classifier, peer, graph))
        ours, fast = timed(lambda graph=graph: certify(explainer, graph))
        seconds.append((slow, fast))
        ours_cast, theirs_cast = ours._ballots.votes, theirs._ballots.votes
        same_votes.append((ours_cast & theirs_cast).sum() / (ours_cast | theirs_cast).sum())
        same_claims += claims(ours) == claims(theirs)
        # Rounding may decide a tie between two edges' scores otherwise.
        assert ours.class_votes == theirs.class_votes and same_votes[-1] > 0.97, (ours, theirs)
    slow, fast = np.mean(seconds, axis=0)
    ratios = [loop / batch for loop, batch in seconds]
    if isinstance(base, GNNExplainer):
        base.epochs = 2  # More take no more memory, and would swamp the profiler.
    runs = (looped(classifier, peer, largest), lambda: certify(explainer, largest))
    note(f"{name}: {slow / fast:.1f} times as fast")
    return [
        name,
        *(f"{1000 * value:,.1f}" for value in (slow, fast)),
        f"{slow / fast:.1f} ({min(ratios):.0f} to {max(ratios):.0f})",
        f"{1000 * audited:,.0f}",
        " / ".join(f"{peak_mib(run):.1f}" for run in runs),
        f"{statistics.fmean(same_votes):.2%}",
        f"{same_claims} of {len(graphs)}",
    ]


def trained(graphs, **shape):
    classifier = VotingClassifier(Network(graphs[0].num_features, 2, **shape))
    train_on_hybrids(classifier, graphs, epochs=4)
    classifier.model.eval().requires_grad_(False)
    return classifier


def joined(graphs):
    batch = Batch.from_data_list(graphs)
    return Data(x=batch.x, edge_index=batch.edge_index)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--threads", type=int, default=1)
    arguments = parser.parse_args()
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # The profiler would announce each start.
    torch.set_num_threads(arguments.threads)
    dataset = read_dataset(arguments.data / "Benzene")
    encoding = Encoding.of(dataset)
    train, test = (
        [encoding.graph(dataset, number) for number in numbers]
        for numbers in (range(1000), range(3000, 3040))
    )
    usual, wide = trained(train), trained(train, width=128)
    learned = fitted_pgexplainer(usual, train, seed=0)
    stock = trained(train)
    for layer in stock.model.body.convs:  # A hook changes nothing, but rules out the dense path.
        layer.register_propagate_forward_hook(lambda *_: None)
    large = [joined(test[first : first + 10]) for first in (0, 10)]
    rows = [
        compare("gradient", usual, EdgeGradient(), test),
        compare("GNNExplainer", usual, GNNExplainer(), test[:3]),
        compare("PGExplainer", usual, learned, test[:20]),
        compare("width 128", wide, EdgeGradient(), test[:20]),
        compare("stock layers", stock, EdgeGradient(), test[:20]),
        compare("10 molecules", usual, EdgeGradient(), large),
    ]
    header = ["Base", "Loop ms", "Ours ms", "Times as fast", "Audited ms", "MiB loop / ours"]
    title = (
        f"A GCN of 3 layers on molecules of {statistics.fmean(g.num_nodes for g in test):.0f} "
        f"atoms, and on {' and '.join(str(g.num_nodes) for g in large)} atoms as one graph. "
        f"Threads: {arguments.threads}."
    )
    print_tables([Table([*header, "Same votes", "Same claims"], rows, title=title)])


if __name__ == "__main__":
    main()
