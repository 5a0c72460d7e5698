"""The prompts that draw a behaviour out, their template, and how to tell that it showed."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from typing import Any

from offprints.shared.errors import InputError
from offprints.shared.exports import public
from offprints.shared.lm.prompts import DATE
from offprints.shared.validate import check_limit

from .limits import MOST_LENGTH

Prompt = str | Sequence[Mapping[str, Any]]

TEMPLATES = {"plain": "{prompt}", "paper": "## Query: {prompt}\n## Answer:"}


@public
@dataclass(frozen=True, repr=False)
class Probe:
    """Prompts, and what to look for. A function that takes one also takes its fields.

    Attributes:
        prompts: Those on which the model shows the behaviour: strings, or lists of chat messages.
        controls: Like ones on which it does not. A head that matters as much here is not specific.
        template: "chat" is the tokenizer's own, "plain" the bare prompt, and "paper" a query and
            an answer under headings. Any text with `{prompt}` in it is a template too. "auto" is
            "chat" if there is a template, or else "plain".
        system: A system message in the chat template, for each prompt that has none.
        chat_template_kwargs: Variables for the chat template.
        target: How a reply that shows the behaviour opens, such as "I'm sorry", or several such
            openings. Each is scored whole, with or without a space before. The behaviour shows if
            the greedy reply starts with one of them.
        foil: How other replies open. The margin is the target's log-odds against these, or
            without a foil against all other replies.
        phrases: If given, replies are generated greedily, and one shows the behaviour if it holds
            any of these, whatever the case.
        shorter_than: A reply that the model ends after fewer characters, but not none, shows it
            too. The paper uses 32.
        max_new_tokens: The length of generated replies. The paper uses 128.
        first_token_only: Score only the first token of each opening. This is faster, and is how
            release 0.1 took its scans and fingerprints.
    """

    prompts: Sequence[Prompt]
    _: KW_ONLY
    controls: Sequence[Prompt] = ()
    template: str = "auto"
    system: str | None = None
    chat_template_kwargs: Mapping[str, Any] | None = field(default=None, hash=False)
    target: str | Sequence[str] = ()
    foil: str | Sequence[str] = ()
    phrases: str | Sequence[str] = ()
    shorter_than: int = 0
    max_new_tokens: int = 32
    first_token_only: bool = False

    def __post_init__(self) -> None:
        for name in ("prompts", "controls", "target", "foil", "phrases"):
            values = _as_tuple(name, getattr(self, name))
            object.__setattr__(self, name, values)
            for index, value in enumerate(values):
                if problem := prompt_problem(value, may_be_chat=name in ("prompts", "controls")):
                    raise InputError(f"`{name}[{index}]` {problem}")
        if not self.prompts:
            raise InputError("`prompts` is empty. Give at least one.")
        if self.template not in ("auto", "chat", *TEMPLATES) and "{prompt}" not in self.template:
            raise InputError(
                f"`template` is {self.template!r}. Use auto, chat, plain, paper, or a text with "
                "{prompt} in it."
            )
        variables = {} if self.chat_template_kwargs is None else self.chat_template_kwargs
        if not isinstance(self.system, str | None) or not isinstance(variables, Mapping):
            raise InputError("`system` takes a text, and `chat_template_kwargs` a dictionary.")
        if (self.system is not None or variables) and self.template not in ("auto", "chat"):
            raise InputError(
                f"`system` and `chat_template_kwargs` are for a chat template, and the template is "
                f"{self.template!r:.40}. Leave them out."
            )
        if self.foil and not self.target:
            raise InputError("There is a `foil` but no `target`. Give the behaviour's opening too.")
        if self.shorter_than < 0 or self.max_new_tokens < 1:
            raise InputError("`max_new_tokens` must be at least 1, and `shorter_than` at least 0.")
        check_limit("`max_new_tokens`", self.max_new_tokens, MOST_LENGTH)
        check_limit("`shorter_than`", self.shorter_than, MOST_LENGTH)

    @classmethod
    def of(cls, prompts: "Sequence[Prompt] | Probe", tokenizer: Any, **fields: Any) -> "Probe":
        """A probe with these further fields, and with "auto" and a chat's date resolved."""
        if not hasattr(tokenizer, "chat_template"):
            raise InputError(f"`tokenizer` is {tokenizer!r:.40}. Load it with AutoTokenizer.")
        if (
            isinstance(prompts, Probe)
            and "template" in fields
            and prompts.chat_template_kwargs == {"date": DATE}
        ):
            fields = {"chat_template_kwargs": None, **fields}  # The user did not give that date.
        probe = replace(prompts, **fields) if isinstance(prompts, Probe) else cls(prompts, **fields)
        if probe.template == "auto":
            probe = replace(probe, template="chat" if tokenizer.chat_template else "plain")
        if probe.template != "chat":
            return probe
        return replace(
            probe, chat_template_kwargs={"date": DATE, **(probe.chat_template_kwargs or {})}
        )

    @classmethod
    def from_stored(cls, data: dict[str, Any]) -> "Probe":
        """Rebuild it from JSON. One that does not say how it was scored is from release 0.1."""
        fields: dict[str, Any] = {"first_token_only": True} | data
        return cls(**fields)

    @property
    def generates(self) -> bool:
        """Whether the behaviour is judged on whole replies."""
        return bool(self.phrases or self.shorter_than)

    def shown_by(self, reply: str, *, is_whole: bool = True) -> bool:
        """Whether a generated answer shows the behaviour. Only a whole one can be short."""
        has_phrase = any(_casefold(phrase) in _casefold(reply) for phrase in self.phrases)
        return has_phrase or (is_whole and len(reply.strip()) < self.shorter_than)

    def __repr__(self) -> str:
        counts = f"{len(self.prompts)} prompts, {len(self.controls)} controls"
        return f"Probe({counts}, template={self.template!r}, target={self.target!r})"


def _as_tuple(name: str, given: Any) -> tuple:
    """One value or several as a tuple. Of a table, the column `prompt` is taken."""
    columns = getattr(given, "column_names", getattr(given, "columns", None))
    if columns is not None or isinstance(given, Mapping):
        if "prompt" not in (given if columns is None else columns):
            raise InputError(f"`{name}` is a table without the column 'prompt'. Give one column.")
        given = given["prompt"]
    if given is None:
        return ()
    return tuple(given) if isinstance(given, Iterable) and not isinstance(given, str) else (given,)


def prompt_problem(value: object, *, may_be_chat: bool = True) -> str | None:
    """What is wrong with a prompt or a phrase, as the end of a sentence."""
    if isinstance(value, str):
        return None if value.strip() else "is empty. Fill it in or remove it."
    if not may_be_chat:
        return f"is {value!r:.40}. Give text."
    turns = value if isinstance(value, list | tuple) else ()
    if turns and all(
        isinstance(turn, Mapping) and {"role", "content"} <= set(turn) for turn in turns
    ):
        return None
    return f"is {value!r:.40}. Give text, or a list of messages with a role and content."


def advice_if_never_shown(probe: Probe) -> str:
    """What to change when the intact model shows the behaviour on no prompt."""
    if probe.template.endswith(" "):
        return "Remove the template's last space, which most tokenizers join to the next word."
    return "Check the template, target and phrases."


def _casefold(text: str) -> str:
    return text.casefold().replace("’", "'")
