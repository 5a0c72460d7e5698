"""Which files of a folder belong to the corpus, and a list of the others by kind."""

import logging
import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase
from functools import cache
from pathlib import Path

from pathspec import GitIgnoreSpec

from offprints.shared.errors import InputError
from offprints.shared.io.folders import files_under
from offprints.shared.io.text import read_text

logger = logging.getLogger(__name__)

Skipped = dict[str, list[Path]]  # By kind, in words.

_GENERATED = ("node_modules", "site-packages", "__pycache__", "_build", "_site")
# These may hold a guide to building, so they are output only if a site was built in them.
_MAYBE_GENERATED = ("build", "dist", "out", "public", "site", "book")
_BUILT_PAGES = ("index.html", "html/index.html")
# In a site that Sphinx built, these repeat or only list its pages.
_SPHINX_EXTRAS = ("_sources", "_static", "genindex*.html", "*-modindex.html", "search.html")


def corpus_files(folder: Path, exclude: Sequence[str]) -> tuple[list[Path], Skipped]:
    """The files that `exclude`, `.gitignore` and the rules for build output leave, and the others.

    `exclude` has patterns as in `.gitignore`. They win, so "!build" brings that folder back.
    """
    root, excluded = folder.resolve(), _patterns(exclude, "`exclude`")

    @cache
    def rules_in(place: Path) -> list[tuple[Path, GitIgnoreSpec]]:
        """The `.gitignore` files that hold in a folder, the nearest first."""
        rules = []
        is_in_repository = any((above / ".git").exists() for above in place.parents)
        if not (place / ".git").exists() and (is_in_repository or root in place.parents):
            rules = rules_in(place.parent)
        if root.is_relative_to(place) and _is_ignored(place, rules):
            rules = []  # The user has named a folder that git ignores, such as `data`.
        if (file := place / ".gitignore").is_file():
            rules = [(place, _patterns(read_text(file).splitlines(), str(file))), *rules]
        return rules

    @cache
    def reason_to_skip(path: Path) -> str | None:
        if path == root:
            return None
        if (is_excluded := _match(excluded, root, path)) is not None:
            return "excluded" if is_excluded else None
        if reason := reason_to_skip(path.parent):
            return reason
        if _is_generated(path):
            return "dependencies and build output"
        return "ignored by git" if _is_ignored(path, rules_in(path.parent)) else None

    kept, skipped = [], defaultdict(list)
    for file in files_under(folder):
        reason = reason_to_skip(root / file.relative_to(folder))
        reason = reason or (None if file.is_file() else "broken links and special files")
        (skipped[reason] if reason else kept).append(file)
    for path in sorted(_hidden(folder)):
        if not reason_to_skip(root / path.parent.relative_to(folder)):
            skipped["hidden files and folders"].append(path)
    return kept, skipped


def report_skipped(folder: Path, skipped: Skipped) -> None:
    """One line for each kind, with its count and its first files."""
    for kind, files in sorted(skipped.items()):
        names = [file.relative_to(folder).as_posix() for file in files[:3]]
        shown = ", ".join([*names, "..."] if files[3:] else names)
        logger.warning("%s: skipped %s (%s): %s", folder, kind, f"{len(files):,}", shown)


def _hidden(folder: Path) -> Iterator[Path]:
    """What `files_under` passes over for its leading dot, but for git's own."""
    for place, folders, files in os.walk(folder):
        names = {name for name in folders + files if name.startswith(".")}
        folders[:] = set(folders) - names
        yield from (Path(place, name) for name in names - {".git", ".gitignore"})


def _is_generated(path: Path) -> bool:
    if any(fnmatchcase(path.name, pattern) for pattern in _SPHINX_EXTRAS):
        return path.with_name("searchindex.js").is_file()
    if path.name in _MAYBE_GENERATED:
        return any((path / page).is_file() for page in _BUILT_PAGES)
    return path.name in _GENERATED


def _is_ignored(path: Path, rules: Sequence[tuple[Path, GitIgnoreSpec]]) -> bool:
    verdicts = (_match(patterns, base, path) for base, patterns in rules)
    return next((verdict for verdict in verdicts if verdict is not None), False)


def _match(patterns: GitIgnoreSpec, base: Path, path: Path) -> bool | None:
    """Whether the last pattern that matches leaves the path out. None if none matches."""
    name = path.relative_to(base).as_posix()
    return patterns.check_file(f"{name}/" if path.is_dir() else name).include


def _patterns(lines: Sequence[str], where: str) -> GitIgnoreSpec:
    try:
        return GitIgnoreSpec.from_lines([lines] if isinstance(lines, str) else lines)
    except ValueError as error:
        raise InputError(f"{where}: {error}. Correct that pattern.") from error
