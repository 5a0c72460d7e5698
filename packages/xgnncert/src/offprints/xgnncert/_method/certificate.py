"""Certificates: their claims, the votes that prove them, and their files. Torch is not needed."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, get_args

import numpy as np

from offprints.shared.errors import InputError, require_extra
from offprints.shared.exports import public
from offprints.shared.io.formats import Format, parsing
from offprints.shared.validate import check_choice, check_float, check_int

from .._math.bounds import Attacker, Bound, explanation_radii, label_radius
from .._math.partition import (
    BoolArray,
    IntArray,
    Partition,
    as_pairs,
    count_pairs,
    from_hex,
    pair_rank,
    to_hex,
)
from .._math.votes import top_edges, votes_per_hybrid
from .plot import plot_certificate

CERTIFICATE = Format("xgnncert/certificate", 2, ["offprints-xgnncert"])
PLOT_MODULES = ("matplotlib", "networkx", "scipy")


@dataclass(frozen=True, eq=False)
class Ballots:
    """What a graph's hybrids predicted and voted for.

    Attributes:
        partition: What made the hybrids.
        num_nodes: The graph's nodes.
        edges: Its pairs, sorted.
        classes: The number of classes.
        predictions: Each hybrid's class.
        vote_share: The share of its pairs for which a hybrid votes.
        votes: Shape `(hybrids, pairs)`.
        survives_without_edges: Whether they vote for the same class with all edges deleted.
    """

    partition: Partition
    num_nodes: int
    edges: IntArray
    classes: int
    predictions: IntArray
    vote_share: float
    votes: BoolArray
    survives_without_edges: bool | None = None


@public
@dataclass(frozen=True, eq=False, repr=False)
class Certificate:
    """What no attack on a graph's edges can change. `CertifiedExplainer` issues it.

    An attack flips node pairs: it adds or deletes undirected edges. Nodes, their numbers and their
    features stay as they are.

    Attributes:
        k: The size asked of the explanation.
        attacker: "any", or "keeps-explanation" for one who deletes no edge of the explanation.
        bound: "pairwise" or "paper".
    """

    _ballots: Ballots
    k: int
    attacker: Attacker
    bound: Bound

    def __post_init__(self) -> None:
        check_choice("attacker", self.attacker, Attacker)
        check_choice("bound", self.bound, Bound)

    @cached_property
    def class_votes(self) -> tuple[int, ...]:
        """How many hybrids predicted each class."""
        ballots = self._ballots
        return tuple(np.bincount(ballots.predictions, minlength=ballots.classes).tolist())

    @cached_property
    def label(self) -> int:
        """The voted class."""
        return self.class_votes.index(max(self.class_votes))

    @cached_property
    def label_radius(self) -> int:
        """The label survives this many flips, whoever the attacker."""
        return label_radius(self.class_votes)

    @property
    def survives_without_edges(self) -> bool | None:
        """Whether the label survives deleting all edges. If so, it rests on the nodes alone.

        None for a file of version 1, unless its radius settles it.
        """
        ballots = self._ballots
        return self.label_radius >= len(ballots.edges) or ballots.survives_without_edges

    @cached_property
    def edges(self) -> tuple[tuple[int, int], ...]:
        """The explanation: up to `k` edges (u, v), those with the most votes, best first."""
        ballots = self._ballots
        chosen = top_edges(ballots.votes.sum(axis=0), ballots.edges, self.k)
        return as_pairs(chosen, ballots.num_nodes)

    @cached_property
    def radii(self) -> tuple[int, ...]:
        """After up to `radii[λ - 1]` flips, the label and at least λ of `edges` are still there."""
        ballots, partition = self._ballots, self._ballots.partition
        group = partition.group(ballots.num_nodes)
        return explanation_radii(
            ballots.votes,
            ballots.edges,
            could_hold=partition.could_hold(ballots.num_nodes),
            touchable=np.bincount(group, minlength=partition.groups) > 0,
            k=self.k,
            limit=self.label_radius,
            attacker=self.attacker,
            bound=self.bound,
        )

    @cached_property
    def undecided(self) -> str | None:
        """Why these votes are no evidence of robustness, or None."""
        if self.label_radius < 1:
            return "The certificate promises nothing: one flip may change the label."
        ballots = self._ballots
        held = ballots.partition.held(ballots.num_nodes, ballots.edges)
        had_choice = (votes_per_hybrid(held, ballots.vote_share) < held.sum(axis=1)).any()
        if had_choice and np.array_equal(ballots.votes, held):
            return (
                "All hybrids gave one class, and all their pairs one score. Check that the model "
                "and the base explainer depend on the edges."
            )
        return None

    def edges_kept(self, flips: int) -> int:
        """How many of `edges` are certain to be in the explanation after this many flips."""
        flips = check_int("flips", flips, least=0)
        return sum(radius >= flips for radius in self.radii)

    def under(
        self, *, attacker: Attacker | None = None, bound: Bound | None = None
    ) -> "Certificate":
        """The certificate that the same votes give for another attacker, or by another bound."""
        return replace(self, attacker=attacker or self.attacker, bound=bound or self.bound)

    def draw(self, path: Path | str, *, names: Sequence[object] | None = None) -> None:
        """Save a figure of the graph, its explanation and the radii. It needs the extra `plot`.

        Args:
            path: A file whose suffix gives the format, such as .png, .svg or .pdf.
            names: A text for each node. By default, its number.
        """
        require_extra(*PLOT_MODULES, package="xgnncert", extra="plot")
        nodes = self._ballots.num_nodes
        if names is not None and len(names) != nodes:
            raise InputError(
                f"`names` has {len(names)} entries. Give one for each of {nodes} nodes."
            )
        votes = f"{max(self.class_votes)} of {sum(self.class_votes)} votes"
        flips = "1 flip" if self.label_radius == 1 else f"{self.label_radius} flips"
        plot_certificate(
            Path(path),
            title=f"Class {self.label} ({votes}) survives {flips}",
            names=range(nodes) if names is None else names,
            edges=as_pairs(self._ballots.edges, nodes),
            explanation=self.edges,
            radii={name: self.under(attacker=name).radii for name in get_args(Attacker)},
        )

    def save(self, path: Path | str) -> None:
        """Write the claims, and all that they follow from, as JSON."""
        CERTIFICATE.write(Path(path), {"claims": claims(self), **_evidence(self)})

    @classmethod
    def load(cls, path: Path | str) -> "Certificate":
        """Read a certificate, and raise `ValueError` unless its claims follow from its votes."""
        certificate, faults = recheck(Path(path))
        if faults:
            raise InputError(f"{path}: this certificate does not hold. {' '.join(faults)}")
        return certificate

    def __repr__(self) -> str:
        shown = "label", "label_radius", "survives_without_edges", "edges", "radii"
        shown += "attacker", "bound"
        return f"Certificate({', '.join(f'{name}={getattr(self, name)!r}' for name in shown)})"


def claims(certificate: Certificate) -> dict[str, Any]:
    """What a certificate states, as JSON holds it."""
    return {
        "label": certificate.label,
        "class_votes": list(certificate.class_votes),
        "label_radius": certificate.label_radius,
        "edges": [list(edge) for edge in certificate.edges],
        "radii": list(certificate.radii),
    }


def _evidence(certificate: Certificate) -> dict[str, Any]:
    """All that is needed to compute the claims again, as JSON holds it."""
    ballots = certificate._ballots
    return {
        "k": certificate.k,
        "attacker": certificate.attacker,
        "bound": certificate.bound,
        "num_nodes": ballots.num_nodes,
        "graph": as_pairs(ballots.edges, ballots.num_nodes),
        "partition": ballots.partition.stored(),
        "predictions": ballots.predictions.tolist(),
        "vote_share": ballots.vote_share,
        "votes": to_hex(ballots.votes),
        "survives_without_edges": certificate.survives_without_edges,
    }


def recheck(path: Path) -> tuple[Certificate, list[str]]:
    """Recompute a stored certificate from its votes. Return it, and any faults in the file."""
    data = CERTIFICATE.read(path)
    with parsing(path, "Issue the certificate again."):
        certificate = Certificate(
            _parse_ballots(data), check_int("k", data["k"]), data["attacker"], data["bound"]
        )
        faults = [
            f"It states {name} = {data['claims'][name]!r:.200}, but its votes give {value!r:.200}."
            for name, value in claims(certificate).items()
            if data["claims"][name] != value
        ]
    return certificate, _voting_rule_violations(certificate) + faults


def _parse_ballots(data: dict[str, Any]) -> Ballots:
    partition = Partition.restore(data["partition"])
    nodes = check_int("num_nodes", data["num_nodes"])
    votes = from_hex(data["votes"], count_pairs(nodes))
    classes = len(data["claims"]["class_votes"])
    predictions = [check_int("predictions", c, least=0, below=classes) for c in data["predictions"]]
    if not len(votes) == len(predictions) == partition.groups:
        raise InputError(f"votes and predictions are not one for each of {partition.groups} groups")
    ends = [
        [check_int("graph", end, least=0, below=nodes) for end in (u, v)] for u, v in data["graph"]
    ]
    u, v = np.array(ends, dtype=np.int64).reshape(-1, 2).T
    if (u == v).any():
        raise InputError("its graph has a self-loop")
    edges = np.unique(pair_rank(u, v, nodes))
    share = check_float("vote_share", data["vote_share"], above=0, most=1)
    if not isinstance(survives := data.get("survives_without_edges"), bool | None):
        raise InputError("survives_without_edges is neither true nor false")
    return Ballots(partition, nodes, edges, classes, np.array(predictions), share, votes, survives)


def _voting_rule_violations(certificate: Certificate) -> list[str]:
    """A sentence for each rule of the vote that a stored hybrid breaks."""
    ballots = certificate._ballots
    held = ballots.partition.held(ballots.num_nodes, ballots.edges)
    agrees, cast = ballots.predictions == certificate.label, ballots.votes.sum(axis=1)
    breaches = {
        "votes for a pair that it does not hold": (ballots.votes & ~held).any(axis=1),
        "votes although it predicts another class": ~agrees & (cast > 0),
        "casts fewer votes than it must": agrees
        & (cast < votes_per_hybrid(held, ballots.vote_share)),
    }
    return [f"Hybrid {found.argmax()} {rule}." for rule, found in breaches.items() if found.any()]
