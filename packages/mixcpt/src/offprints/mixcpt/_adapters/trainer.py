"""`SFTTrainer` with self-distillation in its loss."""

import copy
import inspect
import logging
import math
from collections.abc import Mapping
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from trl import SFTTrainer

from offprints.shared import lm
from offprints.shared.errors import InputError
from offprints.shared.exports import public
from offprints.shared.lm.model_info import unwrap_model
from offprints.shared.lm.options import LoadOptions
from offprints.shared.lm.prompts import with_template_arguments
from offprints.shared.torch_utils import without_dropout
from offprints.shared.trainer.config import refuse_inputs, refuse_parallelism
from offprints.shared.trainer.lean_steps import LeanTrainer
from offprints.shared.trainer.resume import DIVERGED
from offprints.shared.trainer.router_loss import RouterLoss
from offprints.shared.trainer.weights import (
    RestoringTrainer,
    drop_stale_forward,
    keep_updates,
    prepare_weights,
)

from .._math.chunked import chunked_loss
from .._math.gradient import TERMS, token_losses
from .._math.loss import IGNORED
from .config import GENERAL_WEIGHT, MixCPTConfig, objective_of
from .head import LMHead
from .sequences import IS_GENERAL, SourceCollator, fit_to_length, has_general_rows
from .teacher import Teacher
from .texts import added_bos, prepare_texts, reading_packed
from .token_log import TokenLog

logger = logging.getLogger(__name__)


