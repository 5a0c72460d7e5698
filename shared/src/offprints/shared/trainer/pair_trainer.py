"""`DPOTrainer` with its log-probabilities taken over, so that a subclass supplies only a loss.

TRL has no hook for a loss. It computes both forward passes, every loss and the metrics in one
private method, so that method is replaced whole and everything else is inherited.
"""

import inspect
import logging
import math
from abc import ABC, abstractmethod
from contextlib import AbstractContextManager, closing, nullcontext
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar

import torch
from accelerate.utils import is_peft_model
from datasets import Dataset, IterableDataset
from datasets.fingerprint import Hasher
from torch import Tensor, nn
from torch.utils.data import DataLoader
from transformers import TrainerCallback
from transformers.trainer_utils import get_last_checkpoint
from trl import DPOTrainer
from trl.models.utils import disable_gradient_checkpointing

from ..errors import InputError
from ..lm.model_info import unwrap_model
from ..progress import progress_bar
from ..torch_utils import without_dropout
from .config import PairConfig, refuse_changed_base, refuse_inputs, refuse_parallelism
from .flex import SHORTEST_SEQUENCE
from .kl_budget import KLBudget
from .lean_steps import LeanTrainer
from .losses import LOSSES, Rewards
from .metrics import batch_metrics, sequence_table
from .pair_scorer import PairScorer, TokenScores
from .reference_cache import ReferenceCache
from .resume import DIVERGED
from .shards import ShardFile, copy_weights, is_sharded, local_weights, reshard
from .tokenization import tokenize_pairs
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
_SUMS_DEPEND_ON = ("max_length", "truncation_mode", "ld_alpha", "bf16", "fp16")


@dataclass(frozen=True)
class PairLoss:
    """What a method makes of a batch.

    Attributes:
        losses: One loss a pair, shape `(B,)`.
        rewards: The implicit rewards, chosen and then rejected, shape `(2B,)`.
    """

    losses: Tensor
    rewards: Tensor


