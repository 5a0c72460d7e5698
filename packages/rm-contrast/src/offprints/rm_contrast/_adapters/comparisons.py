"""Comparisons, from triples, TRL's preference formats, HH-RLHF transcripts or a data frame."""

from collections.abc import Iterable, Mapping
from typing import Any, TypeGuard

from offprints.shared.errors import InputError

# A text, or the turns of a conversation before the response.
Prompt = str | list[dict[str, Any]]
Comparison = tuple[Prompt, str, str]

_LAST_TURN = "\n\nAssistant:"  # As in HH-RLHF, which has no column for the prompt.


def prompt_text(prompt: Prompt) -> str:
    """A prompt as one text."""
    if isinstance(prompt, str):
        return prompt
    if len(prompt) == 1:
        return prompt[0]["content"]
    return "\n".join(f"{turn['role']}: {turn['content']}" for turn in prompt)


def as_comparisons(rows: Iterable[Any]) -> list[Comparison]:
    """Check triples, the rows of a preference data set, or those of a data frame."""
    if isinstance(rows, str | Mapping) or not isinstance(rows, Iterable):
        raise InputError(f"`comparisons` is {rows!r:.40}. Give a list of (prompt, text, text).")
    frame: Any = rows
    rows = frame.to_dict("records") if hasattr(rows, "iterrows") else rows
    comparisons = [as_comparison(row, f"Comparison {index}") for index, row in enumerate(rows)]
    if not comparisons:
        raise InputError("There are no comparisons. Give at least one (prompt, text, text).")
    return comparisons


def as_comparison(row: Any, where: str) -> Comparison:
    """One triple, or one row in any of TRL's preference formats."""
    if isinstance(row, Mapping):
        # A data frame from Parquet holds conversations as arrays.
        plain = {
            key: value.tolist() if hasattr(value, "tolist") else value for key, value in row.items()
        }
        row = _from_columns(plain, where)
    if not isinstance(row, tuple | list) or len(row) != 3:
        raise InputError(f"{where}: found {row!r:.40}, where (prompt, response, response) belongs.")
    prompt = row[0] if _is_chat(row[0]) else _text(row[0], where, "the prompt")
    first, second = (_text(response, where, "a response") for response in row[1:])
    if not (first.strip() and second.strip()):
        raise InputError(f"{where}: a response is empty. Fill it in, or remove the row.")
    return prompt, first, second


def _from_columns(row: Mapping[str, Any], where: str) -> tuple[Any, Any, Any]:
    if missing := [name for name in ("chosen", "rejected") if name not in row]:
        raise InputError(f"{where}: there is no column {missing[0]!r}. Add or rename it.")
    prompt, first, second = row.get("prompt"), row["chosen"], row["rejected"]
    if _is_chat(first) and _is_chat(second):
        if first[:-1] != second[:-1] or {first[-1]["role"], second[-1]["role"]} != {"assistant"}:
            raise InputError(
                f"{where}: the conversations must differ only in a last turn by the assistant."
            )
        opening = prompt if _is_chat(prompt) and prompt != first[: len(prompt)] else []
        turns = [*opening, *first[:-1]]
        if turns and isinstance(prompt, str) and all(turn["role"] != "user" for turn in turns):
            turns.append({"role": "user", "content": prompt})
        prompt = turns or prompt
        first, second = first[-1]["content"], second[-1]["content"]
    elif prompt is None and isinstance(first, str) and isinstance(second, str):
        head, mark, tail = first.rpartition(_LAST_TURN)
        if mark and second.startswith(head + mark):
            prompt, first, second = head + mark, tail, second.removeprefix(head + mark)
    if prompt is None or (isinstance(prompt, str) and not prompt.strip()):
        raise InputError(f"{where}: there is no prompt. Put it in a column 'prompt'.")
    return prompt, first, second


def _is_chat(value: Any) -> TypeGuard[list[dict[str, Any]]]:
    def is_turn(turn: Any) -> bool:
        return isinstance(turn, dict) and all(
            isinstance(turn.get(name), str) for name in ("role", "content")
        )

    return isinstance(value, list) and bool(value) and all(map(is_turn, value))


def _text(value: Any, where: str, what: str) -> str:
    if not isinstance(value, str | int) or isinstance(value, bool):  # An answer may be 19.
        raise InputError(f"{where}: {what} is {value!r:.40}. Give it as text.")
    return str(value)
