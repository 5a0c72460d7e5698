"""The command `bmc-trl`. Torch is imported inside the commands, so that --help is quick."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

from offprints.shared.cli.app import make_app, run
from offprints.shared.cli.options import Json, Seed, up_to
from offprints.shared.cli.output import saves
from offprints.shared.cli.training import train_and_report
from offprints.shared.progress import note

from .options import EditFlags, TrainOptions, WeightFlags

app = make_app("bmc-trl", "Bridge preference pairs, and train on the tokens that differ (BMC).")


@app.command
@saves(
    "bridge.json",
    "pairs.jsonl",
    ignore=("fraction", "max_new_tokens", "batch_size", "device", "retries", "timeout"),
    untrusted_cache=lambda _: "which version of the function, server or model made its edits",
)
def bridge(
    *,
    data: str,
    out: Path,
    edits: EditFlags = EditFlags(),
    split: str | None = None,
    drop_bad_rows: bool = False,
    json: Json = False,
) -> None:
    """Replace each chosen answer by a small repair of the rejected one.

    Args:
        data: A file (JSONL, JSON, CSV, TSV, Parquet) or a Hugging Face data set of preference
            pairs, in TRL's shape or another of the usual ones.
        out: The folder for pairs.jsonl and the cache of replies. The same command resumes in it.
        split: The split of a data set: train by default.
        drop_bad_rows: Leave out rows that cannot be trained on, instead of stopping.
    """
    edits.check()

    from .bridge_command import run_bridge

    run_bridge(edits, data, out, split=split, drop_bad_rows=drop_bad_rows, as_json=json)


@app.command
def train(
    *, options: TrainOptions = TrainOptions(), overwrite: bool = False, json: Json = False
) -> None:
    """Train a model on the tokens that differ, and save it.

    Args:
        overwrite: Replace the run that --out holds.
    """
    from offprints.shared.trainer.setup import set_up

    from .._adapters.config import BMCConfig
    from .._adapters.trainer import BMCTrainer
    from .plot import plot_training
    from .report import TRAINING, TRAINING_METRICS

    recipe = options.recipe(BMCConfig)
    setup = set_up(recipe, package="bmc-trl", ignore_size=options.ignore_size)
    train_and_report(
        BMCTrainer,
        setup,
        TRAINING,
        TRAINING_METRICS,
        plot_training,
        overwrite=overwrite,
        as_json=json,
    )


@app.command
@saves("inspect.json", "pairs.html")
def inspect(
    *,
    options: WeightFlags = WeightFlags(),
    out: Path | None = None,
    pairs: Annotated[int, up_to(10**6)] = 32,
    reference: str | None = None,
    json: Json = False,
) -> None:
    """Show how much of a data set is marked, and how a model weights it.

    Args:
        out: A folder for the statistics, and for an HTML view of the scored pairs.
        pairs: How many pairs the model scores. The marks are counted on all.
        reference: The model that --model was trained from, to show each token's reward.
    """
    from .inspect_command import run_inspect

    run_inspect(options, out, pairs=pairs, reference=reference, as_json=json)


@app.command
@saves("demo.json", "demo.png")
def demo(*, out: Path | None = None, seed: Seed = 0, json: Json = False) -> None:
    """Teach distilgpt2 made-up facts with DPO, with each half of BMC, and with both.

    Args:
        out: A folder for the result and its figure.
        seed: For the facts, the pairs and the training.
    """
    note("Loading distilgpt2 (a 350 MB download the first time).")
    from .demo import TITLE, run_demo
    from .report import report_demo

    report_demo(run_demo(seed), TITLE, out, as_json=json)


def main(arguments: Sequence[str] | None = None) -> None:
    """Run the command."""
    run(app, arguments)
