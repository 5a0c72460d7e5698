"""The work of `geffect unlearn`: claim a folder, train in it, and save the model and the result."""

import shutil
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, Literal

from offprints.shared import lm
from offprints.shared.devices import choose_device
from offprints.shared.errors import InputError
from offprints.shared.io.cache import content_key
from offprints.shared.io.run_dir import Run
from offprints.shared.progress import note
from offprints.shared.trainer.resume import last_checkpoint, train_from

from .._adapters.callback import GEffectCallback, Step, step_from
from .._adapters.config import UnlearningConfig
from .._adapters.trainer import UnlearningTrainer
from .._math.objective import Objective
from .._method.encoding import Encoder
from .._method.result import Pair
from .._method.rows import Row
from .formats import RUN_FILES, RUN_FOLDERS, UNLEARN, json_path
from .load import (
    load_for_change,
    load_for_inference,
    open_checkpoint,
    open_for_change,
    with_trained_template,
)
from .options import ChangeFlags, DataFlags, TrainFlags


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
    source: DataFlags,
    change: ChangeFlags,
    training: TrainFlags,
    out: Path,
    overwrite: bool,
) -> Unlearning | None:
    """Train, resume, or load the finished run. Ranks other than the first get None."""
    source = with_trained_template(name, source)
    copies, offloaded = training_copies(losses, change, training)
    checkpoint = open_for_change(
        name, source, change, copies=copies, offloaded=offloaded, trains=True
    )
    if source.dtype == "bfloat16" and checkpoint.dtype == "float32":
        training = replace(training, bf16=True)
    args = _config(losses, source, change, training, out)
    # The trainer moves the model, which under a launcher is to each process's own card.
    model, tokenizer = load_for_change(checkpoint, change, device_map=None), checkpoint.tokenizer
    reference, models = None, [name, checkpoint.base]
    if change.reference:
        original = open_checkpoint(change.reference, source, checkpoint.dtype)
        reference = load_for_inference(original, device_map=None).to(args.device)
        models += [original.name, original.base]

    encoder = Encoder(model, tokenizer, **source.asking)
    rows, watched = (encoder.split(rows[0]), encoder.split(rows[1])), encoder.split(watched)
    settings = {**asdict(source), **asdict(change), **asdict(training), "dtype": checkpoint.dtype}
    settings["chat_template_kwargs"] = encoder.about()["chat_template_kwargs"]
    # Files and the reference enter the key by their content, and the chat's options by its tokens.
    not_by_value = (
        *("forget", "retain", "watch", "refusals", "reference"),
        *("system", "chat_template_kwargs", "device", "ignore_size"),
    )
    key = content_key(
        {flag: value for flag, value in settings.items() if flag not in not_by_value},
        [encoder.encode_rows(side) for side in (*rows, watched)],
        [lm.weights_digest(network) for network in (model, reference) if network],
        model.config.to_json_string(),
        losses,
        args.world_size,
        # The above is 0.1's key, by which its runs resume. It does not cover stored buffers.
        *[lm.model_key(network) for network in (model, reference) if _stores_buffers(network)],
    )
    inputs = [*models, *(value for value in settings.values() if isinstance(value, Path))]
    run = Run(out, key, json_path(out, UNLEARN).name)
    status = _status(run, inputs, overwrite=overwrite)
    if status == "finished":
        note(f"{out} already holds this run. Add --overwrite to train again.")
        return Unlearning.stored(out) if args.process_index == 0 else None

    if (most := max(len(rows[0]), len(watched))) > change.max_rows:
        note(
            f"The figures and any budget are for a sample of {change.max_rows} rows a file. For "
            f"all of them, add --max-rows {most}."
        )
    callback = GEffectCallback(
        training.every,
        budget=training.budget,
        retain=watched if training.watch else None,
        max_rows=change.max_rows,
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
    if status == "new":
        trainer.accelerator.wait_for_everyone()
        if args.should_save:
            shutil.rmtree(checkpoints, ignore_errors=True)
            run.begin()
        trainer.accelerator.wait_for_everyone()
    train_from(trainer, last_checkpoint(checkpoints), "Steps", saves_last_step=False)
    if not callback.history or callback.final is None:
        raise InputError("The first step broke the model. Lower --learning-rate.")
    stopped = callback.stopped_at is not None
    outcome = trainer.state.global_step - stopped, stopped, callback.final, callback.history
    found = Unlearning(name, args.objective, args.regularizer, settings, *outcome)
    with run.finishing([*RUN_FILES, *RUN_FOLDERS], is_writer=args.should_save) as draft:
        trainer.save_model(str(draft / "model"))
        if args.should_save:
            checkpoint.save_processor(draft / "model")
            UNLEARN.write(draft / run.result, found)
    return found if trainer.is_world_process_zero() else None


def training_copies(
    losses: list[Objective], change: ChangeFlags, training: TrainFlags
) -> tuple[int, int]:
    """How many copies of the trainable weights a measured step holds, and may offload."""
    moments = 2 if training.optimizer == "adamw" else 0
    holds_original = not change.reference and any(loss.needs_model for loss in losses[1:])
    idle = 3 + holds_original  # The risks' gradients, and the weights before the step.
    return 1 + moments + idle, idle  # The one is the step's gradient.


def _stores_buffers(model: Any) -> bool:
    stored = model.state_dict().keys() if model else ()
    return bool(stored) and any(name in stored for name, _ in model.named_buffers())


def _config(
    losses: list[Objective], source: DataFlags, change: ChangeFlags, training: TrainFlags, out: Path
) -> UnlearningConfig:
    by_sgd: dict[str, Any] = {"optim": "sgd", "max_grad_norm": 0}
    return UnlearningConfig(
        str(out / "checkpoints"),
        objective=losses[0],
        regularizer=losses[1] if losses[1:] else None,
        regularizer_weight=training.regularizer_weight,
        **source.asking,
        learning_rate=training.learning_rate,
        num_train_epochs=training.epochs or 5,
        max_steps=training.max_steps or -1,
        warmup_steps=training.warmup,
        per_device_train_batch_size=training.batch_size,
        per_device_eval_batch_size=training.batch_size,
        gradient_accumulation_steps=training.accumulate,
        bf16=training.bf16,
        use_cpu=choose_device(source.device).type == "cpu",
        seed=change.seed,
        save_strategy="no",
        save_total_limit=2,
        disable_tqdm=True,
        **(by_sgd if training.optimizer == "sgd" else {}),
    )


def _status(run: Run, inputs: list[Any], *, overwrite: bool) -> Literal["new", "begun", "finished"]:
    """Whether this run is new, begun or finished. A folder it must not write to is refused."""
    out, status = run.folder, run.status()
    folders = [out / name for name in RUN_FOLDERS]
    for given in inputs:
        if any(Path(given).resolve().is_relative_to(folder.resolve()) for folder in folders):
            raise InputError(f"{given} would be overwritten. Choose another --out than {out}.")
    is_taken = (out / run.result).exists() or any(any(folder.glob("*")) for folder in folders)
    if status == "new" and is_taken and not overwrite:
        raise InputError(f"{out} holds another run. Choose another --out, or add --overwrite.")
    return "new" if overwrite and status == "finished" else status
