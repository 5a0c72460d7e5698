"""The G-effect by step, while a model is being unlearned."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from transformers import TrainerCallback

from offprints.shared.errors import InputError
from offprints.shared.exports import public
from offprints.shared.io.formats import Format
from offprints.shared.validate import check_float, check_int

from .._math.inner_product import dot
from .._method.analyzer import Analyzer
from .._method.gradients import risk
from .._method.offload import copy_of
from .._method.result import Pair
from .._method.rows import Rows, read_both, subsample
from .._method.teacher_forcing import Weights, analysis_mode, trainable
from .step_loss import StepLoss

FILE = "g_effect.json"
_FORMAT = Format("geffect/history", 1, ["offprints-geffect"])


@public
@dataclass(frozen=True)
class Step:
    r"""The model after `step` steps, and what the next step did to it.

    Attributes:
        risk: Before that step.
        effect: The objective's G-effect there, without the regularizer.
        cosine: The same, over the two gradients' lengths.
        learning_rate: Times `-effect`, it is what plain SGD would add to the risks.
        predicted: $\langle \nabla R, \Delta\theta \rangle$ for the step that the optimiser really
            took, with its batch, regularizer, clipping and moments.
        measured: The change in the risks.
        layers: The G-effect by layer.
    """

    step: int
    risk: Pair
    effect: Pair
    cosine: Pair
    learning_rate: float
    predicted: Pair
    measured: Pair
    layers: Mapping[str, Pair] = field(repr=False)


@public
class GEffectCallback(TrainerCallback):
    """Log an `UnlearningTrainer`'s G-effect, and stop it at a damage budget.

    Args:
        every: Steps between measurements. The first and the last step are always measured.
        budget: The most that the retain risk may rise, in nats a token. It is checked after every
            step. The step that passes it is taken back, and training stops.
        retain: The kept rows to watch, if not the trainer's. Rows that the regularizer never sees
            give the more honest figure.
        max_rows: A fixed sample of so many rows of each set is measured. None is all of them.

    Attributes:
        history: The measured steps.
        final: The risks when training ended.
        stopped_at: How many steps were kept, if the budget ended training.
    """

    def __init__(
        self,
        every: int = 5,
        *,
        budget: float | None = None,
        retain: Rows | None = None,
        max_rows: int | None = 64,
    ) -> None:
        check_int("every", every)
        if budget not in (None, math.inf):
            check_float("budget", budget, above=0)
        if max_rows is not None:
            check_int("max_rows", max_rows)
        self._every, self._budget, self._retain, self._max_rows = every, budget, retain, max_rows
        self._trainer: Any = None
        self.history: list[Step] = []
        self.final: Pair | None = None
        self.stopped_at: int | None = None

    def attach(self, trainer: Any, step_loss: StepLoss) -> None:
        """Reset the callback for a new run. The trainer calls this, and `save` and `restore`."""
        if self._retain is None and not step_loss.retain:
            raise InputError("The G-effect needs rows to keep. Give the trainer `retain`.")
        rows = step_loss.forget, step_loss.retain
        if self._retain is not None:
            rows = read_both(step_loss.forget, self._retain)
        self._rows = [
            subsample(step_loss.encoder.split(side), self._max_rows, trainer.args.seed)
            for side in rows
        ]
        self._sets = [step_loss.encoder.encode_rows(side) for side in self._rows]
        self._trainer, self._step_loss, self._batch_size = (
            trainer,
            step_loss,
            trainer.args.eval_batch_size,
        )
        self._weights_before: Weights | None = None
        self._pending: Any = None
        self.history, self.final, self.stopped_at = [], None, None

    def save(self, folder: Path) -> None:
        """Store the history beside a checkpoint."""
        if self._trainer is not None:
            data = {"objective": self._step_loss.objective.objective, "steps": self.history}
            _FORMAT.write(folder / FILE, {**data, "stopped_at": self.stopped_at})

    def restore(self, folder: Path) -> None:
        """Take the history back from a checkpoint."""
        if (folder / FILE).exists():
            self.history = [step_from(data) for data in _FORMAT.read(folder / FILE)["steps"]]
        elif self._budget is not None:
            raise InputError(f"{folder} holds no first risk for the budget. Resume without one.")

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self._trainer is None:
            raise InputError("GEffectCallback works with an UnlearningTrainer only.")

    def on_step_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        # Before the step's own gradient takes its memory.
        model, step_loss = self._trainer.model, self._step_loss
        if state.global_step % self._every == 0 or state.global_step == state.max_steps - 1:
            with analysis_mode(model):
                analyzer = Analyzer(
                    model,
                    step_loss.encoder,
                    *self._rows,
                    batch_size=self._batch_size,
                    seed=args.seed,
                    offload=step_loss.offload,
                )
                self._pending = analyzer.effect(step_loss.objective), analyzer.risk_gradients

    def on_pre_optimizer_step(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self._pending or self._budget is not None:
            weights = trainable(self._trainer.model)
            self._weights_before = copy_of(weights, offload=self._step_loss.offload)

    def on_optimizer_step(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        before, found, self._weights_before, self._pending = (
            self._weights_before,
            self._pending,
            None,
            None,
        )
        if before is None:
            return
        try:
            kept = self._risk(self._sets[1])
            if found:
                after = Pair(self._risk(self._sets[0]), kept)
                self._record(state.global_step, *found, before, after)
        except InputError:  # The step has made a risk infinite, or NaN.
            if self._budget is None:
                raise
            kept = math.inf
        if self._budget is None:
            return
        is_over = kept == math.inf or kept - self.history[0].risk.retain > self._budget
        # The ranks may round differently, and must stop together.
        if self._trainer.accelerator.reduce(torch.tensor(int(is_over), device=args.device), "sum"):
            with torch.no_grad():
                for name, weight in trainable(self._trainer.model).items():
                    weight.copy_(before[name])
            self.stopped_at, control.should_training_stop = state.global_step, True

    def on_train_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self.final = Pair(*map(self._risk, self._sets))

    def _record(
        self, step: int, effect: Any, risk_gradients: Any, before: Weights, after: Pair
    ) -> None:
        weights = trainable(self._trainer.model)
        predicted = [
            dot(
                (weight.detach() - before[name].to(weight.device), gradient[name])
                for name, weight in weights.items()
                if name in gradient
            )
            for gradient in risk_gradients
        ]
        found = Step(
            step,
            effect.risk,
            effect.total,
            effect.cosine,
            learning_rate=float(self._trainer.optimizer.param_groups[0]["lr"]),
            predicted=Pair(*predicted),
            measured=Pair(after.forget - effect.risk.forget, after.retain - effect.risk.retain),
            layers=effect.layers,
        )
        self.history.append(found)
        logged = {
            "risk": found.risk,
            "g_effect": found.effect,
            "cosine": found.cosine,
            "predicted": found.predicted,
            "measured": found.measured,
        }
        self._trainer.log(
            {f"{name}/{side}": v for name, pair in logged.items() for side, v in vars(pair).items()}
        )

    def _risk(self, examples: Any) -> float:
        with analysis_mode(self._trainer.model):
            return risk(self._trainer.model, examples, self._batch_size)


def step_from(data: Mapping[str, Any]) -> Step:
    """A step as it was stored."""
    pairs = {k: Pair(**data[k]) for k in ("risk", "effect", "cosine", "predicted", "measured")}
    layers = {name: Pair(**pair) for name, pair in data["layers"].items()}
    return Step(data["step"], learning_rate=data["learning_rate"], layers=layers, **pairs)
