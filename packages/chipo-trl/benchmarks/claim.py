"""Where DPO's reward rises and then falls, do χPO and `max_kl` keep the gain? Two tasks.

`exact` is the enumerable task of exact_task.py. `reviews` is the demo's task on a real model, with
1,024 pairs. Both tasks' settings and budgets were chosen on other seeds than these, by DPO's course
alone. The same command resumes an interrupted run, and `--seeds` splits `reviews` over processes.
"""

import argparse
import dataclasses
import os
import statistics
from pathlib import Path

import exact_task

from offprints.chipo_trl._adapters.sweep import budget_arm, chipo_arm, dpo_arm
from offprints.chipo_trl._cli.plot import draw_courses
from offprints.chipo_trl._cli.reviews import review_sweep
from offprints.chipo_trl._method.frontier import CHIPO, DPO, over_seeds
from offprints.shared.cli.report import Table, print_tables
from offprints.shared.io import plot
from offprints.shared.io.cache import Cache
from offprints.shared.progress import note
from offprints.shared.stats import Estimate

BETAS, EXACT_SEEDS, EXACT_BUDGET = (0.001, 0.005, 0.02, 0.1, 0.5), 40, 3.0
REVIEW_BETA, REVIEW_BUDGET, REVIEW_STOPS = 0.01, 8.0, (32, 64, 96)


def exact_runs(out):
    arms, cache, runs = [(beta, alpha) for alpha in (0, 1) for beta in BETAS], Cache(out), []
    for seed in range(EXACT_SEEDS):
        if (stored := cache.get(key := ("exact", arms, seed))) is None:
            stored = [
                dataclasses.asdict(course) for course in exact_task.train(arms, seed).values()
            ]
            cache.put(key, stored)
        runs.append(
            {arm: exact_task.Course(**course) for arm, course in zip(arms, stored, strict=True)}
        )
    return runs


def print_exact(runs):
    outcomes = {
        "DPO": (0, lambda course: course.gains[-1]),
        "χPO": (1, lambda course: course.gains[-1]),
        f"DPO, max_kl={EXACT_BUDGET:g}": (0, lambda course: course.gain_within(EXACT_BUDGET)),
        "DPO, stopped by the true reward": (0, lambda course: max(course.gains)),
    }
    rows = []
    for name, (alpha, gain) in outcomes.items():
        gains = [[gain(run[beta, alpha]) for run in runs] for beta in BETAS]
        cells = [f"{Estimate.of(values):.2f} ({sum(g < 0 for g in values)})" for values in gains]
        rows.append([name, *cells])
    title = f"Exact task, {len(runs)} seeds: gain in reward (runs that end below the reference)"
    print_tables([Table(["β", *(f"{beta:g}" for beta in BETAS)], rows, title)])


def draw_exact(axes, runs):
    for alpha, method, colour in ((0, DPO, plot.CONTROL), (1, CHIPO, plot.OURS)):
        for beta, style in ((0.005, "-"), (0.1, "--")):
            steps = zip(*(run[beta, alpha].gains for run in runs), strict=True)
            means = [0, *map(statistics.mean, steps)]
            epochs = [index / 2 for index in range(len(means))]
            axes.plot(epochs, means, style, color=colour, label=f"{method}, β = {beta:g}")
    axes.set(title="Exact task", xlabel="epoch", ylabel="gain in true reward")
    axes.set_ylim(bottom=-0.35)  # Room for the legend.
    axes.legend(loc="lower center", ncols=2)


def review_run(out, seed):
    note(f"Reviews, seed {seed}")
    options = {"learning_rate": 5e-4, "num_train_epochs": 4, "per_device_train_batch_size": 32}
    task = review_sweep(
        out / f"seed-{seed}", pairs=1024, samples=192, seed=seed, bf16=True, **options
    )
    points = [task.reference(seed)]
    for arm in (dpo_arm(REVIEW_BETA), chipo_arm(REVIEW_BETA)):
        points += task.run(arm, seed, stops=REVIEW_STOPS)
    return points + task.run(budget_arm(REVIEW_BETA, REVIEW_BUDGET), seed)


def print_reviews(runs):
    """Each point over the seeds, and its difference from the end of DPO on the same pairs."""
    rows, end = [], len(REVIEW_STOPS) + 1
    for points in zip(*runs, strict=True):
        steps = sorted({point.step for point in points})
        gains = [p.reward.mean - run[end].reward.mean for p, run in zip(points, runs, strict=True)]
        estimates = [p.reward.mean for p in points], [p.kl.mean for p in points], gains
        span = f"{steps[0]}" if len(steps) == 1 else f"{steps[0]} to {steps[-1]}"
        rows.append(
            [points[0].method, span, *(f"{Estimate.of(values):.2f}" for values in estimates)]
        )
    header = ["method", "step", "reward", "KL", "reward above DPO's end"]
    print_tables([Table(header, rows, f"Reviews, {len(runs)} seeds")])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("runs/chipo-trl-claim"))
    parser.add_argument("--only", choices=["exact", "reviews"])
    parser.add_argument("--seeds", type=int, nargs="+", default=range(8), help="of `reviews`")
    args = parser.parse_args()

    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    with plot.figure(args.out / "claim.png", panels=2) as (left, right):
        if args.only != "reviews":
            print_exact(runs := exact_runs(args.out))
            draw_exact(left, runs)
        if args.only != "exact":
            print_reviews(runs := [review_run(args.out, seed) for seed in args.seeds])
            kept = [run[-1] for run in runs]
            step = round(statistics.mean(point.step for point in kept))
            braked = [dataclasses.replace(point, step=step) for point in kept]
            draw_courses(
                right, over_seeds([*(p for run in runs for p in run[:-1]), *braked]), "reward"
            )
            right.set_title("Reviews by distilgpt2")


if __name__ == "__main__":
    main()
