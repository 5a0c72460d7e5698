"""`attack` and `attack_batch`: check the arguments, and run one search for each image."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Literal

from torch import Tensor

from offprints.shared.errors import InputError
from offprints.shared.validate import check_choice, check_float, check_int

from .._adapters.black_box import Model, run_batched
from .._math.goal import Scores
from .config import Paper, Problem
from .confirm import confirm
from .limits import MOST_IN_A_BATCH, MOST_QUERIES
from .result import Result
from .search_loop import search
from .validate import (
    check_image,
    check_problem,
    check_same_layout,
    check_start_and_resume,
    class_list,
    per_image,
)

Preset = Literal["fast", "paper"]


def attack(
    model: Model,
    image: Tensor,
    *,
    k: int = 1,
    targets: Iterable[int] | None = None,
    labels: Iterable[int] | None = None,
    budget: int,
    scores: Scores = "logits",
    preset: Preset | Paper = "fast",
    reduction: int = 4,
    seed: int = 0,
    margin: float = 1e-4,
    eight_bit: bool = False,
    batch_size: int = 40,
    start: Tensor | None = None,
    resume: Result | None = None,
    callback: Callable[[Result], object] | None = None,
) -> Result:
    """Search for the smallest L2 change to an image that rewrites a model's top k classes.

    Args:
        model: Maps images `(N, C, H, W)` in [0, 1] to scores `(N, classes)`: a tensor, an array,
            or an output with `.logits`. A module runs in eval mode, and is left as it was. One
            inside a function must be in eval mode already.
        image: Shape `(C, H, W)`, in [0, 1]. Queries have its device and dtype.
        k: How many of the top classes count.
        targets: The k classes that shall be on top, in any order. Without them, the goal is that
            no label is in the top k.
        labels: The true classes of a multi-label image. By default, the model's top class.
        budget: The most images that the model is given. The last four confirm the result.
        scores: What the model returns. "multilabel" is a probability for each class on its own.
        preset: "fast", "paper", or a `Paper` with other settings.
        reduction: Only the lowest 1/reduction of the frequencies along each side are searched.
        seed: For the probes.
        margin: How far the goal must be passed, in logits. The default outlasts the rounding
            errors of another batch size in float32.
        eight_bit: Count only images that an 8-bit file holds exactly. `image` must be one.
        batch_size: The most images in one call of the model.
        start: An image that meets the goal, from which the paper's search starts without climbing.
        resume: An earlier result for the same model and arguments. Its queries count as spent.
            Up to three more, outside the budget, check that the model still answers alike.
        callback: Gets the result so far after each round, to show or to save.

    Returns:
        The result. If nothing was found, its `success` is False and its `status` says why.
    """
    check_image("image", image)
    return attack_batch(
        model,
        [image],
        k=k,
        targets=[targets],
        labels=[labels],
        budget=budget,
        scores=scores,
        preset=preset,
        reduction=reduction,
        seed=seed,
        margin=margin,
        eight_bit=eight_bit,
        batch_size=batch_size,
        start=[start],
        resume=[resume],
        callback=None if callback is None else lambda _, result: callback(result),
    )[0]


def attack_batch(
    model: Model,
    images: Tensor | Sequence[Tensor],
    *,
    k: int = 1,
    targets: Sequence[Iterable[int] | None] | None = None,
    labels: Sequence[Iterable[int] | None] | None = None,
    budget: int,
    scores: Scores = "logits",
    preset: Preset | Paper = "fast",
    reduction: int = 4,
    seed: int = 0,
    margin: float = 1e-4,
    eight_bit: bool = False,
    batch_size: int = 40,
    start: Sequence[Tensor | None] | None = None,
    resume: Sequence[Result | None] | None = None,
    callback: Callable[[int, Result], object] | None = None,
) -> list[Result]:
    """Run `attack` on several images of one shape, whose queries share the model's batches.

    Each image has the whole `budget`. `targets`, `labels`, `start` and `resume` have an entry for
    each image, and `callback` gets the image's index before its result.
    """
    if not callable(model):
        raise InputError(f"`model` is a {type(model).__name__}. Give a module or a function.")
    if not hasattr(images, "__len__") or not (callback is None or callable(callback)):
        raise InputError("`images` must be a tensor or a list, and `callback` a function.")
    check_choice("scores", scores, Scores)
    if not isinstance(preset, Paper):
        check_choice("preset", preset, Preset)
    paper = preset if isinstance(preset, Paper) else Paper() if preset == "paper" else None
    budget = check_int("budget", budget, below=MOST_QUERIES + 1)
    batch_size = check_int("batch_size", batch_size, below=MOST_IN_A_BATCH + 1)
    make_problem = partial(
        Problem,
        k=check_int("k", k),
        scores=scores,
        reduction=check_int("reduction", reduction),
        seed=check_int("seed", seed, least=0),
        margin=check_float("margin", margin, least=0),
        eight_bit=bool(eight_bit),
    )
    columns = per_image(len(images), targets=targets, labels=labels, start=start, resume=resume)
    searches, problems = [], []
    for index, row in enumerate(zip(images, *columns, strict=True)):
        image, image_targets, image_labels, image_start, earlier = row
        check_image(f"images[{index}]", image)
        check_same_layout(f"images[{index}]", image, images[0])
        problem = make_problem(
            targets=class_list("targets", image_targets), labels=class_list("labels", image_labels)
        )
        check_problem(image, problem, paper)
        check_start_and_resume(image, paper, image_start, earlier)
        report = partial(callback, index) if callback else None
        run = partial(search, budget=budget, start=image_start, resume=earlier, callback=report)
        searches.append(run(image.detach(), problem, paper))
        problems.append(problem)
    results = run_batched(model, searches, batch_size)
    for index, (image, problem) in enumerate(zip(images, problems, strict=True)):
        if resume is None or results[index] is not resume[index]:  # Resuming has checked that one.
            # In a batch of its own, as whoever checks the result will run it.
            confirming = confirm(results[index], image.detach(), problem, budget)
            (results[index],) = run_batched(model, [confirming], 1)
    return results
