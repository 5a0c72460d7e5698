"""Take a folder for one run, so that nothing in it is lost.

The folder keeps a record of which run wrote each file, with a hash of the file. So an earlier
result can be told from the same run's, and both from a file that someone else wrote or edited.
"""

import os
import shutil
import threading
from collections.abc import Generator, Iterable, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

from filelock import FileLock, Timeout

from ..errors import InputError
from ..progress import note
from .atomic import atomic_write, remove_leftovers
from .cache import has_version_1_cache
from .formats import Format, format_of, parsing
from .identity import file_digest
from .run_dir import is_claimed

OWNERS = Format("offprints/owners", 1, is_dated=False)
OWNERS_FILE = ".offprints.json"
_LOCK_FILE = ".offprints.lock"
_held_folders: set[tuple[int, Path]] = set()
_KEPT_FOLDER = ".offprints-kept"
_MOST_HASHED_BYTES = 2**24  # A larger file, such as a model's weights, is known by its size.


@dataclass
class _Owners:
    """The folder's record.

    Attributes:
        files: By name, its `digest`, and the key of the `run` that wrote it.
        running: The patterns of a run that is writing, or that was killed.
        running_key: That run's key.
    """

    files: dict[str, dict[str, str]] = field(default_factory=dict)
    running: list[str] = field(default_factory=list)
    running_key: str = ""


@contextmanager
def claim_folder(
    folder: Path,
    files: Sequence[str],
    *,
    package: str,
    key: str | None,
    overwrite: bool = False,
    inputs: Iterable[Path] = (),
    untrusted_cache: str | None = None,
) -> Generator[None]:
    """Lock a folder while a run writes into it, or refuse before anything is written.

    Under a distributed launcher only the first rank does this, and the others pass.

    Args:
        folder: It is made if need be, and removed again if the run leaves it empty.
        files: Glob patterns of all files that the run may replace or delete. Files that are only
            added to and that state their own format, such as a cache, are not among them.
        package: The one that runs.
        key: A hash of what the result depends on. A finished result with another key is replaced
            only with `overwrite`. With None that is left to the caller, as to `run_dir.Run`.
        overwrite: Replace another run's result. No input and no one else's file is ever replaced.
        inputs: The files that the run reads.
        untrusted_cache: What release 0.1's cache keys left out for this run, if anything. An
            unfinished run of that release is then refused, and not silently started again.
    """
    if _is_later_rank():
        yield
        return
    _check_writable(folder)
    if untrusted_cache and not overwrite:
        _refuse_untrusted(folder, files, untrusted_cache)
    with lock_folder(folder, "--out", may_nest=False):
        owners, existing = _read_owners(folder), _digests(folder, files)
        _refuse_inputs(folder, existing, inputs)
        unproven = _adopt_unrecorded(folder, owners, existing, package)
        _refuse_replacing(folder, owners, existing, key=key, overwrite=overwrite)
        _keep_copies(folder, unproven if overwrite else [])
        for place in {folder, *((folder / name).parent for name in existing)}:
            remove_leftovers(place)
        for place in (folder / "cache").rglob(""):
            remove_leftovers(place)

        owners.running, owners.running_key = list(files), key or ""
        OWNERS.write(folder / OWNERS_FILE, owners)
        try:
            yield
        except BaseException:
            with suppress(OSError):  # The run's own error is the one to tell.
                _record(folder, owners, is_finished=False)
            raise
        _record(folder, owners, is_finished=True)


@contextmanager
def lock_folder(folder: Path, flag: str = "`out`", *, may_nest: bool = True) -> Generator[None]:
    """Only `claim_folder`'s lock. A thread that holds it already passes, and so do later ranks."""
    held = threading.get_ident(), folder.resolve()
    if _is_later_rank() or (may_nest and held in _held_folders):
        yield
        return
    with _locked(folder / _LOCK_FILE, f"{folder} is in use by another run", flag):
        _held_folders.add(held)
        try:
            yield
        finally:
            _held_folders.remove(held)


@contextmanager
def claim_file(path: Path, flag: str) -> Generator[None]:
    """Lock a file that a run reads and then writes again, such as a `--state`."""
    with _locked(path.with_name(f".{path.name}.lock"), f"{path} is in use by another run", flag):
        remove_leftovers(path.parent, of=path.name)
        yield


def _is_later_rank() -> bool:
    return os.environ.get("RANK", "0") != "0" and "WORLD_SIZE" in os.environ


def _check_writable(folder: Path) -> None:
    nearest = next(path for path in (folder, *folder.absolute().parents) if os.path.lexists(path))
    if not nearest.is_dir():
        raise InputError(f"--out {folder}: {nearest} is a file. Give a folder.")
    if not os.access(nearest, os.W_OK | os.X_OK):
        raise InputError(f"--out {folder}: {nearest} cannot be written to. Choose another folder.")


@contextmanager
def _locked(path: Path, problem: str, flag: str) -> Generator[None]:
    """The system releases the lock of a process that dies, so a stale lock file does no harm."""
    new_folders = [folder for folder in path.absolute().parents if not folder.exists()]
    path.parent.mkdir(parents=True, exist_ok=True)
    lock = FileLock(path, timeout=0)
    try:
        path.touch()
        before = path.stat()
        lock.acquire()
        # A run that ended just now has deleted the file, and a lock on that one excludes no one.
        is_locked = os.path.samestat(before, path.stat())
    except (Timeout, FileNotFoundError):
        is_locked = False
    if not is_locked:
        lock.release()
        raise InputError(f"{problem}. Wait for it, or choose another {flag}.")
    try:
        yield
    finally:
        with suppress(OSError):
            path.unlink()
        lock.release()
        for folder in new_folders:
            with suppress(OSError):
                folder.rmdir()


