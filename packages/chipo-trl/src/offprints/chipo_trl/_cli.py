"""The command `chipo-trl`. Torch is imported inside the commands, so that --help is quick."""

import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

from cyclopts import Parameter, validators
from cyclopts.types import PositiveFloat, PositiveInt

from offprints.shared.arguments import check_positive
from offprints.shared.cli import make_app, note, run
from offprints.shared.errors import InputError
from offprints.shared.flags import Seed, TrainFlags

if TYPE_CHECKING:
    from offprints.shared.trl import Setup

    from ._frontier import Point
    from ._sweep import Arm, Sweep

app = make_app("chipo-trl", "Align a language model with χ²-preference optimisation (χPO).")

Share = Annotated[float, Parameter(validator=validators.Number(gt=0, lt=1))]


@dataclass(frozen=True, kw_only=True)
class Options(TrainFlags):
    """What `train` and `sweep` share.

    Args:
        alpha: The exponent of the χ² term: 1 by default, and 0 for DPO.
        gamma: The weight of the KL term: 1 by default.
        overflow: How the exponential is tamed: tangent by default.
    """

    alpha: float | None = None
    gamma: float | None = None
    overflow: Literal["tangent", "clamp", "none"] | None = None

    def set_up(self, **more: object) -> "Setup":
        """Read the configuration and the data, and size the model up."""
        from offprints.shared.trl import set_up

        from ._config import ChiPOConfig

        recipe = self.recipe(ChiPOConfig, **more)
        return set_up(recipe, package="chipo-trl", ignore_size=self.ignore_size)


@app.command
def train(
    *,
    options: Options = Options(),
    beta: PositiveFloat | None = None,
    overwrite: bool = False,
    json: bool = False,
) -> None:
    """Train a model with χPO, and save it.

    Args:
        beta: The strength of the regulariser: 0.1 by default.
        overwrite: Replace the run that --out holds.
        json: Print the result as JSON.
    """
    from offprints.shared.trl import run_training

    from ._report import TRAINING, report_training
    from ._trainer import ChiPOTrainer

    setup = options.set_up(beta=beta)
    if training := run_training(ChiPOTrainer, setup, TRAINING, overwrite=overwrite):
        report_training(training, Path(setup.settings["output_dir"]), as_json=json)


@app.command
def sweep(
    *,
    options: Options = Options(),
    betas: Annotated[tuple[float, ...], Parameter(consume_multiple=True)] = (0.01, 0.1, 1.0),
    seeds: PositiveInt = 1,
    reward_model: str | None = None,
    reward_label: str | None = None,
    held_out: Share | None = None,
    samples: PositiveInt = 128,
    max_new_tokens: PositiveInt = 64,
    overwrite: bool = False,
    json: bool = False,
) -> None:
    """Train with χPO and with DPO at several β, and plot reward against drift.

    Args:
        betas: The values of β.
        seeds: How many runs of each, with seeds that count up from --seed.
        reward_model: A sequence classifier that scores sampled answers. Without one, the reward is
            the share of held-out pairs ranked rightly.
        reward_label: The class whose probability is the reward, if the classifier has several.
        held_out: The share of prompts to hold out, without --eval-data: 0.1 by default.
        samples: How many answers to held-out prompts are drawn from each model.
        max_new_tokens: Their greatest length.
        overwrite: Replace the result of another sweep in --out.
        json: Print the result as JSON.
    """
    if not betas:
        raise InputError("--betas has no value. Give some, such as --betas 0.01 0.1 1.")
    for beta in betas:
        check_positive(betas=beta)
    if reward_label and not reward_model:
        raise InputError("--reward-label names a class of --reward-model, which is missing.")

    from ._report import report_sweep
    from ._reward import RewardModel
    from ._sweep import chipo_arm, dpo_arm
    from ._tasks import preference_sweep

    setup = options.set_up()
    trust = {"trust_remote_code": bool(options.trust_remote_code)}
    task = preference_sweep(
        setup,
        held_out_share=held_out,
        reward=RewardModel(reward_model, label=reward_label, **trust) if reward_model else None,
        samples=samples,
        max_new_tokens=max_new_tokens,
        overwrite=overwrite,
    )
    arms = [arm(beta) for beta in sorted(set(betas)) for arm in (chipo_arm, dpo_arm)]
    first = setup.settings.get("seed", 42)
    runs = {seed: _run_arms(task, arms, seed) for seed in range(first, first + seeds)}
    held = len(task.gauge.prompts)
    title = f"{setup.policy.name} on {len(task.train)} pairs; prompts held out: {held}"
    reward_name = "reward" if reward_model else "held-out accuracy"
    report_sweep(runs, title, reward_name, Path(setup.settings["output_dir"]), as_json=json)


@app.command
def demo(*, out: Path | None = None, seed: Seed = 0, json: bool = False) -> None:
    """Teach distilgpt2 to write kinder reviews, with χPO and with DPO.

    Args:
        out: A folder for the result and its figure.
        seed: For the pairs, their labels, the training and the samples.
        json: Print the result as JSON.
    """
    note("Loading distilgpt2 and a sentiment classifier (a 620 MB download the first time).")
    from ._demo import ARMS, PAIRS, SAMPLES, sentiment_sweep
    from ._report import report_sweep

    with tempfile.TemporaryDirectory() as scratch:
        task = sentiment_sweep((out or Path(scratch)) / "cache", seed=seed, samples=SAMPLES)
        points = _run_arms(task, ARMS, seed)
    title = (
        f"distilgpt2 finishes short reviews, after training on {PAIRS} pairs of its own samples.\n"
        "The reward is the probability that a review is positive, and KL is its drift."
    )
    report_sweep({seed: points}, title, "reward", out, as_json=json)


def _run_arms(task: "Sweep", arms: Sequence["Arm"], seed: int) -> list["Point"]:
    points = [task.reference(seed)]
    for number, arm in enumerate(arms, 1):
        note(f"Run {number} of {len(arms)}, seed {seed}: {arm.method} with β = {arm.beta:g}.")
        points += task.run(arm, seed)
    return points


def main(arguments: Sequence[str] | None = None) -> None:
    """Run the command."""
    run(app, arguments)
