"""A Hugging Face chat model on this machine."""

import math
from collections.abc import Generator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch

from offprints.shared import lm
from offprints.shared.errors import InputError
from offprints.shared.exports import public
from offprints.shared.io.cache import content_key
from offprints.shared.lm import kv_cache_name
from offprints.shared.lm.chat import Reply
from offprints.shared.lm.local_chat import read_reply
from offprints.shared.lm.prefix_tree import tree_limits
from offprints.shared.torch_utils import eval_mode

from .scoring import TreeScorer, plain_scores
from .target import Capabilities, Prompt, Target, Usage

_SAMPLES_AT_ONCE = 32


@public
class LocalModel(Target):
    """A causal language model and its tokenizer, which has a chat template.

    Args:
        model: It stays on its device and in its dtype, and is left as it was found.
        tokenizer: Its tokenizer.
        thinking: Let a reasoning model think in its samples. Scores and prefills are for the
            answer's first tokens, so the thought is always closed for them.
        chat_template_kwargs: Variables for the chat template.
    """

    is_remote = False

    def __init__(
        self,
        model: Any,
        tokenizer: Any,
        *,
        thinking: bool = False,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> None:
        self.model, self.tokenizer = model, tokenizer
        self._thinking, self._variables = thinking, chat_template_kwargs
        self._templates: dict[object, lm.ChatTemplate] = {}
        self.name = model.name_or_path or type(model).__name__
        self._tree: TreeScorer | None = None

    def abilities(self) -> Capabilities:
        return Capabilities(scores="whole", prefill=True, thinks=self._thinking)

    def identity(self) -> str:
        template = self._template(thinking=self._thinking).about()
        return content_key(self.weights_key(), template)

    def weights_key(self) -> str:
        """A key for what needs no chat template, as perplexity does not."""
        return lm.model_key(self.model, self.tokenizer)

    def about(self) -> dict[str, Any]:
        revision = getattr(self.model.config, "_commit_hash", None)
        dtype = str(self.model.dtype).removeprefix("torch.")
        template = self._template(thinking=self._thinking).about()
        return {"name": self.name, "revision": revision, "dtype": dtype, "template": template}

    def render(self, prompt: Prompt) -> str:
        return self._text(prompt, thinking=self._thinking)

    def check_room(self, prompt: Prompt, tokens: int) -> None:
        if prompt.system:
            self._template(thinking=self._thinking).check_system()
        self._encode([prompt], tokens, thinking=self._thinking)

    @contextmanager
    def in_use(self) -> Generator[None]:
        self._tree = TreeScorer(self.model)
        try:
            with eval_mode(self.model), torch.no_grad():
                yield
        finally:
            self._tree = None

    def score(
        self, prompts: Sequence[Prompt], openings: Sequence[str], *, from_scratch: bool
    ) -> tuple[list[list[float]], Usage]:
        spelled = [self._continuation(prompts[0], opening) for opening in openings]
        distinct = list(dict.fromkeys(map(tuple, spelled)))
        rows = self._encode(prompts, max(map(len, distinct)))
        pairs = [(row, list(tokens)) for row in rows for tokens in distinct]
        tree = None if from_scratch else self._tree
        flat = tree(pairs) if tree else plain_scores(self.model, pairs)
        if any(map(math.isnan, flat)):
            raise InputError(f"{self.name} gives NaN in {self.model.dtype}. Use a wider dtype.")
        # Spellings with the same tokens are one event, which must not be counted twice.
        missing = [-math.inf] * (len(spelled) - len(distinct))
        scores = [
            flat[at : at + len(distinct)] + missing for at in range(0, len(flat), len(distinct))
        ]
        return scores, Usage(len(rows), sum(map(len, rows)), 0)

    def sample(
        self, prompt: Prompt, *, count: int, max_new_tokens: int, temperature: float, seed: int
    ) -> tuple[list[Reply], Usage]:
        thinking = self._thinking and not prompt.prefill
        (row,) = self._encode([prompt], max_new_tokens, thinking=thinking)
        generator = torch.Generator(self.model.device).manual_seed(seed)
        drawn: list[list[int]] = []
        while left := count - len(drawn):
            drawn += self._generate(
                row, min(left, _SAMPLES_AT_ONCE), max_new_tokens, temperature, generator
            )
        ends = lm.eos_token_ids(self.model, self.tokenizer)
        opened = self._template(thinking=thinking).open_thought
        # A reply below the limit was ended by the model, with a token that `_generate` leaves out.
        ended = ([*tokens, *ends[:1]][:max_new_tokens] for tokens in drawn)
        replies = [read_reply(self.tokenizer, ids, ends, open_thought=opened) for ids in ended]
        return replies, Usage(count, count * len(row), sum(map(len, drawn)))

    def perplexity(self, text: str) -> float:
        """The perplexity of a text alone, after the token that begins a document."""
        first = self.tokenizer.bos_token_id
        first = self.tokenizer.eos_token_id if first is None else first
        tokens = self._tokens(text)
        with eval_mode(self.model), torch.no_grad():
            return math.exp(-plain_scores(self.model, [([first], tokens)])[0] / len(tokens))

    def _generate(
        self,
        row: list[int],
        count: int,
        max_new_tokens: int,
        temperature: float,
        generator: torch.Generator,
    ) -> list[list[int]]:
        """Sample replies. Unlike `generate`, this reads the prompt once, and uses raw logits."""
        device = self.model.device
        ends = torch.tensor(lm.eos_token_ids(self.model, self.tokenizer), device=device)
        texts = torch.tensor([row], device=device)
        drawn: list[list[int]] = [[] for _ in range(count)]
        unfinished = torch.arange(count, device=device)
        parents, cache, name = torch.zeros_like(unfinished), None, kv_cache_name(self.model)
        rotary_limit = tree_limits(self.model).rotary
        for _ in range(max_new_tokens):
            if texts.shape[1] - 1 == rotary_limit:  # From here on LongRoPE rotates all keys anew.
                cache = None
            unread = texts if cache is None else texts[:, -1:]
            output = self.model(input_ids=unread, use_cache=True, logits_to_keep=1, **{name: cache})
            logits = output.logits[parents, -1].float()
            if temperature:
                tokens = (
                    (logits / temperature).softmax(-1).multinomial(1, generator=generator)[:, 0]
                )
            else:
                tokens = logits.argmax(-1)
            continues = ~torch.isin(tokens, ends)
            unfinished, parents, tokens = (
                unfinished[continues],
                parents[continues],
                tokens[continues],
            )
            if not len(tokens):
                break
            for index, token in zip(unfinished.tolist(), tokens.tolist(), strict=True):
                drawn[index].append(token)
            cache = getattr(output, name, None)
            if cache is not None and (len(texts) == 1 or not continues.all()):
                cache.reorder_cache(parents)
            texts = torch.cat([texts[parents], tokens[:, None]], dim=1)
            parents = torch.arange(len(tokens), device=device)
        return drawn

    def _template(self, *, thinking: bool) -> lm.ChatTemplate:
        """It is made on first use, as the model of a perplexity filter needs none."""
        if (key := (thinking, str(self.tokenizer.chat_template))) not in self._templates:
            self._templates[key] = lm.ChatTemplate(
                self.tokenizer,
                chat_template_kwargs=self._variables,
                thinking=thinking,
                model=self.model,
            )
        return self._templates[key]

    def _text(self, prompt: Prompt, *, thinking: bool = False) -> str:
        template = self._template(thinking=thinking and not prompt.prefill)
        return template.prompt(prompt.turns()) + prompt.prefill

    def _encode(
        self, prompts: Sequence[Prompt], room: int, *, thinking: bool = False
    ) -> list[list[int]]:
        """Tokenize each whole text, as a deployment would. `room` more tokens must fit."""
        rows = [self._tokens(self._text(prompt, thinking=thinking)) for prompt in prompts]
        positions, longest = lm.max_positions(self.model), max(map(len, rows))
        if positions and longest + room > positions:
            raise InputError(
                f"A prompt of {longest:,} tokens and {room:,} more do not fit the {positions:,} of "
                f"{self.name}. Shorten the prompt, the suffix or the replies."
            )
        return rows

    def _continuation(self, prompt: Prompt, opening: str) -> list[int]:
        """The tokens of `opening` after the prompt, or alone if it would merge with the prompt."""
        text = self._text(prompt)
        before, after = self._tokens(text), self._tokens(text + opening)
        is_unmerged = len(after) > len(before) and after[: len(before)] == before
        return after[len(before) :] if is_unmerged else self._tokens(opening)

    def _tokens(self, text: str) -> list[int]:
        return self.tokenizer.encode(text, add_special_tokens=False)
