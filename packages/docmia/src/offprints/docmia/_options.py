"""Groups of the command's flags."""

from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from cyclopts import Parameter
from cyclopts.types import PositiveFloat, PositiveInt

from offprints.shared.cli.options import Switch
from offprints.shared.errors import InputError

from ._settings import Training

if TYPE_CHECKING:
    from ._black_box import BlackBox
    from ._documents import Document


@Parameter(name="*")
@dataclass(frozen=True, kw_only=True)
class Pool:
    """The documents.

    Args:
        data: A file (JSONL, CSV, DocVQA's JSON) with the columns image, question and answers, and
            if it is known, member.
        members: Such a file, of documents that the model was trained on.
        non_members: Such a file, of documents that it never saw.
        images: The folder that image paths start from. By default each file's own.
        limit: Use only the first so many documents of each file and label.
    """

    data: Path | None = None
    members: Path | None = None
    non_members: Path | None = None
    images: Path | None = None
    limit: PositiveInt | None = None

    def read(self, *, needs_labels: bool, needs_predictions: bool) -> "list[Document]":
        """Read and check all of them, which needs no model."""
        from ._documents import as_pool
        from ._files import read_documents

        files = [(self.data, None), (self.members, True), (self.non_members, False)]
        files = [(path, label) for path, label in files if path]
        if not files:
            raise InputError("There are no documents. Give --data, or --members and --non-members.")
        named = [
            (path, each)
            for path, label in files
            for each in self._first(read_documents(path, images=self.images, member=label))
        ]
        documents = [each for _, each in named]
        if len({each.name for each in documents}) < len(documents):  # Each folder has its 1.png.
            documents = [replace(each, name=f"{path}: {each.name}") for path, each in named]
        if needs_labels and not {True, False} <= {each.member for each in documents}:
            raise InputError(
                "--max-auroc needs both members and non-members. Add the column member, or give "
                "--members and --non-members."
            )
        for path, document in named if needs_predictions else ():
            if silent := [each.text for each in document.questions if each.prediction is None]:
                raise InputError(
                    f"{path}: {silent[0]!r:.60} about {document.name} has no prediction. Put the "
                    "black box's answers into that column."
                )
        return as_pool(documents)

    def _first(self, documents: "list[Document]") -> "list[Document]":
        groups = ([own for own in documents if own.member is x] for x in (True, False, None))
        kept = {own.name for group in groups for own in group[: self.limit]}
        return [own for own in documents if own.name in kept]


@Parameter(name="*")
@dataclass(frozen=True, kw_only=True)
class Proxy:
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
    proxy_epochs: PositiveInt | None = None
    proxy_learning_rate: PositiveFloat | None = None
    proxy_batch_size: PositiveInt | None = None

    def check(self, reference: str | None) -> None:
        if self.black_box and reference:
            raise InputError("A proxy does not descend from --reference. Give it or --black-box.")
        if not self.black_box and (given := self._given()):
            raise InputError(f"--proxy-{min(given).replace('_', '-')} needs --black-box. Add it.")

    def build(self) -> "BlackBox | None":
        from ._black_box import BlackBox

        return BlackBox(**self._given()) if self.black_box else None

    def _given(self) -> dict:
        flags = asdict(self).items()
        return {name[6:]: value for name, value in flags if name.startswith("proxy_") and value}
