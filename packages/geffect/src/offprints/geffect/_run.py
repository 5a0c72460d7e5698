"""The work of `geffect unlearn`: claim a folder, train in it, and save the model and the result."""

import shutil
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Literal

from offprints.shared import lm
from offprints.shared.errors import InputError
from offprints.shared.io.cache import content_key
from offprints.shared.io.run_dir import Run
from offprints.shared.progress import note
from offprints.shared.trainer.resume import last_checkpoint, train_from

from ._callback import GEffectCallback, Step, step_from
from ._config import UnlearningConfig
from ._findings import Pair
from ._formats import RUN_FILES, RUN_FOLDERS, UNLEARN, json_path
from ._loading import base_of, check_memory, load_changing, load_fixed, load_tokenizer
from ._objective import Objective
from ._options import Change, Source, Training
from ._rows import Row
from ._tokens import Encoder
from ._trainer import UnlearningTrainer


@dataclass(frozen=True)
class Unlearning:
    """What came of a run. `steps` does not count one that the budget took back."""

    model: str
    objective: Objective
    regularizer: Objective | None
    settings: dict[str, Any]
    steps: int
    stopped: bool
    final: Pair
    history: list[Step]

    @classmethod
    def stored(cls, out: Path) -> "Unlearning":
        """The finished run in a folder."""
        data: dict[str, Any] = UNLEARN.read(json_path(out, UNLEARN))
        for name in ("objective", "regularizer"):
            data[name] = data[name] and Objective(**data[name])
        data["final"], data["history"] = (
            Pair(**data["final"]),
            list(map(step_from, data["history"])),
        )
        return cls(**data)


def run_unlearning(
    name: str,
    rows: tuple[list[Row], list[Row]],
    watched: list[Row],
    losses: list[Objective],
    source: Source,
    change: Change,
    training: Training,
    out: Path,
    overwrite: bool,
) -> Unlearning | None:
    """Train, or go on, or find the run already done. Ranks other than the first get None."""
    args = _config(losses, source, change, training, out)
    check_memory(name, source, change, models=1 + bool(change.reference), copies=9)
    model, tokenizer = load_changing(name, source, change), load_tokenizer(name, source)
    reference = load_fixed(change.reference, source).to(args.device) if change.reference else None

    settings = {**asdict(source), **asdict(change), **asdict(training)}
    encoder = Encoder(model, tokenizer, source.prompt)
    by_content = ("forget", "retain", "watch", "refusals", "reference", "ignore_size")
    key = content_key(
        {flag: value for flag, value in settings.items() if flag not in by_content},
        [encoder.encode_rows(own) for own in (*rows, watched)],
        [lm.weights_digest(own) for own in (model, reference) if own],
        model.config.to_json_string(),
        losses,
        args.world_size,
    )
    models = [own for given in (name, change.reference) if given for own in (given, base_of(given))]
    inputs = [*models, *(value for value in settings.values() if isinstance(value, Path))]
    run = Run(out, key, json_path(out, UNLEARN).name)
    standing = _standing(run, inputs, overwrite=overwrite)
    if standing == "finished":
        note(f"{out} already holds this run. Add --overwrite to train again.")
        return Unlearning.stored(out) if args.process_index == 0 else None

    if (most := max(len(rows[0]), len(watched))) > change.max_rows:
        note(
            f"The figures and any budget are for a sample of {change.max_rows} rows a file. For "
            f"all of them, add --max-rows {most}."
        )
    callback = GEffectCallback(
        training.every, budget=training.budget, retain=watched, max_rows=change.max_rows
    )
    trainer = UnlearningTrainer(
        model,
        args,
        forget=rows[0],
        retain=rows[1],
        processing_class=tokenizer,
        reference=reference,
        callbacks=[callback],
    )
    checkpoints = out / "checkpoints"
    if standing == "new":
        trainer.accelerator.wait_for_everyone()
        if args.should_save:
            shutil.rmtree(checkpoints, ignore_errors=True)
            run.begin()
        trainer.accelerator.wait_for_everyone()
    train_from(trainer, last_checkpoint(checkpoints), "Steps", saves_last_step=False)
    if not callback.history or callback.final is None:
        raise InputError("The first step broke the model. Lower --learning-rate.")
    stopped = callback.stopped_at is not None
    course = trainer.state.global_step - stopped, stopped, callback.final, callback.history
    found = Unlearning(name, args.objective, args.regularizer, settings, *course)
    with run.finishing([*RUN_FILES, *RUN_FOLDERS], is_writer=args.should_save) as draft:
        trainer.save_model(str(draft / "model"))
        if args.should_save:
            UNLEARN.write(draft / run.result, found)
    return found if trainer.is_world_process_zero() else None


def _config(
    losses: list[Objective], source: Source, change: Change, training: Training, out: Path
) -> UnlearningConfig:
    by_sgd: dict[str, Any] = {"optim": "sgd", "max_grad_norm": 0}
    return UnlearningConfig(
        str(out / "checkpoints"),
        objective=losses[0],
        regularizer=losses[1] if losses[1:] else None,
        regularizer_weight=training.regularizer_weight,
        template=source.prompt,
        learning_rate=training.learning_rate,
        num_train_epochs=training.epochs or 5,
        max_steps=training.max_steps or -1,
        warmup_steps=training.warmup,
        per_device_train_batch_size=training.batch_size,
        per_device_eval_batch_size=training.batch_size,
        gradient_accumulation_steps=training.accumulate,
        bf16=training.bf16,
        use_cpu=lm.best_device().type == "cpu",
        seed=change.seed,
        save_strategy="no",
        save_total_limit=2,
        disable_tqdm=True,
        **(by_sgd if training.optimizer == "sgd" else {}),
    )


def _standing(
    run: Run, inputs: list[Any], *, overwrite: bool
) -> Literal["new", "begun", "finished"]:
    """How far this run has come in its folder. One that it may not write to is refused."""
    out, standing = run.folder, run.status()
    folders = [out / name for name in RUN_FOLDERS]
    for given in inputs:
        if any(Path(given).resolve().is_relative_to(folder.resolve()) for folder in folders):
            raise InputError(f"{given} would be overwritten. Choose another --out than {out}.")
    is_taken = (out / run.result).exists() or any(any(folder.glob("*")) for folder in folders)
    if standing == "new" and is_taken and not overwrite:
        raise InputError(f"{out} holds another run. Choose another --out, or add --overwrite.")
    return "new" if overwrite and standing == "finished" else standing
