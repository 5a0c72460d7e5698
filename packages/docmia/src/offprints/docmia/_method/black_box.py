"""Audit a black box: distil its answers into a proxy model, and trace the proxy."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from pathlib import Path

from offprints.shared.errors import InputError
from offprints.shared.exports import public
from offprints.shared.validate import check_choice, check_int, check_positive

from .._adapters.documents import Document, Question
from .._adapters.local_model import DocQAModel, Example
from .config import MOST_EPOCHS, MOST_IN_A_BATCH, Training
from .fine_tune import Progress, fine_tuned


@public
@dataclass(frozen=True)
class BlackBox:
    """A model of which only the answers are known, and how a proxy is trained on them.

    Args:
        ask: Gives its answer to a question about a document. By default each question's
            `prediction` is taken.
        train: All of the proxy's weights, as in the paper, or only its last feed-forward block,
            which runs from the cache.
        epochs: Passes over all questions.
        learning_rate: Adam's learning rate.
        batch_size: Questions in a step.
    """

    ask: Callable[[Document, str], str] | None = None
    train: Training = "all"
    epochs: int = 32
    learning_rate: float = 5e-4
    batch_size: int = 16

    def __post_init__(self) -> None:
        check_choice("train", self.train, Training)
        check_int("epochs", self.epochs, below=MOST_EPOCHS + 1)
        check_int("batch_size", self.batch_size, below=MOST_IN_A_BATCH + 1)
        check_positive(learning_rate=self.learning_rate)


def with_predictions(document: Document, black_box: BlackBox) -> Document:
    """The document, with what the black box says to each question."""

    def answered(question: Question) -> Question:
        ask, unlabelled = black_box.ask, replace(document, member=None)
        prediction = ask(unlabelled, question.text) if ask else question.prediction
        if not isinstance(prediction, str):
            raise InputError(
                f"{document.name}: the black box's answer to {question.text!r:.60} is "
                f"{prediction!r:.40}. Give its text, as the question's prediction."
            )
        return replace(question, prediction=prediction)

    return replace(document, questions=[answered(question) for question in document.questions])


def distilled(
    proxy: DocQAModel,
    documents: Sequence[Document],
    black_box: BlackBox,
    *,
    seed: int,
    folder: Path | None,
    on_progress: Progress,
) -> AbstractContextManager[None]:
    """Inside this block, the proxy is fine-tuned on the predictions, and on no true answer."""

    def encode(document: Document) -> list[Example]:
        texts = (
            proxy.strip_control_tokens(question.prediction or "") for question in document.questions
        )
        targets = [proxy.answer_tokens(text.strip()) for text in texts]
        return [
            replace(example, target=tokens[: proxy.max_new_tokens])  # As if decoding had stopped.
            for example, tokens in zip(proxy.encode(document), targets, strict=True)
        ]

    return fine_tuned(
        proxy,
        documents,
        train=black_box.train,
        epochs=black_box.epochs,
        learning_rate=black_box.learning_rate,
        batch_size=black_box.batch_size,
        seed=seed,
        encode=encode,
        folder=folder,
        on_progress=on_progress,
    )
