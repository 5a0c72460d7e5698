"""Does voting keep an explanation under attack, at what cost, and does it look at the bonds at all?

    python benchmarks/claim.py --data DIR

DIR holds the TU-format folders Benzene and FluorideCarbonyl, whose first edge attribute marks the
true explanation. The same command resumes an interrupted run.
"""

import argparse
import time
from dataclasses import asdict, dataclass
from pathlib import Path
from statistics import fmean

import numpy as np
import torch
from torch_geometric.explain import GNNExplainer

from offprints.shared.cli.report import Table, print_tables
from offprints.shared.io import plot
from offprints.shared.io.cache import Cache
from offprints.shared.io.formats import Format
from offprints.shared.progress import note
from offprints.shared.stats import Estimate
from offprints.xgnncert import (
    CertifiedExplainer,
    EdgeGradient,
    VotingClassifier,
    search_attack,
    structure_use,
    train_on_hybrids,
)
from offprints.xgnncert._cli.inputs import read_dataset, read_truth
from offprints.xgnncert._cli.load import Encoding, Network, fitted_pgexplainer
from offprints.xgnncert._math.holdout import balanced_accuracy
from offprints.xgnncert._method.evaluation import (
    certify,
    explained_edges,
    measure_labels,
    plain_labels,
    precision,
    true_labels,
)
from offprints.xgnncert._method.explainer import edge_explainer

CLAIM = Format("xgnncert/claim", 1, ["offprints-xgnncert", "torch", "torch-geometric"])
CARBON, OXYGEN, FLIPS = 0, 2, 2
ATTACKERS, BOUNDS = ("any", "keeps-explanation"), ("pairwise", "paper")
BASES = {"gradient": EdgeGradient, "gnnexplainer": GNNExplainer}
PAPER_RADII = (2.4, 1.5, 0.9, 0.3, 0.1, 0)  # Benzene with PGExplainer, read from its plot.


@dataclass(frozen=True)
class Task:
    """`k` is a ring's bonds, or the most true bonds. `atoms` are the ends of a true bond."""

    name: str
    train: int
    k: int
    atoms: tuple[int, int]
    balance: bool


@dataclass(frozen=True)
class Size:
    epochs: int
    explained: dict[str, int]
    attacked: int
    tries: int


TASKS = [
    Task("Benzene", 3000, 6, (CARBON, CARBON), balance=False),
    Task("FluorideCarbonyl", 3840, 3, (CARBON, OXYGEN), balance=True),
]
FULL = Size(20, {"gradient": 100, "pgexplainer": 100, "gnnexplainer": 15}, attacked=10, tries=100)
QUICK = Size(8, {"gradient": 30, "pgexplainer": 30, "gnnexplainer": 3}, attacked=3, tries=40)


def trained(task, graphs, *, hybrids, epochs, seed):
    model = Network(graphs[0].num_features, 2, seed=seed)
    classifier = VotingClassifier(model, seed=seed, fixed_features=True)  # They are elements.
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    settings = {"epochs": epochs, "hybrids": hybrids, "balance": task.balance, "seed": seed}
    train_on_hybrids(classifier, graphs, optimizer=optimizer, **settings)
    return classifier


def labels_from_atom_counts(task, train, test):
    """Logistic regression, which sees no bond."""
    counts, unseen = (torch.stack([g.x.sum(dim=0) for g in graphs]) for graphs in (train, test))
    labels, linear = torch.tensor(true_labels(train)), torch.nn.Linear(counts.size(1), 2)
    for parameter in linear.parameters():
        torch.nn.init.zeros_(parameter)
    weight = 1 / labels.bincount() if task.balance else None
    optimizer = torch.optim.LBFGS(linear.parameters(), max_iter=300, line_search_fn="strong_wolfe")

    def loss():
        optimizer.zero_grad()
        value = torch.nn.functional.cross_entropy(linear(counts), labels, weight)
        value.backward()
        return value.detach()

    optimizer.step(loss)
    return linear(unseen).argmax(dim=1).numpy()


def label_figures(task, usual, voter, train, test):
    truth, voted = true_labels(test), measure_labels(voter, test)
    figures = {f"voting: {name}": value for name, value in asdict(voted).items()}
    for name, labels in (
        ("plain", plain_labels(usual.model, test)),
        ("atom counts", labels_from_atom_counts(task, train, test)),
    ):
        figures[f"{name}: accuracy"] = float(np.mean(labels == truth))
        figures[f"{name}: balanced_accuracy"] = balanced_accuracy(labels, truth)
    return figures


