"""Train one model many times, with χPO and with DPO, on a single pass of the reference."""

import copy
import shutil
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from datasets import Dataset
from transformers import TrainerCallback

from offprints.shared.io.cache import Cache, content_key
from offprints.shared.stats import Estimate, Proportion
from offprints.shared.trainer.pair_trainer import REFERENCE_COLUMNS
from offprints.shared.trainer.resume import train_resumably

from .._method.frontier import CHIPO, DPO, REFERENCE, Point
from .config import ChiPOConfig
from .evaluation import Evaluator, ranking_accuracy
from .trainer import ChiPOTrainer


@dataclass(frozen=True)
class Arm:
    """One loss to train with: a name, β, and any options of `ChiPOConfig` that set it apart."""

    method: str
    beta: float
    options: Mapping[str, Any] = field(default_factory=dict)


def chipo_arm(beta: float) -> Arm:
    """χPO, with the link that the sweep's settings describe."""
    return Arm(CHIPO, beta)


def dpo_arm(beta: float) -> Arm:
    """The control. The same trainer with α = 0 and γ = 1 is DPO exactly."""
    return Arm(DPO, beta, {"alpha": 0, "gamma": 1, "margin_clip": None})


def budget_arm(beta: float, max_kl: float, **options: Any) -> Arm:
    """DPO that stops at a budget of drift."""
    return Arm(
        f"{DPO}, max_kl={max_kl:g}", beta, {**dpo_arm(beta).options, "max_kl": max_kl, **options}
    )


def trainable_copy(model: Any, *, shares_weights: bool) -> Any:
    """A copy for one arm. Under an adapter the weights stay frozen, so one set serves all."""
    shared = {id(weight): weight for weight in model.parameters()} if shares_weights else {}
    return copy.deepcopy(model, shared)


@dataclass
class Sweep:
    """What all arms have in common.

    Attributes:
        model: The reference. Each arm trains a copy, in the parameters that require a gradient.
        train: Tokenised pairs.
        held_out: Such pairs too, whose accuracy is the reward where the evaluator has none.
        settings: Options of `ChiPOConfig`.
        folder: Where finished points, the reference's scores and checkpoints are kept.
        key: Tells this model, data and evaluator from any other that may have used the folder.
    """

    model: Any
    tokenizer: Any
    train: Dataset
    held_out: Dataset | None
    evaluator: Evaluator
    settings: Mapping[str, Any]
    folder: Path
    key: object
    peft_config: Any = None

    def reference(self, seed: int) -> Point:
        """The point that all arms start from. It ranks held-out pairs at chance."""
        key = (self.key, REFERENCE, seed)
        if (point := self._recall(key)) is None:
            self.model.to(self._config().device).eval()
            reward, kl, unanswered = self.evaluator(self.model, self.model, self.tokenizer, seed)
            point = Point(REFERENCE, None, 0, reward or Estimate(0.5, None), kl, unanswered)
            self._cache.put(key, point)
        return point

    def run(self, arm: Arm, seed: int, *, stops: Sequence[int] = ()) -> list[Point]:
        """Train an arm, or go on with it; measure it at the steps in `stops` and at its end."""
        key = (self.key, arm, seed, stops) if stops else (self.key, arm, seed)
        points = {step: self._recall((key, step)) for step in (*stops, None)}
        if points[None] is None:
            workspace = self.folder / content_key(key)
            options = {**arm.options, "beta": arm.beta, "seed": seed, "output_dir": str(workspace)}
            has_budget = {**self.settings, **options}.get("max_kl") is not None
            data = (self.train, self.held_out) if has_budget else self._scored
            trainer = self._trainer(*data, **options)

            def measure(step: int | None) -> None:
                points[step] = self._measure(trainer, arm, seed)
                self._cache.put((key, step), points[step])

            trainer.add_callback(_AtSteps(stops, measure))
            train_resumably(trainer, f"{arm.method}, β = {arm.beta:g}")
            measure(None)
            shutil.rmtree(workspace)
        return [point for point in points.values() if point]

    @cached_property
    def _scored(self) -> tuple[Dataset, Dataset | None]:
        held_out = self.held_out and self._with_reference(self.held_out, "held out")
        return self._with_reference(self.train, "train"), held_out

    def _with_reference(self, pairs: Dataset, name: str) -> Dataset:
        """Add the reference's two sums a pair, which serve every β, α and γ."""
        if (sums := self._cache.get((self.key, name))) is None:
            scored: Any = self._trainer(pairs, None).train_dataset
            sums = scored.select_columns(list(REFERENCE_COLUMNS)).to_dict()
            self._cache.put((self.key, name), sums)
        for column in REFERENCE_COLUMNS:
            pairs = pairs.add_column(column, sums[column])
        return pairs

    def _measure(self, trainer: ChiPOTrainer, arm: Arm, seed: int) -> Point:
        reward, kl, unanswered = self.evaluator(
            trainer.model.eval(), self.model, self.tokenizer, seed
        )
        kept = [log["kept_step"] for log in trainer.state.log_history if "kept_step" in log]
        step = int(kept[-1]) if kept else trainer.state.global_step
        return Point(
            arm.method, arm.beta, step, reward or ranking_accuracy(trainer), kl, unanswered
        )

    def _config(self, **options: Any) -> ChiPOConfig:
        fixed: dict[str, Any] = {
            "output_dir": str(self.folder),
            "precompute_ref_log_probs": {**self.settings, **options}.get("max_kl") is None,
            "save_strategy": "no",
            "save_total_limit": 2,
        }
        return ChiPOConfig(**{**self.settings, **fixed, **options})

    def _trainer(self, train: Dataset, held_out: Dataset | None, **options: Any) -> ChiPOTrainer:
        return ChiPOTrainer(
            trainable_copy(self.model, shares_weights=self.peft_config is not None),
            self.model,
            self._config(**options),
            train_dataset=train,
            eval_dataset=held_out,
            processing_class=self.tokenizer,
            peft_config=copy.deepcopy(self.peft_config),
        )

    @cached_property
    def _cache(self) -> Cache:
        return Cache(self.folder)

    def _recall(self, key: object) -> Point | None:
        if (stored := self._cache.get(key)) is None:
            return None
        if self.held_out is None or stored["method"] == REFERENCE:
            reward = Estimate(**stored["reward"])
        else:  # An accuracy, whose interval follows from the number of pairs.
            pairs = len(self.held_out)
            reward = Proportion.of(round(stored["reward"]["mean"] * pairs), pairs)
        kl = Estimate(**stored["kl"])
        return Point(
            stored["method"], stored["beta"], stored["step"], reward, kl, stored["unanswered"]
        )


class _AtSteps(TrainerCallback):
    def __init__(self, steps: Sequence[int], action: Callable[[int], None]) -> None:
        self._steps, self._action = steps, action

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if state.global_step in self._steps:
            self._action(state.global_step)
