"""One form for every library's trees, and what it predicts."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from offprints.shared.errors import InputError

Array = NDArray[Any]
# The library's own probabilities: a column for each class, or of two classes for the second alone.
# Of a regressor, its predictions in one column.
Predict = Callable[[Array], Array]

MOST_COLUMNS = 2**22  # A file only states its width, and each column becomes an object.


@dataclass(frozen=True)
class Column:
    """One input of a model.

    Attributes:
        name: As in the model, or f0, f1 and so on.
        levels: The numbers that stand for a categorical input's categories.
        labels: The categories themselves, if the model knows them. If not, there may be more.
    """

    name: str
    levels: tuple[float, ...] | None = None
    labels: tuple[Any, ...] | None = None

    def label(self, value: float) -> Any:
        """A value as its user knows it."""
        return self._label_of_level.get(value, value)

    @cached_property
    def _label_of_level(self) -> dict[float, Any]:
        return dict(zip(self.levels or (), self.labels or (), strict=False))

    @property
    def has_text_labels(self) -> bool:
        """Whether some category is no number."""
        return not all(isinstance(label, int | float) for label in self.labels or ())


@dataclass(frozen=True, eq=False)
class Nodes:
    """A tree, or several end to end. Each array has a row for each node.

    Attributes:
        feature: The column that a node tests, or -1 at a leaf.
        cut: The first value that goes right, in the type to which the library casts its inputs.
        left: The left child's index.
        right: The right child's index.
        missing_left: Whether NaN goes left.
        uses_missing_range: Whether the forest's `missing_range` values go where NaN does.
        listed: A frozenset of categories if the split is categorical, or else None.
        value: What a leaf adds to each output: `(nodes, outputs)`.
    """

    feature: Array
    cut: Array
    left: Array
    right: Array
    missing_left: Array
    uses_missing_range: Array
    listed: Array
    value: Array

    def __getitem__(self, rows: Array) -> "Nodes":
        return Nodes(*(getattr(self, attribute.name)[rows] for attribute in fields(self)))


def join_trees(trees: Sequence[Nodes], width: int) -> tuple[Nodes, Array]:
    """Concatenate trees without their unreachable nodes. Returns the nodes and the roots."""
    if not trees:
        raise InputError("The model has no trees. Fit it first.")
    sizes = np.array([len(tree.feature) for tree in trees])
    names = [attribute.name for attribute in fields(Nodes)]
    nodes = Nodes(*(np.concatenate([getattr(tree, name) for tree in trees]) for name in names))
    roots, splits = sizes.cumsum() - sizes, nodes.feature >= 0
    children, starts = np.stack([nodes.left, nodes.right]), roots.repeat(sizes)
    is_inside = ((children > 0) & (children < sizes.repeat(sizes)))[:, splits].all()
    if not is_inside or nodes.feature.max() >= width or not np.isfinite(nodes.value).all():
        raise InputError("The model's trees are damaged. Save it again.")
    order, left, right, roots, _ = renumber_nodes(splits, *(children + starts), roots)
    return replace(nodes[order], left=left, right=right), roots


def renumber_nodes(splits: Array, left: Array, right: Array, roots: Array) -> tuple[Array, ...]:
    """Number the reachable nodes tree by tree, and level by level.

    Returns:
        Each one's old index, its children's new ones, the new roots, and each one's depth.
    """
    levels, trees = [roots], [np.arange(len(roots))]
    while (inner := splits[levels[-1]]).any():
        levels.append(np.concatenate([left[levels[-1][inner]], right[levels[-1][inner]]]))
        trees.append(np.tile(trees[-1][inner], 2))
        if sum(map(len, levels)) > len(splits):
            raise InputError("The model's trees are damaged: they hold a loop. Save it again.")
    by_tree = np.concatenate(trees).argsort(kind="stable")
    order = np.concatenate(levels)[by_tree]
    depth = np.arange(len(levels)).repeat(list(map(len, levels)))[by_tree]
    new = np.zeros(len(splits), dtype=np.int64)
    new[order] = np.arange(len(order))
    children = (new[np.where(splits, side, 0)[order]] for side in (left, right))
    return order, *children, new[roots], depth


@dataclass(frozen=True, eq=False)
class Forest:
    """A model whose margins are a base plus one leaf of each tree.

    Attributes:
        library: The name of the library that trained it.
        nodes: All trees.
        roots: Each tree's first node.
        base: The base margin of each class or, with two classes, of the second alone.
        link: From margins to the outputs. "mean" divides by the number of trees.
        columns: The inputs.
        classes: The labels of the classes. A regressor has none.
        input_type: The dtype to which the library casts inputs before it compares them.
        sum_type: The dtype in which it adds the leaves.
        listed_go_left: Which way a categorical split sends the categories that it lists.
        missing_range: The least and the greatest number that some nodes treat as missing.
        takes_nan: Whether the library accepts NaN as an input.
        frame_labels: The categories of each categorical column of the DataFrame that it was
            fitted on, if it is not known which columns those were.
        remark: What a user might not expect, such as that some trees are not used.
        seen_nan: The columns in which the model shows that it was trained with NaN.
        refuses_nan: Those in which a Pipeline does not accept it.
        node_missing_ranges: Each node's own `missing_range`, shape `(nodes, 2)`, in a Pipeline.
        range_goes_left: Whether that range goes left. After an imputer, NaN may go the other way.
        zeros_in_doubt: Whether it may be fed sparse matrices, whose zeros it takes for missing.
        calibration: A map from the margin to the probability that never falls, in place of `link`.
        threshold: The probability above which the model's own `predict` gives the second class.
        learns_from_rows: Whether its reading depends on the labels and the dtypes in the rows.
    """

    library: str
    nodes: Nodes
    roots: Array
    base: Array
    link: Literal["logistic", "softmax", "mean", "identity"]
    columns: tuple[Column, ...]
    classes: tuple[Any, ...]
    input_type: Any = field(kw_only=True)
    sum_type: Any = np.float64
    listed_go_left: bool = True
    missing_range: tuple[float, float] = (np.nan, np.nan)
    takes_nan: bool = True
    frame_labels: Sequence[Sequence[Any]] = ()
    remark: str = ""
    seen_nan: frozenset[int] = frozenset()
    refuses_nan: frozenset[int] = frozenset()
    node_missing_ranges: Array | None = None
    range_goes_left: Array | None = None
    zeros_in_doubt: bool = False
    calibration: Callable[[Array], Array] | None = None
    threshold: float = 0.5
    learns_from_rows: bool = False

    def accepts_nan(self, column: int) -> bool:
        """Whether the model can be given NaN in a column."""
        return self.takes_nan and column not in self.refuses_nan

    @cached_property
    def missing_ranges(self) -> Array:
        """The least and the greatest number that each node treats as missing, or NaN for none."""
        if self.node_missing_ranges is not None:
            return self.node_missing_ranges
        return np.where(self.nodes.uses_missing_range[:, None], self.missing_range, np.nan)

    def cast(self, values: Any) -> Array:
        """Inputs as the library compares them."""
        with np.errstate(over="ignore"):
            return np.asarray(values, dtype=np.float64).astype(self.input_type).astype(np.float64)

    def goes_left(self, at: Array, values: Array) -> Array:
        """Whether each node sends its value left. The two have one shape, and values are cast."""
        nodes = self.nodes
        left = values < nodes.cut[at]
        if (by_set := self.is_categorical[at]).any():
            pairs = zip(values[by_set].tolist(), nodes.listed[at[by_set]], strict=True)
            left[by_set] = [(value in members) == self.listed_go_left for value, members in pairs]
        ranges = self.missing_ranges[at]
        in_missing_range = (values >= ranges[..., 0]) & (values <= ranges[..., 1])
        range_left = nodes.missing_left if self.range_goes_left is None else self.range_goes_left
        left = np.where(in_missing_range, range_left[at], left)
        return np.where(np.isnan(values), nodes.missing_left[at], left)

    def margins(self, rows: Array) -> Array:
        """The raw scores before the link function, shape `(rows, outputs)`."""
        rows, nodes = self.cast(rows), self.nodes
        at = np.tile(self.roots, (len(rows), 1))
        while (moving := nodes.feature[at] >= 0).any():
            splits = at[moving]
            left = self.goes_left(splits, rows[moving.nonzero()[0], nodes.feature[splits]])
            at[moving] = np.where(left, nodes.left[splits], nodes.right[splits])
        return self.base + np.stack([nodes.value[leaves].sum(axis=0) for leaves in at])

    def probabilities(self, margins: Array) -> Array:
        """Apply the link function to margins."""
        if self.calibration:
            return self.calibration(margins)
        if self.link == "identity":
            return margins
        if self.link == "mean":
            return margins / len(self.roots)
        if self.link == "logistic":
            return np.exp(-np.logaddexp(0, -margins))
        return np.exp(margins - np.logaddexp.reduce(margins, axis=1, keepdims=True))

    def margin_error(self, margins: Array) -> Array:
        """A bound on the rounding in what a calibration is given, as a distance between margins."""
        # Near 1, a small step in a probability is a long one in the margin.
        stretch = 2 + np.exp(np.minimum(margins, 700)) if self.link == "logistic" else abs(margins)
        return self.rounding + 8 * np.finfo(self.sum_type).eps * stretch

    @cached_property
    def is_categorical(self) -> Array:
        """For each node, whether it splits on a set of categories."""
        return np.not_equal(self.nodes.listed, np.array(None))

    @cached_property
    def splits_by_column(self) -> list[Array]:
        """The nodes that test each column."""
        order = self.nodes.feature.argsort(kind="stable")
        starts = np.searchsorted(self.nodes.feature[order], np.arange(len(self.columns)))
        return np.split(order, starts)[1:]

    @cached_property
    def rounding(self) -> float:
        """A bound on how far the library's own sum can be from the exact margin."""
        largest = np.maximum.reduceat(np.abs(self.nodes.value), self.roots)
        partial_sums = np.abs(self.base) + largest.cumsum(axis=0)
        # Each addition rounds by half a unit in the last place. The rest is for scaled leaves, and
        # for a base that is added last.
        total = (partial_sums * (largest > 0)).sum(axis=0) + 4 * partial_sums[-1]
        return float(total.max() * np.finfo(self.sum_type).eps)


