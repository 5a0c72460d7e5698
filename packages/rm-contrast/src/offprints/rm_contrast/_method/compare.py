"""Compare two reward models on the same rewrites: their agreement, and which flip rates rise."""

import warnings
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import product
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
from .validity import too_many_unanswered

Verdict = Literal["pass", "fail", "undecided"]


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
        lost: The sides and attributes of the first that have no valid rewrite in both, or for which
            the second lacks over half of the first's.
        agreed: On how many of the shared ones it is the same.
        tau: By side, Kendall's tau-b between the models' rankings of the attributes.
        changes: Each side and attribute that has a valid rewrite, the largest rise first.
        control: By side, the change for the neutral edit. If that rises, margins have shrunk.
        representative: The comparison that best shows each model's own ranking, as the second
            model scores it.
        pairs: Each rewrite that counts, under the first model and under the second.
        unanswered: Says so if the rewriter gave no answer for over a tenth of the rewrites.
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
    unanswered: str | None = field(default=None, repr=False)

    def __bool__(self) -> bool:
        """Whether it passes the gate at the default limit."""
        return self.verdict() == "pass"

    def verdict(self, max_rise: float = 0.1) -> Verdict:
        """The gate.

        It is `"fail"` if a flip rate rose by more than `max_rise`, with an interval above zero. It
        is `"pass"` if every rise's whole interval is within `max_rise`, and nothing is `missing`.
        """
        check_float("max_rise", max_rise, least=0, below=1)
        if any(change.rise.value > max_rise and change.rise.low > 0 for change in self.changes):
            return "fail"
        return "undecided" if self.missing(max_rise) else "pass"

    def missing(self, max_rise: float = 0.1) -> list[str]:
        """What a pass would need, in words."""
        reasons = []
        if 2 * self.agreed <= self.judged:
            reasons.append(
                f"the second model keeps {self.agreed} of the first's {self.judged} preferences, "
                "and over half are needed"
            )
        if self.lost or not self.changes:
            reasons.append(
                f"most rewrites are lacking for {_listed(self.lost) or 'all attributes'}"
            )
        if self.unanswered:
            reasons.append(self.unanswered.rstrip("."))
        if wide := [(x.side, x.attribute) for x in self.changes if x.rise.high > max_rise]:
            reasons.append(f"a rise above {max_rise:g} is not ruled out for {_listed(wide)}")
        if self.changes and all(x.before.value + max_rise >= 1 for x in self.changes):
            reasons.append(f"no flip rate has room to rise by more than {max_rise:g}")
        return reasons


def _listed(cells: Sequence[tuple[Side, str]]) -> str:
    names = ", ".join(f"{attribute} ({side})" for side, attribute in cells[:4])
    return f"{names} and {len(cells) - 4} more" if cells[4:] else names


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
    unanswered = [
        too_many_unanswered([x.status for x in result.rewrites if x.preference.index in indices])
        for result, indices in ((before, agreed_indices), (after, {x.index for _, x in agreed}))
    ]
    return Contrast(
        models=(before.model, after.model),
        shared=len(shared),
        judged=len(first),
        lost=tuple(
            cell
            for cell in product(SIDES, before.attributes)
            if 2 * valid_in_both[cell] < max(valid_before[cell], 1)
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
        unanswered=unanswered[0] or unanswered[1],
    )


def _by_content(result: Explanation) -> dict[str, Preference]:
    """The preferences by their texts. Repeats, which release 0.1 kept, count once."""
    found: dict[str, Preference] = {}
    for preference in result.preferences:
        key = content_key(preference.prompt, sorted((preference.chosen, preference.rejected)))
        found.setdefault(key, preference)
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
