"""Apply the user's `overrides` to the blocks that were found automatically."""

from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Literal

from offprints.shared.errors import InputError

from .._math.partition import Partition, Segment
from .roles import Entry

Rule = Literal["entry", "row", "column", "tensor"] | int | Sequence[tuple[int, int]]


def apply_overrides(
    entries: Mapping[str, Entry], overrides: Mapping[str, Rule]
) -> dict[str, Entry]:
    """Partition anew each parameter that a key names by role or by pattern. A later key wins."""
    rules = {}
    for key, rule in overrides.items():
        names = [name for name in entries if entries[name].role == key or fnmatchcase(name, key)]
        if not names:
            roles = ", ".join(sorted({entry.role for entry in entries.values()}))
            raise InputError(
                f"The override {key!r} matches no parameter. Give a role ({roles}), or a pattern "
                f"for whole names, such as '*{next(reversed(list(entries)), '')[-20:]}'."
            )
        rules |= dict.fromkeys(names, rule)
    return {
        name: _override_entry(name, entry, rules[name]) if name in rules else entry
        for name, entry in entries.items()
    }


def _override_entry(name: str, entry: Entry, rule: Rule) -> Entry:
    try:
        description, partition = _partition(entry, rule)
    except (ValueError, TypeError) as error:
        raise InputError(
            f"The override {rule!r} does not fit {name}, of shape {entry.shape}: {error}."
        ) from error
    return Entry(entry.role, f"{description}, as overridden", partition)


def _partition(entry: Entry, rule: Rule) -> tuple[str, Partition]:
    shape = entry.shape
    if rule == "entry":
        return "one for each entry", Partition.by_entry(shape)
    if rule == "tensor":
        return "one for the tensor", Partition.whole(shape)
    if rule in ("row", "column"):
        if len(shape) < (1 if rule == "row" else 2):
            raise ValueError(f"it has no {rule}s")
        return f"one for each {rule}", Partition(shape, (0 if rule == "row" else len(shape) - 1,))

    pairs = [(rule, rule)] if isinstance(rule, int) else rule
    if isinstance(pairs, str) or not all(
        isinstance(pair, Sequence)
        and len(pair) == 2
        and all(type(n) is int and n > 0 for n in pair)
        for pair in pairs
    ):
        raise ValueError(
            "use entry, row, column, tensor, the number of outputs in a block, or a list of "
            "(outputs, outputs in a block)"
        )
    axes = entry._partition.axes or (0,)[: len(shape)]
    partition = Partition(shape, axes, tuple(Segment(*pair) for pair in pairs))
    return (f"one for each {rule} outputs" if isinstance(rule, int) else "in segments"), partition
