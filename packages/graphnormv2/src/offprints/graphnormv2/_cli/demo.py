"""The paper's picture: 256 linear layers with random weights, on Zachary's karate club."""

import statistics
from collections.abc import Callable
from dataclasses import astuple, dataclass

import torch
from torch_geometric.data import Data
from torch_geometric.datasets import KarateClub

from .._math.measures import Smoothness
from .._method.config import Recipe
from .commands import probe_untrained

DEPTH, WIDTH, DRAWS = 256, 8, 5
ARMS = ("none", "residual", "batch", "pair", "graphnormv2", "graphnormv2+residual")
_COLLAPSED = 1e-6


@dataclass(frozen=True)
class Demo:
    """Each arm's measures by layer, as medians over the draws of features and weights."""

    curves: dict[str, list[Smoothness]]
    conclusion: str


def run_demo(seed: int, progress: Callable[[int, int], None]) -> Demo:
    """Probe each arm, on the same random features and weights."""
    edges, generator = KarateClub().get(0)["edge_index"], torch.Generator().manual_seed(seed)
    graphs = [
        Data(x=torch.randn(34, WIDTH, generator=generator).double(), edge_index=edges)
        for _ in range(DRAWS)
    ]
    curves = {}
    for arm in ARMS:
        progress(len(curves), len(ARMS))
        draws = [
            probe_untrained(graph, arm, DEPTH, Recipe(width=WIDTH), "none", seed + draw).measures
            for draw, graph in enumerate(graphs)
        ]
        curves[arm] = [
            Smoothness(*map(statistics.median, zip(*map(astuple, layer), strict=True)))
            for layer in zip(*draws, strict=True)
        ]
    return Demo(curves, _conclude({arm: curve[-1] for arm, curve in curves.items()}))


def _conclude(last: dict[str, Smoothness]) -> str:
    def named(test: Callable[[Smoothness], bool]) -> str:
        return ", ".join(repr(arm) for arm, measure in last.items() if test(measure)) or "no arm"

    collapsed = named(lambda measure: measure.share < _COLLAPSED)
    low_rank = named(lambda measure: measure.share >= _COLLAPSED and measure.rank < WIDTH)
    full_rank = named(lambda measure: measure.rank == WIDTH)
    return (
        f"After {DEPTH} layers the features have collapsed onto the dominant eigenvector with "
        f"{collapsed}. They stay clear of it, but lose rank, with {low_rank}. They keep their full "
        f"rank of {WIDTH} with {full_rank}. An untrained GraphNormV2 centres as batch norm does; "
        "`graphnormv2 compare` shows what training it adds."
    )
