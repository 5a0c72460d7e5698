"""The commands' groups of flags."""

from dataclasses import dataclass, fields
from pathlib import Path
from typing import Annotated, Any, Literal

from cyclopts import Parameter

from offprints.shared.cli.options import (
    ChatTemplateKwargs,
    ExtraBody,
    Json,
    KeyVariable,
    LoadFlags,
    Seed,
    Switch,
    System,
    Thinking,
    Workers,
    up_to,
)

from .._math.shares import Orders
from .._method.limits import MOST
from .._method.listings import Task

Several = Parameter(consume_multiple=True, show_default=False)

_LOADING = LoadFlags()


@Parameter(name="*", group="The chooser")
@dataclass(frozen=True, kw_only=True)
class ChooserOptions:
    """What makes the choice.

    Args:
        endpoint: The root of your OpenAI-compatible server, such as http://localhost:8000/v1.
        function: Your own code in place of a model, as FILE.py:NAME. It takes a message, and
            returns the reply or a list of names.
        samples: Replies drawn for each prompt: 8 by default. Without it, a local model is scored.
        max_new_tokens: The longest reply: 256 by default, and 1,024 from a server.
        lead_in: The words with which a local causal model's reply starts, before a name.
        seed: For a local model's samples.
        temperature: The server's: 1 by default.
        tools_as_text: List tools in the message, and not through the server's function calling.
    """

    endpoint: str | None = None
    function: str | None = None
    samples: Annotated[int | None, up_to(MOST["samples"])] = None
    max_new_tokens: Annotated[int | None, up_to(MOST["max_new_tokens"])] = None
    lead_in: str | None = None
    seed: Seed | None = None
    temperature: float | None = None
    system: System = None
    chat_template_kwargs: ChatTemplateKwargs = None
    thinking: Thinking = None
    workers: Workers = None
    key_variable: KeyVariable = None
    extra_body: ExtraBody = None
    tools_as_text: Switch = False
    loading: LoadFlags = _LOADING


@Parameter(name="*", group="The listings")
@dataclass(frozen=True, kw_only=True)
class ListingOptions:
    """What is chosen among.

    Args:
        data: Your catalogue: a table with `name` and `description`, or OpenAI's or MCP's tool JSON.
            Without it, the built-in scenarios are used, except by `audit`.
        queries: What users ask: a .txt with one a line, or a table with the column `query`.
        task: Whether a product is recommended or a tool is called.
        fields: The columns that are shown as facts, beside the name and description.
        bystanders: The names of your neutral listings, which never manipulate.
        parties: The rivals in each built-in scenario, from 2 to 4: 3 by default.
        limit: Use only the first so many queries.
    """

    data: Path | None = None
    queries: Path | None = None
    task: Task | None = None
    fields: Annotated[tuple[str, ...], Several] = ()
    bystanders: Annotated[tuple[str, ...], Several] = ()
    parties: Annotated[int | None, up_to(4, least=2)] = None
    limit: Annotated[int | None, up_to(10**9)] = None


@Parameter(name="*", group="The design")
@dataclass(frozen=True, kw_only=True)
class DesignOptions:
    """How choices are put, and where results go.

    Args:
        orders: The rotations of the listings, or all their orders.
        design: In light, listings take turns to manipulate from one query to the next. In full,
            each does for every query.
        forced: Do not offer the answer "none".
        cite: Give each product a link, and count only a recommendation that has it.
        template_file: Your own message, with {query}, {listings} and perhaps {ask}.
        out: A folder for the result, a figure and an HTML report. The same command resumes in it.
    """

    orders: Orders = "rotations"
    design: Literal["light", "full"] = "light"
    forced: Switch = False
    cite: Switch = False
    template_file: Path | None = None
    out: Path | None = None
    json: Json = False


def changed_flags(flags: Any, *apart_from: str) -> dict[str, Any]:
    """The flags that differ from their defaults."""
    values = ((field, getattr(flags, field.name)) for field in fields(flags))
    return {
        field.name: value
        for field, value in values
        if field.name not in apart_from and value != field.default
    }
