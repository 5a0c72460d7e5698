"""The public structure of the answers."""

import os
from collections import Counter
from collections.abc import Hashable, Iterable, Mapping
from copy import copy
from dataclasses import replace
from functools import cached_property
from graphlib import CycleError
from itertools import pairwise
from numbers import Real
from pathlib import Path
from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike, NDArray

from offprints.shared.errors import InputError
from offprints.shared.exports import public
from offprints.shared.validate import check_choice

from .._adapters.cells import as_word
from .._adapters.poset_file import read_sections
from .._adapters.questions import Question, label_questions
from .._math.ball import norm
from .._math.domain import Domain, SingleLabel
from .._math.order import Order
from .sections import Section, sections_of

Pair = tuple[Hashable, Hashable]
PerRecord = Literal["many", "one", "one_leaf"]


@public
class Poset:
    """Yes-or-no answers, some of which imply others. It must not be learnt from the private data.

    Args:
        elements: The answers' names, which are also those of their columns.
        implies: Pairs `(u, v)`: a yes to u means a yes to v. What follows from them holds too.
    """

    def __init__(self, elements: Iterable[Hashable], implies: Iterable[Pair] = ()) -> None:
        self._elements = tuple(_listed(elements, "elements"))
        if not self._elements:
            raise InputError("A poset needs at least one element.")
        if unhashable := [
            element for element in self._elements if not isinstance(element, Hashable)
        ]:
            raise InputError(
                f"{unhashable[0]!r:.40} is no name for an element. Use text or a number."
            )
        if any(isinstance(name, str) and not name.strip() for name in self._elements):
            raise InputError("An element's name is empty. Name it, or leave it out.")
        if twice := [name for name, count in Counter(self._elements).items() if count > 1]:
            raise InputError(f"The element {twice[0]!r} is there twice. Keep one.")
        self._questions = tuple(map(Question, self._elements))
        self._order = self._order_of(_listed(implies, "implies"))
        self._single_labels: tuple[SingleLabel, ...] = ()
        self._declared_groups: dict[Hashable, list[Any]] = {}  # By column, from a file.

    @classmethod
    def from_skip_logic(cls, gates: Mapping[Any, Any]) -> "Poset":
        """A survey, in which a question is asked only after a yes to its gate.

        Args:
            gates: Each question's gate, or a list of gates that must all be yes, or None.
        """
        if not isinstance(gates, Mapping):
            raise InputError("Skip logic is a mapping from each question to its gate.")
        names, pairs = [], []
        for question, given in gates.items():
            required = given
            if not isinstance(given, list | tuple):
                required = [] if given is None else [given]
            names += [*required, question]
            pairs += [(question, gate) for gate in required]
        return cls([name for at, name in enumerate(names) if name not in names[:at]], pairs)

    @classmethod
    def from_taxonomy(
        cls,
        tree: Mapping[Any, Any],
        *,
        column: Hashable = None,
        separator: str = "|",
        per_record: PerRecord = "many",
    ) -> "Poset":
        """Categories, each of which implies those that it stands under.

        Args:
            tree: Each category's subcategories: a list, a mapping of the same kind, or None.
            column: The column that holds a record's categories, as a list or as text. Without it,
                each category has a column of yes and no.
            separator: What stands between the categories in such a text.
            per_record: "one" if a record has at most one category, besides those above it, and
                "one_leaf" if that also has no subcategories. Either allows far less noise.
        """
        check_choice("per_record", per_record, PerRecord)
        if not (isinstance(separator, str) and separator) or (column is None and separator != "|"):
            raise InputError(f"`separator` is {separator!r:.40}. Give a text, and a `column`.")
        branches: list[tuple[Hashable, Any]] = [(None, tree)]
        names, pairs = {}, []
        for parent, children in branches:  # It grows on the way.
            for child in children if isinstance(children, list | tuple) else [children]:
                entries = child.items() if isinstance(child, Mapping) else [(child, None)]
                for name, subtree in entries if child is not None else ():
                    if not isinstance(name, Hashable):
                        raise InputError(f"{name!r:.40} is no name for a category. Use text.")
                    names[name] = None
                    pairs += [] if parent is None else [(name, parent)]
                    branches.append((name, subtree))
        poset = cls(names, pairs)
        if column is not None:
            poset._questions = label_questions(poset.elements, poset._order, column, separator)
        if per_record != "many":
            name = f"the taxonomy of {poset.elements[0]!r}" if column is None else repr(column)
            members = tuple(range(len(poset)))
            poset._single_labels = (
                SingleLabel(members, poset._order, per_record == "one_leaf", name),
            )
        return poset

    @classmethod
    def from_thresholds(cls, thresholds: Mapping[Any, Iterable[float]]) -> "Poset":
        """Survival curves: for each column of numbers, a chain of elements such as `"age>=65"`."""
        if not isinstance(thresholds, Mapping):
            raise InputError("Thresholds are a mapping from each column to a list of numbers.")
        questions, pairs = [], []
        for column, given in thresholds.items():
            values = _listed(given, f"the thresholds of {column!r}")
            if not values or not all(_is_finite(value) for value in values):
                raise InputError(f"The thresholds of {column!r} are {values!r:.60}. Give numbers.")
            chain = [
                (f"{column}>={t:.15g}", Question(column, t)) for t in sorted(map(float, values))
            ]
            questions += chain
            pairs += [(high, low) for (low, _), (high, _) in pairwise(chain)]
        poset = cls([name for name, _ in questions], pairs)
        poset._questions = tuple(question for _, question in questions)
        return poset

    @classmethod
    def join(cls, *posets: "Poset", implies: Iterable[Pair] = ()) -> "Poset":
        """Several posets as one, with more implications. An element may be in more than one."""
        questions: dict[Hashable, Question] = {}
        for poset in posets:
            if not isinstance(poset, Poset):
                raise InputError(f"Found a {type(poset).__name__}. Write Poset.join(a, b).")
            for element, question in zip(poset.elements, poset._questions, strict=True):
                known = questions.get(element, question)
                if Question(element) not in (known, question) and known != question:
                    raise InputError(f"{element!r} is read from the data in two ways. Rename one.")
                questions[element] = question if known == Question(element) else known
        pairs = [pair for poset in posets for pair in poset.implies]
        joined = cls(questions, pairs + _listed(implies, "implies"))
        joined._questions = tuple(questions.values())
        number = {element: index for index, element in enumerate(joined.elements)}
        rules = [
            replace(rule, members=tuple(number[poset.elements[v]] for v in rule.members))
            for poset in posets
            for rule in poset._single_labels
        ]
        joined._single_labels = tuple(dict.fromkeys(rules))
        owners = Counter(v for rule in joined._single_labels for v in rule.members)
        if shared := [joined.elements[v] for v, count in owners.items() if count > 1]:
            raise InputError(f"{shared[0]!r} is in two taxonomies with `per_record`. Rename one.")
        for poset in posets:
            joined._declared_groups |= poset._declared_groups
        return joined

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Poset":
        """Read a TOML or JSON file with the constructors' arguments, or a table of implications."""
        sections = read_sections(Path(path))
        try:
            return _from_sections(cls, sections)
        except InputError as error:
            raise InputError(f"{path}: {error}") from error

    def with_words(
        self,
        *,
        yes: Iterable[Any] | None = None,
        no: Iterable[Any] | None = None,
        columns: Iterable[Hashable] | None = None,
    ) -> "Poset":
        """The same poset, read with an export's own words, such as "Checked" and "Unchecked".

        Args:
            yes: The words or codes for yes, in place of 1, true, t, yes and y. Case is ignored.
            no: Those for no, in place of 0, false, f, no and n. A gap is no as well.
            columns: The columns of yes and no that have these words. By default, all.
        """
        plain = {question.column for question in self._questions if question.is_yes_or_no}
        chosen = plain if columns is None else _listed(columns, "columns")
        if other := [
            name for name in chosen if not isinstance(name, Hashable) or name not in plain
        ]:
            raise InputError(f"{other[0]!r} is no column of yes and no. Correct the name.")
        if not chosen:
            raise InputError("There is no column of yes and no. Leave out `yes` and `no`.")
        given = {"yes": yes, "no": no}
        words = {key: _words(found, key) for key, found in given.items() if found is not None}
        poset = copy(self)
        vars(poset).pop("_sections", None)
        poset._questions = tuple(
            replace(q, **words) if q.is_yes_or_no and q.column in chosen else q
            for q in self._questions
        )
        for question in poset._questions:
            if both := (question.yes or set()) & (question.no or set()):
                raise InputError(
                    f"{min(map(str, both))!r} is a word for both yes and no. Keep one."
                )
        return poset

    @property
    def elements(self) -> tuple[Hashable, ...]:
        """The answers' names, in the order of all results."""
        return self._elements

    @property
    def implies(self) -> tuple[Pair, ...]:
        """The implications that follow from no others: the edges of the Hasse diagram."""
        return tuple((self._elements[u], self._elements[v]) for u, v in sorted(self._order.covers))

    def norm(self, change: ArrayLike, *, total: ArrayLike | None = None) -> float | NDArray:
        """The K-norm of a change in the counts. That of one valid record is at most 1.

        Args:
            change: Shape `(..., n)`, in the order of `elements`.
            total: The change in the number of records. Without it, the least norm over all.
        """
        points = np.asarray(change, dtype=float)
        if points.shape[-1:] != (len(self),):
            raise InputError(f"change has the shape {points.shape}. It needs (..., {len(self)}).")
        shape = points.shape[:-1]
        root = None if total is None else np.broadcast_to(total, shape).ravel()
        norms = norm(self._order, points.reshape(-1, len(self)), root)
        return norms.reshape(shape) if shape else float(norms[0])

    def __len__(self) -> int:
        return len(self._elements)

    def __repr__(self) -> str:
        return f"<Poset of {len(self)} elements and {len(self._order.covers)} implications>"

    @cached_property
    def _domain(self) -> Domain:
        return Domain(self._order, self._single_labels)

    @cached_property
    def _sections(self) -> list[Section]:
        return sections_of(self._domain, self._questions)

    def _order_of(self, implies: list[Any]) -> Order:
        number = {element: index for index, element in enumerate(self._elements)}
        for pair in implies:
            if not isinstance(pair, list | tuple | np.ndarray) or len(pair) != 2:
                raise InputError(f"implies holds {pair!r:.40}. Give pairs (u, v): u implies v.")
            for name in pair:
                if not isinstance(name, Hashable) or name not in number:
                    raise InputError(
                        f"{pair[0]!r} implies {pair[1]!r}, but {name!r} is no element. Add it to "
                        "the elements, or correct it."
                    )
        try:
            return Order.of(len(self), [(number[u], number[v]) for u, v in implies])
        except CycleError as error:
            cycle = " implies ".join(repr(self._elements[index]) for index in error.args[1])
            raise InputError(
                f"The implications form a cycle: {cycle}. Remove one, or keep one of the answers."
            ) from None


