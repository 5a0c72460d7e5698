"""A long job's folder: whose it is, and how a new result takes the place of the old one."""

import shutil
from collections.abc import Generator, Iterable
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from .atomic import TEMPORARY, delete, naming_failures
from .formats import Format

_RUN = Format("offprints/run", 1)
REPLACEMENT_FOLDER = ".replacement"
_FINISHED, _BEGUN = "run.json", "unfinished.json"


@contextmanager
def replacing_files(
    folder: Path, *, last: str, stale: Iterable[str] = (), is_writer: bool = True
) -> Generator[Path]:
    """Give a folder to write into, whose contents move into `folder` only if all goes well.

    Args:
        last: The file that marks a result as whole. The old one goes first, and the new one last.
        stale: Patterns of the old result's other files and folders, which are deleted.
        is_writer: False on the ranks that take part in saving, but leave the files to another.
    """
    draft = folder / f"{TEMPORARY}draft"
    if not is_writer:
        yield draft
        return
    shutil.rmtree(draft, ignore_errors=True)
    draft.mkdir(parents=True)
    try:
        with naming_failures(folder):
            yield draft
        _move_in(draft, folder, last, stale)
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def _move_in(draft: Path, folder: Path, last: str, stale: Iterable[str]) -> None:
    """The run's key comes first, so that no new file is ever taken for the old run's."""
    for path in [folder / last, *(path for pattern in stale for path in folder.glob(pattern))]:
        delete(path)
    files = [path.relative_to(draft) for path in draft.rglob("*") if path.is_file()]
    for file in sorted(files, key=lambda file: (file == Path(last), file != Path(_FINISHED))):
        (folder / file).parent.mkdir(parents=True, exist_ok=True)
        (draft / file).replace(folder / file)


def is_claimed(folder: Path) -> bool:
    """Whether a run has begun or finished here. Another's file of the same name is refused."""
    return {_key(folder / _FINISHED), _key(folder / _BEGUN)} != {None}


def _key(path: Path) -> str | None:
    return _RUN.read(path) if path.exists() else None


@dataclass(frozen=True)
class Run:
    """A run that may be stopped and resumed. Until it is finished, an earlier one stays whole.

    Attributes:
        key: A hash of all that its result depends on.
        result: The name of the file that holds its result.
    """

    folder: Path
    key: str
    result: str

    def status(self) -> Literal["new", "begun", "finished"]:
        """Whether this run is new, unfinished ("begun") or finished."""
        finished, begun = _key(self.folder / _FINISHED), _key(self.folder / _BEGUN)
        if begun == self.key:
            return "begun"
        is_there = finished == self.key and (self.folder / self.result).exists()
        return "finished" if is_there else "new"

    def begin(self) -> None:
        """Note that any checkpoints from now on are this run's."""
        _RUN.write(self.folder / _BEGUN, self.key)

    @contextmanager
    def finishing(self, stale: Iterable[str], *, is_writer: bool = True) -> Generator[Path]:
        """Give a folder for its result and model, which then replace any earlier run's."""
        with replacing_files(
            self.folder, last=self.result, stale=stale, is_writer=is_writer
        ) as draft:
            yield draft
            if is_writer:
                _RUN.write(draft / _FINISHED, self.key)
        if is_writer:
            (self.folder / _BEGUN).unlink(missing_ok=True)


@dataclass(frozen=True)
class PiecewiseRun:
    """A run that saves each piece of its result as it goes, and resumes from those.

    Attributes:
        key: A hash of all that its pieces depend on.
        result: The name of the file that sums them up.
    """

    folder: Path
    key: str
    result: str

    def belongs_to_other_run(self) -> bool:
        """Whether the pieces in the folder are another run's."""
        return _key(self.folder / _FINISHED) not in (None, self.key)

    def staging_dir(self) -> Path | None:
        """The folder that holds its pieces, if it was interrupted inside `staged`."""
        draft = self.folder / REPLACEMENT_FOLDER
        return draft if _key(draft / _FINISHED) == self.key else None

    @contextmanager
    def in_place(self) -> Generator[Path]:
        """Give the folder itself, to add pieces to."""
        _RUN.write(self.folder / _FINISHED, self.key)
        yield self.folder

    @contextmanager
    def staged(self, stale: Iterable[str]) -> Generator[Path]:
        """Give a folder whose contents replace the `stale` patterns if all goes well.

        Otherwise the earlier run stays whole, and the folder is kept for another try.
        """
        draft = self.folder / REPLACEMENT_FOLDER
        if not self.staging_dir():
            delete(draft)
            _RUN.write(draft / _FINISHED, self.key)
        yield draft
        _move_in(draft, self.folder, self.result, stale)
        delete(draft)
