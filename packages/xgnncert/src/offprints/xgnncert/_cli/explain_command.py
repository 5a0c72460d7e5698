"""The work of `xgnncert explain`: for each graph a certificate, its structure use and an attack."""

import hashlib
from contextlib import AbstractContextManager
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import save
from torch_geometric.data import Data
from torch_geometric.explain import Explainer, GNNExplainer

from offprints.shared.errors import InputError
from offprints.shared.io.cache import Cache, content_key
from offprints.shared.io.run_dir import PiecewiseRun, is_claimed
from offprints.shared.progress import tracker

from .._adapters.gradient import EdgeGradient
from .._adapters.graph import Graph
from .._method.attack import search_attack
from .._method.certificate import claims
from .._method.evaluation import Pairs, certify, precision
from .._method.explainer import CertifiedExplainer, edge_explainer
from .._method.features import check_features
from .._method.inspection import structure_use
from .formats import EXPLANATIONS_FILE
from .inputs import GraphDataset
from .load import TrainedModel
from .options import ExplainOptions
from .report import certificate_path, save_explanations

_RESULT_FILES = ("graph-[0-9]*.json", "graph-[0-9]*.png", "cache/*.json", "cache/cache.jsonl")


@dataclass(frozen=True)
class ExplainJob:
    """A model, a data set and the options for explaining it."""

    dataset: GraphDataset
    trained: TrainedModel
    options: ExplainOptions
    truth: list[Pairs] | None

    def run(self, numbers: list[int], out: Path | None, *, overwrite: bool) -> list[dict[str, Any]]:
        """Explain the graphs, and return a result for each. Those finished in `out` are reused."""
        graphs = self.trained.encoding.graphs(self.dataset, numbers, self.trained.classifier)
        numbered, explainer = dict(zip(numbers, graphs, strict=True)), self._explainer()
        self._check_features()
        if out is None:
            return self._rows(numbered, explainer, None)
        with self._open_folder(out, overwrite) as folder:
            rows = self._rows(numbered, explainer, folder)
            save_explanations(self.dataset.name, self.options, rows, folder)
        return rows

    def _check_features(self) -> None:
        """Judge the features by the whole data set, which shows more than any one graph."""
        classifier, dataset = self.trained.classifier, self.dataset
        if classifier.fixed_features:
            return
        labels, known = dataset.node_labels, self.trained.encoding.node_labels
        x = dataset.node_attributes
        x = torch.from_numpy(x if labels is None else np.hstack([labels[:, None] == known, x]))
        graphs = [
            Graph.of(x[rows], torch.from_numpy(edges), {}).arrays()
            for rows, edges in zip(dataset.nodes, dataset.edge_indices, strict=True)
            if len(rows) <= classifier.max_nodes
        ]
        check_features(graphs)
        classifier.fixed_features = True

    def _rows(
        self, graphs: dict[int, Data], explainer: Explainer, out: Path | None
    ) -> list[dict[str, Any]]:
        cache, rows = Cache(out and out / "cache"), []
        with tracker("Graphs") as update:
            for number, graph in graphs.items():
                update(len(rows), len(graphs))
                file = certificate_path(out, number) if out else None
                row = cache.get((self._key, number)) if file and file.exists() else None
                # An attack of release 0.1 does not say whether it could have succeeded.
                if row is None or (row["attack"] and "undecided" not in row["attack"]):
                    row = self._row(number, graph, explainer, file)
                    cache.put((self._key, number), row)
                rows.append(row)
        return rows

    @cached_property
    def _key(self) -> str:
        weights = hashlib.sha256(save(self.trained.weights())).hexdigest()
        truth = self.truth and [sorted(edges) for edges in self.truth]
        key = content_key(self.dataset.key, truth, weights, self.trained.stored(), self.options)
        # Another kind of device rounds and draws otherwise. Release 0.1 had only the CPU.
        kind = next(self.trained.classifier.parameters()).device.type
        return key if kind == "cpu" else content_key(key, kind)

    def _open_folder(self, out: Path, overwrite: bool) -> AbstractContextManager[Path]:
        """Make sure that the folder's certificates all come from one model and set of options."""
        run = PiecewiseRun(out, self._key, EXPLANATIONS_FILE)
        if run.belongs_to_other_run() and not overwrite:
            raise InputError(
                f"{out} holds results of another model, data set or options. Choose another "
                "--out, or add --overwrite."
            )
        return run.staged(_RESULT_FILES) if overwrite and is_claimed(out) else run.in_place()

    def _explainer(self) -> Explainer:
        options, trained = self.options, self.trained
        bases = {"gradient": EdgeGradient(), "gnnexplainer": GNNExplainer()}
        if (base := bases.get(options.explainer, trained.pgexplainer)) is None:
            raise InputError(
                "The model has no PGExplainer, as none of its training graphs had an edge. Choose "
                "another --explainer."
            )
        algorithm = CertifiedExplainer(
            base,
            k=options.k,
            vote_share=options.vote_share,
            attacker=options.attacker,
            bound=options.bound,
            seed=options.seed,
        )
        return edge_explainer(trained.classifier, algorithm)

    def _row(
        self, number: int, graph: Data, explainer: Explainer, file: Path | None
    ) -> dict[str, Any]:
        options, x, edge_index = self.options, graph["x"], graph["edge_index"]
        use, certificate = structure_use(explainer, x, edge_index), certify(explainer, graph)
        attack = None
        if options.attack:
            attack = search_attack(
                explainer, x, edge_index, flips=options.attack, seed=options.seed
            )
        if file:
            certificate.save(file)
        labels, truth = self.dataset.labels, self.truth[number] if self.truth else None
        return {
            "graph": number,
            "true_label": None if labels is None else int(labels[number]),
            "voted_label": self.trained.encoding.classes[certificate.label],
            "certificate": claims(certificate),
            "same_label_without_edges": use.label == use.label_without_edges,
            "same_edges_without_edges": use.shared_edges,
            "precision": precision(set(certificate.edges), truth) if truth else None,
            "attack": None if attack is None else asdict(attack),
        }
