"""The figure of `xgnncert train`."""

from collections.abc import Sequence
from pathlib import Path

from offprints.shared.io import plot


def plot_training(losses: Sequence[float], path: Path) -> None:
    """Save the loss of each epoch."""
    with plot.figure(path) as (axes,):
        axes.plot(range(1, len(losses) + 1), losses, ".-", color=plot.OURS)
        axes.set(title="Loss on graphs and hybrids", xlabel="epoch")
        axes.xaxis.get_major_locator().set_params(integer=True)
