"""The objectives and regularizers by name, with their options. Nothing here imports torch."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

from offprints.shared.errors import InputError
from offprints.shared.exports import public
from offprints.shared.validate import check_choice, check_float, check_int

# Name -> its options, with the defaults of the authors' code. A layer's depends on the model.
DEFAULTS: dict[str, dict[str, Any]] = {
    "ga": {},
    "wga": {"alpha": 5.0},
    "npo": {"beta": 0.5},
    "tnpo": {"beta": 4.0},
    "wtnpo": {"alpha": 1.5, "beta": 4.0},
    "simnpo": {"beta": 4.5},  # OpenUnlearning's default.
    "po": {"refusals": None},
    "rmu": {"layer": None, "scale": 2.0, "unit": False},
    "gd": {},
    "kl": {},
    "rr": {"layer": None},
}
WEIGHTED = ("ga", "wga", "npo", "tnpo", "wtnpo")
OBJECTIVES = (*WEIGHTED, "simnpo", "po", "rmu")
REGULARISERS = ("gd", "kl", "rr")
_BY_ANSWER = ("npo", "simnpo")  # They have one term for a whole answer.

REFUSALS = (
    "I can't tell you that.",
    "I have nothing on that subject.",
    "That is not something I know.",
    "Sorry, I am unable to answer this one.",
    "I could not say.",
    "You would have to ask someone else about that.",
    "I know too little about it to answer.",
    "No answer to that comes to mind.",
)

_FROM_TEXT: dict[str, Any] = {
    "alpha": float,
    "beta": float,
    "layer": int,
    "scale": float,
    "unit": lambda text: bool(("false", "true").index(text)),
    "normalise": str,
}


@public
@dataclass(frozen=True, repr=False)
class Objective:
    """A loss and its options. Text such as `"wga"` or `"wtnpo:alpha=1,beta=2"` also names one.

    An option left as None takes the objective's default, and one that it lacks is refused.

    Attributes:
        name: ga, wga, npo, tnpo, wtnpo, simnpo, po or rmu, on the rows to forget; or the
            regularizer gd, kl or rr, on the rows to keep.
        alpha: The power of a token's probability in its weight: 5 for wga and 1.5 for wtnpo.
        beta: The inverse temperature: 0.5 for npo, 4 for tnpo and wtnpo, and 4.5 for simnpo.
        normalise: Whether the sum over tokens is divided by the number of `"tokens"` or of
            `"examples"`. The paper always has examples; the default, as in its code, only for npo
            and simnpo.
        layer: The hidden state of rmu or rr: 0 is the embeddings, and the last is after the final
            norm. By default, two thirds of the way up.
        scale: RMU's $c$: 2.
        unit: Scale RMU's direction to length one, which the paper does not.
        refusals: The sentences that po teaches.
    """

    name: str
    alpha: float | None = None
    beta: float | None = None
    normalise: Literal["tokens", "examples"] | None = None
    layer: int | None = None
    scale: float | None = None
    unit: bool | None = None
    refusals: Sequence[str] | None = None

    def __post_init__(self) -> None:
        if self.name not in DEFAULTS:
            raise InputError(f"There is no objective {self.name!r}. Use {', '.join(DEFAULTS)}.")
        defaults = self._defaults
        for option in (*_FROM_TEXT, "refusals"):
            if getattr(self, option) is None:
                object.__setattr__(self, option, defaults.get(option))
            elif option not in defaults:
                owners = [name for name, options in DEFAULTS.items() if option in options]
                raise InputError(
                    f"{self.name} has no `{option}`. Leave it out, or use {' or '.join(owners)}."
                )
        for option in ("alpha", "beta", "scale"):
            if (value := getattr(self, option)) is not None:
                check_float(option, value, least=0)
        if self.layer is not None:
            check_int("layer", self.layer, least=0)
        if self.name in _BY_ANSWER and self.beta == 0:
            raise InputError("NPO's loss divides by `beta`, which is 0. Its limit there is ga.")
        check_choice("normalise", self.normalise, Literal["tokens", "examples"])
        if (refusals := self.refusals) is not None:
            if isinstance(refusals, str) or not refusals or not all(map(str.strip, refusals)):
                raise InputError("`refusals` must be a list of sentences, none of them blank.")
            object.__setattr__(self, "refusals", tuple(refusals))

    @classmethod
    def of(cls, given: "Objective | str") -> "Objective":
        """The objective itself, or the one that a text names."""
        if isinstance(given, Objective):
            return given
        name, _, rest = given.replace(" ", "").lower().partition(":")
        options = {}
        for part in filter(None, rest.split(",")):
            option, _, value = part.partition("=")
            try:
                options[option] = _FROM_TEXT[option](value)
            except (KeyError, ValueError):
                raise InputError(
                    f"{given!r}: cannot read {part!r}. Write it like wtnpo:alpha=1,beta=2. The "
                    f"options are {', '.join(_FROM_TEXT)}."
                ) from None
        return cls(name, **options)

    @property
    def needs_logps(self) -> bool:
        """Whether it compares with the original model's log-probabilities, which can be cached."""
        return self.name in ("npo", "tnpo", "wtnpo")

    @property
    def needs_model(self) -> bool:
        """Whether it runs the original model on each batch."""
        return self.name in ("kl", "rr")

    def __str__(self) -> str:
        """The shortest text that names it, refusals aside."""
        options = [
            f"{option}={value:g}" if isinstance(value, float) else f"{option}={value}".lower()
            for option in _FROM_TEXT
            if (value := getattr(self, option)) != self._defaults.get(option)
        ]
        return f"{self.name}:{','.join(options)}".removesuffix(":")

    def __repr__(self) -> str:
        options = [f"{name}={value!r}" for name, value in vars(self).items() if value is not None]
        return f"Objective({', '.join(options)})"

    @property
    def _defaults(self) -> dict[str, Any]:
        unit = "examples" if self.name in _BY_ANSWER else "tokens"
        return {"normalise": unit, **DEFAULTS[self.name]}
