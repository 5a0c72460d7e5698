"""A greedy search for edge flips that change an explanation, certified or not."""

from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor
from torch_geometric.explain import Explainer
from torch_geometric.explain.config import ExplanationType

from offprints.shared.errors import InputError
from offprints.shared.exports import public
from offprints.shared.validate import check_choice, check_int, check_limit

from .._adapters.graph import Graph, one_graph
from .._adapters.model import frozen_eval
from .._adapters.seeds import seeded
from .._math.bounds import Attacker
from .._math.partition import IntArray, as_pairs, count_pairs
from .._math.votes import top_edges
from .certificate import Certificate
from .classifier import VotingClassifier
from .explainer import CertifiedExplainer
from .limits import MOST_FLIPS, MOST_TRIES


@public
@dataclass(frozen=True)
class Attack:
    """The most harmful flips that a search found, among those that leave the label as it was.

    Attributes:
        flips: The pairs to add or delete, in the order found.
        kept: How many edges of the explanation are left after the first, the second, ... of them.
        tried: How many changed graphs were explained.
        violation: Flips that broke the certificate's promise, or None. Any is a leak or a bug.
        undecided: Why no flips could have done so, or None. Only then is no violation a pass.
    """

    flips: tuple[tuple[int, int], ...]
    kept: tuple[int, ...]
    tried: int
    violation: tuple[tuple[int, int], ...] | None
    undecided: str | None = None

    def __bool__(self) -> bool:
        raise TypeError("An attack has three outcomes. Read its `violation` and `undecided`.")


@dataclass(frozen=True, eq=False)
class ExplainerOutput:
    """An explainer's answer for a graph: a label, a score for each pair, and the best edges."""

    label: int
    scores: NDArray[np.floating]
    chosen: IntArray
    certificate: Certificate | None


def search_attack(
    explainer: Explainer,
    x: Tensor,
    edge_index: Tensor,
    *,
    flips: int,
    k: int | None = None,
    attacker: Attacker | None = None,
    tries: int = 256,
    seed: int = 0,
    **inputs: Any,
) -> Attack:
    """Flip one pair after another, each time the one that takes most from the explanation.

    Every candidate is explained from scratch, so the search does not rely on the isolation that
    it may disprove, and every answer is held against the certificate.

    Args:
        explainer: PyG's `Explainer` for a graph classifier's edges, with or without voting.
        x: A graph's node features.
        edge_index: Its edges.
        flips: The attacker's budget.
        k: The size of the explanation, if the explainer is not a certified one.
        attacker: "any" or "keeps-explanation". By default the certificate's, or else "any".
        tries: The most candidates for each flip. Half are the likeliest, and the rest are random.
        seed: For the candidates, and for an explainer that draws random numbers.
        inputs: The model's further inputs. An added edge gets what a padded pair gets.
    """
    flips, tries = check_int("flips", flips), check_int("tries", tries)
    check_limit("flips", flips, MOST_FLIPS)
    check_limit("tries", tries, MOST_TRIES)
    seed = check_int("seed", seed, least=0)
    k, attacker = _resolve_settings(explainer, k, attacker)
    graph, generator = one_graph(x, edge_index, inputs), np.random.default_rng(seed)
    batch = {"batch": inputs["batch"]} if "batch" in inputs else {}
    start = current = run_explainer(explainer, graph, k, seed, batch)
    certificate = start.certificate.under(attacker=attacker) if start.certificate else None
    protected = [] if attacker == "any" else start.chosen.tolist()
    path, kept, tried, violation = [], [], 0, None
    model = explainer.model
    for _ in range(flips):
        best = None
        for pair in _candidates(current, start, [*protected, *path], tries, generator):
            pairs = np.array([*path, pair])
            changed = graph.flipped(pairs)
            with (
                model._premises_granted() if isinstance(model, VotingClassifier) else nullcontext()
            ):
                output, tried = run_explainer(explainer, changed, k, seed, batch), tried + 1
            survival = _survival(output, start, changed)
            is_broken = certificate and _violates(certificate, output, survival[0], len(pairs))
            if is_broken and violation is None:
                violation = as_pairs(pairs, graph.num_nodes)
            if output.label == start.label and (best is None or survival < best[0]):
                best = survival, pair, output
        if best is None:
            break
        (left, _), pair, current = best
        path.append(pair)
        kept.append(left)
    found = as_pairs(np.array(path, dtype=np.int64), graph.num_nodes)
    undecided = None if violation else _why_unbreakable(certificate, tried)
    return Attack(found, tuple(kept), tried, violation, undecided)


