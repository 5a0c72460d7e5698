"""`DPOTrainer` with its log-probabilities taken over, so that a subclass supplies only a loss.

TRL has no hook for a loss. It computes both forward passes, every loss and the metrics in one
private method, so that method is replaced whole and everything else is inherited.
"""

import copy
import inspect
import logging
import math
from abc import ABC, abstractmethod
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar

import torch
from accelerate.utils import is_peft_model
from datasets import Dataset, IterableDataset
from datasets.fingerprint import Hasher
from torch import Tensor, nn
from torch.utils.data import DataLoader
from transformers import set_seed
from trl import DPOTrainer
from trl.models.utils import disable_gradient_checkpointing

from ..errors import InputError
from ..lm.model_info import unwrap_model
from ..lm.prompts import with_template_arguments
from ..progress import progress_bar
from ..torch_utils import without_dropout
from .chats import with_chat_options, with_one_bos
from .config import PairConfig, refuse_inputs, refuse_parallelism
from .metrics import batch_metrics, sequence_table
from .pair_scorer import PairScorer, TokenScores
from .resume import DIVERGED
from .row_checks import (
    TOKEN_COLUMNS,
    RowFilter,
    check_columns,
    repeats_prompt,
    text_problem,
    token_problem,
)
from .weights import (
    RestoringTrainer,
    drop_stale_forward,
    frozen_copy,
    keep_updates,
    prepare_weights,
    starting_adapter,
)

logger = logging.getLogger(__name__)

Batch = dict[str, Tensor]
REFERENCE_COLUMNS = ("ref_chosen_logps", "ref_rejected_logps")
_SUMS_DEPEND_ON = ("max_length", "truncation_mode", "bf16", "fp16")


@dataclass(frozen=True)
class PairLoss:
    """What a method makes of a batch.

    Attributes:
        losses: One loss a pair, shape `(B,)`.
        rewards: The implicit rewards, chosen and then rejected, shape `(2B,)`.
    """

    losses: Tensor
    rewards: Tensor


