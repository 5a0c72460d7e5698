"""One teacher-forced pass, which keeps only the positions that predict an answer token."""

from collections.abc import Collection, Generator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from offprints.shared.errors import InputError
from offprints.shared.lm import text_decoder, unwrap_model
from offprints.shared.lm.scoring import AnswerBatch, head_at, log_probs
from offprints.shared.torch_utils import at_least_float32, eval_mode

from .encoding import Example

Weights = Mapping[str, Tensor]  # By parameter name: weights, a gradient or a step.


@dataclass(frozen=True)
class BatchOutput:
    """A model's outputs at the answer tokens of a batch, concatenated along axis 0.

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
        """Split a tensor with one entry for each answer token into one for each example."""
        return values.split([len(example.answer) for example in self.examples])

    def part(self, rows: slice) -> "BatchOutput":
        """The outputs of a slice of the examples."""
        start = sum(len(example.answer) for example in self.examples[: rows.start or 0])
        span = slice(start, start + sum(len(example.answer) for example in self.examples[rows]))
        hidden = {layer: states[span] for layer, states in self.hidden.items()}
        return BatchOutput(self.examples[rows], self.distribution[span], self.logps[span], hidden)


def run_batch(
    model: Any,
    examples: Sequence[Example],
    *,
    layers: Collection[int] = (),
    weights: Weights | None = None,
) -> BatchOutput:
    """Run the model on one batch. Any `weights` replace its parameters of the same names."""
    unwrapped = unwrap_model(model)
    prompts = [example.prompt for example in examples]
    batch = AnswerBatch.of(prompts, [example.answer for example in examples], unwrapped.device)
    options = {**batch.inputs, "use_cache": False}
    if layers:
        options["output_hidden_states"] = True

    with head_at(unwrapped.get_output_embeddings(), batch.positions) as selection:
        if weights is None:
            outputs = model(**options)
        else:
            outputs = torch.func.functional_call(model, dict(weights), kwargs=options)

    distribution = log_probs(selection.logits(outputs))
    logps = distribution.gather(1, batch.targets[:, None].to(distribution.device)).squeeze(1)
    hidden = {
        layer: at_least_float32(selection.pick(outputs.hidden_states[layer])) for layer in layers
    }
    return BatchOutput(examples, distribution, logps, hidden)


@contextmanager
def analysis_mode(model: nn.Module) -> Generator[None]:
    """Switch dropout and a trainer's mixed precision off, and gradients and stable attention on."""
    with ExitStack() as stack, stable_attention(model):
        for context in (eval_mode(model), torch.inference_mode(False), torch.enable_grad()):
            stack.enter_context(context)
        if plain := vars(model).get("_original_forward"):  # Accelerate has wrapped it in autocast.
            stack.callback(setattr, model, "forward", model.forward)
            model.forward = plain
        yield


@contextmanager
def stable_attention(model: nn.Module) -> Generator[None]:
    """Give a Pythia model eager attention for a while.

    Its attention scores are huge, and fused kernels round their gradients far off.
    """
    config = unwrap_model(model).config
    if config.model_type != "gpt_neox":
        yield
        return
    before, config._attn_implementation = config._attn_implementation, "eager"
    try:
        yield
    finally:
        config._attn_implementation = before


def trainable(model: nn.Module) -> dict[str, nn.Parameter]:
    """The weights that unlearning would change: tied ones once, and none of a vision tower."""
    bare, decoder = unwrap_model(model), text_decoder(model)
    unreached = set()
    if decoder is not bare:
        reached = {*decoder.parameters(), *bare.get_output_embeddings().parameters()}
        unreached = set(bare.parameters()) - reached
    found = {n: w for n, w in model.named_parameters() if w.requires_grad and w not in unreached}
    if not found:
        raise InputError(
            "None of the model's weights is trainable. Call `requires_grad_()` on those that "
            "unlearning would change, or load an adapter with `is_trainable=True`."
        )
    return found
