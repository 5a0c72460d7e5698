"""The tokens that only one fine-tune has moved."""

from collections.abc import Sequence

import torch
from torch import Tensor


def distances(first: Tensor, second: Tensor) -> Tensor:
    """The L2 distance of each token's two embeddings, shape `(tokens,)`, on the CPU."""
    chunks = zip(first.detach().split(4096), second.detach().split(4096), strict=True)
    return torch.cat([(a.cpu().float() - b.cpu().float()).norm(dim=1) for a, b in chunks])


def token_pool(gaps: Sequence[Tensor], *, top: int) -> list[int]:
    r"""The tokens among the `top` most distant from every other model, the farthest first.

    $$ \bigcap_b T(a, b) $$

    A token that has not moved at all is never among them.

    Args:
        gaps: For each other model $b$, its `distances` from model $a$.
        top: The size of each $T(a, b)$.
    """
    tops = (gap.topk(min(top, len(gap))) for gap in gaps)
    shared = set.intersection(
        *(set(farthest.indices[farthest.values > 0].tolist()) for farthest in tops)
    )
    least = torch.stack(list(gaps)).amin(dim=0).tolist()
    return sorted(shared, key=lambda token: (-least[token], token))
