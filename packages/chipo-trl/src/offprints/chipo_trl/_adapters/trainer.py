"""χPO as a TRL trainer."""

from typing import Any

import torch
from torch import Tensor

from offprints.shared.exports import public
from offprints.shared.trainer.pair_scorer import TokenScores
from offprints.shared.trainer.pair_trainer import Batch, PairLoss, PairTrainer

from .._math.drift import coverage_statistics, drift_statistics
from .config import ChiPOConfig, link_of

_TITLE = (
    "Correcting the Mythos of KL-Regularization: Direct Alignment without Overoptimization via "
    "Chi-Squared Preference Optimization"
)
_CITATION = f"""\
@inproceedings{{huang2025correcting,
    title     = {{{{{_TITLE}}}}},
    author    = {{Audrey Huang and Wenhao Zhan and Tengyang Xie and Jason D. Lee and Wen Sun and \
Akshay Krishnamurthy and Dylan J. Foster}},
    booktitle = {{International Conference on Learning Representations}},
    year      = 2025,
}}"""


@public
class ChiPOTrainer(PairTrainer):
    """Trains with χPO. It takes the arguments of TRL's `DPOTrainer`, with a `ChiPOConfig`.

    It logs what `DPOTrainer` logs, with `rewards/*` as χPO's implicit rewards, and `drift/*`.
    """

    config_class = ChiPOConfig

    # What TRL writes on the model card.
    _name = "χPO"
    _tag_names = ["trl", "chipo"]  # noqa: RUF012
    _paper = {"title": _TITLE, "id": "2407.13399", "citation": _CITATION}  # noqa: RUF012

    def __init__(self, *arguments: Any, **options: Any) -> None:
        self._unlogged: dict[str, list[Tensor]] = {"train": [], "eval": []}
        super().__init__(*arguments, **options)

    def pair_loss(self, policy: TokenScores, inputs: Batch) -> PairLoss:
        link = link_of(self.args)
        logratios = self.logratios(policy, inputs)
        self._unlogged[self.mode].append(self.gather_pairs(logratios))

        rewards, margins = link.reward(logratios), link.margin(*logratios.chunk(2))
        return PairLoss(self.combined_losses(policy, rewards, margins), rewards)

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        # Quantiles cannot be averaged over batches, so they are taken here, once a log.
        if batches := self._unlogged[self.mode]:
            logratios = torch.cat(batches)
            batches.clear()
            statistics = drift_statistics(logratios, link_of(self.args))
            if self.mode == "eval":
                statistics |= coverage_statistics(logratios)
            for name, value in statistics.items():
                self._metrics[self.mode][f"drift/{name}"] = [value]
        super().log(logs, start_time)
