"""Means of the loss's terms over all the tokens, and all the ranks, since the last log."""

import torch
from accelerate import Accelerator
from torch import Tensor

from .._math.gradient import TERMS


class TokenLog:
    """Running sums for training and for evaluation."""

    def __init__(self, accelerator: Accelerator) -> None:
        self._accelerator = accelerator
        self._sums: dict[str, Tensor] = {}

    def add(
        self,
        mode: str,
        terms: Tensor,
        positions: Tensor,
        attention_mask: Tensor,
        *,
        taught: int,
        is_flat: bool,
    ) -> tuple[int, float]:
        """Add a batch's terms, with one collective operation over the ranks.

        Args:
            mode: "train" or "eval".
            terms: The `TERMS` of the scored tokens.
            positions: Their indices in the flattened batch.
            attention_mask: Shape `(rows, length)`.
            taught: How many of the last tokens had a teacher.
            is_flat: Whether its examples were joined into one row.

        Returns:
            The tokens that all ranks saw, and their summed next-token loss.
        """
        counted = torch.nn.functional.pad(terms.float(), (0, 2), value=1)
        counted[: len(counted) - taught, -1] = 0
        rows = counted.new_zeros(len(attention_mask), counted.shape[1])
        rows.index_add_(0, positions // attention_mask.shape[1], counted)
        rows = torch.cat([rows, attention_mask.sum(dim=1, keepdim=True)], dim=1)
        if mode == "eval" and not is_flat:  # Rows that only fill the last batch are dropped.
            rows = self._accelerator.gather_for_metrics(rows)
        else:
            rows = self._accelerator.gather(rows.sum(dim=0, keepdim=True))
        sums = rows.cpu().double().sum(dim=0)
        self._sums[mode] = self._sums.get(mode, 0) + sums[:-1]
        return int(sums[-1]), float(sums[0])

    def pop_means(self, mode: str) -> dict[str, float]:
        """The mean of each term since the last call, over the tokens that have it."""
        if (sums := self._sums.pop(mode, None)) is None:
            return {}
        *totals, tokens, taught = sums.tolist()
        means = {
            name: total / max(tokens, 1) for name, total in zip(TERMS[:3], totals[:3], strict=True)
        }
        if taught:
            means |= {
                name: total / taught for name, total in zip(TERMS[3:], totals[3:], strict=True)
            }
        return means
