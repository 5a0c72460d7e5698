"""Can one decide sensitivity for every feature of real models? Each gets ten seconds.

The controls are the features that no tree uses, the paper's encoding on the same questions, and
its precision against the share of its solutions that replay.
"""

import argparse
import collections
import itertools
import time
from contextlib import closing
from pathlib import Path

import numpy as np
from models import MODELS, fitted

from offprints.senspb import Solver, audit, check, load
from offprints.senspb._adapters.solver_process import solutions
from offprints.senspb._method.kernels import compile_kernels
from offprints.senspb._method.plot import draw_gaps
from offprints.senspb._method.validate import make_question
from offprints.senspb._method.verifier import Verifier
from offprints.shared.cli.report import Table, print_tables
from offprints.shared.io import plot
from offprints.shared.io.cache import Cache
from offprints.shared.io.formats import Format
from offprints.shared.progress import note

SECONDS, SEEDS, PAPERS_GAP = 10, (0, 1, 2), 0.15
WAYS = {"search": "local search", "bound": "pair bound", "solver": "solver", None: "unknown"}


def decide_all(ensemble, seed, gap):
    results = [
        check(ensemble, [name], gap=gap, timeout=SECONDS, seed=seed) for name in ensemble.features
    ]
    return [[result.verdict, result.decided_by, result.seconds] for result in results]


def first_solution(ensemble, feature, precision):
    """Whether the paper's encoding answers in time, and whether its first pair replays."""
    solver = Solver(encoding="paper", precision=precision, shortcuts=False)
    verifier = Verifier(ensemble, None, allow_missing=False, solver=solver)
    question, free = (
        make_question(ensemble._forest, PAPERS_GAP, 0.5, None),
        verifier.free([feature]),
    )
    (goal,) = question.goals()
    arguments = verifier.encoding_arguments(free, goal)
    try:
        with closing(solutions(solver.name, arguments, time.monotonic() + SECONDS)) as found:
            cells = next(found, None)
    except TimeoutError:
        return "unknown"
    if cells is None:
        return "insensitive"
    return "replays" if verifier._witnesses.confirm(cells, free, question, None) else "misses"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="a folder with magic04.csv.gz")
    parser.add_argument("--out", type=Path, default=Path("runs/senspb-claim"))
    parser.add_argument("--quick", action="store_true", help="one seed, and no paper's encoding")
    options = parser.parse_args()
    cache = Cache(options.out / "cache")

    def recall(key, compute, *arguments):
        if cache.get(key) is None:
            note(", ".join(map(str, key)))
            cache.put(key, compute(*arguments))
        return cache.get(key)

    ensembles = {name: load(fitted(name, options.data), missing=np.nan) for name in MODELS}
    compile_kernels(Verifier(ensembles["magic 50×4"], None, allow_missing=None).grid)
    rows, decided, seeds = [], {}, SEEDS[:1] if options.quick else SEEDS
    for gap, (name, ensemble) in itertools.product((0, PAPERS_GAP), ensembles.items()):
        runs = [recall((name, seed, gap), decide_all, ensemble, seed, gap) for seed in seeds]
        decided[name] = runs  # The paper's gap comes last, and is the one that is drawn.
        for answers in zip(*runs, strict=True):
            assert len({verdict for verdict, *_ in answers} - {"unknown"}) <= 1
        used = [[answer for answer in run if answer[1] != "unused"] for run in runs]
        ways = collections.Counter(way for _, way, _ in used[0])
        seconds = [answer[2] for run in used for answer in run]
        rows.append(
            (
                *(
                    gap,
                    name,
                    len(runs[0]) - len(used[0]),
                    len(used[0]),
                    *(ways[way] for way in WAYS),
                ),
                ", ".join(str(sum(answer[0] != "unknown" for answer in run)) for run in used),
                *(f"{1000 * np.median(seconds):.1f}", f"{max(seconds):.1f}"),
            )
        )
    header = (
        "gap",
        "model",
        "unused",
        "used",
        *WAYS.values(),
        "decided, by seed",
        "median ms",
        "most s",
    )
    table = Table(
        header,
        rows,
        title="Every feature, at our gap and at the paper's. The ways are the first seed's.",
    )
    print_tables([table])

    name, rows, paper = "magic 50×4", [], {}
    for precision in () if options.quick else (10 * MODELS[name][1], 2**20):
        paper[precision] = found = [
            recall((name, feature, precision), first_solution, ensembles[name], feature, precision)
            for feature in ensembles[name].features
        ]
        for answer, (verdict, *_) in zip(found, decided[name][0], strict=True):
            assert (answer, verdict) not in (
                ("insensitive", "sensitive"),
                ("replays", "insensitive"),
            )
        rows.append((precision, *map(found.count, ("replays", "misses", "insensitive", "unknown"))))
    header = ("precision", "pair replays", "pair misses", "insensitive", "unknown")
    print_tables([Table(header, rows, title=f"The paper's encoding on {name}")])

    Format("senspb/claim", 1, ["numba"]).write(options.out / "claim.json", [decided, paper])
    with plot.figure(options.out / "claim.png", panels=2) as (left, right):
        for name, runs in decided.items():
            used = [answer for run in runs for answer in run if answer[1] != "unused"]
            times = sorted(seconds for verdict, _, seconds in used if verdict != "unknown")
            shares = 100 * np.arange(1, len(times) + 1) / len(used)
            left.step([*times, SECONDS], [*shares, shares[-1]], where="post", label=name)
        left.set(title="Features decided", xlabel="seconds", ylabel="percent", xscale="log")
        left.xaxis.set_major_formatter("{x:g}")
        left.legend()
        audited = audit(ensembles["magic 50×4"], gap=PAPERS_GAP, timeout=4)
        draw_gaps(right, audited._bars(), audited.gap)
        right.set_title("An audit of magic 50×4: each feature's largest gap")


if __name__ == "__main__":
    main()