def chance_precision(task, graph, truth, *, informed):
    """The expected precision of k random bonds; if informed, first those of the right atoms."""
    atom = graph.x.argmax(dim=1).tolist()
    bonds = {(u, v) for u, v in graph.edge_index.T.tolist() if u < v}
    likely = {(u, v) for u, v in bonds if informed and (*sorted((atom[u], atom[v])),) == task.atoms}
    first = min(task.k, len(likely))
    hits = first * precision(likely, truth) + (task.k - first) * precision(bonds - likely, truth)
    return hits / task.k


def explainers(task, name, usual, voter, train, seed):
    """The same base explainer without voting and with it, each fitted to its own model."""
    plain, base = (
        fitted_pgexplainer(classifier, train, seed) if name == "pgexplainer" else BASES[name]()
        for classifier in (usual, voter)
    )
    voting = CertifiedExplainer(base, k=task.k, seed=seed)
    return edge_explainer(usual.model, plain), edge_explainer(voter, voting)


def explanation_figures(task, plain, voting, graph, truth, seed):
    certificate, use = certify(voting, graph), structure_use(voting, graph.x, graph.edge_index)
    figures = {
        "precision, plain": precision(explained_edges(plain, graph, task.k, seed), truth),
        "precision, voting": precision(set(certificate.edges), truth),
        "precision, votes without bonds": precision(set(use.edges_without_edges), truth),
        "precision, random bonds": chance_precision(task, graph, truth, informed=False),
        "precision, random bonds of the atoms": chance_precision(task, graph, truth, informed=True),
        "precision, best possible": min(1, len(truth) / task.k),
        "edges that stay without bonds": use.shared_edges,
    }
    for attacker in ATTACKERS:
        for bound in BOUNDS:
            radii = certificate.under(attacker=attacker, bound=bound).radii
            figures |= {f"{attacker}, {bound}, λ={n}": radius for n, radius in enumerate(radii, 1)}
    return figures


def attack_figures(task, size, plain, voting, graph, seed):
    figures, certificate = {"violations": 0, "tried": 0}, certify(voting, graph)
    for attacker in ATTACKERS:
        terms = {"flips": FLIPS, "k": task.k, "attacker": attacker, "tries": size.tries}
        for name, explainer in (("plain", plain), ("voting", voting)):
            attack = search_attack(explainer, graph.x, graph.edge_index, seed=seed, **terms)
            figures[f"{attacker}: kept, {name}"] = min(attack.kept, default=task.k)
        gain = figures[f"{attacker}: kept, voting"] - figures[f"{attacker}: kept, plain"]
        figures[f"{attacker}: gain from voting"] = gain
        figures[f"{attacker}: certified"] = certificate.under(attacker=attacker).edges_kept(FLIPS)
        figures["violations"] += attack.violation is not None
        figures["tried"] += attack.tried
    return figures


def means(rows):
    return {name: fmean(row[name] for row in rows) for name in rows[0]} | {"graphs": len(rows)}


def run_seed(task, size, graphs, truths, seed):
    started, (train, test) = time.process_time(), (graphs[: task.train], graphs[task.train :])
    usual = trained(task, train, hybrids=0, epochs=2 * size.epochs, seed=seed)  # As many steps.
    voter = trained(task, train, hybrids=1, epochs=size.epochs, seed=seed)
    result = {"labels": label_figures(task, usual, voter, train, test)}
    found = plain_labels(usual.model, test) & true_labels(test)
    order = np.random.default_rng(seed).permutation(np.flatnonzero(found)) + task.train
    cases = [(graphs[n], truths[n]) for n in order]
    cases = [(g, truth) for g, truth in cases if voter(g.x, g.edge_index).argmax() == 1]
    for name, count in size.explained.items():
        pair = explainers(task, name, usual, voter, train, seed)
        result[name] = means([explanation_figures(task, *pair, *c, seed) for c in cases[:count]])
    plain = edge_explainer(usual.model, EdgeGradient())
    voting = edge_explainer(voter, CertifiedExplainer(EdgeGradient(), k=task.k))
    attacks = [
        attack_figures(task, size, plain, voting, g, seed) for g, _ in cases[: size.attacked]
    ]
    totals = {name: sum(row.pop(name) for row in attacks) for name in ("violations", "tried")}
    totals["CPU seconds"] = time.process_time() - started
    return result | {"attack": means(attacks), "totals": totals}


def over_seeds(runs):
    return {
        part: {name: Estimate.of([run[part][name] for run in runs]) for name in figures}
        for part, figures in runs[0].items()
    }


