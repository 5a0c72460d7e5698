"""The policy itself as the editor, with a verifier for its guide."""

import sys
from collections.abc import Callable, Mapping, Sequence
from itertools import count
from typing import Any

from offprints.shared import lm
from offprints.shared.errors import InputError
from offprints.shared.exports import public
from offprints.shared.io.cache import content_key
from offprints.shared.io.pairs import as_pair, is_dialogue, needs_template, with_prompt
from offprints.shared.lm.chat import Reply
from offprints.shared.lm.options import Dtype, LoadOptions
from offprints.shared.validate import check_float, check_int

from .._method.limits import MOST_IN_A_BATCH, MOST_NEW_TOKENS, MOST_SAMPLES
from .._method.prefix_search import repair_all
from .._method.request import Request, answer_text
from .lazy_model import LazyModel


@public
class ResamplingEditor:
    """Keeps the right start of a rejected answer, and samples the rest until a verifier passes it.

    It needs no stronger model than the one that will be trained. Give `bridge` the `verifier`.

    Args:
        model: A model name or folder, or a causal language model in memory.
        tokenizer: Its tokenizer. A name or folder brings its own.
        samples: How many endings are drawn at each cut that is tried.
        max_new_tokens: The longest ending.
        temperature: That of the sampling.
        batch_size: How many endings are generated at once.
        chat: Whether texts go into the chat template. By default all do, except TRL's plain prompt,
            chosen and rejected.
        system: A system message, for each conversation that has none.
        chat_template_kwargs: Variables for the chat template.
        device: Such as cpu, cuda:1, or auto for all cards. By default the accelerator, if any.
        dtype: By default bfloat16 on a GPU, and float32 on a CPU.
        trust_remote_code: Run the Python code that comes with a named model.
        ignore_size: Load a named model even if it seems too large for the device.
    """

    def __init__(
        self,
        model: Any,
        tokenizer: Any = None,
        *,
        samples: int = 8,
        max_new_tokens: int = 1024,
        temperature: float = 1.0,
        batch_size: int = 32,
        chat: bool | None = None,
        system: str | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        device: str | None = None,
        dtype: Dtype | None = None,
        trust_remote_code: bool = False,
        ignore_size: bool = False,
    ) -> None:
        check_int("samples", samples, below=MOST_SAMPLES + 1)
        check_int("max_new_tokens", max_new_tokens, below=MOST_NEW_TOKENS + 1)
        check_int("batch_size", batch_size, below=MOST_IN_A_BATCH + 1)
        check_float("temperature", temperature, above=0)
        has_settings = system is not None or bool(chat_template_kwargs)
        if chat is False and has_settings:
            raise InputError("`system` and `chat_template_kwargs` need `chat`. Leave them out.")
        self._samples, self._batch_size, self._chat = samples, batch_size, has_settings or chat
        self._max_new_tokens, self._temperature = max_new_tokens, temperature
        self._about: dict[str, Any] = {
            "system": system,
            "chat_template_kwargs": chat_template_kwargs,
        }
        loading = LoadOptions(
            device=device, dtype=dtype, trust_remote_code=trust_remote_code, ignore_size=ignore_size
        )
        self._model = LazyModel(model, tokenizer, loading)
        self._templates: dict[str, lm.ChatTemplate] = {}

    def _key(self, seed: int) -> str:
        sampling = self._samples, self._temperature, self._max_new_tokens, seed
        return content_key("resampling", *self._model.keys(), self._chat, self._about, sampling)

    def _ask(
        self, batch: Sequence[Request], is_right: Callable[[Request, str], bool], seed: int
    ) -> list[Reply]:
        """Each request's repair. One that has none gets its rejected answer back."""
        contexts, rounds = list(map(self._context, batch)), count()
        drafts = [request.rejected for request in batch]
        has_ended, has_room = set(), set()

        def complete(starts: list[tuple[int, str]]) -> list[list[str]]:
            prompts = [self._encode(*contexts[index], start) for index, start in starts]
            draw = int(content_key(seed, drafts, next(rounds))[:7], 16)
            right = []
            for (index, start), endings in zip(starts, self._endings(prompts, draw), strict=True):
                has_room.update([index] if endings is not None else [])
                has_ended.update([index] if endings else [])
                answers = [(start + ending).strip() for ending in endings or ()]
                right.append([text for text in answers if text and is_right(batch[index], text)])
            return right

        return [
            Reply(repair or drafts[index])
            if index in has_ended
            else Reply("", "cut off" if index in has_room else "rejected")
            for index, repair in enumerate(repair_all(drafts, complete, self._samples))
        ]

    def _context(self, request: Request) -> tuple[str, bool]:
        """All that the model reads before the draft, and whether it is in the chat template."""
        row, draft = request.row, request.rejected
        is_chat = self._chat
        if is_chat is None:
            is_chat = is_dialogue(row) and bool(self._model.tokenizer.chat_template)
        pair = with_prompt(as_pair(row, chat=is_chat or needs_template(row)))
        if isinstance(pair["rejected"], str):
            return (pair["prompt"] + pair["rejected"]).rpartition(draft)[0], False
        *turns, last = pair["prompt"] + pair["rejected"]
        before, found, _ = answer_text(last).rpartition(draft)
        if not found:  # A transcript whose sides part before their last turn.
            return row["rejected"].rpartition(draft)[0], False
        template = self._template(pair.get("chat_template_kwargs"), thinking=request.has_thought)
        prompt = template.prompt(turns, tools=pair.get("tools"))
        if template.open_thought and (before + draft).lstrip().startswith(template.open_thought):
            prompt = prompt.rpartition(template.open_thought)[0]
        return prompt + (before if before.strip() else ""), True

    def _template(self, variables: Mapping[str, Any] | None, *, thinking: bool) -> Any:
        variables = {**(self._about["chat_template_kwargs"] or {}), **(variables or {})}
        thinking = variables.pop("enable_thinking", thinking)
        if (key := content_key(variables, thinking)) not in self._templates:
            settings: dict[str, Any] = {**self._about, "chat_template_kwargs": variables}
            self._templates[key] = lm.ChatTemplate(
                self._model.tokenizer, **settings, thinking=thinking, model=self._model.load()
            )
        return self._templates[key]

    def _encode(self, context: str, is_chat: bool, start: str) -> list[int]:
        from offprints.shared.lm.prompts import encode_plain

        tokenizer = self._model.tokenizer
        if is_chat:
            return tokenizer.encode(context + start, add_special_tokens=False, verbose=False)
        # A space belongs to the token that follows it.
        return encode_plain(tokenizer, (context + start).rstrip(" "))

    def _endings(self, prompts: list[list[int]], seed: int) -> list[list[str] | None]:
        """The samples after each prompt that the model ended. None if it leaves them no room."""
        from offprints.shared.torch_utils import eval_mode

        model, tokenizer = self._model.load(), self._model.tokenizer
        positions, ends = lm.max_positions(model) or sys.maxsize, lm.eos_token_ids(model, tokenizer)
        rooms = [min(self._max_new_tokens, positions - len(prompt)) for prompt in prompts]
        endings: list[Any] = [[] if room > 0 else None for room in rooms]
        options: dict[str, Any] = {"temperature": self._temperature, "batch_size": self._batch_size}
        for room in {room for room in rooms if room > 0}:
            indices = [i for i in range(len(rooms)) if rooms[i] == room] * self._samples
            with eval_mode(model):
                batch = [prompts[index] for index in indices]
                drawn = lm.sample(
                    model, tokenizer, batch, max_new_tokens=room, seed=seed, **options
                )
            for index, tokens in zip(indices, drawn, strict=True):
                if tokens[-1] in ends:  # Decoded alone, an ending may lose its first space.
                    tail = prompts[index][-8:]
                    text = tokenizer.decode(tail + tokens[:-1])
                    endings[index].append(text[len(tokenizer.decode(tail)) :])
        return endings
