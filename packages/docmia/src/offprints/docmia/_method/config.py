"""The choices that an audit's numbers depend on. Nothing heavy is imported here."""

from dataclasses import dataclass
from typing import Any, Literal

from offprints.shared.errors import InputError
from offprints.shared.exports import public
from offprints.shared.validate import (
    check_choice,
    check_float,
    check_int,
    check_positive,
)

from .._math.parameters import MOST_STEPS, Clustering

MOST_NEW_TOKENS, MOST_EPOCHS, MOST_IN_A_BATCH = 10**5, 10**5, 10**6
USUAL_SHADOWS, MOST_SHADOWS = 4, 256

Variant = Literal["layer", "lora", "image"]
Utility = Literal["generated", "forced"]
Training = Literal["all", "last"]
Score = Literal[
    "docmia",
    "docmia-signed",
    "docmia-calibrated",
    "loss-calibrated",
    "odds-calibrated",
    "loss-ta",
    "score-ta",
    "score-ua",
    "score-ua-all",
    "scoreloss-ua-all",
    "gradient-ua",
    "min-k",
    "min-k++",
]


@public
@dataclass(frozen=True, kw_only=True)
class Settings:
    """How questions are probed and documents are scored.

    Args:
        variant: What Adam moves: one layer (the paper's FL), a LoRA adapter on that layer (FLLoRA),
            or the input image (IG).
        layer: That layer's name. By default the second feed-forward matrix of the last block.
        learning_rate: Adam's learning rate.
        tolerance: A trace stops when its loss changes by less. No value suits every model.
        max_steps: The most updates for one question.
        utility: Score the greedy answer at each pass, as the paper does, or the teacher-forced
            guesses, which cost nothing.
        max_new_tokens: The longest answer.
        prompt: The text around each question in training, with {question} in it.
        system: A chat model's system message in training.
        chat_template_kwargs: Variables for its chat template.
        dropout: Trace with dropout on, as the authors' code does. The loss is then random.
        pixel_distance: For the image variant, measure how far the pixels moved, instead of adding
            up the norms of their gradients.
        clustering: How the pool is cut in two.
        min_k: The share of an answer's tokens that Min-K% and Min-K%++ keep.
        shadows: How many shadow models are trained from the reference, each on a random half of
            the documents, for the score odds-calibrated. An even number, or 0 for none. By default
            4 if the model differs from the reference only in its last feed-forward block, or if
            you say how to train them. They help only if they train the layers that it did.
        shadow_train: What they train: the last feed-forward block, which runs from the cache, or
            all weights.
        shadow_epochs: Their passes over their documents.
        shadow_learning_rate: Their learning rate. With all weights, give that of your own training.
        seed: For LoRA's start, dropout, all training, the clustering and the shuffled labels.
    """

    variant: Variant = "layer"
    layer: str | None = None
    learning_rate: float = 1e-3
    tolerance: float = 0.01
    max_steps: int = 200
    utility: Utility = "generated"
    max_new_tokens: int = 64
    prompt: str | None = None
    system: str | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    dropout: bool = False
    pixel_distance: bool = False
    clustering: Clustering = "k-means"
    min_k: float = 0.6
    shadows: int | None = None
    shadow_train: Training = "last"
    shadow_epochs: int = 3
    shadow_learning_rate: float = 3e-4
    seed: int = 0

    def __post_init__(self) -> None:
        check_choice("variant", self.variant, Variant)
        check_choice("utility", self.utility, Utility)
        check_choice("clustering", self.clustering, Clustering)
        check_positive(learning_rate=self.learning_rate, tolerance=self.tolerance)
        check_int("max_steps", self.max_steps, below=MOST_STEPS + 1)
        check_int("max_new_tokens", self.max_new_tokens, below=MOST_NEW_TOKENS + 1)
        check_float("min_k", self.min_k, above=0, most=1)
        check_choice("shadow_train", self.shadow_train, Training)
        check_int("shadow_epochs", self.shadow_epochs, below=MOST_EPOCHS + 1)
        check_positive(shadow_learning_rate=self.shadow_learning_rate)
        if check_int("shadows", self.shadows or 0, least=0, below=MOST_SHADOWS + 1) % 2:
            raise InputError(f"`shadows` is {self.shadows}, but they come in pairs. Add one.")
        if self.shadows == 0 and self.asks_for_shadows:
            raise InputError("`shadows` is 0. Leave out the options of their training.")
        object.__setattr__(self, "seed", check_int("seed", self.seed, least=0, below=2**32))
        if self.prompt is not None and "{question}" not in self.prompt:
            raise InputError(f"`prompt` is {self.prompt!r:.60}. Put {{question}} into it.")
        if self.variant == "image" and self.layer is not None:
            raise InputError("The image variant moves no layer. Leave `layer` out.")
        if self.variant != "image" and self.pixel_distance:
            raise InputError("`pixel_distance` is for the image variant. Leave it out.")

    @property
    def asks_for_shadows(self) -> bool:
        """Whether a count of shadow models, or a way to train them, was chosen."""
        names = ("shadow_train", "shadow_epochs", "shadow_learning_rate")
        return bool(self.shadows) or any(getattr(self, x) != getattr(Settings, x) for x in names)
