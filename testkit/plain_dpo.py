"""The base of the trainers, with DPO's own rewards."""

from offprints.shared.trainer.config import PairConfig
from offprints.shared.trainer.pair_trainer import PairLoss, PairTrainer


class PlainDPO(PairTrainer):
    config_class = PairConfig

    def pair_loss(self, policy, inputs):
        rewards = self.args.beta * self.logratios(policy, inputs)
        chosen, rejected = rewards.chunk(2)
        return PairLoss(self.combined_losses(policy, rewards, chosen - rejected), rewards)
