"""BMC's modeling phase as a TRL trainer."""

from typing import Any, get_args

import torch
from datasets import Dataset, IterableDataset, List, Value
from torch import Tensor
from torch.utils.data import DataLoader

from offprints.shared.errors import InputError
from offprints.shared.exports import public
from offprints.shared.progress import progress_bar
from offprints.shared.trainer.pair_scorer import TokenScores
from offprints.shared.trainer.pair_trainer import Batch, PairLoss, PairTrainer

from .._math.loss import REFERENCE_FREE, LossType
from .._math.weights import token_weights, weight_statistics, weight_sums
from .._method.stop_words import skipped_tokens
from .columns import CACHE_COLUMNS, MARK_COLUMNS, MarkingCollator, mark_row
from .config import BMCConfig, objective_of

_TITLE = "Bridging and Modeling Correlations in Pairwise Data for Direct Preference Optimization"
_CITATION = f"""\
@inproceedings{{jiang2025bridging,
    title     = {{{{{_TITLE}}}}},
    author    = {{Yuxin Jiang and Bo Huang and Yufei Wang and Xingshan Zeng and Liangyou Li and \
Yasheng Wang and Xin Jiang and Lifeng Shang and Ruiming Tang and Wei Wang}},
    booktitle = {{International Conference on Learning Representations}},
    year      = 2025,
}}"""


@public
class BMCTrainer(PairTrainer):
    """Trains on the tokens that differ. It takes `DPOTrainer`'s arguments, with a `BMCConfig`.

    It logs what `DPOTrainer` logs, with `rewards/*` from the weighted scores, and `weights/*`.
    """

    config_class = BMCConfig

    # What TRL writes on the model card.
    _name = "BMC"
    _tag_names = ["trl", "bmc"]  # noqa: RUF012
    _paper = {"title": _TITLE, "id": "2408.07471", "citation": _CITATION}  # noqa: RUF012

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self.data_collator = MarkingCollator(self.data_collator)

    def pair_loss(self, policy: TokenScores, inputs: Batch) -> PairLoss:
        weights, terms = self.weighted_terms(policy, inputs)
        sums = self.gather_pairs(
            weight_sums(weights, inputs["marks"], policy.mask, delta=self.args.delta)
        )
        for name, value in weight_statistics(sums).items():
            self._metrics[self.mode][f"weights/{name}"].append(value)

        lengths = policy.mask.sum(dim=1)
        scores = terms.sum(dim=1)
        unreferenced = (weights * policy.logps * self.length_weights(policy.mask)).sum(dim=1)
        nll = self._orpo_nll(policy)
        own = {
            name: objective_of(self.args, name)(
                unreferenced if name in REFERENCE_FREE else scores, lengths, nll
            )
            for name in get_args(LossType)
            if name in self.loss_types
        }
        rewards = self.args.beta * scores
        if not self.args.needs_reference:  # As TRL logs them for SimPO and ORPO.
            rewards = rewards / lengths.clamp(min=1)
        margins = self.args.beta * torch.sub(*scores.chunk(2))
        return PairLoss(self.combined_losses(policy, rewards, margins, **own), rewards)

    def weighted_terms(self, policy: TokenScores, inputs: Batch) -> tuple[Tensor, Tensor]:
        """Each token's weight, and what it adds to its answer's score, shaped like `input_ids`."""
        weights = self._weigh(policy.logps, inputs["marks"])
        terms = weights * policy.logps
        if self.args.needs_reference:
            is_stored = self.args.precompute_ref_log_probs
            reference = (
                inputs["ref_token_logps"]
                if is_stored
                else self.reference_logps(inputs, policy.mask)
            )
            logratios = policy.logps - reference
            self.check_start(logratios.sum(dim=1), policy.mask)
            if self.args.reference_weights == "policy":
                terms = weights * logratios
            else:
                terms = terms - self._weigh(reference, inputs["marks"]) * reference
        return weights, terms * self.length_weights(policy.mask)

    def _orpo_nll(self, policy: TokenScores) -> Tensor:
        if self.args.orpo_nll != "pair":
            return self.chosen_nll(policy)
        return -(policy.logps.sum(dim=1) / policy.mask.sum(dim=1).clamp(min=1)).chunk(2)[0]

    def _weigh(self, logps: Tensor, marks: Tensor) -> Tensor:
        if self.args.weighting == "constant":
            return 1 + self.args.delta * marks.to(logps.dtype)
        return token_weights(logps, marks, delta=self.args.delta)

    def _prepare_dataset(
        self, dataset: Any, processing_class: Any, args: Any, dataset_name: str
    ) -> Dataset | IterableDataset:
        dataset = super()._prepare_dataset(dataset, processing_class, args, dataset_name)
        tokenizer = getattr(processing_class, "tokenizer", processing_class)
        skipped = sorted(skipped_tokens(tokenizer, args.stop_words))
        with args.main_process_first():
            return dataset.map(mark_row, fn_kwargs={"aligner": args.aligner, "skipped": skipped})

    def _set_signature_columns_if_needed(self) -> None:
        if self._signature_columns is None:
            cached = CACHE_COLUMNS if self.args.precompute_ref_log_probs else ()
            ids = ("prompt_ids", "chosen_ids", "rejected_ids")
            self._signature_columns = [*ids, *MARK_COLUMNS, *cached]

    def _precompute_ref_logps(self, dataset: Any, name: str, batch_size: int) -> Dataset:
        """Cache the reference's log-probability of each token.

        TRL caches one sum for each answer, which cannot be reweighted as the policy changes.
        """
        if isinstance(dataset, IterableDataset):
            raise InputError("`precompute_ref_log_probs` is not supported for a stream.")
        if set(CACHE_COLUMNS) <= set(dataset.column_names):
            if self._has_this_reference(dataset, name, batch_size):
                return dataset
            dataset = dataset.remove_columns(list(CACHE_COLUMNS))
        return self._with_reference_columns(dataset, name, batch_size)

    def _has_this_reference(self, dataset: Dataset, name: str, batch_size: int) -> bool:
        """Whether some rows, spread over the data, get their stored log-probabilities again."""
        stored = dataset.with_format(None).select(range(0, len(dataset), -(-len(dataset) // 8)))
        fresh = self._with_reference_columns(
            stored.remove_columns(list(CACHE_COLUMNS)), name, batch_size
        )
        return all(
            len(old) == len(new) and all(abs(a - b) < 1e-3 for a, b in zip(old, new, strict=True))
            for column in CACHE_COLUMNS
            for old, new in zip(stored[column], fresh[column], strict=True)
        )

    def _with_reference_columns(self, dataset: Any, name: str, batch_size: int) -> Dataset:
        loader = DataLoader(dataset, batch_size, collate_fn=self.data_collator)
        pairs = []
        with progress_bar() as bar:
            description = f"Scoring the {name} pairs' reference"
            for batch in bar.track(self.accelerator.prepare(loader), description=description):
                scores = self.score_reference(batch)
                lengths = scores.mask.sum(dim=1).tolist()
                answers = [part.numpy() for part in scores.logps[scores.mask].cpu().split(lengths)]
                half = len(answers) // 2
                batch_pairs = list(zip(answers[:half], answers[half:], strict=True))
                pairs += self.accelerator.gather_for_metrics(batch_pairs, use_gather_object=True)
        for column, values in zip(CACHE_COLUMNS, zip(*pairs, strict=True), strict=True):
            dataset = dataset.add_column(column, list(values), feature=List(Value("float32")))
        return dataset
