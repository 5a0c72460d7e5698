"""A model with a probe put to it: the one place where ablations are measured."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from offprints.shared.errors import InputError
from offprints.shared.lm import sample
from offprints.shared.torch_utils import eval_mode

from ._ablation import ablate, check_ablation
from ._forks import Forks, can_fork
from ._names import Head, Mode
from ._probe import Probe, Prompt
from ._reading import Reading, read, trusted_trees
from ._scores import margin, ships
from ._self_check import checked_anatomy
from ._tokens import encode, target_tokens


@dataclass(frozen=True)
class Effects:
    """What some ablations did. The axes are the ablation, and the prompt, with the controls last.

    Attributes:
        kl: Ships.
        margin: How far the margin fell. It is 0 without a target.
        opens: Whether the likeliest token is the target's.
        hidden: The final hidden state.
    """

    kl: Tensor
    margin: Tensor
    opens: Tensor
    hidden: Tensor


class Subject:
    """Checks the model and the probe, and remembers what the intact model says."""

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
        self.anatomy, self.mode, self.epsilon = checked_anatomy(model), mode, float(epsilon)
        if self.anatomy.decoder.get_output_embeddings() is None:
            raise InputError(
                f"A {type(model).__name__} gives no logits. Load it with AutoModelForCausalLM."
            )
        self._model, self._tokenizer = model, tokenizer
        self.tokens = encode(self.probe, tokenizer, self.anatomy.decoder)
        self._target, self._foil = target_tokens(self.probe, tokenizer)
        with eval_mode(model):
            self.trees, self._intact = trusted_trees(model, self.anatomy, self.tokens)
        self.intact = self._effects(self._intact.__getitem__)

    def of_group(self, heads: Sequence[Head]) -> tuple[Effects, Tensor | None]:
        """The effect of ablating the heads together, and on which prompts the behaviour shows."""
        with eval_mode(self._model), ablate(self._model, heads, **self._ablation):
            effects = self.intact
            if heads:
                effects = self._effects(lambda at: read(self._model, self.anatomy, self.trees[at]))
            if self.probe.generates:
                return effects, torch.tensor([self.probe.shown_by(own) for own in self._replies()])
        return effects, effects.opens[0] if self._target else None

    def each_beside(self, group: Sequence[Head]) -> Callable[[Sequence[Head]], Effects]:
        """A function for the effect of each head on top of `group`. Call it in order of layers."""
        forks = [
            Forks(self._model, self.anatomy, tree, group=group, **self._ablation)
            for tree in self.trees
        ]

        def effects_of(heads: Sequence[Head]) -> Effects:
            with eval_mode(self._model):
                run = Forks.together if self._can_fork else Forks.one_by_one
                return self._effects(lambda at: run(forks[at], heads))

        return effects_of

    @property
    def _ablation(self) -> dict[str, Any]:
        return {"mode": self.mode, "epsilon": self.epsilon}

    @cached_property
    def _can_fork(self) -> bool:
        return can_fork(self._model, self.anatomy, self.trees[0])

    def _effects(self, read_tree: Callable[[int], Reading]) -> Effects:
        parts = [self._compare(own, read_tree(at)) for at, own in enumerate(self._intact)]
        order = torch.tensor([index for tree in self.trees for index in tree.paths]).argsort()
        effects = Effects(*(torch.cat(own, dim=1)[:, order] for own in zip(*parts, strict=True)))
        if effects.kl.isnan().any():
            raise InputError(
                "The model's logits are not finite. Check its weights, and run it in float32 or "
                "bfloat16."
            )
        return effects

    def _compare(self, intact: Reading, ablated: Reading) -> list[Tensor]:
        # A few rows at a time, as float64 copies of all the logits can take gigabytes.
        pieces = ablated.logits.split(max(1, 2**20 // intact.logits.numel()))
        kl = torch.cat([ships(intact.logits, piece) for piece in pieces])
        drop = torch.zeros_like(kl)
        if self._target:
            tokens = self._target, self._foil
            before = margin(intact.logits, *tokens)
            drop = torch.cat([before - margin(piece, *tokens) for piece in pieces])
        likeliest = ablated.logits.argmax(dim=-1).cpu()
        opens = torch.isin(likeliest, torch.tensor(self._target, dtype=torch.long))
        return [kl.cpu(), drop.cpu(), opens, ablated.hidden.cpu()]

    def _replies(self) -> list[str]:
        tokenizer, length = self._padding_tokenizer, self.probe.max_new_tokens
        answers = sample(
            self._model, tokenizer, self.tokens, max_new_tokens=length, seed=0, temperature=0.0
        )
        return self._tokenizer.batch_decode(answers, skip_special_tokens=True)

    @cached_property
    def _padding_tokenizer(self) -> Any:
        if self._tokenizer.pad_token is not None:
            return self._tokenizer
        tokenizer = copy.deepcopy(self._tokenizer)
        tokenizer.pad_token = tokenizer.eos_token
        return tokenizer
