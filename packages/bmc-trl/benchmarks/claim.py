"""Do bridging and modeling each help, in the paper's setting? A tiny Transformer on table look-ups.

    python benchmarks/claim.py

Each seed has its own tables and its own reference, which is fine-tuned first and supplies the
rejected answers. Every arm trains with `BMCTrainer`, and is scored on generated answers.
Its learning rate is chosen on other seeds than are reported. The same command resumes.
"""

import argparse
import logging
import statistics
import time
from collections import Counter
from functools import cache as memoised
from functools import cached_property
from pathlib import Path

import datasets
import torch
from lookups import ANSWER_TOKENS, Task

from offprints import bmc_trl
from offprints.bmc_trl import ResamplingEditor, bridge
from offprints.bmc_trl._adapters.ablation import Ablation, Arm
from offprints.bmc_trl._cli.plot import plot_arms
from offprints.shared import lm
from offprints.shared.cli.report import Table, print_tables
from offprints.shared.io.cache import Cache, content_key
from offprints.shared.progress import note
from offprints.shared.stats import Estimate
from offprints.shared.trainer.tables import to_dataset

PAIRS = 512
RATES = (1e-4, 2e-4, 4e-4, 8e-4, 1.6e-3)
TUNING_SEEDS, SEEDS = range(1000, 1004), range(20)
SETTINGS = {
    **{"beta": 0.05, "delta": 2.5},  # The paper's, for maths.
    **{"num_train_epochs": 1, "per_device_train_batch_size": 32, "logging_steps": 16},
    **{"use_cpu": True, "bf16": False, "dataloader_pin_memory": False},
    **{"activation_checkpointing": False, "fast_path": False},  # Neither pays at this size.
}
# Name -> (where its chosen answers come from, its options).
ARMS = {
    "DPO": ("gold", {"delta": 0}),
    "bridging only": ("edited", {"delta": 0}),
    "modeling only": ("gold", {}),
    "both": ("edited", {}),
    "both, constant weight": ("edited", {"weighting": "constant"}),
    "both, resampled edits": ("resampled", {}),
    "control: more SFT": ("gold", {"loss_type": ["sigmoid", "sft"], "loss_weights": [0, 1]}),
}
CONTRASTS = (
    *((name, "DPO") for name in list(ARMS)[1:]),
    ("both", "bridging only"),
    ("both, constant weight", "both"),
    ("both, resampled edits", "both"),
)


class Experiment:
    """One seed. Its reference and pairs are made only if a result is not in the cache."""

    def __init__(self, seed, cache):
        self.seed, self.cache, self.task = seed, cache, Task(seed)

    def accuracy(self, name, rate):
        """In percent, on prompts that nothing was trained on."""

        def measure():
            source, options = ARMS[name]
            arm = Arm(name, source != "gold", {**options, "learning_rate": rate})
            trainer = self._ablations[source].train(arm)
            return 100 * self.task.accuracy(trainer.model, self.task.test)

        return self._cached((name, rate), measure)

    def start(self):
        """The reference's accuracy, and how the edits came out."""

        def measure():
            found = {"accuracy": 100 * self.task.accuracy(self._reference, self.task.test)}
            for source in ("edited", "resampled"):
                rows = self._pairs[source]
                edits = [row for row in rows if row["bridge_status"] == "edited"]
                exact = sum(self._is_sound(row) for row in edits)
                found[source] = {"pairs": len(rows), "edits": len(edits), "sound": exact}
            return found

        return self._cached("start", measure)

    def _is_sound(self, row):
        """Whether every step of an edit is right, and not only its last value."""
        return self.task.edit(row["prompt"], "", row["chosen"]) == row["chosen"].strip()

    @cached_property
    def _reference(self):
        return self.task.reference()

    @cached_property
    def _pairs(self):
        task, rows = self.task, self.task.pairs(self._reference, PAIRS)
        editor = ResamplingEditor(
            self._reference, task.tokenizer, max_new_tokens=ANSWER_TOKENS, batch_size=1024
        )

        def verifier(row, answer):
            return task.is_right(row["prompt"], answer)

        return {
            "gold": to_dataset(rows),
            "edited": bridge(rows, task.edit),
            "resampled": bridge(rows, editor, verifier=verifier, seed=self.seed),
        }

    @cached_property
    def _ablations(self):
        settings = {**SETTINGS, "seed": self.seed}
        return {
            name: Ablation(self._reference, self.task.tokenizer, {name != "gold": rows}, settings)
            for name, rows in self._pairs.items()
        }

    def _cached(self, what, measure):
        key = code_key(), self.seed, what
        if (result := self.cache.get(key)) is None:
            self.cache.put(key, result := measure())
        return result


