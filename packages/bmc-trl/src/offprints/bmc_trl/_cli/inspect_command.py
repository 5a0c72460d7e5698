"""The work behind `inspect`: mark all pairs as `train` would, and score a sample of them."""

import dataclasses
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

from offprints.shared import lm
from offprints.shared.errors import InputError
from offprints.shared.progress import tracker
from offprints.shared.trainer.setup import set_up

from .._adapters.config import MARKING_OPTIONS, BMCConfig
from .._adapters.inspection import confidence_statistics, diff_statistics, score_sample
from .._adapters.trainer import BMCTrainer
from .html import write_pairs_page
from .options import WeightFlags
from .report import report_inspection


def run_inspect(
    options: WeightFlags, out: Path | None, *, pairs: int, reference: str | None, as_json: bool
) -> None:
    """Compute the statistics of marks and weights, and report them."""
    with tempfile.TemporaryDirectory() as scratch, tracker("Scoring") as on_progress:
        trainer, title = _scoring_trainer(options, reference, scratch)
        rows = trainer.train_dataset.to_list()
        scored = score_sample(trainer, rows, pairs, on_progress)
    beta, delta = trainer.args.beta, trainer.args.delta
    statistics = diff_statistics(rows) | confidence_statistics(scored, delta=delta)
    write_page = partial(write_pairs_page, scored, rows, trainer.processing_class, delta=delta)
    report_inspection(statistics, title, write_page, out, beta=beta, delta=delta, as_json=as_json)


def _scoring_trainer(options: WeightFlags, reference: str | None, scratch: str) -> tuple[Any, str]:
    """A trainer that will take no step, so that the tokens and marks are those of training."""
    recipe = options.recipe(BMCConfig, output_dir=scratch)
    training = {name: value for name, value in recipe.training.items() if name in MARKING_OPTIONS}
    if not reference:  # Use a loss that needs no reference model.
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
