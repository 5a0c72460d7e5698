"""The commands' options. Nothing heavy is imported here."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Literal

from cyclopts import Parameter, validators
from cyclopts.types import PositiveFloat

from offprints.shared.cli.options import Seed, Switch, up_to
from offprints.shared.errors import InputError
from offprints.shared.validate import check_limit

from .._method.limits import MOST_EDGES, MOST_EPOCHS, MOST_FLIPS, MOST_GROUPS, MOST_PER_BATCH

Precision = Annotated[
    Literal["float32", "float64"],
    Parameter(help="Of the model. In half precision, rounding would decide the votes."),
]


@Parameter(name="*")
@dataclass(frozen=True, kw_only=True)
class TrainOptions:
    """The options that determine a trained model.

    Args:
        layer: The kind of message passing.
        width: Features in each layer.
        depth: The number of layers.
        epochs: Passes over the graphs.
        hybrids: Hybrids of each graph that an epoch draws. The paper takes all.
        learning_rate: Adam's learning rate.
        batch_size: Graphs and hybrids in a step.
        balance: Weigh the loss so that all classes count alike.
        held_out: The share of each class that is kept for the test.
        groups: The number of groups, and so of hybrids.
        padding: The share of the groups whose pairs are added to a hybrid.
        hash: The hash function that puts pairs of nodes into groups.
        seed: For the split, the weights, the padding and the training.
    """

    layer: Literal["gcn", "gin", "sage"] = "gcn"
    width: Annotated[int, up_to(2**14)] = 32
    depth: Annotated[int, up_to(1000)] = 3
    epochs: Annotated[int, up_to(MOST_EPOCHS)] = 20
    hybrids: Annotated[int, up_to(MOST_GROUPS, least=0)] = 1
    learning_rate: PositiveFloat = 0.01
    batch_size: Annotated[int, up_to(MOST_PER_BATCH)] = 64
    balance: Switch = False
    held_out: Annotated[float, Parameter(validator=validators.Number(gte=0, lt=1))] = 0.2
    groups: Annotated[int, up_to(MOST_GROUPS)] = 70
    padding: Annotated[float, Parameter(validator=validators.Number(gte=0, lte=1))] = 0.3
    hash: Literal["md5", "sha1", "sha256"] = "md5"
    seed: Seed = 0

    def check(self) -> None:
        """Refuse options that do not go together."""
        check_limit("--depth times the square of --width", self.depth * self.width**2, 10**8)
        if self.hybrids > self.groups:
            raise InputError(f"--hybrids is {self.hybrids}. Give at most --groups, {self.groups}.")


@Parameter(name="*")
@dataclass(frozen=True, kw_only=True)
class ExplainOptions:
    """The options that determine an explanation, and which checks are run.

    Args:
        k: Edges in an explanation.
        explainer: The base explainer.
        vote_share: The share of its pairs for which a hybrid votes.
        attacker: With keeps-explanation, the paper's, no edge of the explanation is deleted.
        bound: How radii are computed. The paper's bound never certifies more.
        attack: Search for this many flips that change each explanation. The exit code is 1 if they
            break a certificate, and 3 if they could not have.
        truth: Report precision, against the edges whose first attribute is 1.
        seed: The seed of the base explainer and the attack.
    """

    k: Annotated[int, up_to(MOST_EDGES), Parameter(name=["--k", "-k"])]
    explainer: Literal["gradient", "gnnexplainer", "pgexplainer"] = "gradient"
    vote_share: Annotated[float, Parameter(validator=validators.Number(gt=0, lte=1))] = 0.3
    attacker: Literal["any", "keeps-explanation"] = "any"
    bound: Literal["pairwise", "paper"] = "pairwise"
    attack: Annotated[int | None, up_to(MOST_FLIPS)] = None
    truth: Switch = False
    seed: Seed = 0


@Parameter(name="*")
@dataclass(frozen=True, kw_only=True)
class MotifOptions:
    """The options that determine a motif classifier.

    Args:
        marked: The graph label that is marked by having a motif. By default the larger of the two.
        edge_labels: Tell edges apart by their labels, such as bond types. By default they are used
            if the folder has them.
        penalty: On the sum of the motifs' weights. A larger one keeps fewer motifs.
        balance: Weigh the loss so that both classes count alike.
        held_out: The share of each class that is kept for the test.
        fixed_features: Vouch that node and edge labels stay the same when edges change.
        seed: The seed of the split into training and test graphs.
    """

    marked: Annotated[int | None, up_to(2**31, least=-(2**31))] = None
    edge_labels: Annotated[bool | None, Parameter(negative="--no-edge-labels")] = None
    penalty: PositiveFloat = 0.01
    balance: Switch = False
    held_out: Annotated[float, Parameter(validator=validators.Number(gt=0, lt=1))] = 0.2
    fixed_features: Switch = False
    seed: Seed = 0


def select_graphs(words: Sequence[str], count: int) -> list[int]:
    """The numbers that --graphs names, each once. By default the first ten."""
    numbers = []
    for word in " ".join(words).replace(",", " ").split() or [f"0-{min(count, 10) - 1}"]:
        span = re.fullmatch(r"(\d+)(?:-(\d+))?", f"0-{count - 1}" if word == "all" else word)
        if span is None or not int(span[1]) <= int(span[2] or span[1]) < count:
            raise InputError(
                f"--graphs has {word!r}. Give numbers from 0 to {count - 1}, ranges of them such "
                'as 0-9, or "all".'
            )
        numbers += range(int(span[1]), int(span[2] or span[1]) + 1)
    return list(dict.fromkeys(numbers))
