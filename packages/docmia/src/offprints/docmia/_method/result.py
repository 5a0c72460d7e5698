"""The result of an audit: its measurements, and the scores and metrics computed from them."""

from dataclasses import dataclass, replace
from functools import cached_property
from os import PathLike
from pathlib import Path
from typing import Any, Literal, Self

import numpy as np
from sklearn.metrics import balanced_accuracy_score, f1_score

from offprints.shared.errors import InputError
from offprints.shared.exports import public
from offprints.shared.io.formats import Format, parsing
from offprints.shared.validate import check_float

from .._math.clusters import Floats, Verdicts
from .._math.roc import Interval, OperatingPoint, auroc, operating_point, p_value, shuffled_aurocs
from .config import Score, Settings
from .probe import Probe
from .scores import score

AUDIT = Format("docmia/audit", 2, ("offprints-docmia", "torch", "transformers"))
FALSE_POSITIVE_RATES = (0.01, 0.03, 0.05)


@dataclass(frozen=True)
class Measured:
    """One document, with an entry for each question in each tuple.

    Attributes:
        name: The document's.
        member: Its label, if it has one.
        probes: From the audited model, or from a black box's proxy.
        reference: From the checkpoint before fine-tuning.
        black_box: The ANLS of a black box's own answers.
        shadows: The answer's log-odds, as a mean over the shadow models.
    """

    name: str
    member: bool | None
    probes: tuple[Probe, ...]
    reference: tuple[Probe, ...] = ()
    black_box: tuple[float, ...] = ()
    shadows: tuple[float, ...] = ()


@dataclass(frozen=True)
class Metrics:
    """How well one attack finds the members. The balanced `accuracy` and `f1` rate its calls."""

    auroc: Interval
    operating_points: tuple[OperatingPoint, ...]
    accuracy: float
    f1: float


@dataclass(frozen=True)
class Null:
    """A permutation test of the best AUROC of all scores.

    Attributes:
        best: The name of the score with the best AUROC.
        chance: The 95th percentile of the best AUROC on shuffled labels.
        p_value: The share of shuffles whose best score does as well.
    """

    best: str
    chance: float
    p_value: float


@dataclass(frozen=True)
class Exposure:
    """A document's score. `p_value` is about the share of known non-members that score as high."""

    name: str
    member: bool | None
    score: float
    p_value: float | None


