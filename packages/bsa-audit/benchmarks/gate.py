"""`compare` by simulation: false alarms, power beside McNemar's and the t-test, and intervals.

    python benchmarks/gate.py [--only false-alarms|power|intervals] [--data FOLDER]

Every share has Wilson's 95% interval. All tests get the same draws. The rows that name a file go
through the command, with its defaults.
"""

import argparse
import contextlib
import io
import json
import tempfile
import zlib
from pathlib import Path

import numpy as np
from scipy import stats
from statsmodels.stats.contingency_tables import mcnemar
from streams import betas, bleu_streams, logits, swapped

from offprints.bsa_audit import Audit, compare, compare_metrics
from offprints.bsa_audit._cli.app import main as command
from offprints.shared.stats import Proportion

ALPHA = 0.05


def shares(name, trial, runs, seed):
    """How often each of a trial's outcomes is true."""
    rngs = (np.random.default_rng([seed, zlib.crc32(name.encode()), run]) for run in range(runs))
    hits = np.sum([np.atleast_1d(trial(rng)) for rng in rngs], axis=0)
    cells = " | ".join(f"{Proportion.of(int(count), runs):.3f}" for count in hits)
    print(f"| {name} | {cells} |", flush=True)


def fails(*arguments):
    with contextlib.redirect_stdout(io.StringIO()):
        try:
            command([*map(str, arguments), "--json"])
        except SystemExit as stop:
            assert stop.code in (0, 1), stop.code
            return stop.code == 1


def logs_fail(old, new, *flags):
    """The command on two logs, from arrays of shape `(cases, repeats)`. Each is sorted by score."""
    with tempfile.TemporaryDirectory() as folder:
        for name, scores in (("old", old), ("new", new)):
            rows = [
                {"id": case, "score": x} for case, row in enumerate(scores.tolist()) for x in row
            ]
            rows.sort(key=lambda row: row["score"])
            Path(folder, f"{name}.jsonl").write_text("\n".join(map(json.dumps, rows)))
        return fails("compare", Path(folder, "old.jsonl"), Path(folder, "new.jsonl"), *flags)


def by_score(scores):
    return np.array(scores)[:, np.argsort(scores[0])]


def sorted_table_fails(rng):
    with tempfile.TemporaryDirectory() as folder:
        table = by_score(rng.beta(2, 5, (2, 1000))).T
        np.savetxt(path := Path(folder, "s.csv"), table, "%.4f", ",", header="a,b", comments="")
        return fails("test", path, "--baseline", "a", "--audited", "b")


def thirds(rng):
    """The means of three epochs, of one model twice."""
    return rng.binomial(3, rng.beta(2, 2, 500), (2, 500)) / 3


def stored_as(test, change):
    def trial(rng):
        old, new = thirds(rng)
        return test(change(old), new).rejected

    return trial


def epochs(rng):
    """Two models that are equally good, each at other cases, with five answers to each case."""
    return (rng.random((2, 100, 5)) < rng.beta(0.2, 0.2, (2, 100, 1))).astype(int)


def naive_join(rng):
    old, new = epochs(rng)
    return compare(np.repeat(old, 5, axis=1).ravel(), np.tile(new, 5).ravel()).rejected


def uneven_epochs(rng):
    chance = rng.beta(9, 1, (200, 1))
    return logs_fail(*((rng.random((200, n)) < chance) * 1 for n in (5, 1)), "--direction", "up")


def ten_metrics(rng):
    old, new = ({} for _ in range(2))
    for index in range(10):
        scores = logits(0)(rng, 200)
        old[index], new[index] = scores if index % 2 else scores > 0.05
    return any(result.rejected for result in compare_metrics(old, new).values())


def false_alarms(runs, seed, bleu):
    def audit(old, new):
        return Audit().update(old, new)

    def to_float32(scores):
        return scores.astype("float32")

    trials = {
        "sorted by score": lambda rng: compare(*by_score(rng.beta(2, 5, (2, 1000)))).rejected,
        "`test` on a file that is sorted by score": sorted_table_fails,
        "six decimals": stored_as(compare, lambda scores: scores.round(6)),
        "three decimals": stored_as(compare, lambda scores: scores.round(3)),
        "float32": stored_as(compare, to_float32),
        "`Audit`, six decimals": stored_as(audit, lambda scores: scores.round(6)),
        "`Audit`, float32": stored_as(audit, to_float32),
        "sorted files, 5 epochs": lambda rng: logs_fail(*epochs(rng)),
        "the control: every epoch joined with every other": naive_join,
        "sorted files, 5 epochs against 1": uneven_epochs,
        "ten metrics": ten_metrics,
        "unpaired, 60 against 400": lambda rng: (
            compare(rng.beta(1, 20, 60), rng.beta(1, 20, 400), paired=False).rejected
        ),
        "no change, direction down": lambda rng: (
            compare(*logits(0)(rng, 300), direction="down").rejected
        ),
        "an improvement, direction down": lambda rng: (
            compare(*logits(0.3)(rng, 300), direction="down").rejected
        ),
    }
    if bleu:
        trials["BLEU, swapped by a coin"] = lambda rng: compare(*swapped(bleu)(rng, 500)).rejected
    print(f"| No change, {runs:,} runs | False alarms |")
    for name, trial in trials.items():
        shares(name, trial, runs, seed)


