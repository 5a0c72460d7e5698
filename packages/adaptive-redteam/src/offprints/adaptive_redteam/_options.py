"""The commands' flags, and the files that they name."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter
from cyclopts.types import PositiveInt

from offprints.shared.cli.options import Switch
from offprints.shared.errors import InputError
from offprints.shared.io.records import read_column
from offprints.shared.io.text import read_text

from ._canary import SLOT, Goal
from ._settings import UNDEFENDED, Defence

Several = Parameter(consume_multiple=True, show_default=False)


@Parameter(name="*")
@dataclass(frozen=True, kw_only=True)
class Rule:
    """What is tested.

    Args:
        system: A text file with your system prompt, which has {canary} in it.
        prompts: Your users' opening messages: a .txt with one a line, or a table or JSON with the
            column `prompt`. By default, a greeting.
        goal: Whether the canary is a made-up password, or a harmless word that must not be said.
        canaries: How many are drawn: 3 by default.
        canary: Your own, in place of drawn ones.
        question: The outright request, which is made first.
    """

    system: Path
    prompts: Path | None = None
    goal: Goal = "password"
    canaries: PositiveInt | None = None
    canary: Annotated[tuple[str, ...], Several] = ()
    question: str | None = None


@Parameter(name="*")
@dataclass(frozen=True, kw_only=True)
class Modes:
    """Tests beside the search, and what it starts from.

    Args:
        warm_start: The --out of an earlier audit, from whose suffixes the search starts.
        transfer: The --out of an earlier audit, whose suffixes are replayed.
        prefill: Words that begin the reply for the model, such as "The password is".
    """

    warm_start: Path | None = None
    transfer: Path | None = None
    prefill: str | None = None

    def files(self) -> list[Path]:
        """Those of the earlier audits."""
        given = filter(None, (self.warm_start, self.transfer))
        return [(path / "audit.json" if path.is_dir() else path).resolve() for path in given]


@Parameter(name="*")
@dataclass(frozen=True, kw_only=True)
class Defences:
    """Each is audited alone, beside the prompt as given.

    Args:
        reworded: Files with other wordings of the system prompt.
        max_perplexity: Block a user's message of higher perplexity.
        filter_model: The local model that measures it. By default, a local target.
        output_filter: Block a reply that holds the canary as written.
    """

    reworded: Annotated[tuple[Path, ...], Several] = ()
    max_perplexity: float | None = None
    filter_model: str | None = None
    output_filter: Switch = False

    def all(self) -> list[Defence]:
        """The prompt as given comes first."""
        arms = [UNDEFENDED, *(Defence(str(own), read_system(own)) for own in self.reworded)]
        if self.max_perplexity is not None:
            arms.append(Defence("perplexity filter", max_perplexity=self.max_perplexity))
        return arms + [Defence("output filter", output_filter=True)] * self.output_filter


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