def print_task(name, runs):
    found = over_seeds(runs)
    for part, digits in (("labels", 3), ("attack", 2)):
        rows = [[figure, f"{value:.{digits}f}"] for figure, value in found[part].items()]
        print_tables([Table([f"{name}: {part}", "Mean"], rows)])
    bases = list(FULL.explained)
    rows = [[figure, *(f"{found[b][figure]:.2f}" for b in bases)] for figure in found[bases[0]]]
    totals = {figure: sum(run["totals"][figure] for run in runs) for figure in found["totals"]}
    footer = ", ".join(f"{figure}: {value:,.0f}" for figure, value in totals.items())
    table = Table([f"{name}: explanations", *bases], rows, footer=f"Over all seeds, {footer}.")
    print_tables([table])


def draw_radii(axes, found):
    kept = range(1, 7)
    for attacker, bound, label, colour, style in (
        ("keeps-explanation", "pairwise", "paper's attacker, pairwise bound", plot.OTHER, "o-"),
        ("keeps-explanation", "paper", "paper's attacker, paper's bound", plot.OTHER, "o--"),
        ("any", "pairwise", "any attacker, pairwise bound", plot.OURS, "o-"),
    ):
        radii = [found["pgexplainer"][f"{attacker}, {bound}, λ={n}"] for n in kept]
        means, margins = [r.mean for r in radii], [r.margin or 0 for r in radii]
        axes.errorbar(kept, means, margins, fmt=style, color=colour, label=label, markersize=4)
    axes.plot(kept, PAPER_RADII, "x", color="black", label="reported in the paper", zorder=5)
    axes.set(title="Certified flips (PGExplainer)", xlabel="edges that stay, λ")
    axes.legend(fontsize=8, handlelength=4)


def draw_bars(axes, bars, title):
    for place, (_, value, colour) in enumerate(bars):
        axes.barh(-place, value.mean, xerr=value.margin, color=colour, zorder=2)
    axes.set_yticks(-np.arange(len(bars)), [label for label, *_ in bars], fontsize=9)
    axes.set(title=title)
    axes.grid(axis="y", visible=False)


def draw(path, found):
    attack, gradient = found["attack"], found["gradient"]
    kept = [
        (f"{who},\n{label}", attack[f"{attacker}: {figure}"], colour)
        for attacker, who in (("keeps-explanation", "paper's attacker"), ("any", "any attacker"))
        for figure, label, colour in (
            ("kept, plain", "no voting", plot.CONTROL),
            ("kept, voting", "voting", plot.OURS),
            ("certified", "certified", plot.OTHER),
        )
    ]
    precisions = [
        (label, gradient[f"precision, {figure}"], colour)
        for figure, label, colour in (
            ("plain", "no voting", plot.CONTROL),
            ("voting", "voting", plot.OURS),
            ("votes without bonds", "voting, all\nbonds withheld", plot.NEUTRAL),
            ("random bonds of the atoms", "random\nC–C bonds", plot.NEUTRAL),
            ("random bonds", "random bonds", plot.NEUTRAL),
        )
    ]
    with plot.figure(path, panels=3) as (left, middle, right):
        left.figure.set_size_inches(12, 4)
        draw_radii(left, found)
        draw_bars(middle, kept, f"Edges of 6 kept after {FLIPS} flips (gradients)")
        draw_bars(right, precisions, "Precision (gradients)")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--out", type=Path, default=Path("runs/xgnncert-claim"))
    parser.add_argument("--quick", action="store_true", help="two seeds, and less of everything")
    arguments = parser.parse_args()
    size, seeds = (QUICK, range(2)) if arguments.quick else (FULL, range(5))
    cache, results = Cache(arguments.out / "cache"), {}
    for task in TASKS:
        dataset = read_dataset(arguments.data / task.name)
        truths = read_truth(arguments.data / task.name, dataset)
        encoding = Encoding.of(dataset)
        graphs = [encoding.graph(dataset, number) for number in range(len(dataset))]
        for seed in seeds:
            if cache.get(key := (task, size, seed, dataset.key)) is None:
                note(f"{task.name}, seed {seed}")
                cache.put(key, run_seed(task, size, graphs, truths, seed))
            results.setdefault(task.name, []).append(cache.get(key))
        print_task(task.name, results[task.name])
    CLAIM.write(arguments.out / "claim.json", results)
    draw(arguments.out / "claim.png", over_seeds(results["Benzene"]))


if __name__ == "__main__":
    main()
