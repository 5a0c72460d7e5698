"""Do scores find smaller changes than labels or random search, and does `fast` save queries?

    python claim.py --data DIR [--out DIR] [--quick] [--only PART ...]

DIR holds imagenet-cc-photos (PNG files and labels.csv) and cifar10-small. Each image has its own
seed. Finished searches are kept in --out, so the same command resumes.
"""

import argparse
import math
import time
from functools import partial
from pathlib import Path

import numpy as np
import peers
import subjects
import torch
from scipy import stats

from offprints.gsbak import Paper, attack
from offprints.shared.cli.report import Table, print_tables
from offprints.shared.io import plot
from offprints.shared.io.cache import Cache
from offprints.shared.stats import Proportion

PRESETS = {
    "fast": "fast",
    "paper": "paper",
    "paper, labels only on the boundary": Paper(weights="decision"),
}


def ours(method, model, image, budget, seed, **options):
    result = attack(model, image, budget=budget, seed=seed, preset=PRESETS[method], **options)
    return result.history


def cached(cache, key, search):
    if (entry := cache.get(key)) is None:
        began = time.process_time()
        cache.put(key, entry := {"history": search(), "seconds": time.process_time() - began})
    return entry["history"]


def norms(histories, queries):
    """A failure is infinite."""
    return np.array([min((n for q, n in h if q <= queries), default=math.inf) for h in histories])


def median(values):
    """With the order statistics that hold the true median in at least 95% of samples."""
    values, outside = np.sort(values), int(stats.binom.ppf(0.025, len(values), 0.5))
    interval = f" ({values[outside - 1]:.3g} to {values[-outside]:.3g})" if outside else ""
    return f"{np.median(values):.3g}{interval}"


def compare(title, runs, marks):
    """Print median norms, and how `fast` does beside `paper` image by image."""
    budget, rows = marks[-1], []
    for method, histories in runs.items():
        *early, last = (norms(histories, mark) for mark in marks)
        found = f"{np.isfinite(last).sum()} of {len(last)}"
        rows.append(
            [method, *(f"{np.median(column):.3g}" for column in early), median(last), found]
        )
    fast, paper = norms(runs["fast"], budget), norms(runs["paper"], budget)
    needed = [
        next((queries for queries, norm in history if norm <= goal), math.inf) / budget
        for history, goal in zip(runs["fast"], paper, strict=True)
        if math.isfinite(goal)
    ]
    footer = f"fast is smaller on {(fast < paper).sum()}, and paper on {(paper < fast).sum()}."
    if needed:
        footer += f" Share of the budget in which fast reaches paper's norm: {median(needed)}."
    print_tables([Table(["Median norm at", *map(str, marks), "Found"], rows, title, footer)])


def least_norm(model, image, weights):
    logits = model(image[None])[0]
    top = logits.argmax()
    distances = (logits[top] - logits) / (weights[top] - weights).norm(dim=1)
    return float(distances.nan_to_num(math.inf).min())


def linear(args, cache):
    runs = {method: [] for method in PRESETS}
    for seed in range(3 if args.quick else 9):
        model, image, weights = subjects.linear(seed)
        exact = least_norm(model, image, weights)
        for method, histories in runs.items():
            search = partial(ours, method, model, image, 10_000, seed, reduction=1)
            history = cached(cache, ("linear", method, seed), search)
            histories.append([(queries, norm / exact) for queries, norm in history])
    compare("Linear models: norm over the exact minimum", runs, [300, 1000, 3000, 10_000])
    least = min(norms(histories, 10_000).min() for histories in runs.values())
    print(f"The smallest ratio of all is {least:.5f}.\n")