@public
@dataclass(frozen=True, repr=False)
class Audit:
    """What a model reveals about a pool of documents.

    Attributes:
        settings: With the name of the layer that was traced.
        documents: The measurements, in the pool's order.
    """

    settings: Settings
    documents: tuple[Measured, ...]

    @property
    def scores(self) -> dict[str, list[float]]:
        """For each attack, a number for each document. A higher one is more like a member."""
        return {name: verdicts.scores.tolist() for name, verdicts in self._verdicts.items()}

    @property
    def calls(self) -> dict[str, list[bool]]:
        """For each attack, whether it calls each document a member. It calls some in any pool."""
        return {name: verdicts.members.tolist() for name, verdicts in self._verdicts.items()}

    @cached_property
    def metrics(self) -> dict[str, Metrics]:
        """For each attack, on the labelled documents. Empty unless both kinds are there."""
        if not (self._labelled_as(True).any() and self._labelled_as(False).any()):
            return {}
        return {name: self._metrics(verdicts) for name, verdicts in self._verdicts.items()}

    @cached_property
    def null(self) -> Null | None:
        """Whether any score does better than it would on shuffled labels."""
        if not self.metrics:
            return None
        known = ~self._labelled_as(None)
        scores = [verdicts.scores[known] for verdicts in self._verdicts.values()]
        shuffled = shuffled_aurocs(scores, self._labelled_as(True)[known], seed=self.settings.seed)
        best = max(self.metrics, key=lambda name: self.metrics[name].auroc.value)
        chance = float(np.quantile(shuffled, 0.95))
        return Null(best, chance, p_value(self.metrics[best].auroc.value - 1e-12, shuffled))

    @cached_property
    def control(self) -> "Audit | None":
        """The same audit of the reference, which saw no document and should tell none apart."""
        if not self.documents[0].reference:
            return None
        before = (
            Measured(document.name, document.member, document.reference)
            for document in self.documents
        )
        return Audit(self.settings, tuple(before))

    @property
    def default_score(self) -> Score:
        """What documents are ranked by: odds-calibrated if there were shadow models, or the loss.

        The paper's score would tie all well-learnt documents, whose traces take no step.
        """
        return "odds-calibrated" if self.documents[0].shadows else "loss-ta"

    def exposed(self, by: Score | None = None) -> list[Exposure]:
        """All documents but the known non-members, the most like a member first."""
        by = by or self.default_score
        if by not in self._verdicts:
            raise InputError(f"There is no score {by!r}, only {', '.join(self._verdicts)}.")
        scores = self._verdicts[by].scores
        others = scores[self._labelled_as(False)]
        found = [
            Exposure(
                document.name,
                document.member,
                value,
                p_value(value, others) if len(others) else None,
            )
            for document, value in zip(self.documents, scores.tolist(), strict=True)
            if document.member is not False
        ]
        return sorted(found, key=lambda exposure: (-exposure.score, exposure.name))

    def verdict(self, max_auroc: float) -> Literal["pass", "fail", "undecided"]:
        """Pass if every attack's AUROC is shown to be under the limit; fail if one is above it."""
        check_float("max_auroc", max_auroc, above=0.5, below=1)
        if not self.metrics:
            raise InputError("A verdict needs both members and non-members. Label some of each.")
        if any(self._lower_bound(*self.split(name)) > max_auroc for name in self.metrics):
            return "fail"
        is_under = all(metrics.auroc.high <= max_auroc for metrics in self.metrics.values())
        could_fail = max_auroc < self._highest_bound
        return "pass" if is_under and could_fail and not self.doubts else "undecided"

    @property
    def _highest_bound(self) -> float:
        """The AUROC that a perfect attack would prove on this many documents.

        No model can fail a limit at or above it, so none passes one either.
        """
        members, others = self.split("loss-ta")
        return self._lower_bound(np.ones_like(members), np.zeros_like(others))

    @property
    def doubts(self) -> list[str]:
        """Signs that the audit was set up wrongly, which keep it from passing."""
        found, probes = [], [probe for document in self.documents for probe in document.probes]
        if len({probe.trace.steps for probe in probes}) == 1:
            found.append(
                f"Every trace took {probes[0].trace.steps} steps, so the paper's attack had "
                "nothing to go by. Try another tolerance, learning rate or number of steps."
            )
        if len(set(self.scores["loss-ta"])) == 1:
            found.append("Every document has the same loss. Check that the model sees the pages.")
        if self.control and self.control.scores["loss-ta"] == self.scores["loss-ta"]:
            found.append(
                "The model and its reference have the same loss on every document. Check that "
                "one is the checkpoint from after fine-tuning, and the other from before."
            )
        if not self.metrics:
            return found
        if (quality := float(self.split("score-ta")[0].mean())) < 0.1:
            found.append(
                f"The model hardly answers its members (ANLS {quality:.2f}). Check that the prompt "
                "and the processor are those of training."
            )
        if auroc(*self.split("loss-ta"), alpha=0.001).high < 0.5:
            found.append("The non-members have the lower loss. Check that the labels are right.")
        return found

    def split(self, name: str) -> tuple[Floats, Floats]:
        """One attack's scores of the known members, and of the known non-members."""
        scores = self._verdicts[name].scores
        return scores[self._labelled_as(True)], scores[self._labelled_as(False)]

    def at_tolerance(self, tolerance: float) -> Self:
        """The audit that a larger tolerance would have given, read off these traces."""
        settings = replace(self.settings, tolerance=tolerance)
        if tolerance < self.settings.tolerance:
            raise InputError(
                f"These traces stopped at a tolerance of {self.settings.tolerance}. For "
                f"{tolerance}, run the audit again."
            )
        documents = (
            replace(
                document,
                probes=tuple(probe.at_tolerance(tolerance) for probe in document.probes),
                reference=tuple(probe.at_tolerance(tolerance) for probe in document.reference),
            )
            for document in self.documents
        )
        return replace(self, settings=settings, documents=tuple(documents))

    def save(self, path: str | PathLike[str]) -> None:
        """Store it as JSON. No image, question or answer is in it."""
        AUDIT.write(Path(path), to_stored(self))

    @classmethod
    def load(cls, path: str | PathLike[str]) -> Self:
        """What `save`, or the command's `--out`, stored."""
        data = AUDIT.read(Path(path))
        with parsing(path, "Run the audit again."):
            documents = (
                Measured(
                    document["name"],
                    document["member"],
                    tuple(map(Probe.from_json, document["probes"])),
                    tuple(map(Probe.from_json, document["reference"])),
                    tuple(document["black_box"]),
                    tuple(document.get("shadows", ())),
                )
                for document in data["documents"]
            )
            return cls(Settings(**data["settings"]), tuple(documents))

    def __repr__(self) -> str:
        shown = [name for name in ("docmia", "loss-ta", "odds-calibrated") if name in self.metrics]
        aurocs = "".join(f", {name} AUROC {self.metrics[name].auroc}" for name in shown)
        return f"Audit({len(self.documents)} documents{aurocs})"

    @cached_property
    def _verdicts(self) -> dict[str, Verdicts]:
        documents = self.documents
        return score(
            [document.probes for document in documents],
            self.settings,
            before=[document.reference for document in documents]
            if documents[0].reference
            else None,
            utilities=[document.black_box for document in documents]
            if documents[0].black_box
            else None,
            shadows=[document.shadows for document in documents] if documents[0].shadows else None,
        )

    def _lower_bound(self, members: Floats, others: Floats) -> float:
        """With Bonferroni's correction, as any one score can fail the model."""
        return auroc(members, others, alpha=0.05 / len(self.metrics)).low

    def _labelled_as(self, member: bool | None) -> Any:
        return np.array([document.member is member for document in self.documents])

    def _metrics(self, verdicts: Verdicts) -> Metrics:
        members, others = (
            verdicts.scores[self._labelled_as(True)],
            verdicts.scores[self._labelled_as(False)],
        )
        known = ~self._labelled_as(None)
        truth, calls = self._labelled_as(True)[known], verdicts.members[known]
        return Metrics(
            auroc(members, others),
            tuple(operating_point(members, others, limit) for limit in FALSE_POSITIVE_RATES),
            accuracy=float(balanced_accuracy_score(truth, calls)),
            f1=float(f1_score(truth, calls)),
        )


def to_stored(audit: Audit, rank_by: Score | None = None) -> dict[str, Any]:
    """What is stored: the measurements, which `Audit.load` reads, and the results, for people."""
    control = audit.control and {"metrics": audit.control.metrics, "null": audit.control.null}
    return {
        "settings": audit.settings,
        "metrics": audit.metrics,
        "null": audit.null,
        "control": control,
        "exposed": {"by": rank_by or audit.default_score, "documents": audit.exposed(rank_by)},
        "scores": audit.scores,
        "calls": audit.calls,
        "documents": audit.documents,
    }
