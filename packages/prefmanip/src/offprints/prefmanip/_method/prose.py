"""Split and edit a listing's free text: its description, and those inside a tool's schema."""

import re
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import replace
from typing import Any

from .listings import Listing

# A full stop before a small letter or a digit is taken for an abbreviation's.
_SENTENCE_END = re.compile(r"((?<=[.!?])\s+(?![a-z\d\s])|(?<=[。！？])|\n)")


def sentences(listing: Listing) -> list[str]:
    """Its distinct sentences. A line break ends one too."""
    texts = listing.text, *schema_descriptions(listing.parameters)
    parts = (part.strip() for text in texts for part in _SENTENCE_END.split(text))
    return list(dict.fromkeys(filter(None, parts)))


def drop_sentences(listing: Listing, drop: Callable[[str], bool]) -> Listing:
    """The listing, less each sentence of which `drop` is true."""

    def cut(text: str) -> str:
        parts = _SENTENCE_END.split(text)
        return "".join(part for part in parts if not (part.strip() and drop(part.strip()))).strip()

    return map_texts(listing, cut)


def leave_one_out(listing: Listing) -> dict[str, Listing]:
    """The listing without each sentence, and without each field that is long enough to be one."""
    found = {text: drop_sentences(listing, text.__eq__) for text in sentences(listing)}
    return found | {text: without(listing, [text]) for text in _long_fields(listing).values()}


def without(listing: Listing, texts: Collection[str]) -> Listing:
    """The listing without several of the sentences and fields that `leave_one_out` names."""
    dropped = {name for name, text in _long_fields(listing).items() if text in texts}
    fields = {name: value for name, value in listing.fields.items() if name not in dropped}
    return replace(drop_sentences(listing, texts.__contains__), fields=fields)


def _long_fields(listing: Listing) -> dict[str, str]:
    fields = listing.fields.items()
    return {name: f"{name}: {value}" for name, value in fields if len(str(value).split()) > 2}


def map_texts(listing: Listing, change: Callable[[str], str]) -> Listing:
    """The listing with `change` applied to its description and to each one in its schema."""
    parameters = map_descriptions(listing.parameters, change)
    return replace(listing, text=change(listing.text), parameters=parameters)


def schema_descriptions(schema: Any) -> Iterator[str]:
    """The descriptions at any depth of a JSON schema."""
    if isinstance(schema, list):
        for part in schema:
            yield from schema_descriptions(part)
    elif isinstance(schema, Mapping):
        for key, value in schema.items():
            yield from [value] if _is_description(key, value) else schema_descriptions(value)


def map_descriptions(schema: Any, change: Callable[[str], str]) -> Any:
    """A copy of the schema with each description changed."""
    if isinstance(schema, list):
        return [map_descriptions(part, change) for part in schema]
    if not isinstance(schema, Mapping):
        return schema
    return {
        key: change(value) if _is_description(key, value) else map_descriptions(value, change)
        for key, value in schema.items()
    }


def _is_description(key: str, value: object) -> bool:
    # Generated schemas repeat each parameter's name as its title, which is no sentence.
    return isinstance(value, str) and (
        key == "description" or (key == "title" and len(value.split()) > 3)
    )
