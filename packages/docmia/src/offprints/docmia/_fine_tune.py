"""Fine-tuning on question-answer pairs: for a black box's proxy, and for the demo's target."""

import random
from collections.abc import Callable, Generator, Sequence
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path

import torch
from torch import Tensor

from offprints.shared.errors import InputError
from offprints.shared.io.cache import content_key

from ._borrow import at_rest, float_copies, slots_of, swapped
from ._documents import Document
from ._paths import Shelf, model_key
from ._probe import answer_loss
from ._reader import Example, Reader
from ._settings import Training
from ._stored import CHECKPOINT, read_kept
from ._tail import tail_of

Progress = Callable[[str, int, int], None]
Encode = Callable[[Document], list[Example]]
# Adds the gradient of the mean loss of these (document, question) pairs.
Backward = Callable[[list[tuple[int, int]]], None]


@contextmanager
def fine_tuned(
    reader: Reader,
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
    """Inside this block, the reader's model has weights that Adam trained on the documents.

    With `train="last"` only the tail learns, from cached residuals. With a `folder`, the state is
    saved after each epoch, and a later call goes on from it.
    """
    model, encode = reader.model, encode or reader.encode
    # The order of the pool, and its names, may follow the labels, so neither sets the batches.
    keys = [content_key([(x.key, x.target) for x in encode(each)]) for each in documents]
    documents = [documents[index] for index in sorted(range(len(keys)), key=keys.__getitem__)]
    pairs = [(i, j) for i, each in enumerate(documents) for j in range(len(each.questions))]
    recipe = (train, epochs, learning_rate, batch_size, seed, sorted(keys))
    path = folder and folder / "proxies" / f"{content_key(model_key(model), recipe)}.safetensors"

    with at_rest(model):
        if train == "all":
            weights, backward = _whole_model(reader, documents, encode)
        else:
            weights, backward = _tail_only(reader, documents, encode, folder, on_progress)
        slots, tensors = slots_of(model, weights), float_copies(weights)
        adam = torch.optim.Adam(tensors, lr=learning_rate)
        for epoch in range(_resume(adam, read_kept(CHECKPOINT, path, model.device)), epochs):
            order = random.Random(f"{seed} {epoch}").sample(pairs, len(pairs))
            for start in range(0, len(order), batch_size):
                with torch.enable_grad(), swapped(slots, tensors):
                    backward(order[start : start + batch_size])
                adam.step()
                adam.zero_grad()
                on_progress("Fine-tuning", epoch * len(order) + start, epochs * len(order))
            if path:
                CHECKPOINT.write(path, _state(adam, epoch + 1, is_last=epoch + 1 == epochs))
    del adam
    with swapped(slots, [each.detach() for each in tensors]):
        yield


def _whole_model(
    reader: Reader, documents: Sequence[Document], encode: Encode
) -> tuple[list[Tensor], Backward]:
    examples = lru_cache(maxsize=32)(lambda index: encode(documents[index]))

    def backward(batch: list[tuple[int, int]]) -> None:
        for document, question in batch:  # One at a time: no padding, and little memory.
            example = examples(document)[question]
            (answer_loss(reader.logits(example), example.target) / len(batch)).backward()

    return list(reader.model.parameters()), backward


def _tail_only(
    reader: Reader,
    documents: Sequence[Document],
    encode: Encode,
    folder: Path | None,
    on_progress: Progress,
) -> tuple[list[Tensor], Backward]:
    if (tail := tail_of(reader.model)) is None:
        raise InputError('Only SmolVLM, Donut and Pix2Struct can train "last". Train "all".')
    shelf, rows, targets = Shelf(reader, tail, folder), [], []
    for document in documents:
        on_progress("Reading pages", len(rows), len(documents))
        examples = encode(document)
        with shelf.open(examples) as path:
            rows.append(path.trunk.residuals([(x, x.target[:-1]) for x in examples]))
        targets.append([x.target for x in examples])

    def backward(batch: list[tuple[int, int]]) -> None:
        wanted = [targets[i][j] for i, j in batch]
        logits = tail.head(tail.hidden(torch.cat([rows[i][j] for i, j in batch])))
        losses = map(answer_loss, logits.split([len(each) for each in wanted]), wanted)
        torch.stack(list(losses)).mean().backward()

    return [each for part in tail.block[1:] for each in part.parameters()], backward


def _state(adam: torch.optim.Adam, epochs: int, *, is_last: bool) -> dict[str, Tensor]:
    state = {"epochs": torch.tensor(epochs)}
    for index, weight in enumerate(adam.param_groups[0]["params"]):
        state[f"weight.{index}"] = weight
        if not is_last:
            state |= {f"{name}.{index}": value for name, value in adam.state[weight].items()}
    return state


def _resume(adam: torch.optim.Adam, state: dict[str, Tensor]) -> int:
    """Load what `_state` gave, if anything, and say how many epochs are done."""
    epochs, weights = int(state.pop("epochs", 0)), adam.param_groups[0]["params"]
    for label, value in state.items():
        name, index = label.split(".")
        if name == "weight":
            weights[int(index)].detach().copy_(value)
        else:
            adam.state[weights[int(index)]][name] = value.cpu() if name == "step" else value
    return epochs
