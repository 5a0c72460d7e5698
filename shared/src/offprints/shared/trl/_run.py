"""A `train` command's whole job: claim a folder, train in it, save the model and the result."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..cli import note
from ..errors import InputError
from ..results import Format
from ._job import checkpoints, remove_checkpoints, train_resumably
from ._setup import Setup
from ._trainer import PairTrainer

_CLAIM = Format("offprints/run", 1)
_PRODUCTS = ("result.json", "README.md", "config.json", "adapter_*", "model*.safetensors*")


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
    """Train, or go on, or find the run already done. Ranks other than the first get None."""
    # Without checkpoints of the user's asking, those that serve resuming are removed at the end.
    temporary = not {"save_strategy", "save_steps", "load_best_model_at_end"} & set(setup.settings)
    defaults = {"save_strategy": "no", "save_total_limit": 2} if temporary else {}
    settings: dict[str, Any] = {"logging_steps": 1, **defaults, **setup.settings}
    folder = Path(settings["output_dir"])
    claim, stored = folder / "run.json", folder / "result.json"

    args = trainer_class.config_class(**settings)
    is_ours = not overwrite and claim.exists() and _CLAIM.read(claim) == setup.key
    if is_ours and stored.exists():
        note(f"{folder} already holds this run. Add --overwrite to train again.")
        return Training(**result.read(stored)) if args.process_index == 0 else None
    if not is_ours:
        _check_free(folder, may_replace=overwrite)
    if overwrite and Path(setup.name).resolve() == folder.resolve():
        raise InputError(f"{folder} is the model to start from. Choose another --out.")

    trainer = trainer_class(
        setup.model,
        args=args,
        train_dataset=setup.train,
        eval_dataset=setup.held_out,
        processing_class=setup.tokenizer,
        peft_config=setup.peft_config,
    )
    trainer.accelerator.wait_for_everyone()
    if trainer.is_world_process_zero() and not is_ours:
        _clear(folder)
        _CLAIM.write(claim, setup.key)
    trainer.accelerator.wait_for_everyone()

    train_resumably(trainer, "Training")
    history = list(trainer.state.log_history)
    held_out = trainer.evaluate() if setup.held_out is not None else None
    trainer.create_model_card(model_name=folder.resolve().name)
    trainer.save_model()
    if not trainer.is_world_process_zero():
        return None

    training = Training(setup.name, trainer.state.global_step, settings, history, held_out)
    result.write(stored, training)
    if temporary:
        remove_checkpoints(folder)
    return training


def _check_free(folder: Path, *, may_replace: bool) -> None:
    """Refuse to write over anything but a run of ours, and over that unless asked."""
    if folder.exists() and not folder.is_dir():
        raise InputError(f"{folder} is a file. Give --out a folder.")
    taken = _products(folder) + checkpoints(folder)
    if taken and not (folder / "run.json").exists():
        raise InputError(f"{taken[0]} would be overwritten. Choose another --out.")
    if taken and not may_replace:
        raise InputError(f"{folder} holds another run. Choose another --out, or add --overwrite.")


def _clear(folder: Path) -> None:
    """Remove an earlier run. Its adapter, say, would be loaded in place of a new full model."""
    for path in _products(folder):
        path.unlink()
    remove_checkpoints(folder)


def _products(folder: Path) -> list[Path]:
    return [path for pattern in _PRODUCTS for path in sorted(folder.glob(pattern))]