def _read_owners(folder: Path) -> _Owners:
    if not (path := folder / OWNERS_FILE).exists():
        return _Owners()
    data = OWNERS.read(path)
    with parsing(path, "Delete it."):
        files = {
            name: {"digest": entry["digest"], "run": entry["run"]}
            for name, entry in data["files"].items()
        }
        owners = _Owners(files, list(map(str, data["running"])), data["running_key"])
        _update(folder, owners, is_finished=False)  # What a killed run wrote.
    return owners


def _digests(folder: Path, patterns: Iterable[str]) -> dict[str, str]:
    """Each file that matches, by its name in the folder."""
    digests = {}
    for path in sorted({path for pattern in patterns for path in folder.glob(pattern)}):
        if not path.is_dir():
            size = path.lstat().st_size
            is_small = path.is_file() and path.stat().st_size <= _MOST_HASHED_BYTES
            digests[path.relative_to(folder).as_posix()] = (
                file_digest(path) if is_small else str(size)
            )
    return digests


def _refuse_untrusted(folder: Path, files: Sequence[str], missing: str) -> None:
    has_result = (folder / OWNERS_FILE).exists() or any(
        any(folder.glob(pattern)) for pattern in files
    )
    has_cache = any(map(has_version_1_cache, [folder, folder / "cache", *folder.glob("cache/*/")]))
    logs = ("cache.jsonl", "unfinished-*.jsonl", "cache/**/*.jsonl")
    is_restarted = any(any(folder.glob(pattern)) for pattern in logs)
    if has_cache and not has_result and not is_restarted:
        raise InputError(
            f"{folder} holds an unfinished run of release 0.1, whose cache does not record "
            f"{missing}. Finish it with that release, or add --overwrite to start again."
        )


def _refuse_inputs(folder: Path, names: Iterable[str], inputs: Iterable[Path]) -> None:
    sources = [path for path in inputs if path.is_file()]
    for path in (folder / name for name in names):
        if path.exists() and any(map(path.samefile, sources)):
            raise InputError(f"{path} is an input, and would be replaced. Choose another --out.")


def _adopt_unrecorded(
    folder: Path, owners: _Owners, found: dict[str, str], package: str
) -> list[str]:
    """Record the files of a result that has no record, as one from release 0.1 or from Python.

    They count as ours if none states the format of another package, and either one states ours or
    the folder has a long job's key. It returns those that state no format, and so may not be.
    """
    unrecorded = {name: digest for name, digest in found.items() if name not in owners.files}
    formats = {format_of(folder / name) for name in unrecorded}
    packages = {kind.partition("/")[0] for kind in formats if kind} - {"offprints"}
    if not unrecorded or packages - {package}:
        return []
    if packages or (not (folder / OWNERS_FILE).exists() and is_claimed(folder)):
        owners.files |= {name: {"digest": found[name], "run": ""} for name in unrecorded}
    return [name for name in unrecorded if not format_of(folder / name)]


def _keep_copies(folder: Path, names: Iterable[str]) -> None:
    """Copy files that are about to be replaced, and that another program may have written."""
    small = [name for name in names if (folder / name).lstat().st_size <= _MOST_HASHED_BYTES]
    for name in small:
        with atomic_write(folder / _KEPT_FOLDER / name) as draft:
            shutil.copyfile(folder / name, draft)
    if small:
        note(f"Files of unknown origin, such as {small[0]}, are kept in {folder / _KEPT_FOLDER}.")


def _refuse_replacing(
    folder: Path, owners: _Owners, found: dict[str, str], *, key: str | None, overwrite: bool
) -> None:
    for name, digest in found.items():
        if name not in owners.files or owners.files[name]["digest"] != digest:
            how = "has been edited" if name in owners.files else "is no result of this command"
            raise InputError(
                f"{folder / name} {how}, and would be replaced. Move it, or choose another --out."
            )
    for name in found if key and not overwrite else ():
        if owners.files[name]["run"] != key:
            why = "with other options or input" if owners.files[name]["run"] else "or is unrecorded"
            raise InputError(
                f"{folder / name} is the result of another run, {why}. "
                "Choose another --out, or add --overwrite."
            )


def _update(folder: Path, owners: _Owners, *, is_finished: bool) -> None:
    """Record the running run's files. An unfinished one gets only those that it changed."""
    for name, digest in _digests(folder, owners.running).items():
        if is_finished or owners.files.get(name, {}).get("digest") != digest:
            owners.files[name] = {"digest": digest, "run": owners.running_key}
    owners.files = {name: entry for name, entry in owners.files.items() if (folder / name).exists()}
    owners.running, owners.running_key = [], ""


def _record(folder: Path, owners: _Owners, *, is_finished: bool) -> None:
    _update(folder, owners, is_finished=is_finished)
    if owners.files:
        OWNERS.write(folder / OWNERS_FILE, owners)
    else:
        (folder / OWNERS_FILE).unlink(missing_ok=True)
