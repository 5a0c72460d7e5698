"""`--out` and `--overwrite`, the same for every command."""

import dataclasses
import functools
import inspect
import os
import uuid
from collections.abc import Callable, Collection, Iterator, Mapping
from pathlib import Path
from typing import Any, TypeVar, cast

from ..errors import InputError
from ..io.cache import content_key
from ..io.claim import claim_folder
from ..io.identity import path_key
from ..io.text import is_pipe
from .options import Overwrite
from .user_code import names_function, source_files

Command = TypeVar("Command", bound=Callable[..., Any])

# Options that say how a run is carried out or shown, and leave its result as it is.
_NOT_IN_A_KEY = frozenset(
    {"out", "overwrite", "json", "ignore_size", "workers", "key_variable", "trust_remote_code"}
)
_CACHE_FILES = ("cache/**/*", "cache.*", "replies.jsonl", "unfinished-*.jsonl")


def saves(
    *files: str,
    ignore: Collection[str] = (),
    has_own_key: bool = False,
    is_unique: bool = False,
    continues: Callable[[Mapping[str, Any]], object] = lambda _: None,
    untrusted_cache: Callable[[Mapping[str, Any]], str | None] = lambda _: None,
) -> Callable[[Command], Command]:
    """Guard a command's `out`, and give it the flag `--overwrite`. Put this below `@app.command`.

    The command runs inside `claim_folder`. Two runs are the same if their options are, and the
    files and folders that those name.

    Args:
        files: Glob patterns of all files in `out` that the command may replace or delete.
        ignore: Options that may change without making it another run, such as a larger budget.
        has_own_key: The job itself decides whether `out` holds another run, with `run_dir`.
        is_unique: No two runs are the same. No hash of the inputs is stored, as private data needs.
        continues: Given the options, it may name an audit that goes on over several commands, as
            one with a `--state` does. That name is then the run's key.
        untrusted_cache: Given the options, it returns that argument of `claim_folder`.
    """

    def decorate(command: Any) -> Any:
        signature = inspect.signature(command)
        takes_overwrite = "overwrite" in signature.parameters
        package = command.__module__.split(".")[1].replace("_", "-")

        @functools.wraps(command)
        def guarded(*arguments: Any, overwrite: bool = False, **named: Any) -> Any:
            if takes_overwrite:
                named["overwrite"] = overwrite
            given = signature.bind(*arguments, **named)
            given.apply_defaults()
            options = dict(_flattened(given.arguments))
            if (out := options.get("out")) is None:
                return command(*given.args, **given.kwargs)

            out, key = Path(out), None
            inputs = {
                name: list(_paths(name, value)) for name, value in options.items() if name != "out"
            }
            paths = [path for named_paths in inputs.values() for path in named_paths]
            if (continued := continues(options)) is not None:
                key = content_key(command.__name__, continued)
            elif is_unique or any(map(is_pipe, paths)):
                key = uuid.uuid4().hex
            elif not has_own_key:
                parts = {
                    name: (
                        _spelling(value),
                        [_input_key(path, out, files) for path in inputs[name]],
                    )
                    for name, value in options.items()
                    if name.rpartition(".")[2] not in {*ignore, *_NOT_IN_A_KEY}
                }
                key = content_key(command.__name__, parts)
            with claim_folder(
                out,
                files,
                package=package,
                key=key,
                overwrite=overwrite,
                inputs=paths,
                untrusted_cache=untrusted_cache(options),
            ):
                return command(*given.args, **given.kwargs)

        if not takes_overwrite:
            kind = inspect.Parameter.KEYWORD_ONLY
            flag = inspect.Parameter("overwrite", kind, default=False, annotation=Overwrite)
            parameters = [*signature.parameters.values(), flag]
            cast(Any, guarded).__signature__ = signature.replace(parameters=parameters)
            guarded.__annotations__ = {**command.__annotations__, "overwrite": Overwrite}
        cast(Any, guarded).saved_files = files
        return guarded

    return decorate


def _flattened(options: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Each option, with those in a group of flags under names like "loading.dtype"."""
    for name, value in options.items():
        if dataclasses.is_dataclass(value):
            yield from _flattened(vars(value), f"{prefix}{name}.")
        else:
            yield "out" if name == "out" else prefix + name, value


def _paths(name: str, value: object) -> Iterator[Path]:
    """The files and folders that an option's value names, as a path, a model or a function."""
    if isinstance(value, list | tuple):
        yield from (path for item in value for path in _paths(name, item))
    elif isinstance(value, Path):
        yield from [value] if is_pipe(value) or value.exists() else []
    elif not isinstance(value, str) or len(value) > 255 or not value.isprintable():
        return  # A text, such as a prompt.
    elif os.path.isfile(value):  # noqa: PTH113  Unlike `Path.is_file`, it never raises.
        yield Path(value)
    elif os.path.isdir(value):  # noqa: PTH112
        # A word such as a column's name may be that of a folder by chance.
        is_data = name.endswith(("data", "model")) or name.startswith("data.")
        if is_data or any(Path(value).glob("*config.json")):
            yield Path(value)
    elif names_function(value):
        yield from source_files(value)


def _spelling(value: object) -> str:
    """An existing path counts by what it holds, however it is written."""
    return "" if isinstance(value, Path) and value.exists() else repr(value)


def _input_key(path: Path, out: Path, files: Collection[str]) -> str:
    """A folder of input may hold `out`, or be it. What the run writes must not count as input."""
    if path.resolve() == out.resolve():
        written = {file for pattern in (*files, *_CACHE_FILES) for file in path.glob(pattern)}
        return path_key(path, skip=written.__contains__)
    if out.resolve().is_relative_to(path.resolve()):
        inner = path / out.resolve().relative_to(path.resolve())
        return path_key(path, skip=lambda file: file.is_relative_to(inner))
    return path_key(path)


def check_outside(out: Path | None, inputs: Path) -> None:
    """Refuse an `--out` inside a folder of input, where results would be read as input."""
    if out is not None and inputs.is_dir() and out.resolve().is_relative_to(inputs.resolve()):
        raise InputError(f"--out {out} is inside the input's folder. Choose one outside {inputs}.")
