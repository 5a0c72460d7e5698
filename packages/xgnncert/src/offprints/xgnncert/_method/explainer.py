"""The voting explainer, as an algorithm of PyG's `Explainer`."""

import warnings
from collections.abc import Sequence
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor
from torch.nn import Module
from torch_geometric.data import Data
from torch_geometric.explain import (
    Explainer,
    ExplainerAlgorithm,
    ExplainerConfig,
    Explanation,
    ModelConfig,
    PGExplainer,
)
from torch_geometric.explain.config import MaskType, ModelMode, ModelTaskLevel

from offprints.shared.errors import InputError
from offprints.shared.exports import public
from offprints.shared.validate import check_choice, check_float, check_int, check_limit

from .._adapters.graph import Graph, column_ranks, one_graph
from .._math.bounds import Attacker, Bound, label_radius
from .._math.votes import top_edges
from .certificate import Ballots, Certificate
from .classifier import VotingClassifier, check_state_version, share_dtype
from .isolation import AuditLog
from .limits import MOST_EDGES
from .poll import Poll, Scoring, connected, take_poll
from .training import fit_pgexplainer


@public
class CertifiedExplainer(ExplainerAlgorithm):
    r"""Explains a `VotingClassifier` by the votes of its hybrids, with a certificate.

    The `Explanation` has these attributes:

    - `edge_mask`: each edge's votes, divided by the number of groups.
    - `chosen_edges`: true for the columns of `edge_index` that belong to the `k` best edges.
    - `certificate`: a `Certificate`. It is absent if the target is not the voted label.

    It raises `ValueError` where the classifier would, and if the audit finds that one hybrid's
    scores depend on another.

    Args:
        base: Any PyG algorithm that gives an edge mask. `EdgeGradient`, `GNNExplainer` and
            `PGExplainer` run on all hybrids at once; others run on each in turn.
        k: The number of undirected edges in an explanation.
        vote_share: $\gamma$, the share of its pairs for which a hybrid votes.
        attacker: "any" may flip any pair. "keeps-explanation", the paper's, deletes no edge of the
            explanation.
        bound: "pairwise", or the "paper"'s, which is never larger.
        seed: For a base explainer that draws random numbers. Each hybrid has its own stream.
        audit_always: Audit the isolation on every graph, at three times the cost. Otherwise it is
            audited on a classifier's first graph, and on each that is larger than all before or
            puts more hybrids into one pass.
    """

    def __init__(
        self,
        base: ExplainerAlgorithm,
        *,
        k: int,
        vote_share: float = 0.3,
        attacker: Attacker = "any",
        bound: Bound = "pairwise",
        seed: int = 0,
        audit_always: bool = False,
    ) -> None:
        super().__init__()
        if not isinstance(base, ExplainerAlgorithm) or isinstance(base, CertifiedExplainer):
            raise InputError(
                f"`base` is {base!r:.60}. Give a PyG algorithm, such as `EdgeGradient()` or "
                "`GNNExplainer()`."
            )
        check_choice("attacker", attacker, Attacker)
        check_choice("bound", bound, Bound)
        self.base, self.k, self.seed = base, check_int("k", k), check_int("seed", seed, least=0)
        check_limit("k", self.k, MOST_EDGES)
        self.vote_share = check_float("vote_share", vote_share, above=0, most=1)
        self.audit_always = audit_always
        self.attacker: Attacker = attacker
        self.bound: Bound = bound
        self._audits = AuditLog()

    def connect(self, explainer_config: ExplainerConfig, model_config: ModelConfig) -> None:
        """Take the `Explainer`'s settings."""
        try:
            super().connect(explainer_config, model_config)
        except ValueError as error:
            raise InputError(
                'CertifiedExplainer needs `edge_mask_type="object"`, no `node_mask_type`, and '
                '`model_config=dict(mode="multiclass_classification", task_level="graph", '
                'return_type="probs")`, also for a model with one logit.'
            ) from error
        with connected(self.base):  # A base that cannot explain a graph's edges is refused now.
            pass

    def supports(self) -> bool:
        """It explains the edges behind a graph's class."""
        return (
            self.model_config.mode == ModelMode.multiclass_classification
            and self.model_config.task_level == ModelTaskLevel.graph
            and self.explainer_config.edge_mask_type == MaskType.object
            and self.explainer_config.node_mask_type is None
        )

    def fit(
        self,
        classifier: VotingClassifier,
        graphs: Sequence[Data],
        *,
        batch_size: int = 32,
        inputs: Sequence[str] = (),
    ) -> None:
        """Train a `PGExplainer` base for its `epochs`, on whole graphs as in the paper.

        Args:
            classifier: The trained classifier. Its model's predictions are the targets.
            graphs: Graphs with `x` and `edge_index`, and none that is to be certified.
            batch_size: Graphs in a step.
            inputs: The graphs' further attributes that the model takes, such as "edge_attr".
        """
        if not isinstance(self.base, PGExplainer):
            raise InputError(f"{type(self.base).__name__} has nothing to fit. Leave out `fit`.")
        with connected(self.base):
            fit_pgexplainer(
                self.base, _as_voting_classifier(classifier), graphs, batch_size, inputs, self.seed
            )

    def train(self, mode: bool = True, *pgexplainers: Any, **named: Any) -> Self:
        """Switch modes, as any module does. It is `fit` that trains a `PGExplainer`."""
        if pgexplainers or named:
            raise InputError("Train the base with `explainer.algorithm.fit(classifier, graphs)`.")
        return super().train(mode)

    def get_extra_state(self) -> Tensor:
        """For `state_dict`: the format's version, and the last epoch of a `PGExplainer`."""
        return torch.tensor([1, getattr(self.base, "_curr_epoch", -1)])

    def set_extra_state(self, state: Tensor) -> None:
        """For `load_state_dict`: restore the last epoch of a `PGExplainer`."""
        check_state_version(int(state[0]), newest=1)
        if isinstance(self.base, PGExplainer):
            self.base._curr_epoch = int(state[1])

    def forward(
        self,
        model: Module,
        x: Any,
        edge_index: Any,
        *,
        target: Tensor,
        index: int | Tensor | None = None,
        **kwargs: Any,
    ) -> Explanation:
        """Explain one graph. `Explainer` calls this."""
        classifier, graph = _as_voting_classifier(model), one_graph(x, edge_index, kwargs)
        if index is not None and torch.as_tensor(index).view(-1).tolist() != [0]:
            raise InputError(f"`index` is {index}, but there is one graph. Leave it out.")
        poll = take_poll(classifier, graph, self._scoring(), check_int("target", target, least=0))
        check_int("target", poll.target, least=0, below=poll.logits.size(1))
        totals, ranks = poll.votes.sum(axis=0), column_ranks(edge_index, graph.num_nodes)
        votes = torch.as_tensor(np.append(totals, 0)[ranks], device=x.device)
        chosen = np.isin(ranks, top_edges(totals, graph.edges, self.k))
        return Explanation(
            edge_mask=votes.to(share_dtype(x)) / classifier.groups,
            chosen_edges=torch.as_tensor(chosen, device=x.device),
            certificate=self._certify(classifier, graph, poll),
        )

    def __repr__(self) -> str:
        return f"CertifiedExplainer({self.base!r}, k={self.k}, attacker={self.attacker!r})"

    def _scoring(self) -> Scoring:
        if isinstance(self.base, PGExplainer) and self.base._curr_epoch < self.base.epochs - 1:
            raise InputError(
                "The PGExplainer is not trained yet. Call `explainer.algorithm.fit(classifier, "
                "graphs)` first."
            )
        return Scoring(self.base, self.vote_share, self.seed)

    def _certify(
        self, classifier: VotingClassifier, graph: Graph, poll: Poll
    ) -> Certificate | None:
        scoring, always = self._scoring(), self.audit_always
        self._audits.require_isolation(classifier, graph, scoring, poll, always=always)
        classifier._check_premises(graph, poll.label)
        if poll.target != poll.label:
            warnings.warn(
                f"There is no certificate, as the target is {poll.target} and the voted label is "
                f"{poll.label}.",
                stacklevel=2,
            )
            return None
        ballots = Ballots(
            classifier._partition,
            graph.num_nodes,
            graph.edges,
            poll.logits.size(1),
            poll.predictions,
            self.vote_share,
            poll.votes,
            _survives_without_edges(classifier, graph, poll),
        )
        return Certificate(ballots, self.k, self.attacker, self.bound)