class PairTrainer(RestoringTrainer, DPOTrainer, ABC):
    """The base of trainers on preference pairs. A subclass defines `pair_loss`."""

    args: Any  # An instance of `config_class`.
    model: Any
    ref_model: Any
    config_class: ClassVar[type[PairConfig]]

    def __init__(
        self, model: Any, ref_model: Any = None, args: Any = None, *more: Any, **options: Any
    ) -> None:
        if args is None:
            name = model if isinstance(model, str) else model.config.name_or_path
            args = self.config_class(f"{name.split('/')[-1]}-{self._name}")
        elif not isinstance(args, self.config_class):
            raise TypeError(
                f"`args` is a {type(args).__name__}. Use a {self.config_class.__name__}, which "
                "takes the same options."
            )
        given = inspect.signature(DPOTrainer).bind(model, ref_model, args, *more, **options)
        peft_config = given.arguments.get("peft_config")
        refuse_inputs(model, peft_config, given.arguments.get("train_dataset"))
        if ref_model is not None and not args.needs_reference:
            raise InputError(
                f"`loss_type={args.loss_type[0]!r}` uses no `ref_model`. Leave it out."
            )

        for module in (model, ref_model):
            if isinstance(module, nn.Module):
                drop_stale_forward(module)
        if peft_config is None:  # Before the reference is copied, so that the two start equal.
            keep_updates(model, args)
        reference: Any = ref_model
        is_full = isinstance(model, nn.Module) and not is_peft_model(model) and peft_config is None
        if reference is None and is_full:
            reference = frozen_copy(model)

        self._scorer = _make_scorer(args)  # Before TRL's constructor, which may precompute.
        self._has_checked_start = _is_noisy(args)  # Noise alone would fail that check.
        set_seed(args.seed)  # Early TRL draws a new adapter before it seeds.
        super().__init__(model, reference, args, *more, **options)

        refuse_parallelism(self.accelerator, args.n_gpu)
        prepare_weights(self.model, args)
        if self.ref_model is not None and args.disable_dropout:
            self.ref_model.eval()
        if ref_model is None and (args.precompute_ref_log_probs or not args.needs_reference):
            self.ref_model = None

    @abstractmethod
    def pair_loss(self, policy: TokenScores, inputs: Batch) -> PairLoss:
        """The method: from the policy's scores of a batch to its losses."""

    def training_step(self, model: nn.Module, *more: Any, **options: Any) -> Tensor:
        with self._dropout_switch():  # Around the backward pass too, which may recompute layers.
            return super().training_step(model, *more, **options)

    def compute_loss(
        self,
        model: nn.Module,
        inputs: Batch,
        return_outputs: bool = False,
        num_items_in_batch: Any = None,
    ) -> Any:
        """The mean loss of a micro-batch; `Trainer` divides it by the accumulation steps."""
        policy = self.score_policy(model, inputs)
        outcome = self.pair_loss(policy, inputs)
        self._record_metrics(policy, outcome.rewards.detach(), inputs)

        loss = outcome.losses.mean()
        if policy.aux_loss is not None:
            loss = loss + self.router_aux_loss_coef * policy.aux_loss
        if not return_outputs:
            return loss
        with torch.no_grad():  # Only `compute_metrics` and `predict` ask, and they want all logits.
            ids, mask = inputs["input_ids"], inputs["attention_mask"]
            return loss, model(input_ids=ids, attention_mask=mask, use_cache=False)

    def score_policy(self, model: nn.Module, inputs: Batch) -> TokenScores:
        """The policy's scores of a batch."""
        balanced = getattr(self, "aux_loss_enabled", False)  # Early TRL has no such loss.
        with self.accelerator.autocast():
            return self._scorer(model, unwrap_model(model), inputs, aux_loss=balanced)

    def score_reference(self, inputs: Batch) -> TokenScores:
        """The reference's scores of a batch."""
        if self.ref_model is not None:
            with torch.no_grad(), self.accelerator.autocast():
                return self._scorer(self.ref_model, unwrap_model(self.ref_model), inputs)
        model = self.accelerator.unwrap_model(self.model)
        if not is_peft_model(model) and self.state.global_step > 0:
            raise InputError(
                "With `precompute_ref_log_probs` the reference is gone once training starts. Give "
                "this data set to the constructor as `eval_dataset`, or pass a `ref_model`."
            )
        checkpointing: Any = self.args.gradient_checkpointing_kwargs
        with (
            torch.no_grad(),
            disable_gradient_checkpointing(model, checkpointing),
            starting_adapter(model),
            self._dropout_switch(),
            self.accelerator.autocast(),
        ):
            return self._scorer(self.model, unwrap_model(model), inputs)

    def logratios(self, policy: TokenScores, inputs: Batch) -> Tensor:
        """log π(y|x) − log π_ref(y|x) of each whole answer, shape `(2B,)`."""
        if self.args.precompute_ref_log_probs:
            reference = torch.cat([inputs[column] for column in REFERENCE_COLUMNS])
        else:
            reference = self.score_reference(inputs).logps.sum(dim=1)
        logratios = policy.logps.sum(dim=1) - reference
        self.check_start(logratios, policy.mask)
        return logratios

    def check_start(self, logratios: Tensor, mask: Tensor) -> None:
        """Warn if the first batch's log-ratios, shape `(2B,)`, show another reference."""
        if self.mode != "train" or self.state.global_step > 0 or self._has_checked_start:
            return
        self._has_checked_start = True
        models = [unwrap_model(m) for m in (self.model, self.ref_model) if m is not None]
        coarse = self.args.bf16 or self.args.fp16 or any(m.dtype.itemsize < 4 for m in models)
        gap = (logratios.detach().abs().sum() / mask.sum().clamp(min=1)).item()
        if gap > (0.05 if coarse else 1e-3):
            logger.warning(
                "The policy and its reference differ before the first step, by %.3g nats a token, "
                "so the first loss is not log 2. Check `ref_model`, unless you meant that.",
                gap,
            )

    @property
    def mode(self) -> str:
        """Whether metrics now belong to "train" or to "eval"."""
        return "train" if self.model.training else "eval"

    def gather_pairs(self, values: Tensor) -> Tensor:
        """Turn this rank's `(2B, ...)` into all ranks' `(pairs, 2, ...)`, on the CPU."""
        pairs = torch.stack(values.detach().chunk(2), dim=1)
        if self.mode == "train":
            return self.accelerator.gather(pairs).cpu()
        return self.accelerator.gather_for_metrics(pairs).cpu()

    def train(self, resume_from_checkpoint: Any = None, *more: Any, **options: Any) -> Any:
        if resume_from_checkpoint and self.args.sync_ref_model:
            logger.warning(
                "A checkpoint does not hold the synchronised reference: as in DPOTrainer, "
                "`sync_ref_model` starts again from the initial model."
            )
        return super().train(resume_from_checkpoint, *more, **options)

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        # Early TRL adds its metrics to a copy, so that `evaluate()` does not return them.
        prefix = "eval_" if self.mode == "eval" else ""
        for name, values in self._metrics[self.mode].items():
            logs[prefix + name] = sum(values) / len(values)
        super().log(logs, start_time)

    def compute_ref_log_probs(self, *arguments: Any, **_: Any) -> tuple[Tensor, ...]:
        """What TRL precomputes. It passes `(inputs)` or, in later releases, `(model, inputs)`."""
        return self.score_reference(arguments[-1]).logps.sum(dim=1).chunk(2)

    def _dropout_switch(self) -> AbstractContextManager[None]:
        """TRL reaches only `nn.Dropout` layers."""
        return without_dropout(self.model) if self.args.disable_dropout else nullcontext()

    def _precompute_ref_logps(self, dataset: Any, name: str, batch_size: int) -> Dataset:
        if isinstance(dataset, IterableDataset):
            raise InputError("`precompute_ref_log_probs` is not supported for a stream.")
        if set(REFERENCE_COLUMNS) <= set(dataset.column_names):
            return dataset
        if dataset.cache_files:
            # TRL's cache knows the data and the weights, but not all else that the sums depend on.
            key = [dataset._fingerprint, *(getattr(self.args, name) for name in _SUMS_DEPEND_ON)]
            dataset = dataset.select(range(len(dataset)), new_fingerprint=Hasher.hash(key))
            return super()._precompute_ref_logps(dataset, name, batch_size)

        # For data in memory that cache is a temporary file, which other ranks cannot find.
        batches = self.accelerator.prepare(
            DataLoader(dataset, batch_size, collate_fn=self.data_collator)
        )
        sums = []
        with progress_bar() as bar:
            for batch in bar.track(batches, description=f"Scoring the {name} pairs' reference"):
                pairs = torch.stack(self.compute_ref_log_probs(batch), dim=1)
                sums.append(self.accelerator.gather_for_metrics(pairs).cpu())
        for column, values in zip(REFERENCE_COLUMNS, torch.cat(sums).T, strict=True):
            dataset = dataset.add_column(column, values.numpy())
        return dataset

    def _prepare_dataset(
        self, dataset: Any, processing_class: Any, args: Any, dataset_name: str
    ) -> Dataset | IterableDataset:
        name = f"{dataset_name}_dataset"
        row_filter = RowFilter(name, drop=args.drop_bad_rows)
        dataset = dataset.with_format(None)  # The checks and the collator take lists.
        first = next(iter(dataset), {})
        if "chosen" in first or not set(TOKEN_COLUMNS) <= set(first):
            check_columns(first, name)
            if repeats_prompt(first):
                dataset = dataset.remove_columns("prompt")
            dataset = row_filter.apply(dataset, text_problem)
            tokenizer = getattr(processing_class, "tokenizer", processing_class)
            unlimited = copy.copy(args)
            unlimited.max_length = None  # Or TRL would drop over-long prompts without naming them.
            dataset = with_chat_options(dataset, tokenizer, args)
            dated = with_template_arguments(processing_class, args.chat_template_kwargs)
            dataset = super()._prepare_dataset(dataset, dated, unlimited, dataset_name)
            dataset = with_one_bos(dataset, tokenizer.bos_token_id)
        limit = args.max_length if args.truncation_mode == "keep_start" else None
        return row_filter.apply(dataset, partial(token_problem, max_length=limit))

    def _record_metrics(self, policy: TokenScores, rewards: Tensor, inputs: Batch) -> None:
        table = sequence_table(policy, rewards, inputs["attention_mask"])
        values, tokens = batch_metrics(self.gather_pairs(table))
        # In fp16 an overflow only skips the step. Elsewhere it would go into the weights unnoticed.
        if not math.isfinite(values["rewards/margins"]) and not self.args.fp16:
            raise InputError(DIVERGED.format(step=self.state.global_step))
        if policy.aux_loss is not None:
            values["aux_loss"] = self.accelerator.reduce(policy.aux_loss.detach(), "mean").item()
        if self.mode == "train":
            self._total_train_tokens += tokens
        for name, value in values.items():
            self._metrics[self.mode][name].append(value)
        self._metrics[self.mode]["num_tokens"] = [self._total_train_tokens]


def _is_noisy(args: PairConfig) -> bool:
    return args.neftune_noise_alpha is not None or not args.disable_dropout


def _make_scorer(args: PairConfig) -> PairScorer:
    pack = args.fast_path is True or (args.fast_path == "auto" and args.device.type == "cpu")
    noisy = _is_noisy(args)
    multiple = args.pad_to_multiple_of
    scorer = PairScorer(
        select=args.fast_path is not False,
        pack=pack and not noisy,
        multiple_of=multiple if isinstance(multiple, int) else 1,
    )
    if pack and noisy:
        scorer.fall_back("both answers would share the prompt's dropout or NEFTune noise")
    return scorer