class PairTrainer(LeanTrainer, RestoringTrainer, DPOTrainer, ABC):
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
        uses_reference = args.needs_reference or args.max_kl is not None
        if ref_model is not None and not uses_reference:
            raise InputError(f"`loss_type={args.loss_type!r}` uses no `ref_model`. Leave it out.")
        if ref_model is None and (uses_reference or is_peft_model(model)):
            refuse_changed_base(model, peft_config)

        for module in (model, ref_model):
            if isinstance(module, nn.Module):
                drop_stale_forward(module)
        if peft_config is None:  # Before the reference is copied, so that the two start equal.
            keep_updates(model, args)
        reference: Any = ref_model
        is_full = isinstance(model, nn.Module) and not is_peft_model(model) and peft_config is None
        if reference is None and is_full:
            reference = frozen_copy(model)

        self._references: ReferenceCache | None = None
        self._chosen_length = 0.0  # The mean over the pairs of this step, on all ranks.
        self._has_checked_start = _is_noisy(args)  # Noise alone would fail that check.
        super().__init__(model, reference, args, *more, **options)

        refuse_parallelism(self.accelerator, args.n_gpu)
        prepare_weights(self.model, args)
        if self.ref_model is not None and args.disable_dropout:
            self.ref_model.eval()
        if ref_model is None and (args.precompute_ref_log_probs or not uses_reference):
            self.ref_model = None
        self.add_callback(_ShareReferences(self))
        self._budget = None if args.max_kl is None else KLBudget(self)
        if self._budget:
            self.add_callback(self._budget)

    @cached_property
    def _scorer(self) -> PairScorer:
        """Made at its first use, by when TRL has settled `pad_to_multiple_of="auto"`."""
        return _make_scorer(self.args)

    @abstractmethod
    def pair_loss(self, policy: TokenScores, inputs: Batch) -> PairLoss:
        """The method: from the policy's scores of a batch to its losses."""

    def models_to_fuse(self) -> list[nn.Module]:
        both = [model for model in (self.model, self.ref_model) if model is not None]
        return [] if self.args.fast_path is False else both

    def training_step(self, model: nn.Module, *more: Any, **options: Any) -> Tensor:
        # Around the backward pass too, which may recompute layers.
        with self._dropout_switch(), closing(self._scorer):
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
        balanced = self.aux_loss_enabled
        with self.accelerator.autocast():
            return self._scorer(model, unwrap_model(model), inputs, aux_loss=balanced)

    def score_reference(self, inputs: Batch) -> TokenScores:
        """The reference's scores of a batch."""
        if self.ref_model is not None:
            with torch.no_grad(), self.accelerator.autocast():
                scores = self._scorer(self.ref_model, unwrap_model(self.ref_model), inputs)
            if self.args.sync_ref_model:  # TRL mixes its weights with the policy's shards.
                reshard(self.ref_model)
            return scores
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

    def reference_logps(self, inputs: Batch, mask: Tensor) -> Tensor:
        """`score_reference(inputs).logps`, from memory if these pairs have come before."""

        def compute() -> Tensor:
            return self.score_reference(inputs).logps

        may_change = self.args.sync_ref_model or _is_noisy(self.args)
        will_repeat = self.state.num_train_epochs > 1 or self.mode == "eval"
        if may_change or not (will_repeat and self.is_in_train):
            return compute()
        if self._references is None:
            is_collective = is_sharded(self.ref_model or self.model)
            self._references = ReferenceCache(self.accelerator, is_collective=is_collective)
        return self._references.logps(inputs, mask, compute)

    def logratios(self, policy: TokenScores, inputs: Batch) -> Tensor:
        """log π(y|x) − log π_ref(y|x) of each whole answer, shape `(2B,)`."""
        weights = self.length_weights(policy.mask)
        if self.args.precompute_ref_log_probs:
            reference = torch.cat([inputs[column] for column in REFERENCE_COLUMNS])
        else:
            reference = (self.reference_logps(inputs, policy.mask) * weights).sum(dim=1)
        logratios = (policy.logps * weights).sum(dim=1) - reference
        self.check_start(logratios, policy.mask)
        return logratios

    def length_weights(self, mask: Tensor) -> Tensor | float:
        """LD-DPO's weights: `ld_alpha` for the tokens beyond the length of the shorter answer."""
        if self.args.ld_alpha is None:
            return 1.0
        shorter = torch.minimum(*mask.sum(dim=1).chunk(2)).repeat(2)
        return torch.where(mask.cumsum(dim=1) > shorter[:, None], self.args.ld_alpha, 1.0)

    def chosen_nll(self, policy: TokenScores) -> Tensor:
        """The NLL of a chosen token, scaled so that batches average to the whole step's mean."""
        logps, mask = policy.logps.chunk(2)[0], policy.mask.chunk(2)[0]
        is_step = self._chosen_length and self.mode == "train"
        return -logps.sum() / (
            self._chosen_length * len(mask) if is_step else mask.sum().clamp(min=1)
        )

    def combined_losses(
        self, policy: TokenScores, rewards: Tensor, margin: Tensor, **own: Tensor
    ) -> Tensor:
        """Each pair's weighted sum over `loss_type`, shape `(B,)`.

        Args:
            policy: Its scores of the batch.
            rewards: The implicit ones, shape `(2B,)`.
            margin: Their difference within each pair.
            own: The losses that the method has computed itself, by name.
        """
        args, lengths = self.args, policy.mask.sum(dim=1)
        batch = Rewards(
            *rewards.chunk(2), margin, lengths, args.beta, args.label_smoothing, args.discopop_tau
        )
        if "sft" in self.loss_types:
            own["sft"] = self.chosen_nll(policy).expand_as(margin)
        terms = [
            weight * (own[name] if name in own else LOSSES[name](batch))
            for name, weight in zip(self.loss_types, self.loss_weights, strict=True)
        ]
        losses = torch.stack(terms).sum(dim=0)
        if policy.log_sum_squares is None:
            return losses
        aligned = (policy.logps.detach() - policy.log_sum_squares).sum(dim=1) / lengths.clamp(min=1)
        return losses * torch.add(*aligned.chunk(2)).exp()  # WPO's weights.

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

    def record_metric(self, name: str, value: float) -> None:
        """Add a value to those whose mean the next log will show."""
        self._metrics[self.mode][name].append(value)

    def train(self, resume_from_checkpoint: Any = None, *more: Any, **options: Any) -> Any:
        folder = resume_from_checkpoint
        folder = get_last_checkpoint(self.args.output_dir) if folder is True else folder
        if folder and self.args.sync_ref_model:
            saved = self._reference_file().read(Path(folder), "sync_ref_model")
            copy_weights(saved, local_weights(self.ref_model))
        if folder and self._budget:
            self._budget.load(Path(folder))
        self._references = None  # The caller may have changed the reference since.
        return super().train(resume_from_checkpoint, *more, **options)

    def get_batch_samples(self, *arguments: Any, **options: Any) -> tuple[list[Any], Any]:
        batches, items = super().get_batch_samples(*arguments, **options)
        if batches and {"sft", "orpo"} & set(self.loss_types):
            masks = [batch["completion_mask"].chunk(2)[0][:, 1:] for batch in batches]
            counts = torch.tensor([sum(m.sum().item() for m in masks), sum(map(len, masks))])
            tokens, pairs = self.accelerator.reduce(counts.to(self.args.device), "sum").tolist()
            self._chosen_length = tokens / pairs
        return batches, items

    def compute_ref_log_probs(self, model: Any, inputs: Batch) -> tuple[Tensor, ...]:
        """What TRL precomputes."""
        scores = self.score_reference(inputs)
        return (scores.logps * self.length_weights(scores.mask)).sum(dim=1).chunk(2)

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
                pairs = torch.stack(self.compute_ref_log_probs(self.model, batch), dim=1)
                sums.append(self.accelerator.gather_for_metrics(pairs).cpu())
        for column, values in zip(REFERENCE_COLUMNS, torch.cat(sums).T, strict=True):
            dataset = dataset.add_column(column, values.numpy())
        return dataset

    def _prepare_dataset(
        self, dataset: Any, processing_class: Any, args: Any, dataset_name: str
    ) -> Dataset | IterableDataset:
        return tokenize_pairs(dataset, processing_class, args, f"{dataset_name}_dataset")

    def _save_checkpoint(self, model: Any, trial: Any, *more: Any, **options: Any) -> None:
        folder = Path(self._get_output_dir(trial), f"checkpoint-{self.state.global_step}")
        if self.args.sync_ref_model:
            self._reference_file().write(folder, local_weights(self.ref_model))
        if self._budget:
            self._budget.save(folder)
        super()._save_checkpoint(model, trial, *more, **options)

    def _reference_file(self) -> ShardFile:
        return ShardFile("reference", self.ref_model, self.args)

    def _record_metrics(self, policy: TokenScores, rewards: Tensor, inputs: Batch) -> None:
        weighted = replace(policy, logps=policy.logps * self.length_weights(policy.mask))
        table = sequence_table(weighted, rewards, inputs["attention_mask"])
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
    is_fast, noisy, multiple = args.fast_path is not False, _is_noisy(args), args.pad_to_multiple_of
    scorer = PairScorer(
        select=is_fast,
        pack=is_fast and not noisy,
        multiple_of=multiple if isinstance(multiple, int) else 1,
        flex=(args.max_length or math.inf) >= SHORTEST_SEQUENCE,
        with_squares=args.use_weighting,
    )
    if is_fast and noisy:
        scorer.fall_back("both answers would share the prompt's dropout or NEFTune noise")
    return scorer


class _ShareReferences(TrainerCallback):
    def __init__(self, trainer: PairTrainer) -> None:
        self._trainer = trainer

    def on_epoch_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self._trainer._references and not control.should_training_stop:
            self._trainer._references.share()
