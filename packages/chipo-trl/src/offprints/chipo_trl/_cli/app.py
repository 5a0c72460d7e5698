"""The command `chipo-trl`. Torch is imported inside the commands, so that --help is quick."""

import tempfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter
from cyclopts.types import PositiveFloat

from offprints.shared.cli.app import make_app, run
from offprints.shared.cli.options import Json, Seed, Share, Thinking, up_to
from offprints.shared.cli.output import saves
from offprints.shared.cli.training import train_and_report
from offprints.shared.errors import InputError
from offprints.shared.io.cache import content_key
from offprints.shared.io.claim import claim_folder
from offprints.shared.progress import note
from offprints.shared.validate import check_positive

from .options import Options

app = make_app("chipo-trl", "Align a language model with χ²-preference optimisation (χPO).")

_NOT_IN_OLD_KEYS = "which weights each model had"
_SEVERAL = Parameter(consume_multiple=1, negative=())


@app.command
def train(
    *,
    options: Options = Options(),
    beta: PositiveFloat | None = None,
    loss_type: Annotated[list[str] | None, _SEVERAL] = None,
    loss_weights: Annotated[list[float] | None, _SEVERAL] = None,
    overwrite: bool = False,
    json: Json = False,
) -> None:
    """Train a model with χPO, and save it.

    Args:
        beta: The strength of the regulariser: 0.1 by default.
        loss_type: The loss that χPO's rewards go into: sigmoid, the paper's, by default. It may be
            another of TRL's, or several that are added up, such as sigmoid sft.
        loss_weights: A weight for each of several losses: 1 by default.
        overwrite: Replace the run that --out holds.
    """

    from .._adapters.trainer import ChiPOTrainer
    from .plot import plot_training
    from .report import TRAINING, TRAINING_METRICS

    setup = options.set_up(beta=beta, loss_type=loss_type, loss_weights=loss_weights)
    train_and_report(
        ChiPOTrainer,
        setup,
        TRAINING,
        TRAINING_METRICS,
        plot_training,
        overwrite=overwrite,
        as_json=json,
    )


@app.command
def sweep(
    *,
    options: Options = Options(),
    betas: Annotated[tuple[float, ...], Parameter(consume_multiple=True)] = (0.01, 0.1, 1.0),
    seeds: Annotated[int, up_to(1000)] = 1,
    reward_model: str | None = None,
    reward_label: str | None = None,
    held_out: Share | None = None,
    samples: Annotated[int, up_to(10**6)] = 128,
    max_new_tokens: Annotated[int, up_to(10**6)] = 64,
    thinking: Thinking = None,
    overwrite: bool = False,
    json: Json = False,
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
        max_new_tokens: Their greatest length, with any reasoning.
        thinking: Let a reasoning model think before those answers. By default it does not.
        overwrite: Replace the result of another sweep in --out.
    """
    if not betas:
        raise InputError("--betas has no value. Give some, such as --betas 0.01 0.1 1.")
    for beta in betas:
        check_positive(betas=beta)
    if reward_label and not reward_model:
        raise InputError("--reward-label names a class of --reward-model, which is missing.")

    from .._adapters.reward_model import RewardModel
    from .._adapters.sweep import chipo_arm, dpo_arm
    from .commands import preference_sweep, run_arms
    from .report import report_sweep

    setup, reward = options.set_up(), None
    policy = setup.policy
    if reward_model:
        loading = replace(
            policy.checkpoint.loading, dtype=options.dtype, ignore_size=options.ignore_size
        )
        reward = RewardModel(
            reward_model, label=reward_label, loading=loading, reserved_bytes=policy.weight_bytes()
        )
    sampling = samples, max_new_tokens, bool(thinking)
    key = content_key(setup.key, policy.checkpoint.dtype, held_out, reward and reward.key, sampling)
    out = Path(setup.settings["output_dir"])
    with claim_folder(
        out,
        ["sweep.json", "sweep.png"],
        package="chipo-trl",
        key=key,
        overwrite=overwrite,
        inputs=[Path(name) for name in (options.data, options.eval_data) if name],
        untrusted_cache=_NOT_IN_OLD_KEYS,
    ):
        task = preference_sweep(
            setup,
            key,
            held_out_share=held_out,
            reward=reward,
            samples=samples,
            max_new_tokens=max_new_tokens,
            thinking=bool(thinking),
        )
        arms = [arm(beta) for beta in sorted(set(betas)) for arm in (chipo_arm, dpo_arm)]
        first = setup.settings.get("seed", 42)
        runs = {seed: run_arms(task, arms, seed) for seed in range(first, first + seeds)}
        held = len(task.evaluator.prompts)
        title = f"{policy.name} on {len(task.train)} pairs; prompts held out: {held}"
        reward_name = "reward" if reward else "held-out accuracy"
        chat = {name: setup.settings.get(name) for name in ("system", "chat_template_kwargs")}
        chat["thinking"] = bool(thinking)
        report_sweep(runs, title, reward_name, out, chat=chat, as_json=json)


@app.command
@saves("sweep.json", "sweep.png", untrusted_cache=lambda _: _NOT_IN_OLD_KEYS)
def demo(*, out: Path | None = None, seed: Seed = 0, json: Json = False) -> None:
    """Teach distilgpt2 to write kinder reviews, with DPO, with χPO and within a budget of drift.

    Args:
        out: A folder for the result and its figure.
        seed: For the pairs, their labels, the training and the samples.
    """
    note("Loading distilgpt2 and a sentiment classifier (a 620 MB download the first time).")
    from .demo import run_demo

    with tempfile.TemporaryDirectory() as scratch:
        run_demo(Path(scratch), seed=seed, out=out, as_json=json)


def main(arguments: Sequence[str] | None = None) -> None:
    """Run the command."""
    run(app, arguments)