def resnet(args, cache):
    model, (count, budget) = subjects.resnet18(), (3, 500) if args.quick else (12, 1500)
    images = list(subjects.photos(args.data, model).values())[:count]

    def on_all_images(method, search, *more):
        return [
            cached(
                cache,
                ("resnet18", method, seed, budget, *more),
                partial(search, model, image, budget, seed, *more),
            )
            for seed, image in enumerate(images)
        ]

    runs = {method: on_all_images(method, partial(ours, method)) for method in ("fast", "paper")}
    runs["HopSkipJump"] = on_all_images("HopSkipJump", peers.hop_skip_jump)
    compare("resnet18, untargeted top-1", runs, [budget // 6, budget // 2, budget])
    radius = round(float(np.median(norms(runs["fast"], budget))), 4)
    if not math.isfinite(radius):
        return
    # Square Attack's queries lie on the sphere, to within rounding.
    square = on_all_images("Square Attack", peers.square, radius)
    runs["Square Attack"] = [[(q, min(norm, radius)) for q, norm in h] for h in square]
    hits = {method: int((norms(h, budget) <= radius).sum()) for method, h in runs.items()}
    rows = [[name, f"{n} of {count}", f"{Proportion.of(n, count):.2f}"] for name, n in hits.items()]
    print_tables([Table([f"Within {radius}", "Photos", "Share"], rows)])
    draw(args.out / "claim.png", runs, budget, radius)


def draw(path, runs, budget, radius):
    colours, queries = [plot.OURS, plot.OTHER, plot.CONTROL, plot.NEUTRAL], range(0, budget + 1, 5)
    with plot.figure(path, panels=2) as (left, right):
        for (method, histories), colour in zip(runs.items(), colours, strict=True):
            table = np.array([norms(histories, mark) for mark in queries])
            right.plot(queries, (table <= radius).mean(1), color=colour, label=method)
            if method != "Square Attack":
                left.plot(queries, np.median(table, 1), color=colour)
        left.set(title="Median L2 norm of the change", xlabel="queries", yscale="log")
        left.yaxis.set_major_formatter("{x:g}")
        left.yaxis.set_minor_formatter("")
        right.set(title=f"Share of photos that fall within {radius:.2f}", xlabel="queries")
        right.legend()


def cifar(args, cache):
    count, budget = (3, 2000) if args.quick else (9, 4000)
    singles, truth = subjects.cifar(args.data, "test")
    for task, k, targeted, multilabel in (
        ("Untargeted top-3", 3, False, False),
        ("Targeted top-3", 3, True, False),
        ("Multi-label, untargeted top-2", 2, False, True),
        ("Multi-label, targeted top-2", 2, True, True),
    ):
        path = args.out / ("multi.safetensors" if multilabel else "single.safetensors")
        model = subjects.small_network(args.data, path, multilabel=multilabel)
        images, labels = singles, truth[:, None]
        if multilabel:  # The split's classes come in turn, so shuffle it.
            order = torch.from_numpy(np.random.default_rng(0).permutation(len(truth) - 8))
            images, labels = subjects.mosaics(singles[order], truth[order])
        right = (model(images).argmax(1, keepdim=True) == labels).any(1)
        runs = {method: [] for method in PRESETS}
        for seed, index in enumerate(right.nonzero()[:count, 0].tolist()):
            true_labels = labels[index].unique().tolist()
            others = np.random.default_rng(seed).permutation(np.setdiff1d(range(10), true_labels))
            options = {"k": k, "targets": others[:k] if targeted else None, "reduction": 2}
            options["labels"] = true_labels if multilabel else None
            for method, histories in runs.items():
                search = partial(ours, method, model, images[index], budget, seed, **options)
                histories.append(cached(cache, (task, method, seed, budget), search))
        title = f"{task} (the top class is right on {right.float().mean():.0%})"
        compare(title, runs, [budget // 6, budget // 2, budget])


def rounded(args, cache):
    """Only probabilities with a few decimals are seen. Nothing was tuned on these seeds."""

    def race(title, cases, decimals, budget, **options):
        runs = {"fast": [], "paper": []}
        for seed, (model, image, unit) in enumerate(cases, 7000):

            def api(images, model=model):
                return model(images).softmax(1).round(decimals=decimals)

            for method, histories in runs.items():
                search = partial(
                    ours, method, api, image, budget, seed, scores="probabilities", **options
                )
                history = cached(cache, (title, decimals, method, seed, budget), search)
                histories.append([(queries, norm / unit) for queries, norm in history])
        compare(f"{title}, {decimals} decimals", runs, [budget // 2, budget])
        fast, paper = (norms(histories, budget) for histories in runs.values())
        print(f"Largest: fast {fast.max():.3g}, paper {paper.max():.3g}.")
        either = np.isfinite(fast) | np.isfinite(paper)
        ratios = np.sort(fast[either] / paper[either]).round(2)
        print(f"fast over paper, image by image: {ratios}\n")

    models = [subjects.linear(7000 + number) for number in range(3 if args.quick else 20)]
    cases = [(model, image, least_norm(model, image, weights)) for model, image, weights in models]
    for decimals in (1, 2, 3):
        race("Linear models: norm over the exact minimum", cases, decimals, 1500, reduction=1)
    model = subjects.resnet18()
    images = list(subjects.photos(args.data, model).values())[: 2 if args.quick else 6]
    race("resnet18", [(model, image, 1) for image in images], 2, 1000)


def main():
    parts = {part.__name__: part for part in (linear, resnet, cifar, rounded)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--out", type=Path, default=Path("runs/gsbak-claim"))
    parser.add_argument("--quick", action="store_true")
    parser.add_argument("--only", nargs="+", choices=parts, default=list(parts))
    args = parser.parse_args()
    for name in args.only:
        parts[name](args, Cache(args.out / "cache"))


if __name__ == "__main__":
    main()