@public
class MixCPTTrainer(LeanTrainer, RestoringTrainer, SFTTrainer):
    """Continual pre-training that stays close to the model it starts from.

    It takes the arguments of TRL's `SFTTrainer`, with a `MixCPTConfig` as `args`.

    Args:
        teacher_model: A model with the same vocabulary, or its name. By default it is `model` as
            it is now, and only the weights that will be trained are copied for it.
    """

    args: Any  # A MixCPTConfig.
    model: Any
    _name = "MixCPT"
    _tag_names = ["trl", "sft", "mixcpt"]  # noqa: RUF012
    loss_is_scaled_for_ga = True

    def __init__(
        self, model: Any, args: Any = None, *more: Any, teacher_model: Any = None, **options: Any
    ) -> None:
        if args is None:
            name = model if isinstance(model, str) else model.config.name_or_path
            args = MixCPTConfig(f"{name.split('/')[-1]}-{self._name}")
        elif not isinstance(args, MixCPTConfig):
            raise TypeError(
                f"`args` is a {type(args).__name__}. Use a MixCPTConfig, which takes the options "
                "of SFTConfig."
            )
        given = inspect.signature(SFTTrainer).bind(model, args, *more, **options).arguments
        refuse_inputs(model, given.get("peft_config"), given.get("train_dataset"))
        if given.get("compute_loss_func") is not None:
            raise InputError("`compute_loss_func` would replace Mix-CPT's loss. Leave it out.")
        for module in (model, teacher_model):
            if isinstance(module, nn.Module):
                drop_stale_forward(module)
        if given.get("peft_config") is None:
            keep_updates(model, args)

        self._by_source = _is_by_source(args, given["train_dataset"])
        super().__init__(model, args, *more, **options)
        if self._by_source:
            self.data_collator = SourceCollator(self.data_collator)
        refuse_parallelism(self.accelerator, args.n_gpu)
        prepare_weights(self.model, args)  # Before the teacher is copied.
        self.model_accepts_loss_kwargs = True  # So that `Trainer` counts a whole step's tokens.

        self._objective = objective_of(args, by_source=self._by_source)
        self._weight = (args.general_weight or GENERAL_WEIGHT) if self._by_source else 1.0
        self._head: LMHead | None = None
        self._teacher = None
        if args.alpha != 1:
            teacher = self._load_teacher(teacher_model)
            self._teacher = Teacher(teacher, self.model, self.accelerator, args.teacher_cache)
        self._token_log = TokenLog(self.accelerator)

    @property
    def teacher_model(self) -> nn.Module | None:
        """The frozen teacher. With α = 1 there is none."""
        return self._teacher.model if self._teacher else None

    def models_to_fuse(self) -> list[nn.Module]:
        return [model for model in (self.model, self.teacher_model) if model is not None]

    def training_step(self, model: nn.Module, *more: Any, **options: Any) -> Tensor:
        # Around the backward pass too, which may recompute layers.
        with without_dropout(self.model) if self.args.disable_dropout else nullcontext():
            return super().training_step(model, *more, **options)

    def compute_loss(
        self,
        model: nn.Module,
        inputs: dict[str, Any],
        return_outputs: bool = False,
        num_items_in_batch: Any = None,
    ) -> Any:
        """A micro-batch's share of the mean loss over all the tokens of a step."""
        features = {k: v for k, v in inputs.items() if k not in ("labels", IS_GENERAL)}
        targets = nn.functional.pad(inputs["labels"][:, 1:], (0, 1), value=IGNORED).flatten()
        plain, taught = self._positions(inputs, targets != IGNORED)
        positions = torch.cat([plain, taught])
        if self._teacher and not torch.is_grad_enabled():  # Evaluation logs every token's drift.
            taught = positions

        with self.accelerator.autocast():
            head = self._head_of(model)
            # The teacher goes first, so that its activations are gone before the student's come.
            teacher = self._teacher.logits(features, taught) if self._teacher else None
            with RouterLoss(unwrap_model(model), enabled=self.aux_loss_enabled) as router:
                states = head.states(model, features, positions)
        student = head.logits(states)
        labels = targets[positions].to(student.states.device)
        total, terms = chunked_loss(student, teacher, labels, self._objective, self._weight)
        if len(taught) + len(plain) > len(positions):  # Then the documents were only measured.
            total = terms[: len(plain), TERMS.index("ntp_loss")].sum()
            total += self._weight * token_losses(terms[len(plain) :], self._objective).sum()

        self._log_terms(terms.to(positions.device), positions, len(taught), features)
        loss = self._normalise(total.to(positions.device), len(positions), num_items_in_batch)
        if self.aux_loss_enabled:
            loss = loss + self._router_loss(router, features, num_items_in_batch)
        if not return_outputs:
            return loss
        with torch.no_grad():  # Only `compute_metrics` and `predict` ask, and they want all logits.
            return loss, model(**{**features, **head.options})

    def evaluation_loop(self, *arguments: Any, **options: Any) -> Any:
        """Add the loss's terms under each data set's own prefix, which TRL's metrics lack."""
        self._token_log.pop_means("eval")
        output: Any = super().evaluation_loop(*arguments, **options)
        prefix = options.get("metric_key_prefix", "eval")
        for name, value in self._token_log.pop_means("eval").items():
            output.metrics[f"{prefix}_{name}"] = value
        return output

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        if "loss" in logs:
            logs.update(self._token_log.pop_means("train"), num_tokens=self._total_train_tokens)
        super().log(logs, start_time)

    def _prepare_dataset(
        self,
        dataset: Any,
        processing_class: Any,
        args: Any,
        packing: bool,
        formatting_func: Any,
        dataset_name: str,
    ) -> Any:
        tokenizer: Any = getattr(processing_class, "tokenizer", processing_class)
        if formatting_func is not None and "input_ids" not in next(iter(dataset)):
            to_text, bos = formatting_func, added_bos(tokenizer)
            dataset = dataset.map(lambda row: {"text": to_text(row).removeprefix(bos)})
            formatting_func = None
        dataset = prepare_texts(dataset, tokenizer, args, is_training=dataset_name == "train")
        if marked := self.chat_template:  # TRL's, for `assistant_only_loss`.
            holder = copy.copy(tokenizer)
            holder.chat_template = marked
            dated = with_template_arguments(holder, args.chat_template_kwargs).chat_template
            self.chat_template = dated
        renderer = reading_packed(
            with_template_arguments(processing_class, args.chat_template_kwargs)
        )
        uncut = copy.copy(args)
        uncut.max_length, uncut.shuffle_dataset = None, False
        try:
            dataset = super()._prepare_dataset(
                dataset, renderer, uncut, False, formatting_func, dataset_name
            )
        finally:
            self.chat_template = marked
        with args.main_process_first():
            return fit_to_length(dataset, args, packing=packing, by_source=self._by_source)

    def _set_signature_columns_if_needed(self) -> None:
        if self._signature_columns is None:
            super()._set_signature_columns_if_needed()
            self._signature_columns = [*(self._signature_columns or ()), IS_GENERAL]

    def _positions(self, inputs: Mapping[str, Any], is_scored: Tensor) -> tuple[Tensor, Tensor]:
        """In the flattened batch: those with only the next-token loss, and those with a teacher."""
        is_taught = torch.full_like(is_scored, bool(self._teacher) and not self._by_source)
        if IS_GENERAL in inputs:
            is_taught = inputs[IS_GENERAL].flatten().roll(-1)  # A position's target is the next.
        return (is_scored & ~is_taught).nonzero()[:, 0], (is_scored & is_taught).nonzero()[:, 0]

    def _head_of(self, model: nn.Module) -> LMHead:
        if self._head is None:
            self._head = LMHead.of(model, self.accelerator.device)
            if self._head.linear is None:
                logger.warning(
                    "The model is compiled, or its head is no plain linear layer, so all of a "
                    "batch's logits are held at once. The results are the same."
                )
        return self._head

    def _normalise(self, total: Tensor, tokens: int, step_tokens: Any) -> Tensor:
        """Divide a summed loss by the whole step's tokens if they are known, else the batch's."""
        if step_tokens is None:
            return total / max(tokens, 1)
        # The count is over all ranks, and their gradients will be averaged.
        ranks = self.accelerator.num_processes if self.args.average_tokens_across_devices else 1
        return total * ranks / torch.as_tensor(step_tokens).clamp(min=1)

    def _router_loss(self, router: RouterLoss, features: Mapping, step_tokens: Any) -> Tensor:
        attention_mask = features.get("attention_mask", torch.ones_like(features["input_ids"]))
        loss = router.loss(attention_mask.flatten().nonzero()[:, 0])
        self._metrics[self._mode]["aux_loss"].append(
            self.accelerator.reduce(loss.detach(), "mean").item()
        )
        steps = (
            1
            if step_tokens is None or self._mode == "eval"
            else self.current_gradient_accumulation_steps
        )
        return loss * self.router_aux_loss_coef / steps

    def _log_terms(self, terms: Tensor, positions: Tensor, taught: int, features: Mapping) -> None:
        attention_mask = features.get("attention_mask", torch.ones_like(features["input_ids"]))
        tokens, loss = self._token_log.add(
            self._mode, terms, positions, attention_mask, taught=taught, is_flat=self.padding_free
        )
        if self._mode == "train":
            self._total_train_tokens += tokens
        # In fp16 an overflow only skips the step. Elsewhere it would go into the weights unnoticed.
        if not math.isfinite(loss) and not self.args.fp16:
            raise InputError(DIVERGED.format(step=self.state.global_step))

    @property
    def _mode(self) -> str:
        return "train" if self.model.training else "eval"

    def _load_teacher(self, teacher: Any) -> Any:
        if isinstance(teacher, str | Path):
            trust = self.args.trust_remote_code
            loading = LoadOptions(device="cpu", trust_remote_code=trust)  # Accelerate moves it.
            teacher = lm.Checkpoint(teacher, loading, package="mixcpt").load(dtype=self.model.dtype)
        if teacher is not None:
            theirs, ours = (m.config.get_text_config().vocab_size for m in (teacher, self.model))
            if theirs != ours:
                raise InputError(
                    f"The teacher has {theirs} tokens in its vocabulary and the model {ours}. Use "
                    "a teacher with the model's tokenizer, and resize its embeddings alike."
                )
        return teacher

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        if self._teacher and self.args.should_save:
            folder = Path(self._get_output_dir(trial=trial))
            self._teacher.save_fingerprint(folder / f"checkpoint-{self.state.global_step}")
        super()._save_checkpoint(model, trial)

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        # Of the ways in which `Trainer` resumes, this is the step that all of them take.
        if checkpoint and self._teacher:
            self._teacher.check_fingerprint(Path(checkpoint))
        super()._load_optimizer_and_scheduler(checkpoint)


def _is_by_source(args: Any, dataset: Any) -> bool:
    """Whether documents and general rows get different losses."""
    if args.alpha is not None or args.swap:
        return False
    is_prepared_here = not (args.dataset_kwargs or {}).get("skip_prepare_dataset")
    if is_prepared_here and has_general_rows(dataset):
        return True
    if args.general_weight is not None:
        raise InputError(
            "`general_weight` needs documents and general rows, which the trainer prepares. Give "
            'it the result of `mix` with instructions, or rows whose `source` is "general".'
        )
    return False
