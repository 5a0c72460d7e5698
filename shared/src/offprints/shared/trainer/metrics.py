"""The metrics of `DPOTrainer`, from a table that takes one exchange between the ranks."""

import torch
from torch import Tensor

from .pair_scorer import TokenScores


def sequence_table(policy: TokenScores, rewards: Tensor, attention_mask: Tensor) -> Tensor:
    """A row of sums for each sequence of a batch, shape `(2B, 7)`."""
    by_token = (policy.logps, policy.entropy, policy.mean_logits, policy.is_top, policy.mask)
    sums = [part.sum(dim=1) for part in (*by_token, attention_mask)]
    return torch.stack([column.float() for column in (rewards, *sums)], dim=1)


def batch_metrics(table: Tensor) -> tuple[dict[str, float], int]:
    """The metrics under TRL's names, and the token count, from rows of shape `(pairs, 2, 7)`."""
    rewards, logps, entropy, logits, is_top, scored, seen = table.unbind(dim=-1)
    scored = scored.sum(dim=0).clamp(min=1)
    metrics = {
        "entropy": entropy.sum() / scored.sum(),
        "mean_token_accuracy": is_top[:, 0].sum() / scored[0],
        "rewards/accuracies": (rewards[:, 0] > rewards[:, 1]).float().mean(),
        "rewards/margins": (rewards[:, 0] - rewards[:, 1]).mean(),
    }
    for index, side in enumerate(("chosen", "rejected")):
        metrics[f"rewards/{side}"] = rewards[:, index].mean()
        metrics[f"logps/{side}"] = logps[:, index].mean()
        metrics[f"logits/{side}"] = logits[:, index].sum() / scored[index]
    return {name: value.item() for name, value in metrics.items()}, int(seen.sum())
