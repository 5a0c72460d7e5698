"""The gradient of an output's mean log-probability at one input embedding of its prompt."""

import copy
import inspect
from collections.abc import Generator, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import PreTrainedModel
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

from offprints.shared.lm import kv_cache_name
from offprints.shared.torch_utils import eval_mode

_UNSCORED = -100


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
    with frozen(model), torch.no_grad():
        prefix = _keys_and_values(model, prompt[:position])
    start = 0 if prefix is None else position
    for first in range(0, len(outputs), size):
        with frozen(model), torch.enable_grad():
            batch = _gradients(
                model, prefix, prompt[start:], position - start, outputs[first : first + size]
            )
        yield batch


def _gradients(
    model: Any, prefix: Any, rest: Sequence[int], position: int, outputs: Sequence[Sequence[int]]
) -> Tensor:
    # Padding is on the right, where no scored token can see it, and so needs no mask.
    rows = [torch.tensor([*rest, *output[:-1]]) for output in outputs]
    tokens = pad_sequence(rows, batch_first=True).to(model.device)
    targets = pad_sequence(list(map(torch.tensor, outputs)), True, padding_value=_UNSCORED)
    options = _last_logits(model, targets.shape[1]) | {"use_cache": prefix is not None}
    if prefix is not None:
        options[kv_cache_name(model)] = own = copy.deepcopy(prefix)
        own.batch_repeat_interleave(len(outputs))

    with _embeddings_of(model) as embedded:
        logits = model(input_ids=tokens, **options).logits[:, -targets.shape[1] :]
    precise = torch.promote_types(logits.dtype, torch.float32)
    log_probability = -F.cross_entropy(
        logits.flatten(0, 1).to(precise), targets.flatten().to(logits.device), reduction="sum"
    )
    # Rows do not interact, so the gradient of their sum holds each one's own.
    (gradient,) = torch.autograd.grad(log_probability, embedded[0])
    lengths = (targets != _UNSCORED).sum(dim=1, keepdim=True)
    return gradient[:, position].cpu().to(precise) / lengths


def _keys_and_values(model: Any, tokens: Sequence[int]) -> Any:
    """The cache after these tokens, or None if the model's is not one that can be shared."""
    if not tokens:
        return None
    ids = torch.tensor([tokens], device=model.device)
    result = model(input_ids=ids, use_cache=True, **_last_logits(model, 1))
    cache = getattr(result, kv_cache_name(model), None)
    kinds = {type(layer) for layer in getattr(cache, "layers", [None])}
    # Recurrent and convolutional layers update their state in place.
    return cache if kinds <= {DynamicLayer, DynamicSlidingWindowLayer} else None


def _takes(model: Any, name: str) -> bool:
    inner = next(module for module in model.modules() if isinstance(module, PreTrainedModel))
    return name in inspect.signature(inner.forward).parameters


def _last_logits(model: Any, count: int) -> dict[str, Any]:
    return {"logits_to_keep": count} if _takes(model, "logits_to_keep") else {}


@contextmanager
def _embeddings_of(model: Any) -> Generator[list[Tensor]]:
    """Make what the embedding table gives a leaf: the table's own row would sum over positions."""
    leaves = []

    def cut(_module: object, _inputs: object, embedded: Tensor) -> Tensor:
        leaves.append(embedded.detach().requires_grad_())
        return leaves[-1].clone()  # Some models scale it in place.

    with model.get_input_embeddings().register_forward_hook(cut):
        yield leaves


@contextmanager
def frozen(model: Any) -> Generator[None]:
    """Switch off dropout and the weights' gradients, and then leave the model as it was."""
    trainable = [weight for weight in model.parameters() if weight.requires_grad]
    # Given a slice of positions, a frozen output layer would run once for each row of the batch.
    hook = model.get_output_embeddings().register_forward_pre_hook(lambda _, x: x[0].contiguous())
    with hook, torch.inference_mode(False), eval_mode(model):
        try:
            for weight in trainable:
                weight.requires_grad_(False)
            yield
        finally:
            for weight in trainable:
                weight.requires_grad_(True)