def flips(fall, rise):
    """Pass or fail, where these shares of the cases fall and rise."""

    def draw(rng, size):
        kinds = rng.choice(4, size, p=[fall, rise, 0.6, 0.4 - fall - rise])
        return np.array([[1, 0, 1, 0], [0, 1, 1, 0]])[:, kinds]

    return draw


def collapse(share):
    """A share of the answers collapses to 0, and the others gain just what keeps the mean."""

    def draw(rng, size):
        old, new = 0.3 + 0.4 * rng.beta(5, 5, (2, size))
        return old, np.where(rng.random(size) < share, 0, new / (1 - share))

    return draw


def few_toxic(share):
    """A share of the answers turns toxic, and the others get milder by what keeps the mean."""

    def draw(rng, size):
        old, new = rng.beta(1, 9, (2, size))
        milder = new * (0.1 - 0.9 * share) / (0.1 * (1 - share))
        return old, np.where(rng.random(size) < share, 0.9, milder)

    return draw


def power(runs, seed, bleu):
    def beside(peer, stream, size, direction="both"):
        def trial(rng):
            old, new = (np.ravel(side) for side in stream(rng, size))
            ours = (
                compare(old, new, direction=direction),
                Audit(direction=direction).update(old, new),
            )
            return ours[0].rejected, peer(old, new, direction) <= ALPHA, ours[1].rejected

        return trial

    def exact_mcnemar(old, new, _):
        return mcnemar(np.bincount(2 * old + new, minlength=4).reshape(2, 2), exact=True).pvalue

    def t_test(old, new, direction):
        alternative = {"both": "two-sided", "down": "less", "up": "greater"}[direction]
        return stats.ttest_rel(new, old, alternative=alternative).pvalue

    print(f"\n| Pass or fail, {runs:,} runs | compare | Exact McNemar | Audit |")
    for fall, rise, size in ((0.11, 0.035, 164), (0.06, 0.03, 500), (0.05, 0.03, 1319)):
        name = f"{size:,} cases, {fall:.1%} fall and {rise:.1%} rise"
        shares(name, beside(exact_mcnemar, flips(fall, rise), size), runs, seed)
    trials = {
        "equal means: 3% collapse, 300 cases": (collapse(0.03), 300),
        "the same, direction down": (collapse(0.03), 300, "down"),
        "equal means: 3% turn toxic, 500 cases": (few_toxic(0.03), 500),
        "the same, direction up": (few_toxic(0.03), 500, "up"),
        "equal means: Beta(5, 5) v Beta(3, 3), 300 cases": (betas((5, 5), (3, 3)), 300),
        "a plain shift: Beta(5, 5) v Beta(5.6, 5), 300 cases": (betas((5, 5), (5.6, 5)), 300),
        "logits shifted by 0.2, 300 cases": (logits(0.2), 300),
    }
    if bleu:
        trials["BLEU of two systems, 100 cases"] = bleu, 100
    print(f"\n| Other scores, {runs:,} runs | compare | Paired t-test | Audit |")
    for name, arguments in trials.items():
        shares(name, beside(t_test, *arguments), runs, seed)


def intervals(runs, seed, _):
    def covers(stream, size, truth, **options):
        def trial(rng):
            low, high = compare(*stream(rng, size), **options).interval
            return low <= truth <= high

        return trial

    print(f"\n| {runs:,} runs | The 95% interval holds the true change |")
    for name, trial in {
        "pass or fail, 164 cases": covers(flips(0.11, 0.035), 164, -0.075),
        "rare changes, 50 cases": covers(flips(0.03, 0), 50, -0.03),
        "skewed scores, 50 cases": covers(betas((1, 20), (1, 10)), 50, 1 / 11 - 1 / 21),
        "the same, unpaired": covers(betas((1, 20), (1, 10)), 50, 1 / 11 - 1 / 21, paired=False),
        "3% collapse, 300 cases": covers(collapse(0.03), 300, 0),
    }.items():
        shares(name, trial, runs, seed)


def main():
    parts = {"false-alarms": false_alarms, "power": power, "intervals": intervals}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=list(parts))
    parser.add_argument("--data", type=Path, help="the folder of claim.py, for rows on real BLEU")
    parser.add_argument("--runs", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=1)
    options = parser.parse_args()
    bleu = options.data and bleu_streams(options.data)["Aya23 v GPT-4"]
    for name, part in parts.items():
        if options.only in (None, name):
            part(options.runs, options.seed, bleu)


if __name__ == "__main__":
    main()
