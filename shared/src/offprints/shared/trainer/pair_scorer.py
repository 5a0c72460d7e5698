"""Token log-probabilities of a batch of pairs, by the fastest route that is exact for the model."""

import logging
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from ..lm.scoring import score_logits, score_positions
from .capabilities import Capabilities, probe_capabilities
from .flex import SHORTEST_SEQUENCE, flex_attention_in
from .head_scoring import score_inside_head
from .pair_layout import Layout, packed_layout, padded_layout
from .router_loss import RouterLoss
from .weights import keep_trainable

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class TokenScores:
    """Scores of the completion tokens, shaped like `input_ids` and zero elsewhere.

    Entry `t` is about token `t`, not the position that predicts it.

    Attributes:
        mask: True at the scored tokens.
        logps: Their log-probabilities, in float32 or wider.
        entropy: That of the distribution each was scored under.
        mean_logits: The mean of its logits.
        is_top: 1 where the token is the likeliest one.
        log_sum_squares: The logarithm of its sum of squared probabilities, if it was asked for.
        aux_loss: A mixture of experts' load-balancing loss, if it was asked for.
    """

    mask: Tensor
    logps: Tensor
    entropy: Tensor
    mean_logits: Tensor
    is_top: Tensor
    log_sum_squares: Tensor | None
    aux_loss: Tensor | None


class PairScorer:
    """Scores TRL's batches of pairs, with a policy and its reference alike.

    Args:
        select: Apply the head only at completion positions.
        pack: Also share prompts and drop padding.
        multiple_of: Round the width of packed rows up to a multiple of this.
        flex: Sequences may be long enough for a block mask. Call `close` after each batch then.
        with_squares: Also give `log_sum_squares`.
    """

    def __init__(
        self,
        *,
        select: bool,
        pack: bool,
        multiple_of: int = 1,
        flex: bool = False,
        with_squares: bool = False,
    ) -> None:
        self._select, self._pack, self._multiple_of = select, pack, multiple_of
        self._capabilities: dict[int, Capabilities] = {}
        self._flex, self._with_squares, self._switches = flex, with_squares, ExitStack()
        self._has_warned = False
        self._last_layout: tuple[Tensor, dict[str, Any], Layout] | None = None

    def __call__(
        self,
        model: nn.Module,
        bare: PreTrainedModel,
        batch: Mapping[str, Tensor],
        *,
        aux_loss: bool = False,
    ) -> TokenScores:
        """Score a batch.

        Args:
            model: What to call, wrappers and all.
            bare: The Transformers model inside it.
            batch: `input_ids`, `attention_mask` and `completion_mask`, each `(2B, T)`.
            aux_loss: Also compute the load-balancing loss.
        """
        if torch.is_grad_enabled():
            self.close()
        input_ids, attention_mask = batch["input_ids"], batch["attention_mask"]
        capabilities = self._capabilities_of(model, bare, input_ids.device)
        layout = self._layout(bare, capabilities, input_ids, attention_mask)

        mask = batch["completion_mask"].bool().clone()
        mask[:, 0] = False  # Nothing predicts the first token.
        slots, targets = layout.slots[:, :-1][mask[:, 1:]], input_ids[mask]

        def forward() -> Any:
            return model(**layout.inputs, use_cache=False, **capabilities.options)

        head, softcap, squares = capabilities.head, capabilities.softcap, self._with_squares
        with ExitStack() as switches, RouterLoss(bare, enabled=aux_loss) as router:
            if layout.is_flex:  # The backward pass may run the layers again.
                owner = self._switches if torch.is_grad_enabled() else switches
                owner.enter_context(flex_attention_in(bare))
            if head is None:
                logits = forward().logits.flatten(0, 1)
                scores = score_logits(
                    logits[slots.to(logits.device)], targets, with_squares=squares
                )
            elif softcap and capabilities.inside_head:
                how = {"fused": capabilities.inside_head == "fused", "with_squares": squares}
                scores = score_inside_head(forward, head, slots, targets, softcap, **how)
            else:
                scores = score_positions(
                    forward, head, slots, targets, softcap, with_squares=squares
                )

        scores = scores.to(mask.device)
        grid = scores.new_zeros(*mask.shape, scores.shape[1]).index_put((mask,), scores)
        entropy, mean_logits, is_top, *more = grid[..., 1:].detach().unbind(dim=-1)
        balance = router.loss(layout.slots[attention_mask.bool()]) if aux_loss else None
        return TokenScores(
            mask, grid[..., 0], entropy, mean_logits, is_top, next(iter(more), None), balance
        )

    def close(self) -> None:
        """Give the model its own attention back, once a batch's backward pass is done."""
        self._switches.close()
        self._last_layout = None

    def fall_back(self, reason: str) -> None:
        """Say, once, that the fast path is not taken in full."""
        if not self._has_warned:
            self._has_warned = True
            logger.warning(
                "The fast path falls back to padded rows, because %s. The results are the same.",
                reason,
            )

    def _capabilities_of(
        self, model: nn.Module, bare: PreTrainedModel, device: torch.device
    ) -> Capabilities:
        if id(bare) not in self._capabilities:
            keep_trainable(bare)
            capabilities = probe_capabilities(
                model, bare, device, select=self._select, pack=self._pack, flex=self._flex
            )
            if capabilities.obstacle:
                self.fall_back(capabilities.obstacle)
            self._capabilities[id(bare)] = capabilities
        return self._capabilities[id(bare)]

    def _layout(
        self,
        bare: PreTrainedModel,
        capabilities: Capabilities,
        input_ids: Tensor,
        attention_mask: Tensor,
    ) -> Layout:
        if input_ids.shape[1] <= capabilities.max_width:
            sizes: dict[str, Any] = {
                # A layer has about 12 d² weights, and attending to one token takes 2 d products.
                "token_cost": 6 * bare.config.get_text_config().hidden_size,
                "max_width": capabilities.max_width,
                "dtype": bare.dtype,
                "multiple_of": self._multiple_of,
                "flex": capabilities.flex and input_ids.shape[1] >= SHORTEST_SEQUENCE,
            }
            last = self._last_layout  # The reference follows the policy, on the same batch.
            if last and last[0] is input_ids and last[1] == sizes and not torch.is_grad_enabled():
                self._last_layout = None
                return last[2]
            layout = packed_layout(input_ids, attention_mask, **sizes)
            self._last_layout = (input_ids, sizes, layout) if torch.is_grad_enabled() else None
            return layout
        if capabilities.max_width:
            self.fall_back(
                f"a sequence is longer than the model's window of {capabilities.max_width} tokens "
                "(batches of shorter ones are still packed)"
            )
        return padded_layout(input_ids, attention_mask)
