"""Finding a pair and proving that there is none, beside the paper's encoding and Veritas.

Veritas answers an easier question: whether two rows' margins can be far enough apart, wherever they
lie. It gets the best of several settings for each feature, and is timed without its set-up.
"""

import argparse
import math
import os
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from models import MODELS, data_of, fitted

from offprints.senspb import Solver, check, load
from offprints.senspb._method.kernels import compile_kernels
from offprints.senspb._method.verifier import Verifier
from offprints.shared.cli.report import Table, print_tables

MARGIN = math.log(0.65 / 0.35)
FOCAL, VERITAS_SECONDS = (0.05, 0.0001), 0.5  # At its default, 0.8, or at 0.5, it finds far less.
# The model, the feature, and the margin that both rows would have to pass.
PROOFS = (("magic 50×4", 7, MARGIN), ("magic 50×4", 9, 1.8), ("digits 300×6", 35, 1.5))
FIRST_CHECK = """
import time
from sklearn.datasets import load_breast_cancer
from sklearn.ensemble import GradientBoostingClassifier
X, y = load_breast_cancer(return_X_y=True, as_frame=True)
model = GradientBoostingClassifier(random_state=0).fit(X, y)
start = time.perf_counter()
from offprints.senspb import check
result = CALL
print(result.verdict, result.decided_by, f"{time.perf_counter() - start:.2f}")
"""
FIRST_CHECKS = {
    "with rows": 'check(model, ["worst texture"], rows=X)',
    "without": 'check(model, ["mean symmetry"])',
    "a proof": 'check(model, ["mean symmetry"], gap=0.15)',
}


def warm_up(ensemble):
    """Cut the domain up, and load the compiled search."""
    compile_kernels(Verifier(ensemble, None, allow_missing=None).grid)


def by_veritas(model, feature, seconds):
    """Its best time to a large enough difference, or infinity."""
    import veritas

    trees = veritas.get_addtree(model, silent=True)
    mapping = veritas.FeatMap([f"f{index}" for index in range(model.n_features_in_)])
    for index in range(model.n_features_in_):
        if index != feature:
            mapping.use_same_id_for(
                mapping.get_index(f"f{index}", 0), mapping.get_index(f"f{index}", 1)
            )
    difference = mapping.transform(trees, 0).concat_negated(mapping.transform(trees, 1))
    best = math.inf
    for focal in FOCAL:
        config = veritas.Config(veritas.HeuristicType.MAX_OUTPUT)
        config.focal_eps, config.ignore_state_when_worse_than = focal, 2 * MARGIN
        config.stop_when_num_solutions_exceeds, config.stop_when_optimal = 1, False
        search, start = config.get_search(difference), time.perf_counter()
        while not search.num_solutions() and time.perf_counter() - start < min(seconds, best):
            if search.steps(10) != veritas.StopReason.NONE:
                break
        if search.num_solutions() and search.get_solution(0).output >= 2 * MARGIN:
            best = min(best, time.perf_counter() - start)
    return best


def timed(*arguments, **options):
    start = time.perf_counter()
    return check(*arguments, **options), time.perf_counter() - start


def shown(seconds, limit):
    return f"{1000 * seconds:,.1f}" if seconds < limit else f"over {1000 * limit:,.0f}"


def pairs(options):
    models = {name: fitted(name, options.data) for name in MODELS}
    rows = []
    for name, model in models.items():
        start = time.perf_counter()
        ensemble = load(model, missing=math.nan)
        loading = time.perf_counter() - start
        warm_up(ensemble)
        found = [
            timed(ensemble, [at], gap=0.15, timeout=0.3) for at in range(len(ensemble.features))
        ]
        times = sorted((run[1], at) for at, run in enumerate(found) if run[0].pair is not None)
        ours, feature = times[len(times) // 2]  # The paper's gets the feature of our median.
        paper = Solver(encoding="paper", precision=10 * MODELS[name][1], shortcuts=False)
        result, theirs = timed(ensemble, [feature], gap=0.15, timeout=options.seconds, solver=paper)
        assert result.verdict != "insensitive"
        ratio = f"{'over ' if result.verdict == 'unknown' else ''}{theirs / ours:,.0f}"
        spread = times[:: -(-len(times) // 10)]
        peer = [by_veritas(model, at, VERITAS_SECONDS) for _, at in spread]
        quick = sorted(seconds for seconds in peer if seconds < math.inf)
        answered = f"{len(quick)} of {len(peer)}"
        answered += f", in {shown(quick[0], 1)} to {shown(quick[-1], 1)}" if quick else ""
        rows.append(
            (
                *(name, f"{loading:.2f}", len(times), shown(ours, 1), shown(times[-1][0], 1)),
                *(shown(theirs, options.seconds), ratio, answered),
            )
        )
    header = ("model", "load, s", "features", "median", "slowest", "paper's", "ratio", "Veritas")
    table = Table(header, rows, title="Milliseconds to a pair, for features that give one in 0.3 s")
    print_tables([table])


def proofs(options):
    rows = []
    for name, feature, margin in PROOFS:
        warm_up(ensemble := load(fitted(name, options.data), missing=math.nan))
        row, gap = [f"{name}, f{feature}, margin {margin:.2f}"], 1 / (1 + math.exp(-margin)) - 0.5
        for solver in (Solver(), Solver("cp-sat"), Solver(encoding="paper", shortcuts=False)):
            result, seconds = timed(
                ensemble, [feature], gap=gap, timeout=options.seconds, solver=solver
            )
            assert result.verdict != "sensitive"
            row.append(shown(seconds, options.seconds))
        rows.append(row)
    header = ("question", "default", "CP-SAT", "paper's")
    print_tables([Table(header, rows, title="Milliseconds to a proof")])


def first_check(_):
    rows = []
    for case, call in FIRST_CHECKS.items():
        with tempfile.TemporaryDirectory() as empty:
            command = [sys.executable, "-c", FIRST_CHECK.replace("CALL", call)]
            settings = os.environ | {"NUMBA_CACHE_DIR": empty}
            rows.append((case, *subprocess.check_output(command, env=settings, text=True).split()))
    title = (
        "The first check of a process, with its imports and nothing compiled: 100 trees of depth 3"
    )
    print_tables([Table(("question", "verdict", "decided by", "seconds"), rows, title=title)])


def counts(options):
    rows = []
    for name in ("magic 50×4", "magic 800×8"):
        given, ensemble = data_of("magic", options.data)[0], load(fitted(name, options.data))
        warm_up(ensemble)
        check(ensemble, [0], rows=given[:10])
        result, seconds = timed(ensemble, [1], rows=given)
        rows.append((name, len(given), result.flipped_rows, f"{seconds:.2f}"))
    title = "Counting the rows that some value of one feature flips"
    print_tables([Table(("model", "rows", "flip", "seconds"), rows, title=title)])


def main():
    parts = {"first": first_check, "counts": counts, "pairs": pairs, "proofs": proofs}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="a folder with magic04.csv.gz")
    parser.add_argument("--seconds", type=float, default=10, help="the paper's encoding's limit")
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    options = parser.parse_args()
    for name in options.only:
        parts[name](options)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    print_tables([f"Peak memory, without the solver's process: {peak:,.0f} MiB."])


if __name__ == "__main__":
    main()
