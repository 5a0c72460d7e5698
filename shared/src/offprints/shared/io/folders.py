"""The files in a user's folder."""

from pathlib import Path

_SYSTEM_FILES = ("__MACOSX", "Thumbs.db", "desktop.ini")


def files_under(folder: Path) -> list[Path]:
    """All files at any depth, sorted, without hidden ones and those that a desktop adds."""
    return sorted(_walk(folder, within=frozenset()))


def _walk(folder: Path, *, within: frozenset[Path]) -> list[Path]:
    if (real := folder.resolve()) in within:  # Links are followed, but not round a loop.
        return []
    files = []
    for path in folder.iterdir():
        if not path.name.startswith(".") and path.name not in _SYSTEM_FILES:
            files += _walk(path, within=within | {real}) if path.is_dir() else [path]
    return files
