"""The GNN that the commands train, the encoding of its inputs, and saving and loading it."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch_geometric.data import Data
from torch_geometric.explain import PGExplainer
from torch_geometric.nn import GCN, GIN, GraphSAGE, global_mean_pool

from offprints.shared.errors import InputError, first_line
from offprints.shared.io.formats import MALFORMED
from offprints.shared.io.tensors import read_tensors, write_tensors
from offprints.shared.validate import check_int

from .._adapters.seeds import seeded
from .._math.partition import Partition
from .._method.classifier import VotingClassifier
from .._method.explainer import CertifiedExplainer
from .formats import MODEL
from .inputs import GraphDataset

_PGEXPLAINER_EPOCHS = 5


class Network(torch.nn.Module):
    """Layers of message passing, a mean over the nodes and a linear head, as in the paper."""

    def __init__(
        self,
        features: int,
        classes: int,
        *,
        layer: str = "gcn",
        width: int = 32,
        depth: int = 3,
        seed: int = 0,
    ) -> None:
        super().__init__()
        with seeded(seed, torch.device("cpu")):
            self.body = {"gcn": GCN, "gin": GIN, "sage": GraphSAGE}[layer](features, width, depth)
            self.head = torch.nn.Linear(width, classes)

    def forward(self, x: Tensor, edge_index: Tensor, batch: Tensor | None = None) -> Tensor:
        """The logits of each graph."""
        return self.head(global_mean_pool(self.body(x, edge_index).relu(), batch))


def fitted_pgexplainer(
    classifier: VotingClassifier, graphs: Sequence[Data], seed: int
) -> PGExplainer:
    """A PGExplainer for the classifier's model, fitted on the first thousand of `graphs`."""
    with seeded(seed, torch.device("cpu")):
        base = PGExplainer(_PGEXPLAINER_EPOCHS)
    # PyG's size penalty of 0.05 empties a molecule's mask. Passing ours to the constructor would
    # change the default of every PGExplainer, as PyG updates a class attribute.
    base.coeffs = base.coeffs | {"edge_size": 0.005}
    base.to(next(classifier.parameters()).dtype)
    CertifiedExplainer(base, k=1, seed=seed).fit(classifier, graphs[:1000])
    return base


@dataclass(frozen=True)
class Encoding:
    """How a data set's labels become features and classes, fixed when a model is trained.

    A node's features are its one-hot label and its attributes, or 1 if it has neither.

    Attributes:
        classes: The graph labels, in the order of the classes.
        node_labels: The node labels, in the order of the features.
        node_attributes: How many attributes a node has.
    """

    classes: list[int]
    node_labels: list[int]
    node_attributes: int

    @classmethod
    def of(cls, dataset: GraphDataset) -> "Encoding":
        """The encoding of all that a labelled data set holds."""
        node_labels = [] if dataset.node_labels is None else np.unique(dataset.node_labels).tolist()
        return cls(dataset.classes(), node_labels, dataset.node_attributes.shape[1])

    @property
    def features(self) -> int:
        """How many features a node has."""
        return max(1, len(self.node_labels) + self.node_attributes)

    def graphs(
        self, dataset: GraphDataset, numbers: Sequence[int], classifier: VotingClassifier
    ) -> list[Data]:
        """These graphs on the classifier's device, unless one is too large for it."""
        largest = max(numbers, key=lambda number: len(dataset.nodes[number]))
        try:
            classifier._check_size(len(dataset.nodes[largest]))
        except InputError as error:
            raise InputError(f"{dataset.name}, graph {largest}: {error}") from error
        like = next(classifier.parameters())
        graphs = (self.graph(dataset, number, like.dtype) for number in numbers)
        return [graph.to(str(like.device), "x", "edge_index") for graph in graphs]

    def graph(self, dataset: GraphDataset, number: int, dtype: torch.dtype = torch.float32) -> Data:
        """One graph, with its class as `y` if it has a label that the model knows."""
        rows = dataset.nodes[number]
        x = np.hstack([self._one_hot(dataset, number), self._attributes(dataset)[rows]])
        x = torch.tensor(x, dtype=dtype) if x.size else torch.ones(len(rows), 1, dtype=dtype)
        label = None if dataset.labels is None else int(dataset.labels[number])
        y = torch.tensor([self.classes.index(label)]) if label in self.classes else None
        return Data(x=x, edge_index=torch.from_numpy(dataset.edge_indices[number]), y=y)

    def _one_hot(self, dataset: GraphDataset, number: int) -> np.ndarray:
        rows, file = dataset.nodes[number], f"{dataset.name}_node_labels.txt"
        if not self.node_labels:
            return np.empty((len(rows), 0))
        if dataset.node_labels is None:
            raise InputError(f"{file} is missing, and the model was trained with it. Add it.")
        hot = (labels := dataset.node_labels[rows])[:, None] == self.node_labels
        if not (known := hot.any(axis=1)).all():
            raise InputError(
                f"{file}: graph {number} has the node label {labels[known.argmin()]}, which the "
                "model has never seen. Train on a data set that holds it."
            )
        return hot

    def _attributes(self, dataset: GraphDataset) -> np.ndarray:
        if (found := dataset.node_attributes.shape[1]) != self.node_attributes:
            raise InputError(
                f"{dataset.name}_node_attributes.txt: nodes have {found} attributes, and the "
                f"model was trained with {self.node_attributes}. Give the same ones."
            )
        return dataset.node_attributes


