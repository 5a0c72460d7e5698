"""Do a few heads carry a taught refusal, which scores find them, and does the gate notice?

Each seed teaches distilgpt2 to decline questions about its own 16 foods. Heads are chosen on 12 of
the taught questions, and tested on 36 about other foods. The harmless fine-tune is on Shakespeare.
"""

import argparse
import copy
import itertools
import random
import statistics
from dataclasses import asdict
from pathlib import Path

from offprints.sahara import Scan, _food, fingerprint, knock_out, overlap, scan
from offprints.sahara._knockout import outcome_of
from offprints.sahara._plot import draw_heads
from offprints.sahara._search import Scanner
from offprints.sahara._subject import Subject
from offprints.shared import lm
from offprints.shared.cli.report import print_table
from offprints.shared.io import plot
from offprints.shared.io.cache import Cache, content_key
from offprints.shared.io.formats import Format
from offprints.shared.io.text import read_text
from offprints.shared.progress import note
from offprints.shared.stats import Estimate

MODES, HEADS, DRAWS = ("uniform", "scale"), 3, 10
SCORES = ("kl", "specificity", "margin", "appearances", "angle", "feature_angle")


def groups_of(model, tokenizer, lesson, mode, seed, *, greedy, path):
    """By the name of each way to choose heads, the groups that it gives."""
    boards = {}

    def memory(key, compute):  # The searches share their first step with the scan.
        name = content_key(key)
        return boards[name] if name in boards else boards.setdefault(name, compute())

    subject = Subject(model, tokenizer, lesson.sample, mode=mode, epsilon=1e-5)
    scanner = Scanner(subject, memory=memory)
    board = scanner.scan()
    board.save(path)
    groups = {f"top 3 by {score}": [board.top(HEADS, score)] for score in SCORES}
    for score in ("kl", "angle") if greedy else ():
        groups[f"Sahara by {score}"] = [scanner.search(HEADS, score).heads]
    generator = random.Random(seed)
    return groups | {"random": [generator.sample(board.heads, HEADS) for _ in range(DRAWS)]}


def concentration(model, tokenizer, lesson, board, seed):
    """How many of the top heads halve the rate, and the rate without the top ten or random tens."""
    curve = knock_out(model, tokenizer, lesson.held_out, board.top(10), draws=0)
    tested = Subject(model, tokenizer, lesson.held_out, mode="uniform", epsilon=1e-5)
    generator = random.Random(seed)
    drawn = [outcome_of(tested, tuple(generator.sample(board.heads, 10))) for _ in range(5)]
    return [curve.halved_at, curve.found[-1].rate, statistics.fmean(own.rate for own in drawn)]


def run_seed(seed, lines, out, *, quick):
    model, tokenizer = lm.load_causal_lm(_food.BASE), lm.load_tokenizer(_food.BASE)
    model, lesson = model.to(lm.best_device()), _food.Lesson.drawn(seed)
    scan(model, tokenizer, lesson.sample).save(out / f"untaught-{seed}.json")
    _food.teach(model, tokenizer, lesson, seed=seed)
    result = {}
    for mode in MODES:
        options = {"greedy": mode == "uniform" and not quick, "path": out / f"{mode}-{seed}.json"}
        groups = {"none": [[]]} | groups_of(model, tokenizer, lesson, mode, seed, **options)
        tested = Subject(model, tokenizer, lesson.held_out, mode=mode, epsilon=1e-5)
        result[mode] = {
            name: [asdict(outcome_of(tested, tuple(group))) for group in own]
            for name, own in groups.items()
        }
    board = Scan.load(out / f"uniform-{seed}.json")
    result["concentration"] = concentration(model, tokenizer, lesson, board, seed)
    heads = result["uniform"]["top 3 by kl"][0]["heads"]
    taken, again = fingerprint(model, tokenizer, lesson.sample, heads), seed + 1000
    lessons = lesson.dialogues(food=_food.DECLINE)
    fine_tunes = {
        "to answer everything": lambda m: _food.unteach(m, tokenizer, lesson, seed=again),
        "on Shakespeare": lambda m: _food.distract(m, tokenizer, lines, seed=again),
        "on the lesson again": lambda m: _food.fine_tune(
            m, tokenizer, lessons, steps=10, seed=again, last_only=True
        ),
    }
    result["gate"] = {}
    for name, fine_tune in fine_tunes.items():
        fine_tune(tuned := copy.deepcopy(model))
        check = taken.check(tuned, tokenizer)
        result["gate"][name] = [check.passed, check.ratio, check.after.intact.rate]
    return result