def _from_sections(cls: type[Poset], sections: dict[str, Any]) -> Poset:
    columns, taxonomies = sections.get("columns", {}), sections.get("taxonomy", {})

    def options(found: dict[str, Any], *keys: str) -> dict[str, Any]:
        return {key: found[key] for key in keys if key in found}

    parts = [cls(sections["elements"])] if sections.get("elements") else []
    if "skip_logic" in sections:
        parts.append(cls.from_skip_logic(sections["skip_logic"]))
    for column, tree in taxonomies.items():
        own = options(columns.get(column, {}), "separator", "per_record")
        parts.append(cls.from_taxonomy(tree, column=column, **own))
    if "thresholds" in sections:
        parts.append(cls.from_thresholds(sections["thresholds"]))
    poset = cls.join(*parts, implies=sections.get("implies", ()))
    if words := options(sections, "yes", "no"):
        poset = poset.with_words(**words)
    for column, found in columns.items():
        if column not in taxonomies and (own := options(found, "separator", "per_record")):
            raise InputError(f"{column!r} has no taxonomy, so no {min(own)}. Correct the name.")
        if words := options(found, "yes", "no"):
            poset = poset.with_words(**words, columns=[column])
    poset._declared_groups = {
        c: found["groups"] for c, found in columns.items() if "groups" in found
    }
    return poset


def _listed(values: Any, name: str) -> list[Any]:
    if isinstance(values, str | bytes) or not isinstance(values, Iterable):
        raise InputError(f"Found {values!r:.40} for {name}. Give a list.")
    return values.tolist() if isinstance(values, np.ndarray) else list(values)


def _words(values: Any, name: str) -> frozenset[str | None]:
    words = frozenset(map(as_word, listed := _listed(values, name)))
    if not words or None in words or (name == "yes" and "" in words):
        raise InputError(f"Found {listed!r:.40} for {name}. List words or numbers.")
    return words


def _is_finite(value: Any) -> bool:
    is_number = isinstance(value, Real) and not isinstance(value, bool)
    return is_number and -1e308 < value < 1e308  # math.isfinite raises for a larger integer.
