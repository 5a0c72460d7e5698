"""BMC's options, added to TRL's."""

from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal

from offprints.shared.errors import InputError
from offprints.shared.exports import public
from offprints.shared.trainer.config import PairConfig
from offprints.shared.validate import check_choice, check_float

from .._math.diff import Aligner
from .._math.loss import REFERENCE_FREE, LossType, Objective
from .._method.stop_words import StopWords

_CHOICES = {
    "weighting": Literal["confidence", "constant"],
    "reference_weights": Literal["policy", "reference"],
    "aligner": Aligner,
    "stop_words": StopWords,
    "orpo_nll": Literal["batch", "pair", None],
}
_ONLY_FOR = {"length_penalty": "rdpo", "simpo_gamma": "simpo", "orpo_nll": "orpo"}
# The options that need a reference, each with the value that switches it off.
_WITH_REFERENCE = {
    "reference_weights": "policy",
    "precompute_ref_log_probs": False,
    "sync_ref_model": False,
}
# The options that decide which tokens are marked, and how they are scored and weighted.
MARKING_OPTIONS = (
    *("delta", "weighting", "reference_weights", "aligner", "stop_words", "beta"),
    *("max_length", "truncation_mode", "drop_bad_rows", "system", "chat_template_kwargs"),
    *("output_dir", "model_init_kwargs", "use_cpu", "bf16", "fp16"),
)


def _option(default: Any, text: str) -> Any:
    return field(default=default, metadata={"help": text})


@public
@dataclass
class BMCConfig(PairConfig):
    """TRL's `DPOConfig`, with BMC's token weights.

    `loss_type` takes TRL's losses, and `"orpo"`, `"rdpo"` and `"simpo"`. `max_kl`, `fast_path` and
    the other options that both trainers add are on the page of the TRL trainers.

    Args:
        delta: The cap δ on what a differing token gains in weight. Zero is the unweighted loss.
        weighting: `"confidence"` is the paper's. `"constant"` gives each such token 1 + δ.
        length_penalty: For `"rdpo"`: what a token of length costs, 0.01 if None. A negative value
            rewards length; the authors' runs have −β.
        simpo_gamma: For `"simpo"`: the target margin, 0.5 if None.
        orpo_nll: For `"orpo"`: average the NLL over the tokens of the step's whole `"batch"`, as
            the authors do and as None does, or over those of each `"pair"`.
        reference_weights: Whose confidence weights the reference's term: the `"policy"`'s, as in
            the paper, or the `"reference"`'s own, as in the authors' runs.
        aligner: The paper's `"levenshtein"`, or the `"difflib"` of the authors' runs.
        stop_words: `"mark"` English stop words like any token, as in the paper; `"skip"` them; or
            `"skip_bare"`, only those with no space in their token, as in the authors' runs.
    """

    own_losses: ClassVar[dict[str, bool]] = {"orpo": False, "rdpo": True, "simpo": True}

    delta: float = _option(2.0, "Cap on what a differing token gains in weight; 0 is DPO.")
    weighting: str = _option("confidence", "A differing token's weight: confidence or constant.")
    length_penalty: float | None = _option(None, "R-DPO's cost of a token: 0.01 if not set.")
    simpo_gamma: float | None = _option(None, "SimPO's target margin: 0.5 if not set.")
    orpo_nll: str | None = _option(None, "Average ORPO's NLL over the batch (if not set) or pair.")
    reference_weights: str = _option("policy", "Weight the reference by: policy or reference.")
    aligner: str = _option("levenshtein", "How answers are compared: levenshtein or difflib.")
    stop_words: str = _option("mark", "English stop words: mark, skip or skip_bare.")

    @property
    def needs_reference(self) -> bool:
        return not set(self.loss_names) <= {*REFERENCE_FREE, "sft"}

    def __post_init__(self) -> None:
        for name, choices in _CHOICES.items():
            check_choice(name, getattr(self, name), choices)
        meaningless = {
            name: None for name, loss in _ONLY_FOR.items() if loss not in self.loss_names
        }
        for name, off in (meaningless | ({} if self.needs_reference else _WITH_REFERENCE)).items():
            if getattr(self, name) != off:
                raise InputError(
                    f"`{name}` has no meaning for `loss_type={self.loss_type!r}`. Leave it at "
                    f"{off!r}."
                )
        self._check_numbers()
        super().__post_init__()

    def _check_numbers(self) -> None:
        check_float("delta", self.delta, least=0)
        check_float("beta", self.beta, above=0)
        for name in ("length_penalty", "simpo_gamma"):
            if (value := getattr(self, name)) is not None:
                check_float(name, value)


def objective_of(config: Any, loss_type: LossType) -> Objective:
    """One of the paper's losses, with a configuration's options."""
    names = ("label_smoothing", "length_penalty", "simpo_gamma")
    given = {name: getattr(config, name) for name in names if getattr(config, name) is not None}
    return Objective(loss_type, config.beta, **given)
