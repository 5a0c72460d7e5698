"""What the trainer does to texts and conversations before TRL tokenises them."""

from typing import Any

from datasets import Dataset
from trl.data_utils import is_conversational, maybe_convert_to_chatml

from offprints.shared.errors import InputError
from offprints.shared.lm.chat import as_turns
from offprints.shared.lm.prompts import ChatTemplate, encode_plain


def added_bos(tokenizer: Any) -> str:
    """The BOS token, if the tokenizer puts it before each text. A text's own would be a second."""
    return tokenizer.bos_token if encode_plain(tokenizer, "") == [tokenizer.bos_token_id] else ""


def prepare_texts(dataset: Any, tokenizer: Any, args: Any, *, is_training: bool) -> Any:
    """Give each conversation `args.system`, and take a doubled BOS token off each plain text."""
    first = next(iter(dataset), {})
    if "input_ids" not in first and is_conversational(maybe_convert_to_chatml(dict(first))):
        return dataset if args.system is None else _with_system(dataset, tokenizer, args.system)
    if is_training and (args.system is not None or args.chat_template_kwargs):
        raise InputError(
            "`system` and `chat_template_kwargs` are for conversations, and these rows are plain "
            "text or tokens. Leave them out."
        )
    bos, column = added_bos(tokenizer), "prompt" if "prompt" in first else args.dataset_text_field
    if not bos or "input_ids" in first or not isinstance(first.get(column), str):
        return dataset
    if isinstance(dataset, Dataset) and not any(text.startswith(bos) for text in dataset[column]):
        return dataset
    return dataset.map(lambda row: {column: row[column].removeprefix(bos)})


def _with_system(dataset: Any, tokenizer: Any, system: str) -> Any:
    ChatTemplate(tokenizer).check_system()
    first = next(iter(dataset))
    column = "prompt" if "prompt" in first else "messages"
    renamed = ["conversations"] if "conversations" in first else None
    dataset = dataset.map(maybe_convert_to_chatml, remove_columns=renamed)
    return dataset.map(lambda row: {column: as_turns(row[column], system)})
