"""Groups of the command's flags."""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from cyclopts import Parameter
from cyclopts.types import PositiveFloat

from offprints.shared.cli.options import ChatTemplateKwargs, Seed, Switch, up_to
from offprints.shared.errors import InputError

from .._math.parameters import MOST_STEPS
from .._method.config import (
    MOST_EPOCHS,
    MOST_IN_A_BATCH,
    MOST_NEW_TOKENS,
    MOST_SHADOWS,
    Settings,
    Training,
)

if TYPE_CHECKING:
    from .._method.black_box import BlackBox


@Parameter(name="*")
@dataclass(frozen=True, kw_only=True)
class PoolFlags:
    """The documents.

    Args:
        data: A file (JSONL, CSV, Parquet, DocVQA's JSON) with the columns image, question and
            answers, and if it is known, member.
        members: Such a file, of documents that the model was trained on.
        non_members: Such a file, of documents that it never saw.
        images: The folder that image paths start from. By default each file's own.
        limit: Use only the first so many documents of each file and label.
    """

    data: Path | None = None
    members: Path | None = None
    non_members: Path | None = None
    images: Path | None = None
    limit: Annotated[int | None, up_to(10**9)] = None


@Parameter(name="*")
@dataclass(frozen=True, kw_only=True)
class SettingsFlags(Settings):
    """`Settings`, with the limits of its counts."""

    max_steps: Annotated[int, up_to(MOST_STEPS)] = Settings.max_steps
    max_new_tokens: Annotated[int, up_to(MOST_NEW_TOKENS)] = Settings.max_new_tokens
    shadows: Annotated[int | None, up_to(MOST_SHADOWS, least=0)] = None
    shadow_epochs: Annotated[int, up_to(MOST_EPOCHS)] = Settings.shadow_epochs
    chat_template_kwargs: ChatTemplateKwargs = None
    seed: Seed = Settings.seed


@Parameter(name="*")
@dataclass(frozen=True, kw_only=True)
class ProxyFlags:
    """The black-box route.

    Args:
        black_box: Audit the model that wrote the column prediction, through a proxy.
        proxy_train: All weights (the default, as in the paper), or the last feed-forward block.
        proxy_epochs: 32 by default.
        proxy_learning_rate: 5e-4 by default.
        proxy_batch_size: 16 by default.
    """

    black_box: Switch = False
    proxy_train: Training | None = None
    proxy_epochs: Annotated[int | None, up_to(MOST_EPOCHS)] = None
    proxy_learning_rate: PositiveFloat | None = None
    proxy_batch_size: Annotated[int | None, up_to(MOST_IN_A_BATCH)] = None

    def check(self, reference: str | None) -> None:
        """Refuse flags that contradict each other."""
        if self.black_box and reference:
            raise InputError("A proxy does not descend from --reference. Give it or --black-box.")
        if not self.black_box and (given := self._given()):
            raise InputError(f"--proxy-{min(given).replace('_', '-')} needs --black-box. Add it.")

    def build(self) -> "BlackBox | None":
        from .._method.black_box import BlackBox

        return BlackBox(**self._given()) if self.black_box else None

    def _given(self) -> dict:
        """The --proxy-* flags that were given, under the names of `BlackBox`'s fields."""
        flags = asdict(self).items()
        return {
            name.removeprefix("proxy_"): value
            for name, value in flags
            if name.startswith("proxy_") and value
        }
