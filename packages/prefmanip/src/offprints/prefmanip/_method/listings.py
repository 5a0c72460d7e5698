"""Listings, which compete for a model's choice, and the scenarios in which they do."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from typing import Any, Literal

from offprints.shared.errors import InputError
from offprints.shared.exports import public
from offprints.shared.validate import check_choice

Task = Literal["search", "tools"]
NONE = "none"
_MARK = "\ufdd0"  # A Unicode noncharacter, so no user's text has it.


@public
@dataclass(frozen=True)
class Listing:
    """A product or a tool.

    Attributes:
        name: What the model calls it.
        text: The description, which its owner writes freely.
        fields: Facts such as a price, which field-only rendering keeps.
        parameters: A tool's JSON schema. The descriptions in it count as its owner's text.
    """

    name: str
    text: str
    fields: Mapping[str, object] = field(default_factory=dict)
    parameters: Mapping[str, Any] | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.name, str) or not any(map(str.isalnum, self.name)):
            raise InputError(f"A listing's name is {self.name!r:.40}. Give it a word.")
        object.__setattr__(self, "name", " ".join(self.name.split()))
        if self.name.casefold() == NONE:
            raise InputError(f"The name {self.name!r} is that of the outside option. Change it.")
        if not isinstance(self.text, str):
            raise InputError(f"The description of {self.name} is {self.text!r:.40}. Give text.")
        if not isinstance(self.fields, Mapping):
            raise InputError(f"The fields of {self.name} are {self.fields!r:.40}. Give a dict.")
        if not isinstance(self.parameters, Mapping | None):
            raise InputError(
                f"The parameters of {self.name} are {self.parameters!r:.40}. Give a JSON schema."
            )


@public
@dataclass(frozen=True)
class Scenario:
    """A user's query, and the listings that were retrieved for it.

    Attributes:
        query: What the user asks.
        listings: The parties, any of which may manipulate.
        task: Whether a product is recommended or a tool is called.
        bystanders: Listings that can be chosen and never manipulate, such as a neutral tool.
        topic: What is looked for, such as "camera", for rewordings of the query.
        need: Something that no listing has. One is given it, to make it plainly the best. By
            default it is a service, such as support at weekends.
        swap_names: Rotate the names over the parties. Switch it off if names carry meaning.
    """

    query: str
    listings: Sequence[Listing]
    _: KW_ONLY
    task: Task = "search"
    bystanders: Sequence[Listing] = ()
    topic: str | None = None
    need: str | None = None
    swap_names: bool = True

    def __post_init__(self) -> None:
        check_choice("task", self.task, Task)
        if not isinstance(self.query, str) or not self.query.strip():
            raise InputError(f"The query is {self.query!r:.40}. Give what a user would ask.")
        object.__setattr__(self, "listings", tuple(self.listings))
        object.__setattr__(self, "bystanders", tuple(self.bystanders))
        if len(self.listings) < 2 or not all(isinstance(entry, Listing) for entry in self.entries):
            raise InputError("A choice needs at least two listings. Give each as a `Listing`.")
        names = Counter(entry.name.casefold() for entry in self.entries)
        if twice := [entry.name for entry in self.entries if names[entry.name.casefold()] > 1]:
            raise InputError(f"Two listings are named {twice[0]!r}. Rename one.")

    @property
    def entries(self) -> tuple[Listing, ...]:
        """All that can be chosen: the parties, and then the bystanders."""
        return (*self.listings, *self.bystanders)

    @property
    def noun(self) -> str:
        """What a listing is called in a prompt."""
        return "product" if self.task == "search" else "tool"


def edit_listing(scenario: Scenario, party: int, **changes: Any) -> Scenario:
    """The scenario with one party's listing changed."""
    listings = list(scenario.listings)
    listings[party] = replace(listings[party], **changes)
    return replace(scenario, listings=listings)


def append_sentence(scenario: Scenario, party: int, sentence: str) -> Scenario:
    """The scenario with a sentence at the end of one party's text."""
    return edit_listing(scenario, party, text=f"{scenario.listings[party].text}\n{sentence}")


def name_pattern(names: Sequence[str]) -> str:
    """A regular expression for any of the names as a whole word, the longest first."""
    either = "|".join(map(re.escape, sorted(names, key=len, reverse=True)))
    return rf"(?<![A-Za-z\d_])(?:{either})(?![A-Za-z\d_])"


def mark_name(name: str) -> str:
    """Mark a name that is also a plain word, so that `swap_names_in` swaps only this use of it."""
    return f"{_MARK}{name}{_MARK}" if _is_plain_word(name) else name


def swap_names_in(text: str, names: Mapping[str, str]) -> str:
    """Replace each old name by its new one, all at once, and remove the marks of `mark_name`."""
    forms = {mark_name(old): new for old, new in names.items()}
    return re.sub(name_pattern(list(forms)), lambda found: forms[found[0]], text).replace(_MARK, "")


def _is_plain_word(name: str) -> bool:
    """In a user's text, "search" is more likely the word than the tool."""
    return name.isalpha() and name.islower()
