"""One look for all figures. Matplotlib is an extra, and is imported only when one is drawn."""

from collections.abc import Generator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from .atomic import atomic_write

# From Okabe and Ito's palette, which colour-blind readers can tell apart.
OURS, CONTROL, OTHER, NEUTRAL = "#0072B2", "#D55E00", "#009E73", "#555555"

_SUPERSCRIPTS = str.maketrans("-0123456789", "⁻⁰¹²³⁴⁵⁶⁷⁸⁹")
_STYLE = {
    "axes.grid": True,
    "axes.spines.right": False,
    "axes.spines.top": False,
    "axes.titlelocation": "left",
    "axes.titlesize": 11,
    "grid.color": "#E6E6E6",
    "legend.frameon": False,
    "text.parse_math": False,  # A dollar sign in a user's label is a dollar sign.
}


@contextmanager
def figure(path: Path, *, panels: int = 1) -> Generator[list[Any]]:
    """Give the axes of a figure, and then save it whole. Matplotlib's settings are left alone."""
    import matplotlib.style
    from matplotlib.figure import Figure

    with matplotlib.style.context(["default", _STYLE]):
        canvas = Figure(figsize=(1.5 + 4.5 * panels, 4), dpi=130, layout="constrained")
        yield list(canvas.subplots(1, panels, squeeze=False)[0])
        for axes in canvas.axes:
            _label_powers_plainly(axes.xaxis)
            _label_powers_plainly(axes.yaxis)
        with atomic_write(path) as draft:
            canvas.savefig(draft)


def _label_powers_plainly(axis: Any) -> None:
    """Matplotlib's own labels for a logarithmic axis are markup, which is not parsed here."""
    from matplotlib.ticker import LogFormatter, LogFormatterMathtext

    def power(value: float, _: int) -> str:
        mantissa, exponent = f"{value:.0e}".split("e")
        start = {"1": "", "-1": "−"}.get(mantissa, f"{mantissa}×")
        return f"{start}10{str(int(exponent)).translate(_SUPERSCRIPTS)}" if value else "0"

    if isinstance(axis.get_major_formatter(), LogFormatterMathtext):
        axis.set_major_formatter(power)
    if isinstance(axis.get_minor_formatter(), LogFormatterMathtext):
        axis.set_minor_formatter(LogFormatter())


def draw_loss(axes: Any, history: Sequence[dict[str, Any]]) -> None:
    """Draw the training and held-out loss from a trainer's logs."""
    for key, label, colour in (("loss", "training", OURS), ("eval_loss", "held out", OTHER)):
        if curve := [(entry["step"], entry[key]) for entry in history if key in entry]:
            axes.plot(*zip(*curve, strict=True), ".-", color=colour, label=label)
            axes.legend()
    axes.set(title="Loss", xlabel="step")
    axes.xaxis.get_major_locator().set_params(integer=True)
