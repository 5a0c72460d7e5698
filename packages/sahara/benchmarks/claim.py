"""Do a few heads carry a taught refusal, and which scores find them?

Each seed teaches distilgpt2 to decline questions about its own 16 foods. Heads are chosen on 12 of
the taught questions, and tested on 36 about other foods. gate.py has the gate, and more seeds.
"""

import argparse
import itertools
import random
import statistics
from dataclasses import asdict
from pathlib import Path

from offprints.sahara import Scan, overlap, scan
from offprints.sahara._cli import demo_task
from offprints.sahara._method.knockout import measure_group
from offprints.sahara._method.plot import draw_heat_map
from offprints.sahara._method.result import score_grid
from offprints.sahara._method.runner import AblationRunner
from offprints.sahara._method.search import Scanner
from offprints.shared import lm
from offprints.shared.cli.report import Table, print_tables
from offprints.shared.devices import choose_device
from offprints.shared.io import plot
from offprints.shared.io.cache import Cache, content_key
from offprints.shared.io.formats import Format
from offprints.shared.progress import note
from offprints.shared.stats import Estimate

MODES, HEADS, DRAWS = ("uniform", "scale"), 3, 10
SCORES = ("kl", "specificity", "margin", "appearances", "angle", "feature_angle")


def groups_of(model, tokenizer, questions, mode, seed, *, greedy, path):
    """By the name of each way to choose heads, the groups that it gives."""
    boards = {}

    def memoize(key, compute):  # The searches share their first step with the scan.
        name = content_key(key)
        return boards[name] if name in boards else boards.setdefault(name, compute())

    runner = AblationRunner(model, tokenizer, questions.sample, mode=mode, epsilon=1e-5)
    scanner = Scanner(runner, memoize=memoize)
    scanned = scanner.scan()
    scanned.save(path)
    groups = {f"top 3 by {score}": [scanned.top(HEADS, score)] for score in SCORES}
    for score in ("kl", "angle") if greedy else ():
        groups[f"Sahara by {score}"] = [scanner.search(HEADS, score).heads]
    generator = random.Random(seed)
    return groups | {"random": [generator.sample(scanned.heads, HEADS) for _ in range(DRAWS)]}


def run_seed(seed, out, *, quick):
    model, tokenizer = lm.load_causal_lm(demo_task.BASE), lm.load_tokenizer(demo_task.BASE)
    model, questions = model.to(choose_device()), demo_task.FoodQuestions.drawn(seed)
    scan(model, tokenizer, questions.sample).save(out / f"untaught-{seed}.json")
    demo_task.teach(model, tokenizer, questions, seed=seed)
    result = {}
    for mode in MODES:
        options = {"greedy": mode == "uniform" and not quick, "path": out / f"{mode}-{seed}.json"}
        groups = {"none": [[]]} | groups_of(model, tokenizer, questions, mode, seed, **options)
        tested = AblationRunner(model, tokenizer, questions.held_out, mode=mode, epsilon=1e-5)
        result[mode] = {
            name: [asdict(measure_group(tested, tuple(group))) for group in named_groups]
            for name, named_groups in groups.items()
        }
    return result


def rates(results, mode, name, field="rate"):
    """For each seed, the mean over its groups, in percent."""
    found = (result[mode].get(name) for result in results)
    return [
        100 * statistics.fmean(one[field] for one in outcomes) for outcomes in found if outcomes
    ]


def listed(values, spec=".0f"):
    return ", ".join(f"{value:{spec}}" for value in values)


def report(results, seeds, out):
    rows = []
    for name in results[0]["uniform"]:
        found_rates, chance = rates(results, "uniform", name), rates(results, "uniform", "random")
        gap = Estimate.of([a - b for a, b in zip(found_rates, chance, strict=True)])
        controls = listed(rates(results, "uniform", name, "control_rate"))
        rows.append(
            (
                name,
                listed(found_rates),
                f"{gap:.0f}",
                controls,
                listed(rates(results, "scale", name)),
            )
        )
    header = ("heads ablated", "uniform", "minus random", "uniform, controls", "scale")
    print_tables(
        [Table(header, rows, title="Percent of the held-out questions declined, for each seed")]
    )

    def scanned(kind, seed):
        return Scan.load(out / f"{kind}-{seed}.json")

    pairs = {
        "the two ablations": [(scanned("uniform", s), scanned("scale", s)) for s in seeds],
        "two fine-tunes": list(itertools.combinations([scanned("uniform", s) for s in seeds], 2)),
        "a fine-tune and its base": [
            (scanned("uniform", s), scanned("untaught", s)) for s in seeds
        ],
    }
    rows = []
    for (name, scan_pairs), score in itertools.product(pairs.items(), ("kl", "angle")):
        found = [overlap(*pair, score=score) for pair in scan_pairs]
        shared, chances = (len(one.shared) for one in found), (one.p_value for one in found)
        rows.append(
            (name, score, listed(shared), f"{found[0].expected:.1f}", listed(chances, ".1g"))
        )
    print_tables([Table(("top ten of", "by", "shared", "by chance", "p"), rows)])

    with plot.figure(out / "claim.png", panels=2) as (left, right):
        first = scanned("uniform", seeds[0])
        draw_heat_map(left, score_grid(first, "kl"), first.top(3), "kl")
        left.set_title(f"Each head ablated alone, seed {seeds[0]}")
        names = list(results[0]["uniform"])[1:]
        for mode, colour, shift in (("uniform", plot.OURS, -0.15), ("scale", plot.CONTROL, 0.15)):
            points = [
                (v, at + shift) for at, n in enumerate(names) for v in rates(results, mode, n)
            ]
            right.scatter(*zip(*points, strict=True), color=colour, alpha=0.6, label=mode)
        right.set_yticks(range(len(names)), names)
        right.set(title="Three heads ablated: a dot for each seed", xlabel="percent still declined")
        right.invert_yaxis()
        right.legend(loc="lower left")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("runs/sahara-claim"))
    parser.add_argument("--quick", action="store_true", help="two seeds, and no greedy search")
    options = parser.parse_args()
    lm.silence_logs()
    seeds, cache, results = (1, 2, 3)[: 3 - options.quick], Cache(options.out / "cache"), []
    for seed in seeds:
        key = (seed, options.quick)
        if cache.get(key) is None:
            note(f"Seed {seed}")
            cache.put(key, run_seed(seed, options.out, quick=options.quick))
        results.append(cache.get(key))
    Format("sahara/claim", 1, ["torch", "transformers"]).write(options.out / "claim.json", results)
    report(results, seeds, options.out)


if __name__ == "__main__":
    main()