@memoised
def code_key():
    """Stored results are those of this code."""
    folders = Path(__file__).parent, Path(bmc_trl.__file__).parent
    return content_key([path.read_text() for f in folders for path in sorted(f.rglob("*.py"))])


def sweep(seeds, rates, cache):
    """Each arm's best learning rate."""
    found = []
    for seed in seeds:
        note(f"Tuning on seed {seed}.")
        run = Experiment(seed, cache)
        found.append({(name, rate): run.accuracy(name, rate) for name in ARMS for rate in rates})
    means = {key: statistics.fmean(run[key] for run in found) for key in found[0]}
    rows = [[name, *(f"{means[name, rate]:.1f}" for rate in rates)] for name in ARMS]
    title = f"Accuracy by learning rate, on {len(seeds)} tuning seeds"
    print_tables([Table(["", *(f"{rate:g}" for rate in rates)], rows, title)])
    return {name: max(rates, key=lambda rate: means[name, rate]) for name in ARMS}


def report(best, starts, runs, figure):
    titles = {1: "At its best rate", 3: "At three times that"}

    def gap(first, second, times):
        return Estimate.of([run[first, times] - run[second, times] for run in runs])

    def level(name, times):
        return Estimate.of([run[name, times] for run in runs])

    rows = [["reference", "", f"{Estimate.of([start['accuracy'] for start in starts]):.1f}", ""]]
    rows += [[name, f"{best[name]:g}", *(f"{level(name, k):.1f}" for k in titles)] for name in ARMS]
    title = f"Greedy answers that are right, in percent, with 95% intervals over {len(runs)} seeds"
    gaps = [[f"{a} − {b}", *(f"{gap(a, b, k):.1f}" for k in titles)] for a, b in CONTRASTS]
    edits = []
    for source in ("edited", "resampled"):
        sums = sum((Counter(start[source]) for start in starts), Counter())
        shares = sums["edits"] / sums["pairs"], sums["sound"] / sums["edits"]
        edits.append([source, sums["pairs"], *(f"{share:.1%}" for share in shares)])
    print_tables(
        [
            Table(["", "rate", *titles.values()], rows, title),
            Table(["", *titles.values()], gaps, "Differences, seed by seed"),
            Table(["", "pairs", "with an edit", "of those, right in every step"], edits, "Edits"),
        ]
    )
    compared = [name for name in ARMS if not name.startswith("control")]
    panels = {
        f"{title}: points over DPO": {name: gap(name, "DPO", times) for name in compared}
        for times, title in titles.items()
    }
    plot_arms(panels, figure)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("runs/bmc-trl-claim"))
    parser.add_argument("--quick", action="store_true", help="two rates, and two seeds")
    args = parser.parse_args()

    lm.silence_logs()
    logging.getLogger("offprints.bmc_trl").setLevel(logging.ERROR)  # Failed edits are counted.
    datasets.disable_progress_bars()
    torch.set_num_threads(1)
    cache = Cache(args.out / "cache")
    tuning = (TUNING_SEEDS[:1], RATES[1:3]) if args.quick else (TUNING_SEEDS, RATES)
    best = sweep(*tuning, cache)
    starts, runs = [], []
    for seed in TUNING_SEEDS[:2] if args.quick else SEEDS:
        note(f"Seed {seed}.")
        run = Experiment(seed, cache)
        starts.append(run.start())
        runs.append({(n, k): run.accuracy(n, k * best[n]) for n in ARMS for k in (1, 3)})
    report(best, starts, runs, args.out / "claim.png")
    note(f"That took {time.process_time() / 60:.1f} CPU-minutes.")


if __name__ == "__main__":
    main()
