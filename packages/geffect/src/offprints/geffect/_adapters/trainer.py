"""Transformers' `Trainer`, with an unlearning objective and a regularizer as its loss."""

import os
from collections.abc import Iterator
from contextlib import nullcontext
from itertools import islice
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import Trainer, TrainerCallback, set_seed

from offprints.shared import lm
from offprints.shared.errors import InputError, require_extra
from offprints.shared.exports import public
from offprints.shared.lm.options import LoadOptions
from offprints.shared.torch_utils import train_in_float32, without_dropout

from .._method.encoding import Encoder
from .._method.gradients import risk
from .._method.rows import Rows, read_both, read_rows
from .._method.teacher_forcing import analysis_mode, stable_attention
from .callback import GEffectCallback
from .config import UnlearningConfig
from .saved_template import save_template
from .step_loss import StepLoss


@public
class UnlearningTrainer(Trainer):
    """Make a language model forget some answers, and keep others.

    An epoch is a pass over `forget`. Each of its rows is paired with a random one of `retain`. The
    losses are normalised over a whole step, so accumulation and ranks do not change the result.

    Args:
        model: A causal language model, with or without a PEFT adapter, or its name.
        args: The objective, the regularizer and Transformers' options.
        forget: A file, a Hub data set or rows, as in `g_effect`.
        retain: The same, for what the model should keep. It is needed by a regularizer.
        processing_class: The tokenizer. By default, the one under the model's name.
        peft_config: Train a new adapter, such as a `LoraConfig`, instead of the weights.
        reference: The original model, if `model` is already partly unlearned.
        callbacks: Such as a `GEffectCallback`.
        optimizers: As in `Trainer`.
    """

    args: Any  # An UnlearningConfig.
    model: Any
    loss_is_scaled_for_ga = True

    def __init__(
        self,
        model: Any,
        args: UnlearningConfig | None = None,
        *,
        forget: Rows,
        retain: Rows | None = None,
        processing_class: Any = None,
        peft_config: Any = None,
        reference: Any = None,
        callbacks: list[TrainerCallback] | None = None,
        optimizers: tuple[Any, Any] = (None, None),
    ) -> None:
        args = UnlearningConfig("unlearned") if args is None else args
        if not isinstance(args, UnlearningConfig):
            raise InputError(f"`args` is a {type(args).__name__}. Use an UnlearningConfig.")
        if retain is None and args.regularizer:
            raise InputError(f"{args.regularizer} needs `retain`. Or set `regularizer=None`.")
        if args.n_gpu > 1:
            raise InputError(
                "DataParallel (several GPUs in one process) is not supported. Use `accelerate "
                "launch`, or choose one GPU with CUDA_VISIBLE_DEVICES."
            )
        rows = (read_rows(forget, "forget"), []) if retain is None else read_both(forget, retain)
        self._checkpoint = None
        if isinstance(model, str | os.PathLike):
            on_host = LoadOptions(device="cpu")  # `Trainer` moves it.
            self._checkpoint = lm.Checkpoint(os.fspath(model), on_host, package="geffect")
            model = self._checkpoint.load(is_trainable=True)
            if processing_class is None:
                processing_class = self._checkpoint.tokenizer
        if processing_class is None:
            processing_class = lm.load_tokenizer(str(model.config.name_or_path))
        encoder = Encoder(
            model, processing_class, args.template, args.system, args.chat_template_kwargs
        )
        forget, retain = map(encoder.split, rows)
        if peft_config is not None:
            model = with_adapter(model, peft_config, args.seed)
        if any(config.is_prompt_learning for config in getattr(model, "peft_config", {}).values()):
            raise InputError("Prompt and prefix tuning are not supported. Use LoRA.")
        lm.freeze_other_modalities(model)
        train_in_float32(model, has_autocast=args.bf16 or args.fp16)

        indices: Any = list(range(len(forget)))
        super().__init__(
            model,
            args,
            data_collator=_collate,
            train_dataset=indices,
            eval_dataset=indices,
            processing_class=processing_class,
            callbacks=callbacks,
            optimizers=optimizers,
        )
        self.model_accepts_loss_kwargs = True  # So that `Trainer` does not divide the loss again.
        with self.accelerator.autocast():
            self._step_loss = StepLoss(self.model, reference, encoder, forget, retain, args)

    def train(self, *arguments: Any, **options: Any) -> Any:
        """Unlearn. To resume, build the trainer on the original model, as for the first run."""
        for callback in self._effect_callbacks:
            callback.attach(self, self._step_loss)
        return super().train(*arguments, **options)

    def evaluate(
        self, eval_dataset: Any = None, ignore_keys: Any = None, metric_key_prefix: str = "eval"
    ) -> dict[str, float]:
        """Log and return `eval_forget_risk` and `eval_retain_risk`, over all their rows."""
        if eval_dataset is not None:
            raise InputError("The trainer measures its own rows. For others, use `evaluate`.")
        size, sets = self.args.per_device_eval_batch_size, self._step_loss.sets
        with analysis_mode(self.model):
            metrics = {
                f"{metric_key_prefix}_{name}_risk": risk(self.model, examples, size)
                for name, examples in zip(("forget", "retain"), sets, strict=True)
                if examples
            }
        self.log(dict(metrics))
        self.control = self.callback_handler.on_evaluate(
            self.args, self.state, self.control, metrics
        )
        return metrics

    def create_scheduler(self, num_training_steps: int, optimizer: Any = None) -> Any:
        """As in `Trainer`, whose warm-up gives the first step a rate of zero."""
        scheduler = super().create_scheduler(num_training_steps, optimizer)
        if num_training_steps == 1 and not any(scheduler.get_last_lr()):
            raise InputError("The only step has a rate of zero. Set the warm-up to 0.")
        return scheduler

    def get_batch_samples(
        self, epoch_iterator: Iterator, num_batches: int, device: torch.device
    ) -> tuple[list, Any]:
        """Draw a step's batches, and count their tokens and examples over all the ranks."""
        drawn = [
            self._step_loss.batch(inputs["rows"].tolist(), self.state.global_step)
            for inputs in islice(epoch_iterator, num_batches)
        ]
        local_counts = torch.tensor(
            [self._step_loss.counts(batch) for batch in drawn], device=device
        )
        total: Any = self.accelerator.reduce(local_counts.sum(dim=0), "sum")
        # The ranks' gradients are averaged, so each divides by the mean of their counts.
        counts = [count / self.args.world_size for count in total.tolist()]
        return [{"batch": batch, "counts": counts} for batch in drawn], total[0]

    def training_step(
        self, model: nn.Module, inputs: Any, num_items_in_batch: Any = None
    ) -> Tensor:
        dropout = without_dropout(model) if self.args.disable_dropout else nullcontext()
        with dropout, stable_attention(model):
            return super().training_step(model, inputs, num_items_in_batch)

    def compute_loss(
        self,
        model: nn.Module,
        inputs: dict[str, Any],
        return_outputs: bool = False,
        num_items_in_batch: Any = None,
    ) -> Tensor:
        """A batch's share of the step's loss."""
        loss = self._step_loss.loss(model, inputs["batch"], inputs["counts"])
        # In fp16 an overflow only skips the step. Elsewhere it would go into the weights unnoticed.
        if not self.args.fp16 and not loss.isfinite():
            raise InputError(
                f"The loss is {loss.item()} at step {self.state.global_step}. Lower the learning "
                "rate, or take fewer steps."
            )
        return loss

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        """Save the model, its template, what the losses keep, and any G-effects."""
        if self.args.should_save:
            folder = Path(output_dir or self.args.output_dir)
            self._step_loss.save(folder)
            save_template(folder, self._step_loss.encoder.about())
            if self._checkpoint:
                self._checkpoint.save_processor(folder)
            for callback in self._effect_callbacks:
                callback.save(folder)
        super().save_model(output_dir, _internal_call)

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        if checkpoint:  # Of the ways in which `Trainer` resumes, this is the step that all take.
            self._step_loss.restore(Path(checkpoint))
            for callback in self._effect_callbacks:
                callback.restore(Path(checkpoint))
        super()._load_optimizer_and_scheduler(checkpoint)

    @property
    def _effect_callbacks(self) -> list[GEffectCallback]:
        found = [
            callback
            for callback in self.callback_handler.callbacks
            if isinstance(callback, GEffectCallback)
        ]
        if len(found) > 1:
            raise InputError("Two GEffectCallbacks would log under the same names. Keep one.")
        return found


def with_adapter(model: Any, peft_config: Any, seed: int) -> Any:
    """The model with a new adapter, drawn from the seed."""
    require_extra("peft", package="geffect", extra="lora")
    from peft import get_peft_model

    if hasattr(model, "peft_config"):
        raise InputError("The model has an adapter already. Train that, or merge it first.")
    set_seed(seed)
    return get_peft_model(model, peft_config)


def _collate(indices: list[int]) -> dict[str, Tensor]:
    return {"rows": torch.tensor(indices)}
