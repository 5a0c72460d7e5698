"""The work behind `inspect`: mark all pairs as `train` would, and score a sample of them."""

import dataclasses
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

from offprints.shared import lm
from offprints.shared.devices import check_memory
from offprints.shared.errors import InputError
from offprints.shared.progress import tracker
from offprints.shared.trainer.setup import set_up
from offprints.shared.trainer.tables import exact_rows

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
        rows = list(exact_rows(trainer.train_dataset))
        scored = score_sample(trainer, rows, pairs, on_progress)
    beta, delta = trainer.args.beta, trainer.args.delta
    statistics = diff_statistics(rows) | confidence_statistics(scored, delta=delta)
    write_page = partial(write_pairs_page, scored, rows, trainer.processing_class, delta=delta)
    chat = {name: getattr(trainer.args, name) for name in ("system", "chat_template_kwargs")}
    report_inspection(
        statistics, title, write_page, out, beta=beta, delta=delta, chat=chat, as_json=as_json
    )


def _scoring_trainer(options: WeightFlags, reference: str | None, scratch: str) -> tuple[Any, str]:
    """A trainer that will take no step, so that the tokens and marks are those of training."""
    is_spread = options.device == "auto"
    options = dataclasses.replace(options, device=None) if is_spread else options
    recipe = options.recipe(BMCConfig, output_dir=scratch)
    training = {name: value for name, value in recipe.training.items() if name in MARKING_OPTIONS}
    if not reference:  # Use a loss that needs no reference model.
        training |= {"loss_type": "simpo", "reference_weights": "policy"}
    if is_spread:  # The model's own forward pass brings its logits back to the first card.
        placement = {**(training.get("model_init_kwargs") or {}), "device_map": "auto"}
        training |= {"model_init_kwargs": placement, "fast_path": False}
    sources = dataclasses.replace(recipe.sources, eval_data=None, dataset_streaming=False)
    model = dataclasses.replace(recipe.model, use_peft=False)
    recipe = dataclasses.replace(recipe, sources=sources, model=model, training=training)
    setup = set_up(recipe, package="bmc-trl", ignore_size=True, copies=1)

    policy = setup.policy
    loading = dataclasses.replace(
        policy.checkpoint.loading,
        device="auto" if is_spread else policy.checkpoint.loading.device,
        dtype=None if model.dtype == "auto" else model.dtype,
        ignore_size=options.ignore_size,
    )
    other = lm.Checkpoint(reference, loading, package="bmc-trl") if reference else None
    if other and other.tokenizer.get_vocab() != policy.tokenizer.get_vocab():
        raise InputError(f"{reference} has another vocabulary than {policy.name}.")
    if not options.ignore_size:
        needed = policy.weight_bytes(copies=1) + (other.weight_bytes if other else 0)
        advice = "Use --dtype bfloat16 or --device auto"
        device = policy.checkpoint.device
        check_memory(policy.name, needed, device, advice=advice, all_cards=is_spread)

    # A trainer would convert weights that require a gradient to float32.
    frozen = policy.load(trains=False).requires_grad_(False)
    trainer = BMCTrainer(
        frozen,
        other and other.load(dtype=frozen.dtype),
        BMCConfig(**setup.settings),
        train_dataset=setup.train,
        processing_class=policy.tokenizer,
    )
    return trainer, f"{sources.dataset_name}, as {policy.name} sees it"
