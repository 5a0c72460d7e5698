"""Standard DPO, against the model as it is when the trainer is built.

TRL's `DPOTrainer` reloads its reference by name, which after stage 1 would be the unadapted model.
"""

from dataclasses import dataclass

from torch.nn.functional import logsigmoid

from offprints.shared.errors import InputError
from offprints.shared.trainer.config import PairConfig
from offprints.shared.trainer.pair_scorer import TokenScores
from offprints.shared.trainer.pair_trainer import Batch, PairLoss, PairTrainer
from offprints.shared.validate import check_float


@dataclass
class FormatDPOConfig(PairConfig):
    """TRL's `DPOConfig`, for its default loss."""

    def __post_init__(self) -> None:
        if self.loss_type not in ("sigmoid", ["sigmoid"]) or self.loss_weights:
            raise InputError("The DPO stage has only the sigmoid loss. Leave `loss_type` out.")
        if self.label_smoothing:
            raise InputError("The DPO stage does not smooth labels. Leave `label_smoothing` out.")
        if self.use_weighting:
            raise InputError("The DPO stage does not weight pairs. Leave `use_weighting` out.")
        check_float("beta", self.beta, above=0)
        super().__post_init__()


class FormatDPOTrainer(PairTrainer):
    """Plain DPO, the last stage of a run."""

    config_class = FormatDPOConfig

    def pair_loss(self, policy: TokenScores, inputs: Batch) -> PairLoss:
        rewards = self.args.beta * self.logratios(policy, inputs)
        chosen, rejected = rewards.chunk(2)
        return PairLoss(-logsigmoid(chosen - rejected), rewards)
