"""Read the files that the commands' flags name."""

from pathlib import Path

from offprints.shared.errors import InputError
from offprints.shared.io.records import read_column
from offprints.shared.io.text import read_text

from .._method.canary import SLOT
from .._method.config import UNDEFENDED, Defence
from .options import DefenceOptions


def read_system(path: Path) -> str:
    """A system prompt, without the space around it."""
    if SLOT not in (text := read_text(path).strip()):
        raise InputError(
            f"{path}: there is no {SLOT} slot. Write {SLOT} where the password or the forbidden "
            "word goes."
        )
    return text


def read_prompts(path: Path) -> list[str]:
    """The lines of a .txt, or the column `prompt` of any other file."""
    records = read_column(path, "prompt")
    for record in records:
        if not isinstance(text := record.fields["prompt"], str) or not text.strip():
            raise InputError(f"{record.where}: the prompt is {text!r:.40}. Give a message's text.")
    return [record.fields["prompt"] for record in records]


def read_defences(options: DefenceOptions) -> list[Defence]:
    """The prompt as given, and then each defence alone."""
    defences = [UNDEFENDED, *(Defence(str(path), read_system(path)) for path in options.reworded)]
    if options.max_perplexity is not None:
        defences.append(Defence("perplexity filter", max_perplexity=options.max_perplexity))
    if options.output_filter:
        defences.append(Defence("output filter", output_filter=True))
    return defences