def _why_unbreakable(certificate: Certificate | None, tried: int) -> str | None:
    if certificate is None:
        return "The explainer gives no certificate."
    return certificate.undecided if tried else "The graph has no pair that may be flipped."


def _resolve_settings(
    explainer: Explainer, k: int | None, attacker: Attacker | None
) -> tuple[int, Attacker]:
    """The `k` and the attacker to use, which a certified explainer brings with it."""
    if not isinstance(explainer, Explainer) or explainer.threshold_config is not None:
        raise InputError("`explainer` must be PyG's `Explainer`, without a `threshold_config`.")
    if attacker is not None:
        check_choice("attacker", attacker, Attacker)
    if not isinstance(algorithm := explainer.algorithm, CertifiedExplainer):
        return check_int("k", k), attacker or "any"
    if k not in (None, algorithm.k):
        raise InputError(f"`k` is {k}, but the certificate is for {algorithm.k}. Leave it out.")
    return algorithm.k, attacker or algorithm.attacker


def run_explainer(
    explainer: Explainer, graph: Graph, k: int, seed: int, extra_inputs: dict[str, Any]
) -> ExplainerOutput:
    """Explain the graph's predicted class, with the same random numbers each time."""
    edge_index, inputs = graph.tensors()
    inputs |= extra_inputs
    with frozen_eval(explainer.model), seeded(seed, graph.x.device):
        target = None
        if explainer.explanation_type == ExplanationType.phenomenon:
            target = explainer.get_target(explainer.get_prediction(graph.x, edge_index, **inputs))
        explanation = explainer(graph.x, edge_index, target=target, **inputs)
    scores = np.zeros(count_pairs(graph.num_nodes))
    if certificate := explanation.get("certificate"):
        scores += certificate._ballots.votes.sum(axis=0)
    else:
        both = explanation["edge_mask"].detach().cpu().double().numpy()
        scores[graph.edges] = both.reshape(2, -1).mean(axis=0)
    label = int(explanation["target"])
    return ExplainerOutput(label, scores, top_edges(scores, graph.edges, k), certificate)


def _candidates(
    current: ExplainerOutput,
    start: ExplainerOutput,
    excluded: list[int],
    tries: int,
    generator: np.random.Generator,
) -> list[int]:
    """The pairs to try flipping next.

    Half are the likeliest to do harm: the explanation's edges, and then the pairs with the highest
    scores. The others are random.
    """
    pairs = generator.permutation(len(current.scores))
    pairs = pairs[~np.isin(pairs, excluded)]
    likeliest = np.lexsort((-current.scores[pairs], ~np.isin(pairs, start.chosen)))
    first = pairs[likeliest[: (tries + 1) // 2]]
    return np.concatenate([first, pairs[~np.isin(pairs, first)]])[:tries].tolist()


def _survival(output: ExplainerOutput, start: ExplainerOutput, graph: Graph) -> tuple[int, float]:
    """The explanation's remaining edges, and its weakest one's lead. The attack minimises both."""
    left = np.intersect1d(output.chosen, start.chosen)
    rivals = np.setdiff1d(graph.edges, [*output.chosen, *start.chosen])
    if not len(left) or not len(rivals):
        return len(left), np.inf
    lead = output.scores[left].min() - output.scores[rivals].max()
    return len(left), float(lead / (np.ptp(output.scores[graph.edges]) or 1))


def _violates(certificate: Certificate, output: ExplainerOutput, kept: int, flips: int) -> bool:
    """Whether the flips changed the label or the explanation more than the certificate allows."""
    relabelled = output.label != certificate.label and flips <= certificate.label_radius
    return relabelled or kept < certificate.edges_kept(flips)
