"""resnet18 on a photo that comes with scikit-learn: both presets, and random noise."""

import math
from typing import Any

from PIL import Image

from offprints.shared.errors import require_extra
from offprints.shared.progress import tracker

from .._adapters.load import load_classifier
from .._method.attack import attack
from .._method.config import Paper
from .._method.result import Result
from .summary import Outcome, describe

_MODEL, _SIDE = "timm/resnet18.a1_in1k", 112
_ARMS = {"fast": "fast", "paper": "paper", "random noise": Paper(start="noise", rounds=0)}


def run_demo(budget: int, seed: int) -> tuple[dict[str, Any], list[Outcome]]:
    """The data of `demo.json`, and each search's pictures."""
    for module in ("timm", "sklearn"):
        require_extra(module, package="gsbak", extra="demo")
    from sklearn.datasets import load_sample_image

    classifier = load_classifier(_MODEL, _SIDE, None)
    photo = Image.fromarray(load_sample_image("flower.jpg"))
    image, outcomes = classifier.pixels(photo).to(classifier.device) / 255, []
    with tracker("Queries") as update:

        def progress(result: Result) -> None:
            update(len(outcomes) * budget + result.queries, 2 * budget)

        for name, preset in _ARMS.items():
            options: dict[str, Any] = {"preset": preset, "seed": seed, "callback": progress}
            result = attack(classifier, image, budget=budget, **options)
            outcomes.append(Outcome.of(name, image, result))
    summary = {
        "title": f"{_MODEL} at {_SIDE} × {_SIDE}, on a dahlia (which is no ImageNet class)",
        "conclusion": _conclude(*(outcome.result for outcome in outcomes), values=image.numel()),
        "arms": [describe(outcome, classifier.classes) for outcome in outcomes],
    }
    return summary, outcomes


def _conclude(fast: Result, paper: Result, noise: Result, *, values: int) -> str:
    if math.isinf(best := min(fast.norm, paper.norm)):
        return "Neither search changed the answer. Raise --budget."
    levels = 255 * best / math.sqrt(values)
    parts = [f"A change of {levels:.2g} grey levels of 255 (root mean square) alters the answer."]
    if noise.success:
        parts.append(f"Random noise had to be {noise.norm / best:.3g} times as large.")
    if paper.success and fast.norm <= paper.norm:
        queries = next(count for count, norm in fast.history if norm <= paper.norm)
        parts.append(
            f"The fast search matched the paper's in {queries:,} of {paper.queries:,} queries."
        )
    elif paper.success:
        parts.append("On this run the paper's search found the smaller change.")
    return " ".join(parts)