def columns_of(names: Sequence[str] | None, width: int) -> list[Column]:
    """Numeric columns, with names for a model that has none."""
    if not 0 < width <= MOST_COLUMNS:
        raise InputError(f"The model has {width:,} features, and up to {MOST_COLUMNS:,} are read.")
    if names and len(names) != width:
        raise InputError(f"The model names {len(names)} of {width:,} features. Save it again.")
    return [Column(str(name)) for name in names or (f"f{index}" for index in range(width))]


def categorical_column(
    column: Column, nodes: Nodes, index: int, labels: Sequence[Any] | None
) -> Column:
    """A column whose categories are numbered from 0. Without labels, those that splits list."""
    if labels:
        return Column(column.name, tuple(map(float, range(len(labels)))), tuple(labels))
    listed = set().union(*(members for members in nodes.listed[nodes.feature == index] if members))
    return Column(column.name, tuple(map(float, sorted(listed or {0}))))


def labelled_column(name: str, labels: Sequence[Any]) -> Column:
    """A categorical column. Numbers stand for themselves, and other labels are numbered from 0."""
    are_numbers = all(isinstance(label, int | float) for label in labels)
    levels = labels if are_numbers else range(len(labels))
    return Column(name, tuple(map(float, levels)), tuple(labels))


def columns_tested(nodes: Nodes, chosen: Array) -> frozenset[int]:
    """The columns that the splits in a mask test."""
    return frozenset(np.unique(nodes.feature[chosen & (nodes.feature >= 0)]).tolist())


def one_output(values: Array, output: int, outputs: int) -> Array:
    """Leaf values of shape `(nodes, outputs)`, for a tree that adds to one class's margin."""
    spread = np.zeros((len(values), outputs))
    spread[:, output] = values
    return spread


def bits_of(words: Any) -> list[int]:
    """The set bits of a list of 32-bit words, the lowest first."""
    octets = np.asarray(words, dtype="<u4").view(np.uint8)
    return np.flatnonzero(np.unpackbits(octets, bitorder="little")).tolist()
