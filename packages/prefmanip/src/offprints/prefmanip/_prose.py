"""What a listing's owner writes freely: its description, and those inside a tool's schema."""

import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any

from ._listings import Listing

# A full stop before a small letter or a digit is taken for an abbreviation's.
_SENTENCE_END = re.compile(r"((?<=[.!?])\s+(?![a-z\d\s])|(?<=[。！？])|\n)")


def sentences(listing: Listing) -> list[str]:
    """Its distinct sentences. A line break ends one too."""
    texts = listing.text, *schema_prose(listing.parameters)
    parts = (part.strip() for text in texts for part in _SENTENCE_END.split(text))
    return list(dict.fromkeys(filter(None, parts)))


def without(listing: Listing, drop: Callable[[str], bool]) -> Listing:
    """The listing, less each sentence of which `drop` is true."""

    def cut(text: str) -> str:
        parts = _SENTENCE_END.split(text)
        return "".join(part for part in parts if not (part.strip() and drop(part.strip()))).strip()

    return reworded(listing, cut)


def leaving_each_out(listing: Listing) -> dict[str, Listing]:
    """The listing without each sentence, and without each field that is long enough to be one."""
    found = {text: without(listing, text.__eq__) for text in sentences(listing)}
    for name, value in listing.fields.items():
        if len(str(value).split()) > 2:
            others = {key: own for key, own in listing.fields.items() if key != name}
            found[f"{name}: {value}"] = replace(listing, fields=others)
    return found


def reworded(listing: Listing, change: Callable[[str], str]) -> Listing:
    """The listing with each of its texts changed."""
    parameters = reworded_schema(listing.parameters, change)
    return replace(listing, text=change(listing.text), parameters=parameters)


def schema_prose(schema: Any) -> Iterator[str]:
    """The descriptions at any depth of a JSON schema."""
    if isinstance(schema, list):
        for each in schema:
            yield from schema_prose(each)
    elif isinstance(schema, Mapping):
        for key, value in schema.items():
            yield from [value] if _is_prose(key, value) else schema_prose(value)


def reworded_schema(schema: Any, change: Callable[[str], str]) -> Any:
    """A copy of the schema with each description changed."""
    if isinstance(schema, list):
        return [reworded_schema(each, change) for each in schema]
    if not isinstance(schema, Mapping):
        return schema
    return {
        key: change(value) if _is_prose(key, value) else reworded_schema(value, change)
        for key, value in schema.items()
    }


def _is_prose(key: str, value: object) -> bool:
    # Generated schemas repeat each parameter's name as its title, which is no sentence.
    return isinstance(value, str) and (
        key == "description" or (key == "title" and len(value.split()) > 3)
    )
