"""One teacher-forced pass, which keeps only the positions that predict an answer token."""

import logging
from collections.abc import Collection, Generator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from offprints.shared.errors import InputError
from offprints.shared.torch_utils import eval_mode

from ._tokens import Example

logger = logging.getLogger(__name__)

Weights = Mapping[str, Tensor]  # By parameter name: weights, a gradient or a step.


@dataclass(frozen=True)
class Reading:
    """What a model makes of some examples. Their answer tokens are laid end to end on axis 0.

    Attributes:
        distribution: The log-probability of every token, shape `(n, vocabulary)`.
        logps: That of the true token, shape `(n,)`.
        hidden: The hidden states that were asked for, by layer, shape `(n, width)`.
    """

    examples: Sequence[Example]
    distribution: Tensor
    logps: Tensor
    hidden: Mapping[int, Tensor]

    def split(self, values: Tensor) -> tuple[Tensor, ...]:
        """Each example's part of some values by token."""
        return values.split([len(example.answer) for example in self.examples])

    def part(self, rows: slice) -> "Reading":
        """The reading of a run of the examples."""
        start = sum(len(example.answer) for example in self.examples[: rows.start or 0])
        own = slice(start, start + sum(len(example.answer) for example in self.examples[rows]))
        hidden = {layer: states[own] for layer, states in self.hidden.items()}
        return Reading(self.examples[rows], self.distribution[own], self.logps[own], hidden)


def read(
    model: Any,
    examples: Sequence[Example],
    *,
    layers: Collection[int] = (),
    weights: Weights | None = None,
) -> Reading:
    """Run the model on one batch, with `weights` in place of its own of those names."""
    bare = next(module for module in model.modules() if hasattr(module, "get_output_embeddings"))
    inputs, real, predicts = (tensor.to(bare.device) for tensor in _pad(examples))
    options = {"input_ids": inputs, "attention_mask": real, "use_cache": False}
    if layers:
        options["output_hidden_states"] = True

    def select(states: Tensor) -> Tensor:
        is_whole = states.shape[:2] == predicts.shape
        return states[predicts.to(states.device)][None] if is_whole else states

    with ExitStack() as stack:
        if isinstance(head := bare.get_output_embeddings(), nn.Module):
            stack.enter_context(head.register_forward_pre_hook(lambda _, args: select(args[0])))
        if weights is None:
            outputs = model(**options)
        else:
            outputs = torch.func.functional_call(model, dict(weights), kwargs=options)

    logits = outputs.logits
    is_selected = logits.shape[:2] == (1, sum(len(example.answer) for example in examples))
    distribution = _wide((logits if is_selected else select(logits)).squeeze(0)).log_softmax(dim=-1)
    targets = torch.tensor([token for example in examples for token in example.answer])
    logps = distribution.gather(1, targets[:, None].to(distribution.device)).squeeze(1)
    hidden = {layer: _wide(select(outputs.hidden_states[layer])[0]) for layer in layers}
    return Reading(examples, distribution, logps, hidden)


@contextmanager
def studying(model: nn.Module) -> Generator[None]:
    """Switch dropout and a trainer's mixed precision off, and gradients on."""
    with ExitStack() as stack:
        for context in (eval_mode(model), torch.inference_mode(False), torch.enable_grad()):
            stack.enter_context(context)
        if plain := vars(model).get("_original_forward"):  # Accelerate has wrapped it in autocast.
            stack.callback(setattr, model, "forward", model.forward)
            model.forward = plain
        yield


def rounds_badly(model: Any) -> bool:
    """Small Pythia models have huge attention scores, on which SDPA's backward pass fails."""
    config = model.config
    is_fused = config._attn_implementation == "sdpa" and model.dtype != torch.float64
    return is_fused and config.model_type == "gpt_neox"


def check_attention(model: Any) -> None:
    """Warn of gradients that may be far off."""
    if rounds_badly(model):
        logger.warning(
            "With SDPA, this architecture's gradients can be far off. Load the model with "
            'attn_implementation="eager".'
        )


def trainable(model: nn.Module) -> dict[str, nn.Parameter]:
    """The weights that unlearning would change. A tied one is there once."""
    found = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
    if not found:
        raise InputError(
            "None of the model's weights is trainable. Call `requires_grad_()` on those that "
            "unlearning would change, or load an adapter with `is_trainable=True`."
        )
    return found


def _pad(examples: Sequence[Example]) -> tuple[Tensor, Tensor, Tensor]:
    """The inputs, padded on the right, which are real, and which predict an answer token."""
    rows = [torch.tensor(example.prompt + example.answer[:-1]) for example in examples]
    inputs = nn.utils.rnn.pad_sequence(rows, batch_first=True)
    places = torch.arange(inputs.shape[1])
    real = places < torch.tensor([[len(row)] for row in rows])
    answering = places >= torch.tensor([[len(example.prompt) - 1] for example in examples])
    return inputs, real.long(), real & answering


def _wide(values: Tensor) -> Tensor:
    return values.to(torch.promote_types(values.dtype, torch.float32))
