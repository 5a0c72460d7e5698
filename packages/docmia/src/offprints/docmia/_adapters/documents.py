"""Documents and their questions."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from os import PathLike
from pathlib import Path

from PIL import Image

from offprints.shared.errors import InputError
from offprints.shared.exports import public
from offprints.shared.io.images import StoredImage, read_image


@public
@dataclass(frozen=True)
class Question:
    """A question, as it was asked in training.

    Attributes:
        text: The question.
        answers: All that count as right. The first is the one that is traced.
        prediction: What a black box answered, for `BlackBox`.
    """

    text: str
    answers: Sequence[str]
    prediction: str | None = None

    def __post_init__(self) -> None:
        answers = [self.answers] if isinstance(self.answers, str) else self.answers
        object.__setattr__(self, "answers", () if answers is None else tuple(answers))
        if not _is_text(self.text):
            raise InputError(f"A question is {self.text!r:.40}. Give its text.")
        if not self.answers or not all(map(_is_text, self.answers)):
            raise InputError(
                f"The question {self.text!r:.80} has no answer, or one that is no text "
                f"({list(self.answers)!r:.40}). Give its answer, or remove it."
            )


@public
@dataclass(frozen=True)
class Document:
    """One page, with its questions.

    Attributes:
        name: What reports call it.
        image: A picture, its path, or its file's bytes.
        questions: One or more.
        member: Whether the model was trained on it, if that is known. Only the metrics see this.
    """

    name: str
    image: Image.Image | bytes | str | PathLike[str]
    questions: Sequence[Question]
    member: bool | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "questions", tuple(self.questions))
        if not self.questions or not all(
            isinstance(question, Question) for question in self.questions
        ):
            raise InputError(f"{self.name}: `questions` must hold one or more of `Question`.")
        if not isinstance(self.image, Image.Image | bytes | str | PathLike):
            raise InputError(f"{self.name}: `image` must be a Pillow image, a path or bytes.")
        if self.member not in (True, False, None):
            raise InputError(f"{self.name}: `member` is {self.member!r}. Give True, False or None.")
        object.__setattr__(self, "member", None if self.member is None else bool(self.member))

    def picture(self) -> Image.Image:
        """The page in RGB."""
        if isinstance(self.image, Image.Image | bytes):
            return StoredImage(self.image, self.name).read()
        return read_image(Path(self.image))


def as_pool(documents: Iterable[Document]) -> list[Document]:
    """The documents as a list, after checking that there are two or more, readable and distinct."""
    pool = [] if isinstance(documents, str | PathLike) else list(documents)
    if len(pool) < 2 or not all(isinstance(document, Document) for document in pool):
        raise InputError(
            "An audit compares documents, so it needs two or more, each a `Document`. "
            "`read_documents` reads them from a file."
        )
    names: set[str] = set()
    by_pixels: dict[int, str] = {}
    for document in pool:
        if document.name in names:
            raise InputError(f"Two documents are called {document.name!r}. Rename one.")
        names.add(document.name)
        picture = document.picture()
        duplicate = by_pixels.setdefault(hash((picture.size, picture.tobytes())), document.name)
        if duplicate != document.name:
            raise InputError(
                f"{duplicate} and {document.name} are the same picture, and would count twice. "
                "Give all of its questions to one."
            )
    return pool


def _is_text(value: object) -> bool:
    return isinstance(value, str) and bool(value.strip())
