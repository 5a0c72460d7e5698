"""Logits and token log-probabilities at chosen positions. The LM head runs nowhere else.

A position is an index into the flattened `(rows, length)` grid of input tokens. Its logits predict
the token after it.
"""

from collections.abc import Callable, Generator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.checkpoint import checkpoint

from .model_info import unwrap_model

# The most logits that exist at once in `score_positions`: 256 MiB in float32.
LOGIT_BUDGET = 2**26


@dataclass
class Selection:
    """What `head_at` chose in one forward pass.

    Attributes:
        positions: Shape `(n,)`.
        hidden: The LM head's input at those positions, shape `(n, width)`. It is None until the
            head is called, and stays None for a model that does not call it as a module.
    """

    positions: Tensor
    hidden: Tensor | None = None

    def pick(self, values: Tensor) -> Tensor:
        """From values for all tokens, `(rows, length, ...)`, those at the positions."""
        return values.flatten(0, 1)[self.positions.to(values.device)]

    def logits(self, output: Any) -> Tensor:
        """The logits at the positions, `(n, vocabulary)`, from the forward pass's output."""
        # The backward pass of `logits[0]` would allocate a second tensor of their size.
        return self.pick(output.logits) if self.hidden is None else output.logits.squeeze(0)


@contextmanager
def head_at(
    head: nn.Module | None, positions: Tensor, *, limit: int | None = None
) -> Generator[Selection]:
    """Let only the hidden states at `positions` reach the LM head.

    The model's own code still makes the logits, with any scaling or soft cap, and gradients flow.

    Args:
        head: The model's output embeddings.
        positions: Shape `(n,)`.
        limit: Pass only the first so many to the head. `Selection.hidden` still has all.
    """
    selection = Selection(positions)

    def select(_: nn.Module, arguments: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        selection.hidden = selection.pick(arguments[0])
        return selection.hidden[None, :limit], *arguments[1:]

    with head.register_forward_pre_hook(select) if isinstance(head, nn.Module) else nullcontext():
        yield selection


def logits_at(model: Any, positions: Tensor | Sequence[int], **inputs: Any) -> Tensor:
    """Call the model with `inputs`, and give its logits at `positions`, `(n, vocabulary)`."""
    head = unwrap_model(model).get_output_embeddings()
    with head_at(head, torch.as_tensor(positions, dtype=torch.long)) as selection:
        return selection.logits(model(**inputs))


def log_probs(logits: Tensor) -> Tensor:
    """The log-softmax over the vocabulary, in float32 or wider."""
    return logits.log_softmax(dim=-1, dtype=torch.promote_types(logits.dtype, torch.float32))


def token_log_probs(logits: Tensor, targets: Tensor | Sequence[int]) -> Tensor:
    """From `(n, vocabulary)` logits, each target token's log-probability, shape `(n,)`."""
    targets = torch.as_tensor(targets, dtype=torch.long, device=logits.device)
    return log_probs(logits).gather(-1, targets[:, None])[:, 0]


@dataclass(frozen=True)
class AnswerBatch:
    """Prompts followed by their answers, padded on the right for one teacher-forced pass.

    Attributes:
        inputs: The model's `input_ids` and `attention_mask`.
        positions: Those that predict an answer's token, answer after answer, shape `(n,)`.
        targets: The tokens that they predict, shape `(n,)`.
        lengths: Each answer's, by which to split values for the positions.
    """

    inputs: dict[str, Tensor]
    positions: Tensor
    targets: Tensor
    lengths: list[int]

    @classmethod
    def of(
        cls,
        prompts: Sequence[Sequence[int]],
        answers: Sequence[Sequence[int]],
        device: torch.device | str,
    ) -> "AnswerBatch":
        """Lay token ids out. Each prompt needs at least one token."""
        pairs = zip(prompts, answers, strict=True)
        rows = [torch.tensor([*prompt, *answer[:-1]]) for prompt, answer in pairs]
        input_ids = pad_sequence(rows, batch_first=True)
        columns = torch.arange(input_ids.shape[1])
        is_real = columns < torch.tensor([[len(row)] for row in rows])
        steps = columns - torch.tensor([[len(prompt) - 1] for prompt in prompts])
        lengths = [len(answer) for answer in answers]
        predicts = (steps >= 0) & (steps < torch.tensor(lengths)[:, None])
        targets = [token for answer in answers for token in answer]
        return cls(
            {"input_ids": input_ids.to(device), "attention_mask": is_real.long().to(device)},
            predicts.flatten().nonzero()[:, 0].to(device),
            torch.tensor(targets, dtype=torch.long, device=device),
            lengths,
        )

    def logits(self, model: Any) -> Tensor:
        """The model's logits at the positions, shape `(n, vocabulary)`."""
        return logits_at(model, self.positions, **self.inputs, use_cache=False)

    def log_probs(self, model: Any) -> tuple[Tensor, ...]:
        """For each answer, the log-probabilities of its tokens."""
        return token_log_probs(self.logits(model), self.targets).split(self.lengths)


@dataclass(frozen=True)
class LogitSoftcap:
    """What a model does to its head's output: scale it, and perhaps cap it softly."""

    scale: float = 1.0
    cap: float | None = None

    def __call__(self, logits: Tensor) -> Tensor:
        if self.scale != 1:
            logits = logits * self.scale
        return logits if self.cap is None else torch.tanh(logits / self.cap) * self.cap


def score_logits(logits: Tensor, targets: Tensor, *, with_squares: bool = False) -> Tensor:
    """Reduce `(n, vocabulary)` logits to `(n, 4)` scores, in float32 or wider.

    The columns are the target's log-probability, which alone has a gradient, and what TRL logs:
    the entropy, the mean logit, and whether the target is the likeliest token. `with_squares`
    adds a fifth, the logarithm of the sum of the squared probabilities, for WPO's weights.
    """
    return _Scores.apply(logits, targets.to(logits.device), with_squares)


class _Scores(torch.autograd.Function):
    """Works on blocks of rows. Autograd would make three more tensors of the logits' size."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, targets: Tensor, with_squares: bool) -> Tensor:
        ctx.save_for_backward(logits, targets)
        ctx.rows, scores = 16 if logits.is_cpu else 1024, []
        for block, ids in zip(logits.split(ctx.rows), targets.split(ctx.rows), strict=True):
            logps = log_probs(block)
            chosen = logps.gather(-1, ids[:, None])[:, 0]
            columns = [
                chosen,
                -logps.exp().mul_(logps).nansum(dim=-1),  # 0 * -inf counts as 0.
                block.mean(dim=-1, dtype=logps.dtype),
                (chosen == logps.amax(dim=-1)).to(logps.dtype),
                *([(2 * logps).logsumexp(dim=-1)] if with_squares else []),
            ]
            scores.append(torch.stack(columns, dim=-1))
        return torch.cat(scores)

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Tensor) -> tuple[Tensor, None, None]:
        logits, targets = ctx.saved_tensors
        gradient, slopes = torch.empty_like(logits), grad_outputs[0][:, :1]
        blocks = (whole.split(ctx.rows) for whole in (logits, targets, slopes, gradient))
        for block, ids, slope, out in zip(*blocks, strict=True):
            pull = block.softmax(dim=-1, dtype=slope.dtype).mul_(-slope)
            out.copy_(pull.scatter_add_(-1, ids[:, None], slope))
        return gradient, None, None


def score_positions(
    forward: Callable[[], Any],
    head: nn.Module,
    positions: Tensor,
    targets: Tensor,
    softcap: LogitSoftcap | None,
    *,
    with_squares: bool = False,
) -> Tensor:
    """Run the model for training, and score `targets[i]` at `positions[i]` in bounded memory.

    The hidden states beyond `LOGIT_BUDGET` go through the head here, in chunks that the backward
    pass recomputes.

    Args:
        forward: Calls the model and returns its output.
        head: The model's output embeddings.
        positions: Shape `(n,)`.
        targets: Token ids, shape `(n,)`.
        softcap: What follows a plain linear head. With None nothing is chunked.
        with_squares: As for `score_logits`.

    Returns:
        The columns of `score_logits`, shape `(n, 4)`.
    """
    if len(positions) == 0:  # Score one token and drop it, so that every weight gets a gradient.
        first = positions.new_zeros(1)
        return score_positions(forward, head, first, first, None, with_squares=with_squares)[:0]

    score = partial(score_logits, with_squares=with_squares)
    size = len(positions)
    if softcap is not None and isinstance(head, nn.Linear):
        size = max(1, LOGIT_BUDGET // head.out_features)
    with head_at(head, positions, limit=size) as selection:
        logits = selection.logits(forward())
    if softcap is None or selection.hidden is None:
        return score(logits, targets)

    def project(hidden: Tensor, ids: Tensor) -> Tensor:
        return score(softcap(head(hidden)), ids)

    # The first chunk is scored last: the backward pass then frees it before it rebuilds the others.
    chunks = [
        checkpoint(project, hidden, ids, use_reentrant=False)
        for hidden, ids in zip(
            selection.hidden.split(size)[1:], targets.split(size)[1:], strict=True
        )
    ]
    return torch.cat([score(logits, targets[:size]), *chunks])