def _survives_without_edges(classifier: VotingClassifier, graph: Graph, poll: Poll) -> bool:
    """Whether the label stays when all edges are deleted. A large radius settles it for free."""
    if label_radius(np.bincount(poll.predictions, minlength=poll.logits.size(1))) >= len(
        graph.edges
    ):
        return True
    return int(classifier._count_votes(graph.flipped(graph.edges)).argmax()) == poll.label


def _as_voting_classifier(model: Module) -> VotingClassifier:
    if not isinstance(model, VotingClassifier):
        raise InputError(
            f"The model is a {type(model).__name__}, whose own label has no certificate. Give "
            "`VotingClassifier(model)` instead."
        )
    return model


def certified_parts(explainer: Explainer) -> tuple[VotingClassifier, CertifiedExplainer]:
    """The classifier and the algorithm of an `Explainer` that certifies."""
    if not isinstance(getattr(explainer, "algorithm", None), CertifiedExplainer):
        raise InputError(
            "`explainer` does not certify. Give PyG's `Explainer` with a `VotingClassifier` as its "
            "model and a `CertifiedExplainer` as its algorithm."
        )
    assert isinstance(explainer.algorithm, CertifiedExplainer)
    return _as_voting_classifier(explainer.model), explainer.algorithm


def edge_explainer(model: Module, algorithm: ExplainerAlgorithm) -> Explainer:
    """PyG's `Explainer`, set up for the edges of a voting or a plain graph classifier."""
    returns = "probs" if isinstance(model, VotingClassifier) else "raw"
    config = ModelConfig("multiclass_classification", "graph", returns)
    kind = "phenomenon" if isinstance(algorithm, PGExplainer) else "model"
    return Explainer(model, algorithm, kind, config, edge_mask_type="object")