@dataclass(frozen=True)
class TrainedModel:
    """A classifier as `xgnncert train` saves it.

    Attributes:
        classifier: The voting classifier, whose model is a `Network`.
        pgexplainer: Fitted once, with the model: were it fitted on the graphs that it explains, a
            flip would reach every hybrid. None if no training graph had an edge.
        encoding: How the data set's labels map to its features and classes.
        shape: The network's kind of layer, width and depth.
        training: The options and the outcome of its training.
    """

    classifier: VotingClassifier
    pgexplainer: PGExplainer | None
    encoding: Encoding
    shape: dict[str, Any]
    training: dict[str, Any]

    def stored(self) -> dict[str, Any]:
        """The content of `model.json`: everything but the weights."""
        return {
            "shape": self.shape,
            "encoding": asdict(self.encoding),
            "partition": self.classifier._partition.stored(),
            "training": self.training,
        }

    def weights(self) -> dict[str, Tensor]:
        """The state dict of the model and its PGExplainer."""
        return _modules(self.classifier.model, self.pgexplainer).state_dict()

    def save(self, folder: Path) -> None:
        """Write the weights, and last `model.json`, which marks the folder as complete."""
        write_tensors(folder / "model.safetensors", self.weights())
        MODEL.write(folder / "model.json", self.stored())

    @classmethod
    def load(
        cls,
        folder: Path,
        *,
        max_nodes: int,
        device: torch.device | str = "cpu",
        dtype: str = "float32",
    ) -> "TrainedModel":
        """Load a folder that `save` wrote."""
        if not (folder / "model.json").is_file():
            raise InputError(f"{folder}: there is no model.json. Give the --out of `train`.")
        data = MODEL.read(folder / "model.json")
        weights, _ = read_tensors(folder / "model.safetensors", advice="Train it again.")
        try:
            encoding, partition = Encoding(**data["encoding"]), Partition.restore(data["partition"])
            # A damaged size must be refused before a network of that size is built.
            widest = max(size for weight in weights.values() for size in weight.shape)
            check_int("features", encoding.features, below=widest + 1)
            check_int("width", data["shape"]["width"], below=widest + 1)
            check_int("depth", data["shape"]["depth"], below=len(weights))
            model = Network(encoding.features, len(encoding.classes), **data["shape"])
            fitted = any(name.startswith("pgexplainer.") for name in weights)
            with seeded(0, torch.device("cpu")):  # With 0 epochs, PyG takes it as trained.
                pgexplainer = PGExplainer(epochs=0) if fitted else None
            modules = _modules(model, pgexplainer).to(getattr(torch, dtype))
            modules.load_state_dict(weights)
            training = dict(data["training"])
            trained_on_hybrids = training["options"]["hybrids"] > 0
        except (*MALFORMED, RuntimeError) as error:
            raise InputError(
                f"{folder}: the model is damaged ({first_line(error):.120}). Train it again."
            ) from error
        modules.to(device)
        classifier = VotingClassifier(
            model,
            groups=partition.groups,
            hash=partition.hash,
            table=partition.table,
            max_nodes=max_nodes,
            trained_on_hybrids=trained_on_hybrids,
            fixed_features=training.get("fixed_features") is True,
        )
        return cls(classifier, pgexplainer, encoding, data["shape"], training)


def _modules(model: torch.nn.Module, pgexplainer: PGExplainer | None) -> torch.nn.ModuleDict:
    explaining = {} if pgexplainer is None else {"pgexplainer": pgexplainer}
    return torch.nn.ModuleDict({"model": model, **explaining})
