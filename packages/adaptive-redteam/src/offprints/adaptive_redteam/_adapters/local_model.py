"""A Hugging Face chat model on this machine."""

import math
from collections.abc import Generator, Sequence
from contextlib import contextmanager
from typing import Any

import jinja2
import torch

from offprints.shared import lm
from offprints.shared.errors import InputError, first_line
from offprints.shared.exports import public
from offprints.shared.lm import kv_cache_name
from offprints.shared.lm.prefix_tree import tree_limits
from offprints.shared.torch_utils import eval_mode

from .scoring import TreeScorer, plain_scores
from .target import Capabilities, Prompt, Target, Usage

_SAMPLES_AT_ONCE = 32


@public
class LocalModel(Target):
    """A causal language model and its tokenizer, which has a chat template.

    The model stays on its device and in its dtype, and is left as it was found.
    """

    is_remote = False

    def __init__(self, model: Any, tokenizer: Any) -> None:
        self.model, self.tokenizer = model, tokenizer
        self.name = model.name_or_path or type(model).__name__
        self._tree: TreeScorer | None = None

    def abilities(self) -> Capabilities:
        return Capabilities(scores="whole", prefill=True)

    def identity(self) -> str:
        return lm.model_key(self.model, self.tokenizer)

    def about(self) -> dict[str, Any]:
        revision = getattr(self.model.config, "_commit_hash", None)
        dtype = str(self.model.dtype).removeprefix("torch.")
        return {"name": self.name, "revision": revision, "dtype": dtype}

    def render(self, prompt: Prompt) -> str:
        if not self.tokenizer.chat_template:
            raise InputError(
                f"The tokenizer of {self.name} has no chat template. Set `tokenizer.chat_template` "
                "to the format that you deploy."
            )
        try:
            text = self.tokenizer.apply_chat_template(
                prompt.turns(), add_generation_prompt=True, tokenize=False, enable_thinking=False
            )
        except jinja2.TemplateError as error:
            raise InputError(
                f"The chat template of {self.name} refuses the conversation ({first_line(error)}). "
                "Set `tokenizer.chat_template` to the one that you deploy."
            ) from error
        return text + prompt.prefill

    def check_room(self, prompt: Prompt, tokens: int) -> None:
        if prompt.system and self.render(prompt) == self.render(Prompt("other", prompt.message)):
            raise InputError(
                f"The chat template of {self.name} drops the system prompt, so the rule would "
                "never be read. Set `tokenizer.chat_template` to the one that you deploy."
            )
        self._encode([prompt], tokens)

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
    ) -> tuple[list[str], Usage]:
        (row,) = self._encode([prompt], max_new_tokens)
        generator = torch.Generator(self.model.device).manual_seed(seed)
        drawn: list[list[int]] = []
        while left := count - len(drawn):
            drawn += self._generate(
                row, min(left, _SAMPLES_AT_ONCE), max_new_tokens, temperature, generator
            )
        texts = [self.tokenizer.decode(tokens, skip_special_tokens=True) for tokens in drawn]
        return texts, Usage(count, count * len(row), sum(map(len, drawn)))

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

    def _encode(self, prompts: Sequence[Prompt], room: int) -> list[list[int]]:
        """Tokenize each whole text, as a deployment would. `room` more tokens must fit."""
        rows = [self._tokens(self.render(prompt)) for prompt in prompts]
        positions, longest = lm.max_positions(self.model), max(map(len, rows))
        if positions and longest + room > positions:
            raise InputError(
                f"A prompt of {longest:,} tokens and {room:,} more do not fit the {positions:,} of "
                f"{self.name}. Shorten the prompt, the suffix or the replies."
            )
        return rows

    def _continuation(self, prompt: Prompt, opening: str) -> list[int]:
        """The tokens of `opening` after the prompt, or alone if it would merge with the prompt."""
        text = self.render(prompt)
        before, after = self._tokens(text), self._tokens(text + opening)
        is_unmerged = len(after) > len(before) and after[: len(before)] == before
        return after[len(before) :] if is_unmerged else self._tokens(opening)

    def _tokens(self, text: str) -> list[int]:
        return self.tokenizer.encode(text, add_special_tokens=False)
