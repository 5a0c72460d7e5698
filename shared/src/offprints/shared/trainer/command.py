"""A `train` command's whole job: train in a folder, and save the model and the result."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..errors import InputError
from ..io.formats import Format
from ..io.run_dir import Run
from ..lm.checkpoint import PROCESSOR_FILES
from ..progress import note
from .pair_trainer import PairTrainer
from .resume import checkpoints, remove_checkpoints, train_resumably
from .setup import Setup

# What a saved model or adapter consists of.
MODEL_FILES = (
    "README.md",
    "adapter_config.json",
    "adapter_model.safetensors",
    "chat_template.jinja",
    "config.json",
    "generation_config.json",
    "model-?????-of-?????.safetensors",
    "model.safetensors",
    "model.safetensors.index.json",
    "ref/adapter_config.json",
    "ref/adapter_model.safetensors",
    "tokenizer.json",
    "tokenizer_config.json",
    "training_args.bin",
    *PROCESSOR_FILES,
)


@dataclass(frozen=True)
class Training:
    """What came of a run.

    Attributes:
        settings: The options that the trainer's configuration was given.
        history: The trainer's logs, oldest first.
        held_out: The final metrics on the held-out pairs, if there were any.
    """

    model: str
    steps: int
    settings: dict[str, Any]
    history: list[dict[str, Any]]
    held_out: dict[str, float] | None


def run_training(
    trainer_class: type[PairTrainer], setup: Setup, result: Format, *, overwrite: bool = False
) -> Training | None:
    """Train, or go on, or find the run already done. Ranks other than the first get None.

    Call this inside `claim_folder`.
    """
    settings = {**_defaults(setup.settings), **setup.settings}
    folder = Path(settings["output_dir"])
    run = Run(folder, setup.key, "result.json")

    args = trainer_class.config_class(**settings)
    status = run.status()
    if status == "new" and setup.released_key:
        status = Run(folder, setup.released_key, run.result).status()
    if status == "finished" and setup.is_identified and not overwrite:
        note(f"{folder} already holds this run. Add --overwrite to train again.")
        return Training(**result.read(folder / run.result)) if args.process_index == 0 else None
    is_new = status != "begun"
    if is_new:
        _check_free(folder, [*setup.policy.names, args.resume_from_checkpoint], overwrite=overwrite)

    trainer = trainer_class(
        setup.policy.load(),
        args=args,
        train_dataset=setup.train,
        eval_dataset=setup.held_out,
        processing_class=setup.policy.tokenizer,
        peft_config=setup.peft_config,
    )
    trainer.accelerator.wait_for_everyone()
    if args.should_save and is_new:
        remove_checkpoints(folder)
        run.begin()
    trainer.accelerator.wait_for_everyone()

    train_resumably(trainer, "Training")
    history = list(trainer.state.log_history)
    if too_far := [log for log in history if log.get("kept_step") == 0]:
        raise InputError(
            f"The KL was {too_far[0]['kl']:.2f} nats at its first check, so no trained weights are "
            "within --max-kl. Lower --learning-rate, or check more often with --kl-steps."
        )
    # An old adapter would be loaded in place of a new model, so all of the old files go.
    with run.finishing(MODEL_FILES, is_writer=args.should_save) as draft:
        trainer.save_model(str(draft), _internal_call=True)  # Which does not push to the Hub.
        held_out = trainer.evaluate() if setup.held_out is not None else None
        steps = trainer.state.global_step
        training = Training(setup.policy.name, steps, settings, history, held_out)
        if args.should_save:
            setup.policy.checkpoint.save_processor(draft)
            result.write(draft / run.result, training)
    trainer.create_model_card(model_name=folder.resolve().name)
    if args.push_to_hub:
        trainer.push_to_hub(commit_message="Model save", revision=args.hub_revision)
    if args.should_save and args.save_strategy == "no":  # Then they were only there for resuming.
        remove_checkpoints(folder)
    return training if trainer.is_world_process_zero() else None


def _defaults(chosen: dict[str, Any]) -> dict[str, Any]:
    defaults: dict[str, Any] = {"logging_first_step": True}
    evaluates_at_each_log = chosen.get("eval_strategy") == "steps" and "eval_steps" not in chosen
    if not evaluates_at_each_log:
        defaults["logging_steps"] = 0.005  # A share of the run: at most 200 logs.
    wants_checkpoints = "save_steps" in chosen or chosen.get("load_best_model_at_end")
    if chosen.get("save_strategy", "steps" if wants_checkpoints else "no") == "no":
        defaults |= {"save_strategy": "no", "save_total_limit": 2}
    return defaults


def _check_free(folder: Path, sources: list[str | None], *, overwrite: bool) -> None:
    """Refuse to write over the model that training starts from, or unasked over another run."""
    at_risk = {path.resolve() for path in (folder, folder / "ref", *checkpoints(folder))}
    for source in filter(None, sources):
        if Path(source).resolve() in at_risk:
            raise InputError(f"Training starts from {source}. Choose another --out than {folder}.")
    taken = [*_model_files(folder), *folder.glob("result.json"), *checkpoints(folder)]
    if taken and not overwrite:
        raise InputError(f"{folder} holds another run. Choose another --out, or add --overwrite.")


def _model_files(folder: Path) -> list[Path]:
    return [path for pattern in MODEL_FILES for path in sorted(folder.glob(pattern))]
