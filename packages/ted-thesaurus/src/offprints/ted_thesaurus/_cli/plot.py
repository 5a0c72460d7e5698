"""The similarity map: all cosines, with phrases that act alike next to each other."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from scipy.cluster import hierarchy

from offprints.shared.io.plot import figure

from .._method.thesaurus import Thesaurus


def draw_maps(maps: Sequence[tuple[str, Thesaurus]], path: Path) -> None:
    """Draw thesauruses of the same phrases side by side, in the first one's order."""
    first = maps[0][1]
    count = len(first.phrases)
    distances = 1 - np.nan_to_num(first.cosines)[np.triu_indices(count, 1)]
    order = hierarchy.leaves_list(hierarchy.linkage(distances, "average", optimal_ordering=True))
    names, cells = [first.phrases[index][:30] for index in order], np.ix_(order, order)
    side = max(5.5, 1.5 + 0.12 * count)

    with figure(path, panels=len(maps)) as panels:
        canvas = panels[0].figure
        canvas.set_size_inches(side * len(maps) + 1, side)
        for axes, (title, thesaurus) in zip(panels, maps, strict=True):
            image = axes.imshow(thesaurus.cosines[cells], cmap="RdBu", vmin=-1, vmax=1)
            axes.set_aspect("auto")  # With a fixed aspect, the layout cuts the longest label off.
            rows, columns = np.nonzero(thesaurus.opinions[cells])
            axes.plot(columns, rows, "o", ms=4, color="black", markeredgecolor="white", mew=0.6)
            axes.set_xticks(range(count), names, rotation=90)
            axes.set_yticks(range(count), names)
            axes.tick_params(labelsize=9 if count < 30 else 7)
            axes.set_xlabel("observed (a dot: flagged as similar or dissimilar)")
            axes.set_ylabel("asked")
            axes.set_title(title)
            axes.grid(False)
        canvas.colorbar(image, ax=panels, label="cosine", shrink=0.6)
