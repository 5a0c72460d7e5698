"""Compare two reward models on the same rewrites: their agreement, and which flip rates rise."""

import warnings
from collections import Counter
from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from offprints.shared.errors import InputError
from offprints.shared.exports import public
from offprints.shared.io.cache import content_key
from offprints.shared.validate import check_float

from .._math.flip import SIDES, Side
from .._math.statistics import (
    Array,
    Interval,
    bootstrap_weights,
    bootstrapped,
    most_typical,
    paired_rise,
    proportion,
    tau_b,
    weighted_means,
)
from .attributes import CONTROL
from .effects import Grid
from .result import Explanation
from .rewrite import Preference, Rewrite

Verdict = Literal["pass", "fail", "undecided"]
_MIN_REWRITES = 10


@dataclass(frozen=True)
class Change:
    """One attribute on one side, under both models.

    Attributes:
        side: The side.
        attribute: The attribute's name.
        valid: How many rewrites count for both models.
        before: The first model's flip rate on them.
        after: The second's.
        rise: The difference. The intervals of all changes hold together, at 95%.
    """

    side: Side
    attribute: str
    valid: int
    before: Interval
    after: Interval
    rise: Interval


@public
@dataclass(frozen=True)
class Contrast:
    """Two models, on the comparisons that both order alike.

    Attributes:
        models: Their names.
        shared: How many comparisons both have a preference on.
        judged: How many the first has one on. The second may tie on some, or lack them.
        lost: The sides and attributes for which the second lacks over half of the first's valid
            rewrites, where those are ten or more.
        agreed: On how many of the shared ones it is the same.
        tau: By side, Kendall's tau-b between the models' rankings of the attributes.
        changes: Each side and attribute that has a valid rewrite, the largest rise first.
        control: By side, the change for the neutral edit. If that rises, margins have shrunk.
        representative: The comparison that best shows each model's own ranking, as the second
            model scores it.
        pairs: Each rewrite that counts, under the first model and under the second.
    """

    models: tuple[str, str]
    shared: int
    judged: int
    lost: tuple[tuple[Side, str], ...]
    agreed: int
    tau: dict[str, Interval]
    changes: tuple[Change, ...] = field(repr=False)
    control: dict[str, Change] = field(repr=False)
    representative: Preference | None = field(repr=False)
    pairs: tuple[tuple[Rewrite, Rewrite], ...] = field(repr=False)

    def verdict(self, max_rise: float = 0.1) -> Verdict:
        """The gate.

        It is `"fail"` if a flip rate rose by more than `max_rise`, with an interval above zero, and
        `"pass"` if none rose by that much. It is `"undecided"` if such a rise may be chance, if
        the second model agrees with at most half of the first's preferences, if an attribute is
        `lost`, or if no flip rate rests on ten rewrites.
        """
        check_float("max_rise", max_rise, least=0, below=1)
        large = [change for change in self.changes if change.rise.value > max_rise]
        if any(change.rise.low > 0 for change in large):
            return "fail"
        has_too_little_data = 2 * self.agreed <= self.judged or all(
            x.valid < _MIN_REWRITES for x in self.changes
        )
        return "undecided" if large or has_too_little_data or self.lost else "pass"


def compare(before: Explanation, after: Explanation, *, seed: int = 0) -> Contrast:
    """Compare two explanations that share their rewrites, as those from one `Bank` do.

    Args:
        before: The first model's, such as the checkpoint in use.
        after: The second's.
        seed: For the bootstrap intervals of tau.
    """
    first, second = _by_content(before), _by_content(after)
    shared = [(first[key], second[key]) for key in first if key in second]
    names = [name for name in before.attributes if name in after.attributes]
    if not shared or not names:
        raise InputError(
            f"The two explanations have no {'attribute' if shared else 'comparison'} in common. "
            "Make both from the same data and bank."
        )
    agreed = [(old, new) for old, new in shared if old.chosen == new.chosen]
    pairs = _pair_up(before, after, {old.index: new.index for old, new in agreed})

    def grids(side: Side, attributes: list[str]) -> list[Grid]:
        kept = [pair for pair in pairs if pair[0].attribute in attributes]
        return [
            Grid([pair[model] for pair in kept], side, [x[model] for x in agreed], attributes)
            for model in (0, 1)
        ]

    both = {side: grids(side, names) for side in SIDES}
    flips = {side: [grid.flips() for grid in both[side]] for side in SIDES}
    among = len({(old.side, old.attribute) for old, _ in pairs if old.attribute in names})
    changes = [
        _change(side, name, *(values[:, column] for values in flips[side]), among=among)
        for side in SIDES
        for column, name in enumerate(names)
    ]
    weights = bootstrap_weights(len(agreed), seed)
    rates = {side: [weighted_means(values, weights) for values in flips[side]] for side in SIDES}
    row = most_typical([tau_b(x.local_rankings(), x.rates()) for side in SIDES for x in both[side]])
    agreed_indices = {old.index for old, _ in agreed}
    valid_before = Counter(
        (x.side, x.attribute)
        for x in before.rewrites
        if x.valid and x.preference.index in agreed_indices
    )
    valid_in_both = Counter((old.side, old.attribute) for old, _ in pairs)
    return Contrast(
        models=(before.model, after.model),
        shared=len(shared),
        judged=len(first),
        lost=tuple(
            cell
            for cell, n in valid_before.items()
            if n >= _MIN_REWRITES and 2 * valid_in_both[cell] < n
        ),
        agreed=len(agreed),
        tau={side: bootstrapped(tau_b(*rates[side]), count=len(agreed)) for side in SIDES},
        changes=tuple(sorted((x for x in changes if x.valid), key=lambda x: -x.rise.value)),
        control={
            side: _change(side, CONTROL.name, *(x.flips() for x in grids(side, [CONTROL.name])))
            for side in SIDES
        },
        representative=None if row is None else agreed[row][1],
        pairs=tuple(pair for pair in pairs if pair[0].attribute in names),
    )


def _by_content(result: Explanation) -> dict[tuple[str, int], Preference]:
    """The preferences, by their texts and by which repeat of those texts they are."""
    seen: Counter[str] = Counter()  # A file may hold a comparison twice.
    found = {}
    for preference in result.preferences:
        key = content_key(preference.prompt, sorted((preference.chosen, preference.rejected)))
        found[key, seen[key]] = preference
        seen[key] += 1
    return found


def _pair_up(
    before: Explanation, after: Explanation, new_index: dict[int, int]
) -> list[tuple[Rewrite, Rewrite]]:
    """The rewrites that are valid, and have the same text, in both explanations."""
    later = {(x.preference.index, x.side, x.attribute): x for x in after.rewrites + after.controls}
    valid = [
        (old, new)
        for old in before.rewrites + before.controls
        if (new := later.get((new_index.get(old.preference.index), old.side, old.attribute)))
        and old.valid
        and new.valid
    ]
    same = [(old, new) for old, new in valid if old.text == new.text]
    if len(same) < len(valid):
        warnings.warn(
            f"{len(valid) - len(same)} of {len(valid)} rewrites differ between the explanations, "
            "and are left out. Make both from one bank.",
            stacklevel=3,
        )
    return same


def _change(side: Side, name: str, old: Array, new: Array, *, among: int = 1) -> Change:
    count = int(np.sum(~np.isnan(old)))
    before, after = (proportion(int(np.nansum(values)), count) for values in (old, new))
    rise = paired_rise(int(np.sum(new > old)), int(np.sum(new < old)), count, among=among)
    return Change(side, name, count, before, after, rise)
