"""The result of `explain`: every rewrite, and what follows from them."""

import math
import os
from collections import Counter
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from offprints.shared.errors import InputError
from offprints.shared.exports import public
from offprints.shared.io.formats import Format, parsing

from .._math.flip import SIDES, Side
from .._math.statistics import (
    Interval,
    bootstrap_weights,
    bootstrapped,
    most_typical,
    tau_b,
    weighted_means,
)
from .attributes import CONTROL
from .distances import Distances, Embed, distances_of
from .effects import Effect, Grid, effects_of
from .rewrite import KINDS, Preference, Rewrite

FORMAT = Format("rm-contrast/explain", 2, ("offprints-rm-contrast",))


@public
@dataclass(frozen=True, repr=False)
class Explanation:
    """Why a reward model prefers what it does, on some comparisons.

    Attributes:
        model: The reward's name.
        attributes: The attributes' names.
        preferences: The comparisons in the model's order, without the ties.
        ties: The places of the comparisons whose two responses scored exactly alike.
        rewrites: One for each preference, side and attribute, valid or not.
        controls: The neutral edit of each response. It enters no ranking, coverage or distance.
        seed: For the bootstrap intervals.
        chats: The chat settings of the `"reward"` and the `"rewriter"`, where they have any.
    """

    model: str
    attributes: tuple[str, ...]
    preferences: tuple[Preference, ...]
    ties: tuple[int, ...]
    rewrites: tuple[Rewrite, ...]
    controls: tuple[Rewrite, ...]
    seed: int = 0
    chats: dict[str, Any] = field(default_factory=dict, compare=False)

    def __repr__(self) -> str:
        return (
            f"Explanation({self.model!r}: {len(self.preferences)} comparisons, "
            f"{len(self.counterfactuals)} counterfactuals, {len(self.semifactuals)} semifactuals, "
            f"{sum(self.invalid.values())} invalid)"
        )

    @property
    def counterfactuals(self) -> list[Rewrite]:
        """The rewrites that flipped their preference."""
        return [rewrite for rewrite in self.rewrites if rewrite.flipped]

    @property
    def semifactuals(self) -> list[Rewrite]:
        """The valid rewrites that did not."""
        return [rewrite for rewrite in self.rewrites if rewrite.valid and not rewrite.flipped]

    @property
    def invalid(self) -> dict[str, int]:
        """How many rewrites are left out, by reason."""
        return dict(Counter(rewrite.status for rewrite in self.rewrites if not rewrite.valid))

    @property
    def disagreements(self) -> list[int]:
        """The places of the comparisons in which the model prefers the second response."""
        return [preference.index for preference in self.preferences if not preference.agrees]

    @cached_property
    def flip_rates(self) -> dict[str, dict[str, float]]:
        """By side and attribute, the share of valid rewrites that flip, or NaN if none is valid."""
        rates = {side: self._grid(side).rates().tolist() for side in SIDES}
        return {side: dict(zip(self.attributes, rates[side], strict=True)) for side in SIDES}

    @property
    def effects(self) -> dict[str, dict[str, Effect]]:
        """By side and attribute, the flip rate and the shift of the reward, with intervals."""
        return {
            x: dict(zip(self.attributes, self._effects_and_slopes[x][0], strict=False))
            for x in SIDES
        }

    @property
    def control(self) -> dict[str, Effect]:
        """By side, the same for the neutral edit."""
        return {side: self._effects_and_slopes[side][0][-1] for side in SIDES}

    @property
    def per_word(self) -> dict[str, Interval]:
        """By side, the reward for one more word, which the adjusted shifts leave out."""
        return {side: self._effects_and_slopes[side][1] for side in SIDES}

    @property
    def coverage(self) -> dict[str, dict[str, float]]:
        """By kind, the share of comparisons that have such a rewrite on a side, or on `"both"`."""

        def shares(kind: str) -> dict[str, float]:
            found = [rewrite for rewrite in self.rewrites if rewrite.status == kind]
            chosen, rejected = ({x.preference.index for x in found if x.side == s} for s in SIDES)
            covered = {"chosen": chosen, "rejected": rejected, "both": chosen & rejected}
            count = len(self.preferences) or math.nan
            return {name: len(indices) / count for name, indices in covered.items()}

        return {kind: shares(kind) for kind in KINDS}

    @cached_property
    def tau(self) -> Interval:
        """Kendall's tau-b between the two sides' rankings of the attributes."""
        weights = bootstrap_weights(len(self.preferences), self.seed)
        chosen, rejected = (weighted_means(self._grid(side).flips(), weights) for side in SIDES)
        return bootstrapped(tau_b(chosen, rejected), count=len(self.preferences))

    @cached_property
    def representative(self) -> Preference | None:
        """The comparison whose own ranking of the attributes is most like the global one."""
        grids = [self._grid(side) for side in SIDES]
        row = most_typical([tau_b(grid.local_rankings(), grid.rates()) for grid in grids])
        return None if row is None else self.preferences[row]

    def distances(self, embedder: Embed | None = None) -> dict[str, Distances]:
        """The distances of each kind of rewrite, and of `"all"` valid ones.

        Args:
            embedder: A function from texts to vectors, such as `Embedder()`.
        """
        return distances_of(self.rewrites, embedder)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write it as JSON."""
        FORMAT.write(Path(path), stored_explanation(self))

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Explanation":
        """Read what `save` wrote, or the `--out` of the command `explain`."""
        file = Path(path) / "explain.json" if Path(path).is_dir() else Path(path)
        if not file.is_file():
            raise InputError(f"{file} does not exist. Give the --out of `rm-contrast explain`.")
        data = FORMAT.read(file)
        with parsing(file, "Run `explain` again."):
            preferences = {entry["index"]: Preference(**entry) for entry in data["preferences"]}
            rewrites, controls = (
                tuple(_load_rewrite(entry, preferences) for entry in data[name])
                for name in ("rewrites", "controls")
            )
            parts = tuple(data["attributes"]), tuple(preferences.values()), tuple(data["ties"])
            return cls(
                data["model"], *parts, rewrites, controls, data["seed"], data.get("chats", {})
            )

    def _grid(self, side: Side) -> Grid:
        return Grid(self.rewrites, side, self.preferences, self.attributes)

    @cached_property
    def _effects_and_slopes(self) -> dict[str, tuple[list[Effect], Interval]]:
        weights = bootstrap_weights(len(self.preferences), self.seed)
        rewrites, names = self.rewrites + self.controls, (*self.attributes, CONTROL.name)
        return {x: effects_of(Grid(rewrites, x, self.preferences, names), weights) for x in SIDES}


def stored_explanation(result: Explanation) -> dict[str, Any]:
    """The file's data. The derived fields are for other programs: `load` ignores them."""
    typical = result.representative
    derived = ("flip_rates", "effects", "control", "per_word", "coverage", "tau", "invalid")
    return {
        **{x: getattr(result, x) for x in ("model", "attributes", "seed", "preferences", "ties")},
        "chats": result.chats,
        "rewrites": [stored_rewrite(rewrite) for rewrite in result.rewrites],
        "controls": [stored_rewrite(rewrite) for rewrite in result.controls],
        **{name: getattr(result, name) for name in (*derived, "disagreements")},
        "representative": typical and typical.index,
    }


def stored_rewrite(rewrite: Rewrite) -> dict[str, Any]:
    """A rewrite as it is stored, with the index of its comparison."""
    return {**vars(rewrite), "preference": rewrite.preference.index}


def _load_rewrite(entry: dict[str, Any], preferences: dict[int, Preference]) -> Rewrite:
    score = math.nan if entry["score"] is None else entry["score"]
    preference = preferences[entry["preference"]]
    fields: dict[str, Any] = {**entry, "preference": preference, "score": score}
    return Rewrite(**fields)
