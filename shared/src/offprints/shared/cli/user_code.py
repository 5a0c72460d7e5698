"""Load a function of the user's that a command line names."""

import importlib.util
import pkgutil
import re
import sys
from collections.abc import Generator
from contextlib import contextmanager, suppress
from modulefinder import ModuleFinder
from pathlib import Path
from typing import Any

from ..errors import InputError, first_line


def names_function(spec: str) -> bool:
    """Whether it reads FILE.py:NAME or MODULE:NAME, which no model's name does."""
    return bool(re.fullmatch(r"(.+\.py|[\w.]{2,}):[\w.]+", spec)) and not Path(spec).exists()


def source_files(spec: str) -> list[Path]:
    """The file of a function that a command line names, and those beside it that it imports."""
    source = spec.rpartition(":")[0]
    is_file = source.endswith(".py")
    root = Path(source).parent if is_file else Path()
    first = Path(source if is_file else f"{source.replace('.', '/')}.py")
    if not first.is_file():
        return []
    finder = ModuleFinder([str(root)])
    with suppress(Exception):  # `load_function` says what is wrong with it.
        finder.run_script(str(first))
    found = {Path(file) for module in finder.modules.values() if (file := vars(module)["__file__"])}
    return [first, *sorted(found - {first})]


def load_function(spec: str, flag: str) -> Any:
    """The function that FILE.py:NAME or MODULE:NAME names, as the value of `flag`."""
    if not names_function(spec):
        raise InputError(f"{flag} is {spec!r}. Name a function as FILE.py:NAME or MODULE:NAME.")
    source, _, name = spec.rpartition(":")
    is_file = source.endswith(".py")
    try:
        with _importing_from(Path(source).resolve().parent if is_file else Path.cwd()):
            found = _run(Path(source)) if is_file else pkgutil.resolve_name(source)
    except Exception as error:
        raise InputError(f"{flag}: {source} cannot be loaded ({first_line(error)}).") from error
    for part in name.split("."):
        found = getattr(found, part, None)
    if not callable(found):
        raise InputError(f"{flag}: {source} has no function {name!r}.")
    return found


@contextmanager
def _importing_from(folder: Path) -> Generator[None]:
    """Put a folder first on `sys.path`, as Python does for a script, and afterwards last.

    The user's later imports then still work, but cannot shadow an installed library.
    """
    had_bytecode_off, sys.dont_write_bytecode = sys.dont_write_bytecode, True
    sys.path.insert(0, str(folder))
    try:
        yield
    finally:
        sys.dont_write_bytecode = had_bytecode_off
        sys.path.remove(str(folder))
        if str(folder) not in sys.path:
            sys.path.append(str(folder))


def _run(path: Path) -> Any:
    """Import a file. It goes into `sys.modules`, where dataclasses and PyG look classes up."""
    found: Any = importlib.util.spec_from_file_location(f"_user_{path.stem}", path)
    module = sys.modules[found.name] = importlib.util.module_from_spec(found)
    found.loader.exec_module(module)
    return module
