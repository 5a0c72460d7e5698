"""The demo: reward and drift during training, what a budget does, and the time of a step."""

import statistics
import time
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

from datasets import Dataset
from transformers import PrinterCallback, TrainerCallback
from trl import DPOConfig, DPOTrainer

from offprints.shared import lm
from offprints.shared.cli.report import Table, finish
from offprints.shared.trainer.hardware import machine_settings

from .._adapters.config import ChiPOConfig
from .._adapters.sweep import Sweep, budget_arm, chipo_arm, dpo_arm
from .._adapters.trainer import ChiPOTrainer
from .._method.frontier import CHIPO, DPO, Point
from .plot import plot_courses
from .report import SWEEP, point_rows
from .reviews import POLICY, review_sweep

PAIRS, BATCH_SIZE, STEPS, STOPS, SAMPLES = 192, 16, 36, (6, 18), 96
BETA, MAX_KL, TIMED_STEPS = 0.01, 8.0, 3


def run_demo(scratch: Path, *, seed: int, out: Path | None, as_json: bool) -> None:
    """Train three ways, time two trainers, and report it all."""
    options = {"learning_rate": 1e-3, "max_steps": STEPS, "per_device_train_batch_size": BATCH_SIZE}
    task = review_sweep(
        (out or scratch) / "cache", pairs=PAIRS, samples=SAMPLES, seed=seed, **options
    )
    points = [task.reference(seed)]
    for arm in (dpo_arm(BETA), chipo_arm(BETA)):
        points += task.run(arm, seed, stops=STOPS)
    points += task.run(budget_arm(BETA, MAX_KL, kl_steps=STOPS[0]), seed)
    seconds = _step_seconds(task, scratch)

    title = (
        f"distilgpt2 finishes short reviews, and trains on {PAIRS} pairs of its own samples.\n"
        "The reward is the chance that a review is positive, or 0 if it repeats itself.\n"
        "KL is how far the model has drifted from where it began."
    )
    conclusion = _conclusion(points, seconds)
    data: dict[str, Any] = {
        "title": title,
        "reward": "reward",
        "conclusion": conclusion,
        "points": points,
    }
    data |= {"seeds": {seed: points}, "chat": None, "step_seconds": seconds}
    table = Table(
        ["method", "β", "step", "reward", "KL, nats"], point_rows(points), title, conclusion
    )
    figures = {"sweep.png": partial(plot_courses, points)}
    finish(SWEEP, data, [table], out=out, as_json=as_json, figures=figures)


def _conclusion(points: Sequence[Point], seconds: dict[str, float]) -> str:
    start, *trained, braked = points
    sentences = [f"The untrained model's reward is {start.reward.mean:.2f}."]
    for method in (DPO, CHIPO):
        course = [point for point in trained if point.method == method]
        best, last = max(course, key=lambda point: point.reward.mean), course[-1]
        peak = (
            "" if best is last else f", after a best of {best.reward.mean:.2f} at step {best.step}"
        )
        sentences.append(
            f"{method} ends with {last.reward.mean:.2f} at {last.kl.mean:.1f} nats{peak}."
        )
    outcome = f"stops and keeps step {braked.step}" if braked.step < STEPS else "stays within it"
    stock, ours = seconds["DPOTrainer"], seconds["ChiPOTrainer"]
    return "\n".join(
        [
            *sentences,
            f"With a budget of {MAX_KL:g} nats (max_kl), DPO {outcome}: a reward of "
            f"{braked.reward.mean:.2f} at {braked.kl.mean:.1f} nats.",
            f"A step of the whole model takes {ours:.2f} s with ChiPOTrainer, and {stock:.2f} s "
            "with TRL's DPOTrainer.",
            "This is one small run, and each ± is a 95% interval over its samples.",
        ]
    )


def _step_seconds(task: Sweep, scratch: Path) -> dict[str, float]:
    """Each trainer's median step on the same pairs as text, after one step to warm up."""
    decode = partial(task.tokenizer.decode, skip_special_tokens=True)
    names = ("prompt", "chosen", "rejected")
    rows = [{name: decode(row[f"{name}_ids"]) for name in names} for row in task.train.to_list()]
    data = Dataset.from_list([row for row in rows if all(text.strip() for text in row.values())])
    options = {"max_steps": TIMED_STEPS + 1, "save_strategy": "no", "disable_tqdm": True}
    options = machine_settings(options | {"output_dir": str(scratch)}, task.model, tokens=0)
    seconds = {}
    for trainer_class, config_class in ((DPOTrainer, DPOConfig), (ChiPOTrainer, ChiPOConfig)):
        policy, reference, clock = (
            lm.load_causal_lm(POLICY),
            lm.load_causal_lm(POLICY),
            _StepClock(),
        )
        trainer = trainer_class(
            *(policy, reference, config_class(**options)),
            train_dataset=data,
            processing_class=task.tokenizer,
            callbacks=[clock],
        )
        trainer.remove_callback(PrinterCallback)
        trainer.train()
        seconds[trainer_class.__name__] = statistics.median(clock.seconds[1:])
    return seconds


class _StepClock(TrainerCallback):
    def __init__(self) -> None:
        self.seconds: list[float] = []
        self._last = time.perf_counter()

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        before, self._last = self._last, time.perf_counter()
        self.seconds.append(self._last - before)
