"""The valid records: those that respect the order, and have one category where that is declared."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from .order import Order, components, members_of, repair_records, set_of


@dataclass(frozen=True)
class SingleLabel:
    """A taxonomy in which a record has at most one category, and those that it stands under.

    Attributes:
        members: The poset's element for each of the taxonomy's.
        tree: The taxonomy's own order.
        leaves_only: Whether that category has no subcategories.
        name: For messages.
    """

    members: tuple[int, ...]
    tree: Order
    leaves_only: bool
    name: str = ""

    @cached_property
    def group(self) -> int:
        """The set of its elements."""
        return set_of(self.members)

    def patterns(self) -> set[int]:
        """The sets of its elements that a record may have."""
        return {0} | {
            set_of(self.members[v] for v in members_of(above | 1 << label))
            for label, above in enumerate(self.tree.above)
            if not (self.leaves_only and self.tree.below[label])
        }

    def broken_by(self, answers: NDArray) -> NDArray:
        """The mask of the records that have no such set. They must respect the order already."""
        own = answers[list(self.members)]
        lowest = own.copy()  # The categories that a record has without any below them.
        inner = [upper for upper, lowers in enumerate(self.tree.covered) if lowers]
        for upper in inner:
            lowest[upper] &= ~own[list(self.tree.covered[upper])].any(axis=0)
        broken = lowest.sum(axis=0, dtype=np.int32) > 1
        return broken | lowest[inner].any(axis=0) if self.leaves_only else broken


@dataclass(frozen=True)
class Domain:
    """All valid records. The noise must hide any one of them."""

    order: Order
    single_labels: tuple[SingleLabel, ...] = ()

    def __len__(self) -> int:
        return len(self.order)

    def parts(self, tied: Iterable[int] = ()) -> list[int]:
        """The sets of elements that no implication, single label or set in `tied` connects."""
        links = self.order.comparable
        for group in (*tied, *(rule.group for rule in self.single_labels)):
            for element in members_of(group):
                links[element] |= group
        return components(self.order.everything, links)

    def restricted(self, group: int) -> "Domain":
        """Some elements, numbered afresh. A valid record stays valid without the others."""
        if group == self.order.everything:
            return self
        number = {element: index for index, element in enumerate(members_of(group))}
        rules = tuple(
            replace(rule, members=tuple(number[v] for v in rule.members))
            for rule in self.single_labels
            if not rule.group & ~group
        )
        return Domain(self.order.restricted(group), rules)

    def records(self, most: int) -> list[int] | None:
        """Each valid record as the set of its yeses, or None if over `most` have to be tried.

        A record is known by its lowest yeses, of which no two are comparable or rival categories.
        """
        rivals = self.order.comparable
        for rule in self.single_labels:
            for element in rule.members:
                rivals[element] |= rule.group
        found = [(0, self.order.everything)]  # A record, and the elements that may still be added.
        for record, addable in found:  # It grows on the way.
            if len(found) + addable.bit_count() > most:
                return None
            for element in members_of(addable):
                later = addable & ~rivals[element] & -(2 << element)
                found.append((record | self.order.above[element] | 1 << element, later))
        allowed = [(rule.group, rule.patterns()) for rule in self.single_labels]
        return [r for r, _ in found if all(r & group in patterns for group, patterns in allowed)]

    def enforce_single_labels(self, answers: NDArray) -> list[tuple[SingleLabel, NDArray]]:
        """Take all of a taxonomy, and what implies it, from each record that breaks its rule.

        Args:
            answers: Records that respect the order, shape `(n, rows)`. They are changed in place.

        Returns:
            Each rule that was broken, with the mask of the records that did so.
        """
        found, rules = [], list(self.single_labels)
        while rules:
            rule = rules.pop()
            if (broken := rule.broken_by(answers)).any():
                found.append((rule, broken))
                answers[list(rule.members)] &= ~broken
                answers[:] = repair_records(self.order, answers, "clear")
                rules = list(self.single_labels)  # Clearing can break one that held.
        return found
