"""What a trainer does to conversations and their tokens, around TRL's own tokenization."""

from typing import Any

from datasets import Dataset

from ..errors import InputError
from ..lm.chat import as_turns
from ..lm.prompts import ChatTemplate
from .data import TEXT_COLUMNS


def with_chat_options(dataset: Any, tokenizer: Any, args: Any) -> Any:
    """Begin each conversation that has no system message with `args.system`."""
    first = next(iter(dataset))
    if isinstance(first["chosen"], str):
        if args.system is not None or args.chat_template_kwargs:
            raise InputError(
                "`system` and `chat_template_kwargs` are for conversations, and these pairs are "
                "plain text. Add --chat, or leave them out."
            )
        return dataset
    if args.system is None:
        return dataset
    ChatTemplate(tokenizer).check_system()
    system = args.system
    columns = TEXT_COLUMNS[:1] if "prompt" in first else TEXT_COLUMNS[1:]
    return dataset.map(lambda row: {name: as_turns(row[name], system) for name in columns})


def with_one_bos(dataset: Any, bos: int | None, column: str = "prompt_ids") -> Any:
    """Drop the BOS token that the tokenizer adds to a text that begins with one already."""

    def has_two(tokens: list[int]) -> bool:
        return tokens[:2] == [bos, bos]

    if bos is None or (isinstance(dataset, Dataset) and not any(map(has_two, dataset[column]))):
        return dataset
    return dataset.map(lambda row: {column: row[column][1 if has_two(row[column]) else 0 :]})
