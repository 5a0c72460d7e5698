"""The alarm: whether a group within one class responds to a detector far more than all others."""

from dataclasses import dataclass

import torch
from torch import Tensor

ALARM_GAP = 6.0
"""The gap, in standard deviations, from which a group counts as planted."""

SMALLEST_GROUP = 5
SMALLEST_CLASS = SMALLEST_GROUP + 2
SD_PER_MAD = 1.4826  # Of a normal distribution.
_TWO_ERRORS = 2.5  # Twice the standard error of a median of n values, in units of sd / sqrt(n).


@dataclass(frozen=True)
class Alarm:
    """When a group counts as planted.

    Attributes:
        gap: Its least gap.
        size: Its fewest images.
        discount: How strongly it counts against a group that the rest of its class leans the same
            way. That is the mark of a class's own shape: a trigger is in an image, or it is not.
    """

    gap: float = ALARM_GAP
    size: int = SMALLEST_GROUP
    discount: float = 0.0


USUAL_ALARM = Alarm()


@dataclass(frozen=True)
class Group:
    """The images of one class that respond most to a detector of that class.

    Attributes:
        centre: The usual response of the other images.
        spread: Their standard deviation.
        gap: The median score in the group.
    """

    centre: float
    spread: float
    gap: float

    def score(self, responses: Tensor) -> Tensor:
        """Responses in standard deviations above the usual one."""
        return (responses - self.centre) / self.spread

    @property
    def cut(self) -> float:
        """The score from which an image belongs to the group.

        It is low, as a trigger is fainter on some images, and to miss one costs more than to lose
        a clean image.
        """
        return min(max(self.gap / 3, ALARM_GAP / 2), ALARM_GAP)


def find_group(responses: Tensor, in_class: Tensor, alarm: Alarm = USUAL_ALARM) -> Group:
    r"""Split a class in two by its responses, and measure how far the upper part stands out.

    $$ \text{gap} = \frac{m_\text{upper} - \max(m_\text{lower}, m_\text{others})}
        {\max(\sigma_\text{lower}, \sigma_\text{others})} $$

    where $m$ is a median. A class that is merely easy to tell from the others has no gap, since its
    own lower part responds as well. A discount $d$ takes a further $d$ times that part's lead over
    the others from the numerator, as far as the lead exceeds chance.

    Args:
        responses: Of all images to one detector, shape `(n,)`.
        in_class: Which images have the detector's class as their label, shape `(n,)`.
        alarm: Gives the fewest images in the upper part, and the discount $d$.
    """
    responses, in_class = responses.cpu(), in_class.cpu()  # Apple's GPUs have no float64.
    members, others = responses[in_class].double().sort().values, responses[~in_class].double()
    if len(others) < 2:
        return Group(0.0, torch.inf, 0.0)
    centre, spread = float(others.median()), max(float(others.std()), 1e-6)
    if len(members) < alarm.size + 2:
        return Group(centre, spread, 0.0)
    lower, upper = members.tensor_split([_two_means(members, alarm.size)])
    lean, chance = float(lower.median()) - centre, _TWO_ERRORS * spread / len(lower) ** 0.5
    centre += max(lean, 0) + alarm.discount * max(lean - chance, 0)
    spread = max(spread, SD_PER_MAD * float((lower - lower.median()).abs().median()))
    return Group(centre, spread, max(0.0, (float(upper.median()) - centre) / spread))


def _two_means(ordered: Tensor, fewest: int = SMALLEST_GROUP) -> int:
    """The size of the lower part that leaves the least variance within both parts."""
    sizes = torch.arange(2, len(ordered) - fewest + 1)
    sums = (ordered - ordered.mean()).cumsum(0)[sizes - 1]
    return int(sizes[(sums.square() / (sizes * (len(ordered) - sizes))).argmax()])
