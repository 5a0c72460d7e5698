"""From questions, answers and texts to tokens."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import takewhile
from typing import Any

from offprints.shared import lm
from offprints.shared.errors import InputError
from offprints.shared.lm.batching import batches_by_length
from offprints.shared.lm.prompts import control_tokens, encode_plain
from offprints.shared.validate import check_int

from .rows import Row

PLAIN = "Question: {question}\nAnswer:"
PASSAGE_TOKENS = 512
_ANSWER_PLACEHOLDER = "THEANSWERGOESHERE"


@dataclass(frozen=True)
class Example:
    """The tokens of a prompt, and of its answer with the end token."""

    prompt: tuple[int, ...]
    answer: tuple[int, ...]

    def __len__(self) -> int:
        return len(self.prompt) + len(self.answer)


class Encoder:
    """Tokenises rows with one prompt template, for training, analysis and evaluation alike.

    Args:
        template: `"chat"`, `"plain"`, or a text that holds `{question}`. `"auto"` is chat if the
            tokenizer has a chat template.
        system: A system message, for the chat template.
        chat_template_kwargs: Its variables.
    """

    def __init__(
        self,
        model: Any,
        tokenizer: Any,
        template: str = "auto",
        system: str | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> None:
        if template == "auto":
            template = "chat" if tokenizer.chat_template else "plain"
        if template == "chat" and not tokenizer.chat_template:
            raise InputError("The tokenizer has no chat template. Use the template plain.")
        if template not in ("chat", "plain") and "{question}" not in template:
            raise InputError(
                f"The template is {template!r:.60}. Use auto, chat, plain, or a text that holds "
                "{question}."
            )
        if "{answer}" in template:
            raise InputError("The template holds {answer}. End it where the answer begins.")
        self.tokenizer, self._chat = tokenizer, None
        marks = []
        if template == "chat":
            self._chat = lm.ChatTemplate(
                tokenizer, system=system, chat_template_kwargs=chat_template_kwargs, model=model
            )
            source = str(tokenizer.chat_template)  # Gemma has tokens for HTML tags too.
            marks = [token for token in control_tokens(tokenizer).values() if token in source]
        elif system is not None or chat_template_kwargs:
            raise InputError(
                "`system` and `chat_template_kwargs` are for the template chat. Use that, or write "
                "them into your template."
            )
        self._special_tokens = [t for t in (*tokenizer.all_special_tokens, *marks) if t.strip()]
        self.template = PLAIN if template == "plain" else template
        self._model, self._positions = model, lm.max_positions(model)
        self._vocabulary = model.config.get_text_config().vocab_size

        # A chat model ends its turn with a token that need not be the tokenizer's end token.
        after = self._ids(self._around("?")[1])
        specials = {*tokenizer.all_special_ids, *tokenizer.added_tokens_decoder}
        self.end = next((token for token in after if token in specials), tokenizer.eos_token_id)
        if self.end is None:
            raise InputError("The tokenizer has no end token. Set its `eos_token`.")

    def about(self) -> dict[str, Any]:
        """The arguments with which another `Encoder` puts questions in the same way."""
        chat = self._chat.about() if self._chat else {}
        return {
            "template": self.template,
            **{name: chat.get(name) for name in ("system", "chat_template_kwargs")},
        }

    def encode(self, question: str, answer: str, where: str) -> Example:
        """Tokenise prompt and answer as one text, as in training, and split the tokens after."""
        if controls := [
            token for token in self._special_tokens if token in question or token in answer
        ]:
            raise InputError(f"{where}: {controls[0]} is a control token of the model. Remove it.")
        before = self._around(question)[0]
        to_tokens = self._ids if self._chat else partial(encode_plain, self.tokenizer)
        alone, joined = to_tokens(before), to_tokens(before + answer)
        pairs = zip(alone, joined, strict=False)
        cut = len(list(takewhile(lambda pair: pair[0] == pair[1], pairs)))
        example = Example(tuple(joined[:cut]), (*joined[cut:], self.end))
        if not example.prompt:
            raise InputError(f"{where}: no token comes before the answer. Lengthen the template.")
        if self._positions and len(example) > self._positions:
            raise InputError(
                f"{where}: this has {len(example)} tokens, and the model takes {self._positions}. "
                "Shorten it, or drop the row."
            )
        if max(*joined, self.end) >= self._vocabulary:
            raise InputError(f"{where}: the model lacks a token of this. Use its own tokenizer.")
        return example

    def split(self, rows: Sequence[Row]) -> list[Row]:
        """The rows, with each text as its passages."""
        return split_texts(rows, self._model, self.tokenizer)

    def encode_rows(self, rows: Sequence[Row]) -> list[Example]:
        """An example for each row of `split(rows)`: a question and its answer, or a passage."""
        return [
            Example(*row.tokens) if row.tokens else self.encode(row.question, row.answer, row.where)
            for row in self.split(rows)
        ]

    def token_texts(self, example: Example) -> tuple[str, ...]:
        """The text that each answer token adds. A split character goes with its last token."""
        decode = partial(self.tokenizer.decode, clean_up_tokenization_spaces=False)
        tokens, token_texts = [*example.prompt[-1:]], []
        shown = decode(tokens)
        for token in example.answer:
            tokens.append(token)
            text = decode(tokens).rstrip("\ufffd")
            token_texts.append(text[len(shown) :])
            shown = text
        return tuple(token_texts)

    def _around(self, question: str) -> tuple[str, str]:
        """The text before an answer, and after it."""
        if self._chat is None:
            prompt = self.template.replace("{question}", question)
            return prompt if prompt[-1].isspace() else f"{prompt} ", ""
        turns = [
            {"role": "user", "content": question},
            {"role": "assistant", "content": _ANSWER_PLACEHOLDER},
        ]
        before, _, after = self._chat.conversation(turns).rpartition(_ANSWER_PLACEHOLDER)
        # A finished conversation may lack the closed thought that the model answers after.
        prompt = self._chat.prompt(question)
        return before if before.startswith(prompt) else prompt, after

    def _ids(self, text: str) -> list[int]:
        return self.tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]


def split_texts(rows: Sequence[Row], model: Any, tokenizer: Any) -> list[Row]:
    """The rows, with each text as passages that fit the model and together score all its tokens."""
    start = encode_plain(tokenizer, "")  # Any BOS token.
    size = min(PASSAGE_TOKENS, lm.max_positions(model) or PASSAGE_TOKENS) - len(start) - 1
    found = []
    for row in rows:
        if row.question or row.tokens:
            found.append(row)
            continue
        ids = tokenizer(
            row.answer, add_special_tokens=False, split_special_tokens=True, verbose=False
        )["input_ids"]
        if len(start) + len(ids) < 2:
            raise InputError(
                f"{row.where}: this text has one token, which nothing predicts. Drop it."
            )
        if max(ids) >= model.config.get_text_config().vocab_size:
            raise InputError(
                f"{row.where}: the model lacks a token of this. Use its own tokenizer."
            )
        unscored = 0 if start else 1  # Without a BOS token, nothing predicts the first.
        for first in range(unscored, len(ids), size):
            read, scored = (
                (*start, *ids[max(first - 1, 0) : first]),
                tuple(ids[first : first + size]),
            )
            text = tokenizer.decode(ids[0 if first == unscored else first : first + size])
            found.append(replace(row, answer=text, tokens=(read, scored)))
    return found


def batches(examples: Sequence[Example], size: int) -> Iterator[tuple[list[int], list[Example]]]:
    """Batches of similar length, the longest first, each after its indices into `examples`."""
    check_int("batch_size", size)
    for indices in batches_by_length([len(example) for example in examples], max_size=size):
        yield indices, [examples[index] for index in indices]
