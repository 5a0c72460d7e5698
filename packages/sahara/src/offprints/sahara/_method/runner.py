"""Run a model on a probe's prompts, and measure how ablations change its output."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from offprints.shared.errors import InputError
from offprints.shared.lm.chat import Reply
from offprints.shared.lm.local_chat import complete
from offprints.shared.torch_utils import eval_mode

from .._adapters.ablation import ablate, check_ablation
from .._adapters.batched_ablation import BatchedAblation, can_batch_ablations
from .._adapters.forward import LastToken, run_row, with_other_rounding
from .._adapters.packing import pack_for_model
from .._adapters.self_check import checked_architecture
from .._math.scores import margin, ships, to_float64, token_log_odds
from .._math.types import Head, Mode
from .probe import Probe, Prompt
from .tokens import Opening, encode, target_tokens

_SHOWN_REPLIES = 3


@dataclass(frozen=True)
class Effects:
    """What some ablations did. The axes are the ablation, and the prompt, with the controls last.

    Attributes:
        kl: Ships.
        margin: The target's margin. Without a target, the log-odds of the runner's `first_tokens`.
        predicts_target: Whether the greedy reply opens with the target.
        hidden: The final hidden state.
    """

    kl: Tensor
    margin: Tensor
    predicts_target: Tensor
    hidden: Tensor


class AblationRunner:
    """Checks the model and the probe, and keeps the intact model's outputs to compare with.

    An opening of several tokens is scored by running each prompt with each of the opening's
    beginnings too. In a prefix tree those cost only their own tokens.

    Attributes:
        first_tokens: For each prompt and control, the token that stands in for a missing target.
            Unless they are given, they are the intact model's likeliest.
    """

    def __init__(
        self,
        model: nn.Module,
        tokenizer: Any,
        prompts: Sequence[Prompt] | Probe,
        *,
        mode: Mode,
        epsilon: float,
        first_tokens: Sequence[int] = (),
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
        self._target, self._foil = target_tokens(self.probe, tokenizer)
        openings = [*self._target, *self._foil]
        self._scored = sorted({token for opening in openings for token in opening})
        beginnings = {opening[:size] for opening in openings for size in range(len(opening))}
        self._beginnings = sorted({(), *beginnings})
        room = max(map(len, self._beginnings))
        self.tokens = encode(self.probe, tokenizer, self.architecture.decoder, room=room)
        sequences = [[*prompt, *start] for start in self._beginnings for prompt in self.tokens]
        with eval_mode(model):
            self.rows = pack_for_model(model, self.architecture, sequences)
            self._intact = [self._run(index) for index in range(len(self.rows))]
        self._order = torch.tensor([index for row in self.rows for index in row.ends]).argsort()
        likeliest = torch.cat([row.logits[0].argmax(dim=-1).cpu() for row in self._intact])
        self.first_tokens = (
            list(first_tokens) or likeliest[self._order].tolist()[: len(self.tokens)]
        )
        if max(self.first_tokens) >= self._intact[0].logits.shape[-1]:
            raise InputError("This model lacks tokens of the fingerprint's. Check a descendant.")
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

    def falls(self, effects: Effects) -> Tensor:
        """How far the margin is below the intact model's."""
        return self.intact.margin - effects.margin

    def replies(self, heads: Sequence[Head] = ()) -> tuple[str, ...]:
        """The greedy replies to the first few prompts, with these heads ablated."""
        prompts = self.tokens[: min(_SHOWN_REPLIES, len(self.probe.prompts))]
        with ablate(self._model, heads, **self._ablation):
            return tuple(reply.text for reply in self._complete(prompts))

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
                return self._effects(lambda index: run(batched[index], heads), is_scan=True)

        return effects_of

    @property
    def _ablation(self) -> dict[str, Any]:
        return {"mode": self.mode, "epsilon": self.epsilon}

    @cached_property
    def _can_batch(self) -> bool:
        return can_batch_ablations(self._model, self.architecture, self.rows[0])

    def _run(self, index: int) -> LastToken:
        return run_row(self._model, self.architecture, self.rows[index])

    def _effects(self, run: Callable[[int], LastToken], *, is_scan: bool = False) -> Effects:
        """Compare `run(index)` with the intact outputs of each row, in the prompts' order."""
        parts = [self._compare(index, run(index), is_scan) for index in range(len(self.rows))]
        # The axes are the ablation, the beginning that follows the prompt, and the prompt.
        kl, scores, likeliest, hidden = (
            torch.cat(column, dim=1)[:, self._order].unflatten(1, (len(self._beginnings), -1))
            for column in zip(*parts, strict=True)
        )
        if kl.isnan().any():
            raise InputError(
                "The model's logits are not finite. Check its weights, and run it in float32 or "
                "bfloat16."
            )
        if not self._target:
            never = torch.zeros_like(likeliest[:, 0], dtype=torch.bool)
            return Effects(kl[:, 0], scores[:, 0], never, hidden[:, 0])

        def steps(opening: Opening) -> list[tuple[int, int]]:
            return [(self._beginnings.index(opening[:n]), token) for n, token in enumerate(opening)]

        def log_prob(opening: Opening) -> Tensor:
            terms = [scores[:, at, :, self._scored.index(token)] for at, token in steps(opening)]
            return torch.stack(terms).sum(dim=0)

        def is_greedy(opening: Opening) -> Tensor:
            return torch.stack([likeliest[:, at] == token for at, token in steps(opening)]).all(0)

        target = torch.stack(list(map(log_prob, self._target)), dim=-1)
        foil = torch.stack(list(map(log_prob, self._foil)), dim=-1) if self._foil else None
        shows = torch.stack(list(map(is_greedy, self._target))).any(dim=0)
        return Effects(kl[:, 0], margin(target, foil), shows, hidden[:, 0])

    def _compare(self, index: int, ablated: LastToken, is_scan: bool) -> list[Tensor]:
        """For one row: Ships, what the margin needs, the likeliest token, and the hidden state."""
        intact = self._intact[index].logits
        # A few rows at a time, as float64 copies of all the logits can take gigabytes.
        at_once = 2**20 if intact.is_cpu else 2**25
        pieces = ablated.logits.split(max(1, at_once // intact.numel()))
        kl = torch.cat([ships(intact, piece) for piece in pieces])
        if self._target:
            scores = [to_float64(piece).log_softmax(dim=-1)[..., self._scored] for piece in pieces]
        elif is_scan:  # Without a target it reports no margin.
            scores = [torch.zeros_like(kl)]
        else:
            tokens = torch.tensor([self.first_tokens[prompt] for prompt in self.rows[index].ends])
            scores = [token_log_odds(piece, tokens) for piece in pieces]
        columns = kl, torch.cat(scores), ablated.logits.argmax(dim=-1), ablated.hidden
        return [column.cpu() for column in columns]

    def _complete(self, prompts: Sequence[list[int]]) -> list[Reply]:
        return complete(self._model, self._tokenizer, prompts, max_tokens=self.probe.max_new_tokens)

    def _shown_in_replies(self) -> Tensor:
        replies = self._complete(self.tokens)
        return torch.tensor(
            [self.probe.shown_by(reply.text, is_whole=not reply.problem) for reply in replies]
        )
