"""Fine-tuning on question-answer pairs: for proxies, shadow models and the demo's target."""

import random
from collections.abc import Callable, Generator, Sequence
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path

import torch
from torch import Tensor

from offprints.shared.errors import InputError
from offprints.shared.io.cache import content_key
from offprints.shared.lm import model_key
from offprints.shared.torch_utils import eval_mode, frozen

from .._adapters.cache import CHECKPOINT, read_if_exists
from .._adapters.documents import Document
from .._adapters.final_layers import find_final_layers
from .._adapters.hooks import parameter_slots, swap_parameters, trainable_copies
from .._adapters.local_model import DocQAModel, Example
from .._adapters.paths import ResidualStore
from .._adapters.residuals import can_cache
from .._math.trace import answer_loss
from .config import Training

Progress = Callable[[str, int, int], None]
Encode = Callable[[Document], list[Example]]
# Adds the gradient of the mean loss of these (document, question) pairs.
Backward = Callable[[list[tuple[int, int]]], None]


@contextmanager
def fine_tuned(
    qa_model: DocQAModel,
    documents: Sequence[Document],
    *,
    train: Training,
    epochs: int,
    learning_rate: float,
    batch_size: int,
    seed: int,
    encode: Encode | None = None,
    folder: Path | None = None,
    on_progress: Progress = lambda *_: None,
) -> Generator[None]:
    """Inside this block, the model has weights that Adam trained on the documents.

    With `train="last"` only the last feed-forward block is trained, on cached residuals. With a
    `folder`, a checkpoint is saved after each epoch, and a later call resumes from it.
    """
    model, encode = qa_model.model, encode or qa_model.encode
    # Sorted by content: the pool's order and names could leak the labels into the batches.
    keys = [document_key(encode(document)) for document in documents]
    documents = [documents[index] for index in sorted(range(len(keys)), key=keys.__getitem__)]
    pairs = [(i, j) for i, document in enumerate(documents) for j in range(len(document.questions))]
    recipe = (train, epochs, learning_rate, batch_size, seed, sorted(keys))
    path = folder and folder / "proxies" / f"{content_key(model_key(model), recipe)}.safetensors"

    with frozen(model), eval_mode(model):
        if train == "all":
            weights, backward = _whole_model(qa_model, documents, encode)
        else:
            weights, backward = _last_mlp_only(qa_model, documents, encode, folder, on_progress)
        slots, tensors = parameter_slots(model, weights), trainable_copies(weights)
        adam = torch.optim.Adam(tensors, lr=learning_rate)
        for epoch in range(_resume(adam, read_if_exists(CHECKPOINT, path, model.device)), epochs):
            order = random.Random(f"{seed} {epoch}").sample(pairs, len(pairs))
            for start in range(0, len(order), batch_size):
                with torch.enable_grad(), swap_parameters(slots, tensors):
                    backward(order[start : start + batch_size])
                adam.step()
                adam.zero_grad()
                on_progress("Fine-tuning", epoch * len(order) + start, epochs * len(order))
            if path:
                CHECKPOINT.write(path, _checkpoint(adam, epoch + 1, is_last=epoch + 1 == epochs))
    del adam
    with swap_parameters(slots, [tensor.detach() for tensor in tensors]):
        yield


def document_key(examples: Sequence[Example]) -> str:
    """A hash of what a model sees of a document, which is neither its name nor its label."""
    return content_key([(example.key, example.target) for example in examples])


def _whole_model(
    qa_model: DocQAModel, documents: Sequence[Document], encode: Encode
) -> tuple[list[Tensor], Backward]:
    examples = lru_cache(maxsize=32)(lambda index: encode(documents[index]))

    def backward(batch: list[tuple[int, int]]) -> None:
        for document, question in batch:  # One at a time: no padding, and little memory.
            example = examples(document)[question]
            (answer_loss(qa_model.logits(example), example.target) / len(batch)).backward()

    return list(qa_model.model.parameters()), backward


def _last_mlp_only(
    qa_model: DocQAModel,
    documents: Sequence[Document],
    encode: Encode,
    folder: Path | None,
    on_progress: Progress,
) -> tuple[list[Tensor], Backward]:
    if (final_layers := find_final_layers(qa_model.model)) is None:
        raise InputError('Only SmolVLM, Donut and Pix2Struct can train "last". Train "all".')
    store, rows, targets = ResidualStore(qa_model, final_layers, folder), [], []
    for document in documents:
        on_progress("Reading pages", len(rows), len(documents))
        examples = encode(document)
        if not can_cache(qa_model, examples):
            raise InputError(
                f"{document.name} is longer than the model's sliding window, or its context "
                'before LongRoPE, so "last" cannot be trained from the cache. Train "all".'
            )
        with store.open(examples) as path:
            rows.append(path.residual_cache.residuals([(x, x.target[:-1]) for x in examples]))
        targets.append([x.target for x in examples])

    def backward(batch: list[tuple[int, int]]) -> None:
        batch_targets = [targets[i][j] for i, j in batch]
        logits = final_layers.head(final_layers.hidden(torch.cat([rows[i][j] for i, j in batch])))
        losses = map(
            answer_loss, logits.split([len(target) for target in batch_targets]), batch_targets
        )
        torch.stack(list(losses)).mean().backward()

    return [parameter for part in final_layers.mlp[1:] for parameter in part.parameters()], backward


def _checkpoint(adam: torch.optim.Adam, epochs: int, *, is_last: bool) -> dict[str, Tensor]:
    """The weights, and until the last epoch Adam's moments, under the names that are stored."""
    state = {"epochs": torch.tensor(epochs)}
    for index, weight in enumerate(adam.param_groups[0]["params"]):
        state[f"weight.{index}"] = weight
        if not is_last:
            state |= {f"{name}.{index}": value for name, value in adam.state[weight].items()}
    return state


def _resume(adam: torch.optim.Adam, state: dict[str, Tensor]) -> int:
    """Load a `_checkpoint`, which may be empty, and return how many epochs are done."""
    epochs, weights = int(state.pop("epochs", 0)), adam.param_groups[0]["params"]
    for label, value in state.items():
        name, index = label.split(".")
        weight = weights[int(index)]
        if name == "weight":
            weight.detach().copy_(value)
        else:
            adam.state[weight][name] = value.to("cpu" if name == "step" else weight.device)
    return epochs
