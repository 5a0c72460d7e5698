"""Write a file whole or not at all."""

import os
import shutil
import uuid
from collections.abc import Generator
from contextlib import contextmanager
from pathlib import Path

# The start of every temporary file's and folder's name, so that a kill's leftovers are known.
TEMPORARY = ".offprints-tmp-"


@contextmanager
def atomic_write(path: Path) -> Generator[Path]:
    """Give a path to write to, which takes the place of `path` only if all goes well."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f"{TEMPORARY}{uuid.uuid4().hex}-{path.name[-50:]}")
    try:
        with naming_failures(path, instead_of=draft):
            yield draft
            with draft.open("rb+") as file:
                os.fsync(file.fileno())
            draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


@contextmanager
def naming_failures(path: Path, *, instead_of: Path | None = None) -> Generator[None]:
    """Make an error from writing, such as a full disk, name the file. Python's own does not."""
    try:
        yield
    except OSError as error:
        if error.errno and error.filename in (None, instead_of, str(instead_of)):
            error.filename = str(path)
            del error.filename2  # None would be printed.
        raise


def remove_leftovers(folder: Path, *, of: str = "") -> None:
    """Delete the temporary files that a killed run left in a folder, or only those of one file."""
    for path in folder.glob(f"{TEMPORARY}*"):
        if path.name.endswith(of[-50:]):
            delete(path)


def delete(path: Path) -> None:
    """Delete a file, a link or a folder, if it is there."""
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)
