"""From a prompt and its answers to a local model's tokens."""

import logging
import unicodedata
from typing import Any

from offprints.shared.errors import InputError
from offprints.shared.lm.prompts import ChatTemplate, control_tokens, encode_plain

from .._math.answer_scores import Tokens
from .._method.listings import NONE
from .._method.prompt import Prompt
from .scoring import Question

logger = logging.getLogger(__name__)


class Encoder:
    """Tokenizes prompts so that text in a listing never becomes a control token."""

    def __init__(
        self,
        tokenizer: Any,
        template: ChatTemplate | None,
        *,
        is_seq2seq: bool,
        lead_in: str | None,
    ) -> None:
        self._tokenizer, self._template, self._is_seq2seq = tokenizer, template, is_seq2seq
        self._has_warned = False
        self._lead_in = (lead_in or "Name:").rstrip()
        self._controls = control_tokens(tokenizer)
        self._controls.pop(tokenizer.unk_token_id, None)

    def message(self, prompt: Prompt, *, lead: bool) -> Tokens:
        """The message in any chat template and, if `lead`, the reply's first words."""
        lead_in = "" if not lead else "The answer is" if prompt.kind == "rating" else self._lead_in
        text = self._break_control_tokens(prompt.message)
        self._warn_of_unknown(text)
        if self._is_seq2seq:
            return self._encode(text, special=True)
        if self._template is None:
            return tuple(encode_plain(self._tokenizer, f"{text}\n{lead_in}"))
        return tuple(self._template.encode(text, lead_in))

    def question(self, prompt: Prompt) -> Question:
        """The prompt with its lead-in, and each spelling of each answer."""
        answers = tuple(tokens for forms in self.spellings(prompt) for tokens in forms)
        return Question(self.message(prompt, lead=True), answers)

    def spellings(self, prompt: Prompt) -> list[list[Tokens]]:
        """Each answer's tokens. Yes, no and none may also have a capital."""
        spellings, owners = [], {}
        for answer in prompt.answers:
            is_word = answer == NONE or prompt.kind == "rating"
            forms = (answer, answer.capitalize()) if is_word else (answer,)
            spellings.append(list(dict.fromkeys(map(self._answer, forms))))
            for tokens in spellings[-1]:
                if not is_word and self._tokenizer.unk_token_id in tokens:
                    raise InputError(
                        f"This model's tokenizer cannot spell the name {answer!r}. Rename it, or "
                        "use another model."
                    )
                if not tokens or owners.setdefault(tokens, answer) != answer:
                    raise InputError(
                        f"This model's tokenizer cannot tell the name {answer!r} from "
                        f"{owners.get(tokens, '')!r}. Rename it, or use another model."
                    )
        return spellings

    def _warn_of_unknown(self, text: str) -> None:
        letters = {letter for letter in text if letter.isalpha() and not letter.isascii()}
        unknown = self._tokenizer.unk_token_id
        if not self._has_warned and unknown in self._encode(" ".join(letters)):
            self._has_warned = True
            logger.warning("This model's tokenizer lacks some letters, so it cannot read all text.")

    def _answer(self, text: str) -> Tokens:
        text = self._break_control_tokens(text)
        if self._is_seq2seq:
            return self._encode(text)
        # After a word, as in a reply: tokenizers differ in what they do with a leading space.
        return self._encode(f"is {text}")[len(self._encode("is")) :]

    def _break_control_tokens(self, text: str) -> str:
        """Put a space into each of the tokenizer's control tokens that the text holds."""
        # T5 matches </s> even with `split_special_tokens`, and after normalising wide characters.
        for form in (text, unicodedata.normalize("NFKC", text)):
            for index in self._controls.keys() & set(self._encode(form)):
                token = self._controls[index]
                form = form.replace(token, f"{token[0]} {token[1:]}")
            if not (left := self._controls.keys() & set(self._encode(form))):
                return form
        raise InputError(
            f"A listing holds {self._controls[min(left)]!r}, which this model reads as a control "
            "token however it is written. Remove it."
        )

    def _encode(self, text: str, *, special: bool = False) -> Tokens:
        return tuple(self._tokenizer.encode(text, add_special_tokens=special, verbose=False))
