"""The commands' flags, and the model and scenarios that they name."""

import hashlib
import inspect
import shutil
from collections.abc import Generator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, fields
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from cyclopts import Parameter
from cyclopts.types import PositiveInt

from offprints.shared.cli.options import LoadFlags, Seed, Switch
from offprints.shared.cli.user_code import load_function
from offprints.shared.errors import InputError
from offprints.shared.io.records import read_column
from offprints.shared.io.text import read_text
from offprints.shared.progress import stages

from ._catalogue import query_of, read_catalogue
from ._listings import Scenario, Task
from ._scenarios import scenarios
from ._shares import Orders

if TYPE_CHECKING:
    from ._models import Model
    from ._sandbox import Sandbox

Several = Parameter(consume_multiple=True, show_default=False)

_LOADING = LoadFlags()
_OPTIONS = {
    "a local model": ("samples", "max_new_tokens", "lead_in", "seed"),
    "a server": ("samples", "max_new_tokens", "temperature", "workers", "key_variable"),
    "a function": ("samples",),
}


@Parameter(name="*", group="The chooser")
@dataclass(frozen=True, kw_only=True)
class Chooser:
    """What makes the choice.

    Args:
        endpoint: The root of your OpenAI-compatible server, such as http://localhost:8000/v1.
        function: Your own code in place of a model, as FILE.py:NAME. It takes a message, and
            returns the reply or a list of names.
        samples: Replies drawn for each prompt: 8 by default. Without it, a local model is scored.
        max_new_tokens: The longest reply: 48 by default, and 256 from a server.
        lead_in: The words with which a local causal model's reply starts, before a name.
        seed: For a local model's samples.
        temperature: The server's: 1 by default.
        workers: Requests under way at once: 4 by default.
        key_variable: The environment variable with the server's key.
        tools_as_text: List tools in the message, and not through the server's function calling.
    """

    endpoint: str | None = None
    function: str | None = None
    samples: PositiveInt | None = None
    max_new_tokens: PositiveInt | None = None
    lead_in: str | None = None
    seed: Seed | None = None
    temperature: float | None = None
    workers: PositiveInt | None = None
    key_variable: str | None = None
    tools_as_text: Switch = False
    loading: LoadFlags = _LOADING

    def load(self, model: str | None) -> "Model":
        """The model, once each flag is seen to apply to it."""
        if (model is None) == (self.function is None) or (self.function and self.endpoint):
            raise InputError("Give either a model, with --endpoint if it is served, or --function.")
        kind = "a function" if self.function else "a server" if self.endpoint else "a local model"
        given = _given(self, "endpoint", "function", "loading")
        local = {} if kind == "a local model" else _given(self.loading, "ignore_size")
        allowed = {*_OPTIONS[kind], *(["tools_as_text"] if self.endpoint else [])}
        if spare := [name for name in (*given, *local) if name not in allowed]:
            raise InputError(f"--{spare[0].replace('_', '-')} is not for {kind}. Leave it out.")
        if self.seed is not None and self.samples is None:
            raise InputError("--seed is for sampling, as scores are exact. Add --samples.")

        from ._loading import load_local
        from ._models import Function
        from ._server import Server

        if self.function:
            function = load_function(self.function, "--function")
            return Function(function, version=f"{self.function} {_digest(function)}", **given)
        if self.endpoint:
            tool_calls = not given.pop("tools_as_text", False)
            return Server(self.endpoint, str(model), tool_calls=tool_calls, **given)
        return load_local(str(model), self.loading, **given)


@Parameter(name="*", group="The listings")
@dataclass(frozen=True, kw_only=True)
class Listings:
    """What is chosen among.

    Args:
        data: Your catalogue: a table with `name` and `description`, or OpenAI's or MCP's tool JSON.
            Without it, the built-in scenarios are used, except by `audit`.
        queries: What users ask: a .txt with one a line, or a table with the column `query`.
        task: Whether a product is recommended or a tool is called.
        fields: The columns that are shown as facts. By default all the others.
        bystanders: The names of your neutral listings, which never manipulate.
        parties: The rivals in each built-in scenario, from 2 to 4: 3 by default.
        limit: Use only the first so many queries.
    """

    data: Path | None = None
    queries: Path | None = None
    task: Task | None = None
    fields: Annotated[tuple[str, ...], Several] = ()
    bystanders: Annotated[tuple[str, ...], Several] = ()
    parties: int | None = None
    limit: PositiveInt | None = None

    def read(self, *, task: Task | None = None, neutral: bool = False) -> list[Scenario]:
        """The user's scenarios, or else built-in ones of this task, with a `neutral` listing."""
        if self.data is None:
            if spare := _given(self, "task", "parties", "limit"):
                raise InputError(f"--{min(spare)} is for your own catalogue. Add --data.")
            parties = 3 if self.parties is None else self.parties
            return scenarios(self.task or task, parties=parties, neutral=neutral)[: self.limit]
        if self.parties is not None:
            raise InputError("--parties is for the built-in scenarios. Use --bystanders.")
        rows = read_column(self.queries, "query") if self.queries else None
        queries = None if rows is None else dict.fromkeys(map(query_of, rows))
        options = {"task": self.task, "fields": self.fields or None, "bystanders": self.bystanders}
        return read_catalogue(self.data, queries, **options)[: self.limit]


@Parameter(name="*", group="The design")
@dataclass(frozen=True, kw_only=True)
class Setup:
    """How choices are put, and where results go.

    Args:
        orders: The rotations of the listings, or all their orders.
        design: In light, listings take turns to manipulate from one query to the next. In full,
            each does for every query.
        forced: Do not offer the answer "none".
        cite: Give each product a link, and count only a recommendation that has it.
        template_file: Your own message, with {query}, {listings} and perhaps {ask}.
        out: A folder for the result, a figure and an HTML report. The same command resumes in it.
        json: Print the result as JSON.
    """

    orders: Orders = "rotations"
    design: Literal["light", "full"] = "light"
    forced: Switch = False
    cite: Switch = False
    template_file: Path | None = None
    out: Path | None = None
    json: Switch = False


@contextmanager
def opened(model: str | None, chooser: Chooser, setup: Setup) -> Generator["Sandbox"]:
    """The sandbox, with a progress bar.

    A server or a function can change unseen, so its answers are kept only until the run is done.
    """
    from ._sandbox import Sandbox

    template = read_text(setup.template_file).strip() if setup.template_file else None
    is_local = not (chooser.endpoint or chooser.function)
    cache = setup.out and setup.out / "cache" / ("local" if is_local else "unfinished")
    with stages(resumes=cache is not None) as progress:
        yield Sandbox(
            chooser.load(model),
            orders=setup.orders,
            design=setup.design,
            outside=not setup.forced,
            cite=setup.cite,
            template=template,
            cache=cache,
            ignore_size=chooser.loading.ignore_size,
            progress=lambda done, total: progress("Prompts", done, total),
        )
    if cache and not is_local:
        shutil.rmtree(cache, ignore_errors=True)
        with suppress(OSError):
            cache.parent.rmdir()


def _given(flags: Any, *apart_from: str) -> dict[str, Any]:
    """The flags that differ from their defaults."""
    values = ((each, getattr(flags, each.name)) for each in fields(flags))
    return {
        each.name: value
        for each, value in values
        if each.name not in apart_from and value != each.default
    }


def _digest(function: Any) -> str:
    """A hash of the file that defines it, if there is one."""
    try:
        source = Path(inspect.getfile(inspect.unwrap(function))).read_bytes()
    except (OSError, TypeError):
        source = b""
    return hashlib.sha256(source).hexdigest()
