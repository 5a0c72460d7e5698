"""Replies from a chat model in this process."""

import sys
from collections.abc import Sequence
from typing import Any

from ..torch_utils import eval_mode
from .chat import THOUGHT_MARKS, Reply, Turns, split_reasoning
from .generate import sample
from .model_info import eos_token_ids, max_positions
from .prompts import ChatTemplate

_MARKS = "".join([*THOUGHT_MARKS, *THOUGHT_MARKS.values(), "<|end|><|start|>"])


class LocalChat:
    """A causal language model that answers as a server's would. It is left as it was.

    Args:
        model: On any device.
        tokenizer: Its tokenizer, with a chat template.
        options: For `ChatTemplate`.
    """

    def __init__(self, model: Any, tokenizer: Any, **options: Any) -> None:
        self.model, self.tokenizer = model, tokenizer
        self.template = ChatTemplate(tokenizer, model=model, **options)

    def ask_all(self, prompts: Sequence[str | Turns], **options: Any) -> list[Reply]:
        """The reply to each message or conversation. `options` are those of `complete`."""
        rows = [self.template.encode(prompt) for prompt in prompts]
        opened = self.template.open_thought
        return complete(self.model, self.tokenizer, rows, open_thought=opened, **options)


def complete(
    model: Any,
    tokenizer: Any,
    prompts: Sequence[list[int]],
    *,
    max_tokens: int,
    temperature: float = 0.0,
    top_p: float = 1.0,
    seed: int = 0,
    batch_size: int = 64,
    open_thought: str = "",
) -> list[Reply]:
    """The reply that follows each prompt's tokens. One that leaves no room is rejected."""
    positions = max_positions(model) or sys.maxsize
    rooms = [min(max_tokens, positions - len(prompt)) for prompt in prompts]
    ends = eos_token_ids(model, tokenizer)
    options = {"temperature": temperature, "top_p": top_p, "seed": seed, "batch_size": batch_size}
    replies = [Reply("", "rejected")] * len(prompts)
    for room in {room for room in rooms if room > 0}:  # A long prompt must not cut its mates off.
        indices = [index for index in range(len(rooms)) if rooms[index] == room]
        with eval_mode(model):
            batch = [prompts[index] for index in indices]
            answers = sample(model, tokenizer, batch, max_new_tokens=room, **options)
        for index, tokens in zip(indices, answers, strict=True):
            replies[index] = read_reply(tokenizer, tokens, ends, open_thought=open_thought)
    return replies


def read_reply(
    tokenizer: Any, tokens: Sequence[int], ends: Sequence[int], *, open_thought: str = ""
) -> Reply:
    """The reply in generated tokens, whose last is one of `ends` if the model ended it.

    `open_thought` is that of the `ChatTemplate` that made the prompt.
    """
    is_finished = bool(tokens) and tokens[-1] in ends
    added = tokenizer.added_tokens_decoder
    marks = {t: added[t].content for t in set(tokens) if t in added and added[t].special}
    # Some models mark their thoughts with special tokens, which go only once they have been read.
    kept = [t for t in tokens[: -1 if is_finished else None] if marks.get(t, "") in _MARKS]
    parts = split_reasoning(open_thought + str(tokenizer.decode(kept)))
    for mark in marks.values():
        parts = tuple(part.replace(mark, "") for part in parts)
    return Reply(parts[1], "stop" if is_finished else "cut off", parts[0])
