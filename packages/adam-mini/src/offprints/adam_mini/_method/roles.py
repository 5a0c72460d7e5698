"""Find a parameter's role from the type of the module that owns it, and so choose its blocks."""

import re
from dataclasses import dataclass, field

from torch import Tensor, nn

from offprints.shared.exports import public

from .._math.partition import Partition, Segment

_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)
_TRANSPOSED = (nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)
_LINEAR = (nn.Linear, nn.Bilinear, nn.RNNBase, nn.RNNCellBase)
_BIAS = re.compile(r"^bias(_|$)|_bias$")
_LORA = re.compile(r"(^|\.)lora_((embedding_)?[ABab]|down|up)(\.|$)")
_NORM = re.compile(r"Norm(\d[dD])?$")
_POSITIONS = re.compile(r"pos\w*_emb")


@public
@dataclass(frozen=True)
class Entry:
    """How one parameter is cut into blocks.

    Attributes:
        role: What the parameter is for, such as "query", "embedding" or "bias".
        rule: What one block is, in words.
        guessed: Whether the rule is a guess, because the module did not say enough.
        hidden: Whether it is a hidden matrix, which `hidden="muon"` gives to Muon.
    """

    role: str
    rule: str
    _partition: Partition = field(repr=False)
    guessed: bool = False
    hidden: bool = False

    @property
    def blocks(self) -> int:
        """The number of blocks, each with one second moment."""
        return self._partition.blocks

    @property
    def shape(self) -> tuple[int, ...]:
        """The parameter's shape."""
        return self._partition.shape

    def __repr__(self) -> str:
        guess = ", guessed" if self.guessed else ""
        return f"<{self.role}: {self.blocks} blocks, {self.rule}{guess}>"


def class_names(module: nn.Module) -> set[str]:
    """The names of a module's class and its bases, to recognise types without importing them."""
    return {base.__name__ for base in type(module).__mro__}


def output_axis(module: nn.Module) -> int | None:
    """The axis of a linear layer's weight that counts its outputs, or None for other modules."""
    if isinstance(module, nn.Linear):
        return 0
    is_gpt2_conv1d = "Conv1D" in class_names(module) and hasattr(
        module, "nf"
    )  # It stores (in, out).
    return 1 if is_gpt2_conv1d else None


def is_lora(path: str) -> bool:
    """Whether the parameter with this full name is a factor of a LoRA adapter."""
    return _LORA.search(path) is not None


def entry_by_owner(owner: nn.Module, path: str, parameter: Tensor) -> Entry:
    """The entry of a parameter that is no query, key or value. `path` is its full name."""
    shape, name, kind = tuple(parameter.shape), path.rpartition(".")[2], type(owner).__name__
    if _BIAS.search(name):
        return Entry("bias", "one for each entry", Partition.by_entry(shape))
    if len(shape) >= 2 and (entry := _matrix_entry(owner, path, shape)):
        return entry
    is_vector = sum(size > 1 for size in shape) <= 1
    if any(map(_NORM.search, class_names(owner))) or (is_vector and "Norm" in kind):
        return Entry("norm", "one for the tensor", Partition.whole(shape))
    if is_vector:
        return Entry("other", "one for the tensor", Partition.whole(shape))
    if _POSITIONS.search(name) and len(shape) == 3 and shape[0] == 1:
        return Entry("embedding", "one for each position", Partition(shape, (0, 1)))
    return entry_by_shape(parameter)


def entry_by_shape(parameter: Tensor) -> Entry:
    """Guess from the shape alone. A vector may be a bias, so it gets a block for each entry."""
    shape = tuple(parameter.shape)
    if len(shape) < 2:
        return Entry("other", "one for each entry", Partition.by_entry(shape), guessed=True)
    axis = next((axis for axis, size in enumerate(shape[:-1]) if size > 1), 0)
    return Entry(
        "other", "one for each row", Partition(shape, tuple(range(axis + 1))), guessed=True
    )


def _matrix_entry(owner: nn.Module, path: str, shape: tuple[int, ...]) -> Entry | None:
    rows, kind = Partition(shape, (0,)), type(owner).__name__
    if is_lora(path):
        return Entry("lora", "one for each row", rows)
    if isinstance(owner, nn.Embedding | nn.EmbeddingBag):
        return Entry("embedding", "one for each token", rows)
    if output_axis(owner) == 1:
        return Entry("linear", "one for each output", Partition(shape, (1,)))
    if "Experts" in kind and len(shape) == 3:
        return _experts_entry(owner, shape)
    if isinstance(owner, _LINEAR) or (len(shape) == 2 and re.search("Router|Gate$", kind)):
        return Entry("linear", "one for each output", rows)
    if isinstance(owner, _CONVOLUTIONS):
        return Entry("convolution", "one for each output channel", rows)
    if isinstance(owner, _TRANSPOSED):
        return _transposed_entry(shape, owner.groups)
    return None


def _experts_entry(owner: nn.Module, shape: tuple[int, ...]) -> Entry:
    transposed = getattr(owner, "is_transposed", None)
    if transposed is None and "Llama4TextExperts" in class_names(owner):
        transposed = True
    partition = Partition(shape, (0, 2) if transposed else (0, 1))
    return Entry("experts", "one for each output of each", partition, guessed=transposed is None)


def _transposed_entry(shape: tuple[int, ...], groups: int) -> Entry:
    """The weight is (inputs, outputs of one group, ...), with the groups stacked along inputs."""
    if groups == 1 or shape[1] > 1:
        partition, exact = Partition(shape, (1,)), groups == 1
    else:
        inputs = shape[0] // groups
        partition, exact = Partition(shape, (0,), (Segment(inputs, inputs),)), True
    rule = "one for each output channel" + ("" if exact else " of a group, shared by all groups")
    return Entry("convolution", rule, partition, guessed=not exact)
