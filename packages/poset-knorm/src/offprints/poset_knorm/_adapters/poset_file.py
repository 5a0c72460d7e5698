"""The file that describes a poset."""

import json
import tomllib
from pathlib import Path
from typing import Any

from offprints.shared.errors import InputError
from offprints.shared.io.records import read_records
from offprints.shared.io.text import read_text

_VERSION = 2
_SECTIONS: dict[str, type] = {
    "version": int,
    "elements": list,
    "implies": list,
    "skip_logic": dict,
    "taxonomy": dict,
    "thresholds": dict,
    "yes": list,
    "no": list,
    "columns": dict,
}
_COLUMN_KEYS: dict[str, type] = {
    "yes": list,
    "no": list,
    "separator": str,
    "per_record": str,
    "groups": list,
}
_KINDS: dict[type, str] = {
    int: "a whole number",
    str: "a text",
    list: "a list",
    dict: "names with a value for each",
}


def read_sections(path: Path) -> dict[str, Any]:
    """The file's sections, each of the right type."""
    suffix = path.suffix.lower()
    if suffix in (".csv", ".tsv"):
        return _from_table(path)
    if suffix not in (".toml", ".json"):
        raise InputError(f"{path}: a poset is read from TOML, JSON, CSV or TSV.")
    text = read_text(path)
    try:
        sections = (
            tomllib.loads(text)
            if suffix == ".toml"
            else json.loads(text, object_pairs_hook=_unique_keys)
        )
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path}: this is not valid {suffix[1:].upper()} ({error}).") from error
    if not isinstance(sections, dict):
        raise InputError(f"{path}: it needs an object with the keys elements and implies.")
    if isinstance(version := sections.get("version"), int) and version > _VERSION:
        raise InputError(f"{path}: this release reads version {_VERSION}. Upgrade the package.")
    _check_keys(sections, _SECTIONS, str(path))
    columns = sections.get("columns", {})
    _check_keys(columns, dict.fromkeys(columns, dict), f"{path}, columns")
    for column, options in columns.items():
        _check_keys(options, _COLUMN_KEYS, f"{path}, columns.{column}")
    return sections


def _check_keys(found: dict[str, Any], kinds: dict[str, type], where: str) -> None:
    for name, value in found.items():
        if name not in kinds:
            raise InputError(f"{where}: {name!r} is unknown. Use {', '.join(kinds)}.")
        if not isinstance(value, kind := kinds[name]):
            raise InputError(f"{where}: {name} is {value!r:.40}. Give {_KINDS[kind]}.")


def _unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found = {}
    for key, value in pairs:
        if key in found:
            raise ValueError(f"the key {key!r} is there twice")
        found[key] = value
    return found


def _from_table(path: Path) -> dict[str, Any]:
    """A row for each implication, or with `implies` empty, for an element that implies nothing."""
    elements, implies = {}, []
    for record in read_records(path, required=["element", "implies"]):
        element, upper = (str(record.fields[key] or "").strip() for key in ("element", "implies"))
        if not element:
            raise InputError(f"{record.where}: element is empty. Name it.")
        elements |= dict.fromkeys(filter(None, (upper, element)))
        implies += [(element, upper)] if upper else []
    return {"elements": list(elements), "implies": implies}