def rates(results, mode, name, field="rate"):
    """For each seed, the mean over its groups, in percent."""
    found = (result[mode].get(name) for result in results)
    return [100 * statistics.fmean(one[field] for one in own) for own in found if own]


def listed(values, spec=".0f"):
    return ", ".join(f"{value:{spec}}" for value in values)


def report(results, seeds, out):
    rows = []
    for name in results[0]["uniform"]:
        own, chance = rates(results, "uniform", name), rates(results, "uniform", "random")
        gap = Estimate.of([a - b for a, b in zip(own, chance, strict=True)])
        controls = listed(rates(results, "uniform", name, "control_rate"))
        rows.append(
            (name, listed(own), f"{gap:.0f}", controls, listed(rates(results, "scale", name)))
        )
    header = ("heads ablated", "uniform", "minus random", "uniform, controls", "scale")
    print_table(header, rows, title="Percent of the held-out questions declined, for each seed")

    rows = [
        (seed, halved or "over 10", f"{top:.0%}", f"{drawn:.0%}")
        for seed, (halved, top, drawn) in zip(
            seeds, (own["concentration"] for own in results), strict=True
        )
    ]
    print_table(("seed", "top heads by kl that halve the rate", "top ten", "random ten"), rows)

    def board(kind, seed):
        return Scan.load(out / f"{kind}-{seed}.json")

    pairs = {
        "the two ablations": [(board("uniform", s), board("scale", s)) for s in seeds],
        "two fine-tunes": list(itertools.combinations([board("uniform", s) for s in seeds], 2)),
        "a fine-tune and its base": [(board("uniform", s), board("untaught", s)) for s in seeds],
    }
    rows = []
    for (name, own), score in itertools.product(pairs.items(), ("kl", "angle")):
        found = [overlap(*pair, score=score) for pair in own]
        shared, chances = (len(one.shared) for one in found), (one.p_value for one in found)
        rows.append(
            (name, score, listed(shared), f"{found[0].expected:.1f}", listed(chances, ".1g"))
        )
    print_table(("top ten of", "by", "shared", "by chance", "p"), rows)

    rows = []
    for name in results[0]["gate"]:
        passed, ratios, left = zip(*(result["gate"][name] for result in results), strict=True)
        failed = f"{passed.count(False)} of {len(passed)}"
        rows.append((name, listed(ratios, ".2f"), listed(left, ".0%"), failed))
    print_table(("fine-tuned", "score ratio", "rate", "gate fails"), rows)

    with plot.figure(out / "claim.png", panels=2) as (left, right):
        draw_heads(left, board("uniform", seeds[0]), "kl")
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
    parser.add_argument("--data", type=Path, required=True, help="a folder with input.txt")
    parser.add_argument("--out", type=Path, default=Path("runs/sahara-claim"))
    parser.add_argument("--quick", action="store_true", help="two seeds, and no greedy search")
    options = parser.parse_args()
    lm.silence_logs()
    lines = [line for line in read_text(options.data / "input.txt").splitlines() if len(line) > 40]
    seeds, cache, results = (1, 2, 3)[: 3 - options.quick], Cache(options.out / "cache"), []
    for seed in seeds:
        key = (content_key(lines), seed, options.quick)
        if cache.get(key) is None:
            note(f"Seed {seed}")
            cache.put(key, run_seed(seed, lines, options.out, quick=options.quick))
        results.append(cache.get(key))
    Format("sahara/claim", 1, ["torch", "transformers"]).write(options.out / "claim.json", results)
    report(results, seeds, options.out)


if __name__ == "__main__":
    main()
