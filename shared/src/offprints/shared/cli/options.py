"""Flags that several commands take."""

from dataclasses import dataclass
from typing import Annotated

from cyclopts import Parameter, validators

from ..lm.options import LoadOptions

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


@Parameter(name="*")
@dataclass(frozen=True, kw_only=True)
class LoadFlags(LoadOptions):
    """`LoadOptions`, as the flags --tokenizer, --dtype, --trust-remote-code and --ignore-size."""


def up_to(most: int, *, least: int = 1) -> Parameter:
    """The range of a count, as in `Annotated[int, up_to(1000)]`.

    Set `most` far above any real use. A mistyped size is then refused before anything is loaded.
    """
    return Parameter(validator=validators.Number(gte=least, lte=most))
