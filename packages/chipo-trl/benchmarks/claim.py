"""Does χPO reach DPO's reward with less drift? Two tasks, three seeds, and two more controls.

    python benchmarks/claim.py --data DIR

DIR holds `pairs.jsonl`: GSM8K questions as `prompt`, with a person's solution as `chosen` and a
model's wrong one as `rejected`. The controls are DPO at a larger β, and DPO stopped early. The same
command resumes an interrupted run.
"""

import argparse
import dataclasses
import os
from pathlib import Path

from datasets import Dataset

from offprints.chipo_trl._adapters.evaluation import Evaluator
from offprints.chipo_trl._adapters.sweep import chipo_arm, dpo_arm
from offprints.chipo_trl._cli.demo import sentiment_sweep
from offprints.chipo_trl._cli.plot import draw_frontier
from offprints.chipo_trl._cli.report import report_sweep
from offprints.chipo_trl._method.frontier import CHIPO, DPO, over_seeds
from offprints.shared.cli.report import Table, print_tables
from offprints.shared.io import plot
from offprints.shared.io.records import read_records
from offprints.shared.progress import note
from offprints.shared.stats import Estimate

TRAIN_PAIRS, HELD_OUT_PAIRS, SOLUTION_TOKENS = 64, 128, 24


def solutions_sweep(sentiment, records, seed):
    """The sentiment task's model and optimiser, on the openings of real solutions."""
    encode = sentiment.tokenizer.encode
    rows = [
        {
            "prompt_ids": encode(f"{row['prompt']}\n"),
            "chosen_ids": encode(row["chosen"])[:SOLUTION_TOKENS],
            "rejected_ids": encode(row["rejected"])[:SOLUTION_TOKENS],
        }
        for row in (record.fields for record in records)
    ]
    pairs = Dataset.from_list(rows).train_test_split(HELD_OUT_PAIRS, TRAIN_PAIRS, seed=seed)
    return dataclasses.replace(
        sentiment,
        train=pairs["train"],
        held_out=pairs["test"],
        evaluator=Evaluator(pairs["test"].to_list(), None, 24, SOLUTION_TOKENS),
        key=(sentiment.key, pairs["train"].to_list(), pairs["test"].to_list()),
    )


def run(task, seed, betas, stops):
    """Both methods at each β. DPO at β = 0.1 is also measured on its way, at the given steps."""
    points = [task.reference(seed)]
    for arm in (make(beta) for beta in betas for make in (chipo_arm, dpo_arm)):
        note(f"Seed {seed}: {arm.method}, β = {arm.beta:g}")
        points += task.run(arm, seed, stops=stops if arm == dpo_arm(0.1) else ())
    return points


def print_paired(runs):
    """χPO at β = 0.1 against every DPO setting, seed by seed: a seed fixes the pairs for both."""
    ours = [next(p for p in run if (p.method, p.beta) == (CHIPO, 0.1)) for run in runs.values()]
    rows = []
    for controls in zip(*runs.values(), strict=True):
        if controls[0].method == DPO:
            pairs = list(zip(ours, controls, strict=True))
            gain = Estimate.of([a.reward.mean - b.reward.mean for a, b in pairs])
            share = Estimate.of([a.kl.mean / b.kl.mean for a, b in pairs])
            rows.append([controls[0].name, f"{gain:.3f}", f"{share:.2f}"])
    print_tables([Table([f"{ours[0].name} against", "reward difference", "KL ratio"], rows)])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--out", type=Path, default=Path("runs/chipo-trl-claim"))
    parser.add_argument("--quick", action="store_true", help="one seed and one β, no early stops")
    args = parser.parse_args()

    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    records = read_records(args.data / "pairs.jsonl", required=("prompt", "chosen", "rejected"))
    reviews, solutions = {}, {}
    for seed in range(1 if args.quick else 3):
        sentiment = sentiment_sweep(args.out / "cache", seed=seed, samples=384)
        maths = solutions_sweep(sentiment, records, seed)
        if args.quick:
            reviews[seed], solutions[seed] = (run(t, seed, [0.1], ()) for t in (sentiment, maths))
        else:
            reviews[seed] = run(sentiment, seed, [0.02, 0.1, 0.5], stops=[8, 16, 24])
            solutions[seed] = run(maths, seed, [0.1, 0.5], stops=[8])

    tasks = [("Reviews", "reward", reviews), ("GSM8K solutions", "held-out accuracy", solutions)]
    with plot.figure(args.out / "claim.png", panels=2) as panels:
        for axes, (title, reward_name, runs) in zip(panels, tasks, strict=True):
            report_sweep(runs, title, reward_name, args.out / title.split()[0], as_json=False)
            print_paired(runs)
            draw_frontier(axes, over_seeds(p for run in runs.values() for p in run), reward_name)
            axes.set_title(title)


if __name__ == "__main__":
    main()
