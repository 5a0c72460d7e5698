"""Training: of the model on hybrids, and of a PGExplainer on whole graphs."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from torch_geometric.data import Data
from torch_geometric.explain import PGExplainer

from offprints.shared.errors import InputError
from offprints.shared.validate import check_int, check_limit

from .._adapters.graph import Graph
from .._adapters.hybrids import Hybrids
from .._adapters.model import LogitsModel, frozen_eval
from .._adapters.seeds import derived_seed, seeded
from .classifier import VotingClassifier
from .features import check_features
from .limits import MOST_EPOCHS, MOST_PER_BATCH

Sample = tuple[Tensor, Tensor, dict[str, Tensor]]  # x, edge_index and further inputs.
_WHOLE = -1  # In place of a hybrid's number: the graph itself.


def train_on_hybrids(
    classifier: VotingClassifier,
    graphs: Sequence[Data],
    *,
    epochs: int = 20,
    hybrids: int = 1,
    batch_size: int = 64,
    optimizer: torch.optim.Optimizer | None = None,
    balance: bool = False,
    inputs: Sequence[str] = (),
    seed: int = 0,
    progress: Callable[[int, int], None] | None = None,
) -> list[float]:
    """Train the classifier's model, in place, on graphs and their hybrids under the graphs' labels.

    Args:
        classifier: Its model is trained, on the device where it is.
        graphs: A data set, or a list of `Data`, with `x`, `edge_index` and a class `y`.
        epochs: Passes over the graphs.
        hybrids: How many hybrids of each graph an epoch draws, besides the graph itself. The paper
            takes all: `classifier.groups`. Zero is ordinary training.
        batch_size: Graphs and hybrids in a step.
        optimizer: By default Adam with the authors' learning rate, 0.002.
        balance: Weigh the loss so that all classes count alike.
        inputs: The graphs' further attributes that the model takes, such as "edge_attr".
        seed: For the hybrids, their order and dropout.
        progress: Called after each epoch with the epochs done and their total.

    Returns:
        Each epoch's mean loss.
    """
    epochs, seed = check_int("epochs", epochs), check_int("seed", seed, least=0)
    check_limit("epochs", epochs, MOST_EPOCHS)
    training_set = TrainingSet.of(
        classifier, graphs, hybrids, batch_size, balance=balance, inputs=inputs
    )
    optimizer = optimizer or torch.optim.Adam(classifier.model.parameters(), lr=0.002)
    losses = []
    for epoch in range(epochs):
        losses.append(training_set.train_epoch(optimizer, derived_seed(seed, epoch)))
        if progress is not None:
            progress(epoch + 1, epochs)
    return losses


@dataclass(frozen=True, eq=False)
class TrainingSet:
    """The training graphs with their labels and loss weights, and the loop over one epoch."""

    classifier: VotingClassifier
    graphs: list[Graph]
    labels: Tensor
    weights: Tensor
    hybrids: int
    batch_size: int

    @classmethod
    def of(
        cls,
        classifier: VotingClassifier,
        graphs: Sequence[Data],
        hybrids: int,
        batch_size: int,
        *,
        balance: bool,
        inputs: Sequence[str] = (),
    ) -> "TrainingSet":
        """Check the arguments of `train_on_hybrids`."""
        if not isinstance(classifier, VotingClassifier):
            raise InputError("`classifier` has no hybrids. Give `VotingClassifier(model)`.")
        hybrids = check_int("hybrids", hybrids, least=0, below=classifier.groups + 1)
        checked = read_graphs(graphs, inputs, classifier)
        labels = read_labels(graphs)
        if not classifier.fixed_features:
            check_features([graph.arrays() for graph in checked])
        weights = 1 / labels.bincount()[labels] if balance else torch.ones(len(labels))
        size = check_int("batch_size", batch_size)
        check_limit("batch_size", size, MOST_PER_BATCH)
        return cls(classifier, checked, labels, weights / weights.mean(), hybrids, size)

    def train_epoch(self, optimizer: torch.optim.Optimizer, seed: int) -> float:
        """Train for one epoch, whose randomness depends on `seed` alone, and return its loss."""
        model, total = LogitsModel(self.classifier.model), 0.0
        modes, device = [(module, module.training) for module in model.modules()], _device(model)
        model.train()
        try:
            with seeded(seed, device), torch.enable_grad():
                for batch in self._batches(np.random.default_rng(seed)):
                    loss = self._loss(model, batch, device)
                    if not loss.isfinite():  # Before the step, which would spoil the weights.
                        raise InputError("The loss is not finite. Lower the learning rate.")
                    optimizer.zero_grad()
                    loss.backward()
                    optimizer.step()
                    torch.clear_autocast_cache()  # A caller's would keep the old weights.
                    total += loss.item() * len(batch)
        finally:
            optimizer.zero_grad()
            for module, training in modes:
                module.training = training
        self.classifier.trained_on_hybrids |= self.hybrids > 0
        return total / (len(self.graphs) * (self.hybrids + 1))

    def _batches(self, generator: np.random.Generator) -> list[np.ndarray]:
        """One epoch's shuffled batches, as rows of (graph number, hybrid number)."""
        count, groups = len(self.graphs), self.classifier.groups
        drawn = generator.permuted(np.tile(np.arange(groups), (count, 1)), axis=1)
        numbers = np.hstack([np.full((count, 1), _WHOLE), drawn[:, : self.hybrids]])
        rows = np.stack([np.arange(count).repeat(self.hybrids + 1), numbers.ravel()], axis=1)
        # Equal sizes, since a last batch of one would break a BatchNorm after the pooling.
        return np.array_split(generator.permutation(rows), -(-len(rows) // self.batch_size))

    def _loss(self, model: LogitsModel, batch: np.ndarray, device: torch.device) -> Tensor:
        samples = [self._sample(self.graphs[graph], number) for graph, number in batch]
        calls = _collate(samples, device, together=model.takes_batches)
        logits = torch.cat([model(x, edge_index, **inputs) for x, edge_index, inputs in calls])
        if (largest := int(self.labels.max())) >= logits.size(1):
            raise InputError(
                f"A graph has the class {largest}, but the model knows 0 to {logits.size(1) - 1}. "
                "Number the classes from 0."
            )
        labels, weights = (tensor[batch[:, 0]].to(device) for tensor in (self.labels, self.weights))
        return (weights * functional.cross_entropy(logits, labels, reduction="none")).mean()

    def _sample(self, graph: Graph, number: int) -> Sample:
        if number == _WHOLE:
            return graph.x, *graph.tensors()
        hybrid = Hybrids.of(graph, self.classifier._partition, np.array([number]))
        return hybrid.x, hybrid.edge_index, hybrid.inputs


def fit_pgexplainer(
    base: PGExplainer,
    classifier: VotingClassifier,
    graphs: Sequence[Data],
    batch_size: int,
    inputs: Sequence[str],
    seed: int,
) -> None:
    """Train a PGExplainer to explain the model's own predictions. Use it in `connected`."""
    model = LogitsModel(classifier.model)
    checked = [graph for graph in read_graphs(graphs, inputs, classifier) if len(graph.edges)]
    if not checked:
        raise InputError("No graph has an edge, so PGExplainer has nothing to learn from.")
    samples, device = [(graph.x, *graph.tensors()) for graph in checked], _device(model)
    step, coefficients = check_int("batch_size", batch_size), base.coeffs
    base.to(device)
    try:
        with frozen_eval(model), seeded(seed, device), torch.enable_grad():
            for epoch in range(base.epochs):
                for batch in torch.randperm(len(samples)).split(step):
                    chosen = [samples[number] for number in batch.tolist()]
                    for call in _collate(chosen, device, together=model.takes_batches):
                        _fit_step(base, coefficients, epoch, model, call)
    finally:
        base.coeffs = coefficients


def _fit_step(
    base: PGExplainer, coeffs: dict, epoch: int, model: LogitsModel, call: Sample
) -> None:
    x, edge_index, inputs = call
    with frozen_eval(model), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Converting a tensor with requires_grad")  # PyG's loss.
        target = model(x, edge_index, **inputs).argmax(dim=1)
        # PyG averages the fit over a batch but sums the size, which would soon empty all masks.
        base.coeffs = coeffs | {"edge_size": coeffs["edge_size"] / len(target)}
        base.train(epoch, model, x, edge_index, target=target, **inputs)


def _collate(samples: list[Sample], device: torch.device, *, together: bool) -> Iterator[Sample]:
    """Join the samples into one batch, or else yield each alone. `batch` is among the inputs."""
    for part in [samples] if together else [[sample] for sample in samples]:
        xs, edge_indices, inputs = zip(*part, strict=True)
        sizes = torch.tensor([len(x) for x in xs])
        starts = (sizes.cumsum(0) - sizes).tolist()
        shifted = [edges + start for edges, start in zip(edge_indices, starts, strict=True)]
        joined = {
            name: torch.cat([sample_inputs[name] for sample_inputs in inputs]) for name in inputs[0]
        }
        joined["batch"] = torch.repeat_interleave(sizes)
        x, edge_index = torch.cat(xs).to(device), torch.cat(shifted, dim=1).to(device)
        yield x, edge_index, {name: value.to(device) for name, value in joined.items()}


def read_graphs(
    graphs: Sequence[Data], inputs: Sequence[str], classifier: VotingClassifier | None = None
) -> list[Graph]:
    """Check a data set's graphs, with their further `inputs`, and their size for any classifier."""
    if isinstance(graphs, Data | torch.utils.data.DataLoader | Iterator) or not len(graphs):
        raise InputError("`graphs` is no collection of graphs. Give a data set or a list of Data.")
    checked = []
    for number, graph in enumerate(graphs):
        try:
            if missing := [name for name in inputs if name not in graph]:
                raise InputError(f"There is no `{missing[0]}`. Add it, or do not ask for it.")
            graph_inputs = {name: graph[name] for name in inputs}
            checked.append(Graph.of(graph.get("x"), graph.get("edge_index"), graph_inputs))
            if classifier is not None:
                classifier._check_size(checked[-1].num_nodes)
            for name in ("x", *inputs):
                if not graph[name].isfinite().all():
                    raise InputError(f"`{name}` is not finite. Fill in its missing values.")
        except InputError as error:
            raise InputError(f"Graph {number}: {error}") from error
    return checked


def read_labels(graphs: Sequence[Data]) -> Tensor:
    """Each graph's class."""
    return torch.tensor([_label(graph, number) for number, graph in enumerate(graphs)])


def _label(graph: Data, number: int) -> int:
    y = None if graph.y is None else torch.as_tensor(graph.y)
    if y is None or y.numel() != 1 or not (y.item() >= 0 and float(y.item()).is_integer()):
        found = y if y is None else y.tolist()
        raise InputError(f"Graph {number}: `y` is {found!r:.40}. Give one class, counted from 0.")
    return int(y.item())


def _device(model: torch.nn.Module) -> torch.device:
    return next((parameter.device for parameter in model.parameters()), torch.device("cpu"))
