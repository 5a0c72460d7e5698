"""The gradient of an output's mean log-probability at one input embedding of its prompt."""

import copy
from collections.abc import Generator, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

from offprints.shared.lm import forward_accepts, kv_cache_name
from offprints.shared.lm.scoring import AnswerBatch, logits_at, token_log_probs
from offprints.shared.torch_utils import at_least_float32

from .local_model import frozen_for_audit


def output_gradients(
    model: Any, prompt: Sequence[int], position: int, outputs: Sequence[Sequence[int]], *, size: int
) -> Iterator[Tensor]:
    r"""For each output $o$ of a prompt $x$, the gradient at the embedding of $x_i$.

    $$ g = \nabla_{e(x_i)} \frac{1}{|o|} \sum_t \log p(o_t \mid x, o_{<t}) $$

    The tokens before $i$ cannot depend on $e(x_i)$, so they run once, with no backward pass.

    Args:
        model: A causal language model.
        prompt: The tokens of $x$.
        position: $i$.
        outputs: Each one's tokens. None may be empty.
        size: How many outputs run at once.

    Yields:
        Each batch's gradients, `(outputs, width)`, on the CPU and in at least single precision.
    """
    with frozen_for_audit(model), torch.no_grad():
        prefix = _prefix_kv_cache(model, prompt[:position])
    start = 0 if prefix is None else position
    for first in range(0, len(outputs), size):
        with frozen_for_audit(model), torch.enable_grad():
            batch = _gradients(
                model, prefix, prompt[start:], position - start, outputs[first : first + size]
            )
        yield batch


def _gradients(
    model: Any, prefix: Any, rest: Sequence[int], position: int, outputs: Sequence[Sequence[int]]
) -> Tensor:
    """One batch's gradients. `rest` is the part of the prompt that the KV cache `prefix` lacks."""
    batch = AnswerBatch.of([rest] * len(outputs), outputs, model.device)
    # Padding is on the right, where no scored token can see it, and so needs no mask.
    inputs: dict[str, Any] = {
        "input_ids": batch.inputs["input_ids"],
        "use_cache": prefix is not None,
    }
    if prefix is not None:
        inputs[kv_cache_name(model)] = kv_cache = copy.deepcopy(prefix)
        kv_cache.batch_repeat_interleave(len(outputs))
        if forward_accepts(model, "position_ids"):  # Qwen-VL would take its last generation's.
            steps = torch.arange(inputs["input_ids"].shape[1], device=model.device)
            inputs["position_ids"] = (prefix.get_seq_length() + steps).expand(len(outputs), -1)

    with _leaf_embeddings(model) as embedded:
        logits = logits_at(model, batch.positions, **inputs)
    # Rows do not interact, so one backward pass of their sum gives each row's gradient.
    (gradient,) = torch.autograd.grad(token_log_probs(logits, batch.targets).sum(), embedded[0])
    return at_least_float32(gradient[:, position].cpu()) / torch.tensor(batch.lengths)[:, None]


def _prefix_kv_cache(model: Any, tokens: Sequence[int]) -> Any:
    """The KV cache after these tokens, or None if a batch's rows cannot share it."""
    if not tokens:
        return None
    ids = torch.tensor([tokens], device=model.device)
    options = {"logits_to_keep": 1} if forward_accepts(model, "logits_to_keep") else {}
    result = model(input_ids=ids, use_cache=True, **options)
    cache = getattr(result, kv_cache_name(model), None)
    kinds = {type(layer) for layer in getattr(cache, "layers", [None])}
    # Recurrent and convolutional layers update their state in place.
    return cache if kinds <= {DynamicLayer, DynamicSlidingWindowLayer} else None


@contextmanager
def _leaf_embeddings(model: Any) -> Generator[list[Tensor]]:
    """Collect the input embeddings as leaf tensors, to take gradients at single positions.

    The gradient of the embedding table would be a sum over all positions with the same token.
    """
    leaves = []

    def detach(_module: object, _inputs: object, embedded: Tensor) -> Tensor:
        leaves.append(embedded.detach().requires_grad_())
        return leaves[-1].clone()  # Some models scale it in place.

    with model.get_input_embeddings().register_forward_hook(detach):
        yield leaves
