"""The work of `gsbak audit`: search a few images at a time, and save each search as it goes."""

import sys
import time
from collections import defaultdict
from collections.abc import Callable, Generator
from contextlib import contextmanager, nullcontext, redirect_stdout
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from torch import Tensor

from offprints.shared.errors import InputError, first_line
from offprints.shared.io.atomic import atomic_write
from offprints.shared.io.cache import content_key
from offprints.shared.progress import note, tracker

from .._adapters.load import Classifier
from .._math.goal import Scores
from .._method.attack import attack_batch
from .._method.result import Result
from .._method.resume import OtherModelError
from .cache import choose_run_folder, earlier_search, search_path
from .inputs import Sample
from .options import Options
from .report import report_audit, save_audit
from .summary import Outcome, summarise

_IMAGES_AT_ONCE = 8
_SAVE_EVERY = 20  # Seconds.


@dataclass(frozen=True)
class Audit:
    """A classifier, the options of its searches, and the folder in which they are saved."""

    classifier: Classifier
    options: Options
    budget: int
    batch_size: int
    out: Path | None

    @contextmanager
    def in_run_folder(
        self, samples: list[Sample], *, overwrite: bool, max_hours: float
    ) -> Generator["Audit"]:
        """This audit, with `out` set to the folder to work in.

        That is a staging folder if another run is replaced, which stays whole until the block ends.
        """
        run_folder, queries_left = nullcontext(), self.budget * len(samples)
        if self.out:
            key = content_key(self.classifier.key, self.options)
            run_folder, queries_left = choose_run_folder(
                self.out,
                key,
                samples,
                self.budget,
                overwrite=overwrite,
                is_this_models=self._is_this_models,
            )
        self._check_time(samples[0], queries_left, max_hours)
        with run_folder as folder:
            yield replace(self, out=folder)

    def run(self, samples: list[Sample]) -> list[Outcome]:
        """Search each image, resuming from its saved search if there is one."""
        by_shape, outcomes = defaultdict(list), {}
        for sample in samples:
            by_shape[sample.pixels.shape].append(sample)
        with tracker("Queries") as update:

            def progress(queries: int) -> None:
                update(len(outcomes) * self.budget + queries, len(samples) * self.budget)

            for same_shape in by_shape.values():
                for start in range(0, len(same_shape), _IMAGES_AT_ONCE):
                    found = self._search(same_shape[start : start + _IMAGES_AT_ONCE], progress)
                    outcomes |= {outcome.name: outcome for outcome in found}
        return [outcomes[sample.name] for sample in samples]

    @property
    def _kind(self) -> Scores:
        """What the search sees."""
        if self.classifier.multilabel:
            return "multilabel"
        is_rounded = self.options.decimals is not None
        return "probabilities" if is_rounded or self.classifier.gives_probabilities else "logits"

    def _scores(self, images: Tensor) -> Tensor:
        scores = self.classifier(images)
        if self._kind != "logits" and not self.classifier.gives_probabilities:
            is_softmax = self._kind == "probabilities"
            scores = scores.softmax(1) if is_softmax else scores.cpu().double().sigmoid()
        decimals = self.options.decimals
        return scores if decimals is None else scores.round(decimals=decimals)

    @torch.no_grad()
    def _labels(self, sample: Sample) -> list[int] | None:
        """The true labels. Where scores may tie, the default is the top class of the logits."""
        may_tie = self.options.decimals is not None or self.classifier.multilabel
        if sample.labels or sample.targets or not may_tie:
            return sample.labels
        return [int(self.classifier(self._image(sample)[None]).argmax())]

    def _image(self, sample: Sample) -> Tensor:
        return sample.pixels.to(self.classifier.device, self.classifier.dtype) / 255

    @torch.no_grad()
    def _check_time(self, sample: Sample, queries: int, max_hours: float) -> None:
        """Time the model, and refuse a run that would take too long."""
        image, count = self._image(sample), min(4, self.batch_size)
        try:
            self.classifier(image[None])
        except InputError:
            raise
        except (RuntimeError, ValueError, AssertionError) as error:
            raise InputError(
                f"{self.classifier.name} cannot take an image of shape {tuple(image.shape)}: "
                f"{first_line(error).rstrip('.')}. Check --image-size."
            ) from error
        began = time.perf_counter()
        self.classifier(image.repeat(count, 1, 1, 1)).cpu()
        minutes = (time.perf_counter() - began) / count * queries / 60
        if minutes > 60 * max_hours:
            raise InputError(
                f"{queries:,} queries would take about {minutes / 60:.2g} hours. Lower --budget or "
                "--image-size, use fewer images, or raise --max-hours."
            )
        if minutes > 2:
            note(f"{queries:,} queries will take about {minutes:.0f} minutes.")

    def _is_this_models(self, sample: Sample, saved: Result) -> bool:
        try:
            self._attack([sample], [saved], saved.queries)
        except OtherModelError:
            return False
        return True

    def _attack(
        self,
        group: list[Sample],
        earlier: list[Result | None],
        budget: int,
        on_round: Callable[[int, Result], None] | None = None,
    ) -> list[Result]:
        options = self.options
        return attack_batch(
            self._scores,
            [self._image(sample) for sample in group],
            k=options.k,
            targets=[sample.targets for sample in group],
            labels=[self._labels(sample) for sample in group],
            budget=budget,
            scores=self._kind,
            preset=options.preset,
            reduction=options.reduction,
            seed=options.seed,
            margin=options.margin,
            eight_bit=options.eight_bit,
            batch_size=self.batch_size,
            resume=earlier,
            callback=on_round,
        )

    def _search(self, group: list[Sample], progress: Callable[[int], None]) -> list[Outcome]:
        options, images = self.options, [self._image(sample) for sample in group]
        latest: dict[int, Result] = {}
        saved_at = time.monotonic()

        def save() -> None:
            for index, result in latest.items():
                if self.out:
                    result.save(search_path(self.out, group[index]))

        def on_round(index: int, result: Result) -> None:
            nonlocal saved_at
            latest[index] = result
            progress(sum(search.queries for search in latest.values()))
            if time.monotonic() - saved_at > _SAVE_EVERY:
                save()
                saved_at = time.monotonic()

        try:
            earlier = [earlier_search(self.out, sample, self.budget) for sample in group]
            results = self._attack(group, earlier, self.budget, on_round)
            latest.update(enumerate(results))
        finally:
            save()
        outcomes = list(map(Outcome.of, (sample.name for sample in group), images, results))
        for outcome in outcomes:
            if self.out and options.eight_bit and len(outcome.pictures) > 1:
                with atomic_write(self.out / "adversarial" / f"{outcome.name}.png") as draft:
                    outcome.pictures[1].save(draft)
        return outcomes


def run_audit(
    audit: Audit,
    samples: list[Sample],
    *,
    radius: float | None,
    max_share: float,
    max_hours: float,
    overwrite: bool,
    as_json: bool,
) -> str | None:
    """Search all images, save and print the result, and return the gate's verdict, if any."""
    with (
        redirect_stdout(sys.stderr),  # What the user's function prints is no result.
        audit.in_run_folder(samples, overwrite=overwrite, max_hours=max_hours) as running,
    ):
        outcomes = running.run(samples)
        summary = summarise(
            outcomes, audit.classifier, audit.options, audit.budget, radius, max_share
        )
        if running.out:
            save_audit(summary, outcomes, running.out)
    report_audit(summary, outcomes, audit.out, as_json=as_json)
    return summary["verdict"]
