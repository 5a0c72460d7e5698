"""Run a model on a probe's prompts, and measure how ablations change its output."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from offprints.shared.errors import InputError
from offprints.shared.lm.local_chat import complete
from offprints.shared.torch_utils import eval_mode

from .._adapters.ablation import ablate, check_ablation
from .._adapters.batched_ablation import BatchedAblation, can_batch_ablations
from .._adapters.forward import LastToken, run_row, with_other_rounding
from .._adapters.packing import pack_for_model
from .._adapters.self_check import checked_architecture
from .._math.scores import margin, ships
from .._math.types import Head, Mode
from .probe import Probe, Prompt
from .tokens import encode, target_tokens


@dataclass(frozen=True)
class Effects:
    """What some ablations did. The axes are the ablation, and the prompt, with the controls last.

    Attributes:
        kl: Ships.
        margin: How far the margin fell. It is 0 without a target.
        predicts_target: Whether the likeliest token is the target's.
        hidden: The final hidden state.
    """

    kl: Tensor
    margin: Tensor
    predicts_target: Tensor
    hidden: Tensor


class AblationRunner:
    """Checks the model and the probe, and keeps the intact model's outputs to compare with."""

    def __init__(
        self,
        model: nn.Module,
        tokenizer: Any,
        prompts: Sequence[Prompt] | Probe,
        *,
        mode: Mode,
        epsilon: float,
        **probe: Any,
    ) -> None:
        check_ablation(mode, epsilon)
        self.probe = Probe.of(prompts, tokenizer, **probe)
        self.architecture, self.mode, self.epsilon = (
            checked_architecture(model),
            mode,
            float(epsilon),
        )
        if self.architecture.decoder.get_output_embeddings() is None:
            raise InputError(
                f"A {type(model).__name__} gives no logits. Load it with AutoModelForCausalLM."
            )
        self._model, self._tokenizer = model, tokenizer
        self.tokens = encode(self.probe, tokenizer, self.architecture.decoder)
        self._target, self._foil = target_tokens(self.probe, tokenizer)
        with eval_mode(model):
            self.rows = pack_for_model(model, self.architecture, self.tokens)
            self._intact = [self._run(index) for index in range(len(self.rows))]
        self.intact = self._effects(self._intact.__getitem__)

    def ablate_group(self, heads: Sequence[Head]) -> tuple[Effects, Tensor | None]:
        """The effect of ablating the heads together, and on which prompts the behaviour shows."""
        with eval_mode(self._model), ablate(self._model, heads, **self._ablation):
            effects = self.intact
            if heads:
                effects = self._effects(self._run)
            if self.probe.generates:
                return effects, self._shown_in_replies()
        return effects, effects.predicts_target[0] if self._target else None

    def rounding_noise(self) -> float:
        """The mean Ships over the prompts that rounding alone gives, in the model's precision."""
        with eval_mode(self._model), with_other_rounding(self.architecture):
            return self._effects(self._run).kl[0, : len(self.probe.prompts)].mean().item()

    def added_head_effects(self, group: Sequence[Head]) -> Callable[[Sequence[Head]], Effects]:
        """A function that gives each head's effect on top of `group`. Call it in layer order."""
        batched = [
            BatchedAblation(self._model, self.architecture, row, group=group, **self._ablation)
            for row in self.rows
        ]

        def effects_of(heads: Sequence[Head]) -> Effects:
            with eval_mode(self._model):
                run = BatchedAblation.together if self._can_batch else BatchedAblation.one_by_one
                return self._effects(lambda index: run(batched[index], heads))

        return effects_of

    @property
    def _ablation(self) -> dict[str, Any]:
        return {"mode": self.mode, "epsilon": self.epsilon}

    @cached_property
    def _can_batch(self) -> bool:
        return can_batch_ablations(self._model, self.architecture, self.rows[0])

    def _run(self, index: int) -> LastToken:
        return run_row(self._model, self.architecture, self.rows[index])

    def _effects(self, run: Callable[[int], LastToken]) -> Effects:
        """Compare `run(index)` with the intact outputs of each row, in the prompts' order."""
        parts = [self._compare(intact, run(index)) for index, intact in enumerate(self._intact)]
        order = torch.tensor([index for row in self.rows for index in row.ends]).argsort()
        effects = Effects(
            *(torch.cat(column, dim=1)[:, order] for column in zip(*parts, strict=True))
        )
        if effects.kl.isnan().any():
            raise InputError(
                "The model's logits are not finite. Check its weights, and run it in float32 or "
                "bfloat16."
            )
        return effects

    def _compare(self, intact: LastToken, ablated: LastToken) -> list[Tensor]:
        """The fields of `Effects` for one row."""
        # A few rows at a time, as float64 copies of all the logits can take gigabytes.
        at_once = 2**20 if intact.logits.is_cpu else 2**25
        pieces = ablated.logits.split(max(1, at_once // intact.logits.numel()))
        kl = torch.cat([ships(intact.logits, piece) for piece in pieces])
        drop = torch.zeros_like(kl)
        if self._target:
            tokens = self._target, self._foil
            before = margin(intact.logits, *tokens)
            drop = torch.cat([before - margin(piece, *tokens) for piece in pieces])
        likeliest = ablated.logits.argmax(dim=-1).cpu()
        predicts_target = torch.isin(likeliest, torch.tensor(self._target, dtype=torch.long))
        return [kl.cpu(), drop.cpu(), predicts_target, ablated.hidden.cpu()]

    def _shown_in_replies(self) -> Tensor:
        length = self.probe.max_new_tokens
        replies = complete(self._model, self._tokenizer, self.tokens, max_tokens=length)
        return torch.tensor(
            [self.probe.shown_by(reply.text, is_whole=not reply.problem) for reply in replies]
        )
