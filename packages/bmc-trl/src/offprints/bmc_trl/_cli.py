"""The command `bmc-trl`. Torch is imported inside the commands, so that --help is quick."""

import dataclasses
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from cyclopts.types import NonNegativeFloat, PositiveFloat, PositiveInt

from offprints.shared.cli.app import make_app, run
from offprints.shared.cli.options import Seed
from offprints.shared.cli.report import check_out, print_json, print_table
from offprints.shared.cli.training import PairFlags, TrainFlags
from offprints.shared.errors import InputError
from offprints.shared.progress import note, tracker

from ._bridge_command import bridge

app = make_app("bmc-trl", "Bridge preference pairs, and train on the tokens that differ (BMC).")
app.command(bridge)


@dataclass(frozen=True, kw_only=True)
class WeightFlags(PairFlags):
    """What `train` and `inspect` share.

    Args:
        beta: The strength of the regulariser: 0.1 by default.
        delta: The cap on what a differing token gains in weight: 2 by default, and 0 for DPO.
    """

    beta: PositiveFloat | None = None
    delta: NonNegativeFloat | None = None


@dataclass(frozen=True, kw_only=True)
class TrainOptions(WeightFlags, TrainFlags):
    """The flags of `train`.

    Args:
        loss_type: The loss that the weights go into: sigmoid, which is DPO's, by default.
    """

    loss_type: Literal["sigmoid", "ipo", "orpo", "rdpo", "simpo"] | None = None


@app.command
def train(
    *, options: TrainOptions = TrainOptions(), overwrite: bool = False, json: bool = False
) -> None:
    """Train a model on the tokens that differ, and save it.

    Args:
        overwrite: Replace the run that --out holds.
        json: Print the result as JSON.
    """
    from offprints.shared.trainer.command import run_training
    from offprints.shared.trainer.setup import set_up

    from ._config import BMCConfig
    from ._report import TRAINING, report_training
    from ._trainer import BMCTrainer

    recipe = options.recipe(BMCConfig)
    setup = set_up(recipe, package="bmc-trl", ignore_size=options.ignore_size)
    if training := run_training(BMCTrainer, setup, TRAINING, overwrite=overwrite):
        report_training(training, Path(setup.settings["output_dir"]), as_json=json)


@app.command
def inspect(
    *,
    options: WeightFlags = WeightFlags(),
    out: Path | None = None,
    pairs: PositiveInt = 32,
    reference: str | None = None,
    json: bool = False,
) -> None:
    """Show how much of a data set is marked, and how a model weights it.

    Args:
        out: A folder for the statistics, and for an HTML view of the scored pairs.
        pairs: How many pairs the model scores. The marks are counted on all.
        reference: The model that --model was trained from, to show each token's reward.
        json: Print the result as JSON.
    """
    from ._inspection import confidence_statistics, diff_statistics, score_sample
    from ._page import write_pairs
    from ._report import INSPECTION, advise, statistics_rows

    check_out(out)
    with tempfile.TemporaryDirectory() as scratch, tracker("Scoring") as on_progress:
        trainer, title = _idle_trainer(options, reference, scratch)
        rows = trainer.train_dataset.to_list()
        scored = score_sample(trainer, rows, pairs, on_progress)
    beta, delta = trainer.args.beta, trainer.args.delta
    statistics = diff_statistics(rows) | confidence_statistics(scored, delta=delta)
    table, advice = statistics_rows(statistics), advise(statistics, beta=beta, delta=delta)
    result = {"title": title, "beta": beta, "delta": delta, **statistics, "advice": advice}
    if out:
        heading = {"title": title, "statistics": table, "advice": advice}
        write_pairs(
            out / "pairs.html", scored, rows, trainer.processing_class, delta=delta, **heading
        )
        INSPECTION.write(out / "inspect.json", result)
        advice += f"\nThe scored pairs are in {out / 'pairs.html'}."
    if json:
        return print_json(INSPECTION.document(result))
    print_table(["statistic", "value"], table, title=title, footer=advice)


def _idle_trainer(options: WeightFlags, reference: str | None, scratch: str) -> tuple[Any, str]:
    """A trainer that will take no step, so that the tokens and marks are those of training."""
    from offprints.shared import lm
    from offprints.shared.trainer.setup import set_up

    from ._config import MARKING_OPTIONS, BMCConfig
    from ._trainer import BMCTrainer

    recipe = options.recipe(BMCConfig, output_dir=scratch)
    training = {name: value for name, value in recipe.training.items() if name in MARKING_OPTIONS}
    if not reference:  # A loss that needs none.
        training |= {"loss_type": "simpo", "reference_weights": "policy"}
    sources = dataclasses.replace(recipe.sources, eval_data=None, dataset_streaming=False)
    model = dataclasses.replace(recipe.model, use_peft=False)
    recipe = dataclasses.replace(recipe, sources=sources, model=model, training=training)
    copies = 2 if reference else 1
    setup = set_up(recipe, package="bmc-trl", ignore_size=options.ignore_size, copies=copies)

    ref_model, trust = None, {"trust_remote_code": sources.trust_remote_code}
    if reference:
        if lm.load_tokenizer(reference, **trust).get_vocab() != setup.policy.tokenizer.get_vocab():
            raise InputError(f"{reference} has another vocabulary than {setup.policy.name}.")
        ref_model = lm.load_causal_lm(reference, dtype=model.dtype, **trust)
    trainer = BMCTrainer(
        setup.policy.load(),
        ref_model,
        BMCConfig(**setup.settings),
        train_dataset=setup.train,
        processing_class=setup.policy.tokenizer,
    )
    return trainer, f"{sources.dataset_name}, as {setup.policy.name} sees it"


@app.command
def demo(*, out: Path | None = None, seed: Seed = 0, json: bool = False) -> None:
    """Teach distilgpt2 made-up facts with DPO, with each half of BMC, and with both.

    Args:
        out: A folder for the result and its figure.
        seed: For the facts, the pairs and the training.
        json: Print the result as JSON.
    """
    note("Loading distilgpt2 (a 350 MB download the first time).")
    from ._demo import run_demo
    from ._report import report_demo

    report_demo(run_demo(seed), out, as_json=json)


def main(arguments: Sequence[str] | None = None) -> None:
    """Run the command."""
    run(app, arguments)
