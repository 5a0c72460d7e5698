"""Flags that several commands take."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Any

from cyclopts import Parameter, Token, validators

from ..lm.options import MOST_WORKERS, Dtype, LoadOptions


def _json_object(_: object, tokens: Sequence[Token]) -> dict[str, Any]:
    try:
        value = json.loads(tokens[-1].value)
    except (ValueError, RecursionError):
        value = None
    if not isinstance(value, dict):
        raise ValueError("""Give a JSON object, such as '{"name": "value"}'.""")
    return value


_JSON_OBJECT = Parameter(converter=_json_object, n_tokens=1, accepts_keys=False, json_dict=False)

Seed = Annotated[int, Parameter(validator=validators.Number(gte=0, lt=2**32))]
Share = Annotated[float, Parameter(validator=validators.Number(gt=0, lt=1))]
Epochs = Annotated[float, Parameter(validator=validators.Number(gt=0, lte=10**5))]
Switch = Annotated[bool, Parameter(show_default=False)]
Json = Annotated[Switch, Parameter(help="Print the result as JSON.")]
Overwrite = Annotated[Switch, Parameter(help="Replace the result of another run in --out.")]
TrustRemoteCode = Annotated[
    Switch, Parameter(help="Run the Python code that comes with the model.")
]
IgnoreSize = Annotated[
    Switch, Parameter(help="Start even if the work seems too large for this machine.")
]
Device = Annotated[
    str | None,
    Parameter(help="Such as cpu or cuda:1. By default the accelerator, if there is one."),
]
WeightDtype = Annotated[
    Dtype | None, Parameter(help="By default bfloat16 on a GPU, and float32 on a CPU.")
]
JsonObject = Annotated[dict[str, Any] | None, _JSON_OBJECT]
System = Annotated[str | None, Parameter(help="A system message.")]
ChatTemplateKwargs = Annotated[
    dict[str, Any] | None,
    _JSON_OBJECT,
    Parameter(help="Variables for the chat template, as a JSON object."),
]
Thinking = Annotated[
    bool | None,
    Parameter(
        negative=None,
        negative_bool="no-",
        help="Whether a reasoning model thinks. By default a local one does not, and a server "
        "decides.",
    ),
]
ExtraBody = Annotated[
    dict[str, Any] | None,
    _JSON_OBJECT,
    Parameter(help="More fields for each request to the server, as a JSON object."),
]
KeyVariable = Annotated[
    str | None, Parameter(help="The environment variable with the server's API key.")
]
Workers = Annotated[
    int | None,
    Parameter(
        validator=validators.Number(gte=1, lte=MOST_WORKERS),
        help="The most requests to the server at once: 8 by default.",
    ),
]


@Parameter(name="*")
@dataclass(frozen=True, kw_only=True)
class LoadFlags(LoadOptions):
    """`LoadOptions`, as flags."""


def up_to(most: int, *, least: int = 1) -> Parameter:
    """The range of a count, as in `Annotated[int, up_to(1000)]`.

    Set `most` far above any real use. A mistyped size is then refused before anything is loaded.
    """
    return Parameter(validator=validators.Number(gte=least, lte=most))
