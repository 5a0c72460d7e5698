"""Groups of flags for `gammascale sweep`."""

from dataclasses import dataclass
from typing import Annotated

from cyclopts import Parameter, validators

from offprints.shared.cli.options import Switch

Words = Annotated[tuple[str, ...], Parameter(consume_multiple=True, show_default=False)]
Density = Annotated[int, Parameter(validator=validators.Number(gte=0, lte=100))]


@Parameter(name="*")
@dataclass(frozen=True, kw_only=True)
class TableOptions:
    """How a table is read.

    Args:
        label: A table's column of targets: label by default.
        ignore: A table's columns that are no features.
        regression: The targets are quantities, not classes.
    """

    label: str | None = None
    ignore: Words = ()
    regression: Switch = False


@Parameter(name="*")
@dataclass(frozen=True, kw_only=True)
class GridOptions:
    """Where to look, and what counts as trained.

    Args:
        gammas: The lowest and the highest γ.
        learning_rates: The lowest and the highest η of a grid: 1e-14 and 1e12 by default. Without
            this and --rates-per-decade, the rates are searched for, in far fewer runs.
        gammas_per_decade: Values of γ in each factor of ten. 0 takes only the two ends.
        rates_per_decade: Of a grid: 1 by default. 0 takes only the two ends, and bisects.
        resolution: How closely the limits of the learning rate are found, in powers of ten.
        max_loss: The held-out loss that counts as trained. For mse and language models, 0.9 of the
            best constant output's by default.
        min_accuracy: The accuracy that counts as trained. For a classifier's cross-entropy, a
            third of the way from chance to 1 by default.
        lazy_below: The lazy exponents are fitted up to this γ.
        rich_above: The exponents for large γ are fitted from this γ up.
    """

    gammas: tuple[float, float] = (1e-5, 1e5)
    learning_rates: tuple[float, float] | None = None
    gammas_per_decade: Density = 2
    rates_per_decade: Density | None = None
    resolution: float = 0.05
    max_loss: float | None = None
    min_accuracy: float | None = None
    lazy_below: float = 0.01
    rich_above: float = 100.0
