"""The parts of a poset whose records are made valid and counted apart from the others'."""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from .._adapters.batch import Batch
from .._adapters.columns import coded
from .._adapters.questions import Answers, LabelReader, Question, Reader
from .._math.domain import Domain
from .._math.order import members_of, set_of

CELLS = 2**22  # Answers in memory at once.
_MOST_ANSWERS = 2**27  # The same for a taxonomy, which seldom comes near it.
_NARROW = 32  # For up to this many elements, finding equal rows costs more than it saves.


@dataclass(frozen=True)
class Section:
    """Elements that share no implication or column with any others.

    Attributes:
        elements: Their numbers in the poset.
        domain: Their valid records.
        readers: Each column's name, its reader, and the places in `elements` that it fills.
    """

    elements: list[int]
    domain: Domain
    readers: list[tuple[Hashable, Reader, list[int]]]

    @property
    def is_one_taxonomy(self) -> bool:
        """Whether all of it is read from one column of categories."""
        return len(self.readers) == 1 and isinstance(self.readers[0][1], LabelReader)

    def joined(self, parts: Sequence[Answers], rows: int) -> Answers:
        """The readers' answers as one table. A large taxonomy is not written out for each row."""
        if self.is_one_taxonomy:
            return parts[0]
        codes, examples = None, None
        if any(part.codes is not None and len(part.table) > _NARROW for part in parts):
            codes, examples = _equal_rows(parts, rows)
        table = np.empty((len(self.elements), rows if examples is None else len(examples)), bool)
        for (_, _, places), part in zip(self.readers, parts, strict=True):
            table[places] = part.by_row() if examples is None else part.of_rows(examples)
        return Answers(table, codes)


def sections_of(domain: Domain, questions: Sequence[Question]) -> list[Section]:
    """One for each part with a column of categories, and one for all the rest."""
    sharing: dict[Hashable, list[int]] = {}
    for element, question in enumerate(questions):
        sharing.setdefault(question.reader, []).append(element)
    labels = set_of(v for v, question in enumerate(questions) if question.labels is not None)
    groups = [part for part in domain.parts(map(set_of, sharing.values())) if part & labels]
    sections = []
    for group in filter(None, [*groups, domain.order.everything - sum(groups)]):
        place = {element: index for index, element in enumerate(members_of(group))}
        readers = []
        for elements in (elements for elements in sharing.values() if elements[0] in place):
            first, own = questions[elements[0]], [questions[v] for v in elements]
            readers.append((first.column, first.reader[0](own), [place[v] for v in elements]))
        sections.append(Section(list(place), domain.restricted(group), readers))
    return sections


def batch_rows(sections: Sequence[Section]) -> int:
    """How many rows to take at once. A lone column of categories is left to `small_enough`."""
    width = sum(1 if section.is_one_taxonomy else len(section.elements) for section in sections)
    columns = sum(len(section.readers) for section in sections)
    return min(max(min(CELLS // columns, _MOST_ANSWERS // 4 // width), 2**13), 2**19)


def small_enough(batch: Batch, sections: Sequence[Section]) -> Iterator[Batch]:
    """The batch, in pieces if a large taxonomy's column has too many different cells."""
    columns, rows = dict(batch.columns), len(batch)
    for section in sections:
        if section.is_one_taxonomy:
            name, most = section.readers[0][0], max(_MOST_ANSWERS // len(section.elements), 1000)
            columns[name] = found = coded(columns[name])
            rows = min(rows, most) if len(found.values) > most else rows
    return replace(batch, columns=columns).split(rows)


def yeses(answers: Answers, rows: NDArray | slice, groups: NDArray | None, size: int) -> NDArray:
    """The number of these rows that say yes, shape `(size, elements)`, for `size` groups."""
    if answers.codes is None:
        table = answers.table if isinstance(rows, slice) else answers.table.take(rows, axis=1)
        if groups is None:
            return np.array([list(map(np.count_nonzero, table))])
        return np.array([np.bincount(groups[yes.nonzero()], minlength=size) for yes in table]).T
    (width, count), codes = answers.table.shape, answers.codes[rows]
    elements, patterns = np.divmod(np.flatnonzero(answers.table), count)
    if groups is None:
        weights = np.bincount(codes, minlength=count)[patterns]
        return np.bincount(elements, weights, width).astype(np.int64)[None]
    from scipy.sparse import csr_array  # It is slow to import.

    by_pattern = csr_array((np.ones(len(codes), np.int64), (groups, codes)), (size, count))
    table = csr_array((np.ones(len(elements), np.int64), (patterns, elements)), (count, width))
    return (by_pattern @ table).toarray()


def _equal_rows(parts: Sequence[Answers], rows: int) -> tuple[NDArray, NDArray]:
    """A code that only rows with the same answers share, and one row for each code."""
    codes, count = np.zeros(rows, np.int64), 1
    for part in parts:
        # Without codes it is one answer or a chain of thresholds, which its yeses' number settles.
        own = part.table.sum(axis=0) if part.codes is None else part.codes
        size = int(own.max()) + 1
        if count * size >= 2**62:
            codes, count = coded(codes).codes.astype(np.int64), rows
        codes, count = codes * size + own, count * size
    found = coded(codes)
    examples = np.empty(len(found.values), np.intp)
    examples[found.codes] = np.arange(rows)
    return found.codes, examples
