"""An audit's searches: a few images in step, each saved as it goes."""

import time
from collections import defaultdict
from collections.abc import Callable, Generator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from PIL import Image
from torch import Tensor

from offprints.shared.errors import InputError, first_line
from offprints.shared.io.atomic import atomic_write
from offprints.shared.io.cache import content_key
from offprints.shared.progress import note, tracker

from ._attack import attack_batch
from ._classifier import Classifier, as_picture
from ._folder import claim, earlier_search, search_path
from ._ledger import State
from ._options import Options
from ._result import Result
from ._subjects import Subject

_IN_STEP = 8
_SAVE_EVERY = 20  # Seconds.


@dataclass(frozen=True)
class Finding:
    """A search's result, with the pictures before and after it, and the change magnified."""

    name: str
    result: Result
    pictures: list[Image.Image]

    @classmethod
    def of(cls, name: str, image: Tensor, result: Result) -> "Finding":
        """Keep only what a report needs, since an audit may hold thousands."""
        images = [image]
        if result.adversarial is not None and result.norm:
            change = result.adversarial.to(image) - image
            images += [result.adversarial, 0.5 + change / (2 * change.abs().max())]
        state = result._state
        logits = {key: state.arrays[key] for key in ("source", "best") if key in state.arrays}
        brief = State(state.queries, state.history, state.invalid, arrays=logits)
        return cls(name, replace(result, _state=brief), [as_picture(each) for each in images])


@dataclass(frozen=True)
class Audit:
    """A model, and how to search it."""

    classifier: Classifier
    options: Options
    budget: int
    batch_size: int
    out: Path | None

    @contextmanager
    def claimed(
        self, subjects: list[Subject], *, overwrite: bool, max_hours: float
    ) -> Generator["Audit"]:
        """This audit, with the folder to run in. Another's results stay until the block ends."""
        place, left = nullcontext(), self.budget * len(subjects)
        if self.out:
            key = content_key(self.classifier.key, self.options)
            place, left = claim(self.out, key, subjects, self.budget, overwrite=overwrite)
        self._estimate(subjects[0], left, max_hours)
        with place as folder:
            yield replace(self, out=folder)

    def run(self, subjects: list[Subject]) -> list[Finding]:
        """Search each image, from where `out` left it."""
        by_shape, findings = defaultdict(list), {}
        for subject in subjects:
            by_shape[subject.pixels.shape].append(subject)
        with tracker("Queries") as update:

            def progress(queries: int) -> None:
                update(len(findings) * self.budget + queries, len(subjects) * self.budget)

            for alike in by_shape.values():
                for start in range(0, len(alike), _IN_STEP):
                    found = self._search(alike[start : start + _IN_STEP], progress)
                    findings |= {finding.name: finding for finding in found}
        return [findings[subject.name] for subject in subjects]

    def _scores(self, images: Tensor) -> Tensor:
        logits = self.classifier(images)
        shares = logits.double().sigmoid() if self.classifier.multilabel else logits.softmax(1)
        if self.options.decimals is None:
            return shares if self.classifier.multilabel else logits
        return shares.round(decimals=self.options.decimals)

    @torch.no_grad()
    def _labels(self, subject: Subject) -> list[int] | None:
        """The model's own top class is taken from its logits, in case the scores tie."""
        is_blurred = self.options.decimals is not None or self.classifier.multilabel
        if subject.labels or subject.targets or not is_blurred:
            return subject.labels
        return [int(self.classifier(self._image(subject)[None]).argmax())]

    def _image(self, subject: Subject) -> Tensor:
        return subject.pixels.to(self.classifier.device) / 255

    @torch.no_grad()
    def _estimate(self, subject: Subject, queries: int, max_hours: float) -> None:
        """Time the model, and refuse a run that would take too long."""
        image, count = self._image(subject), min(4, self.batch_size)
        try:
            self.classifier(image[None])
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

    def _search(self, group: list[Subject], progress: Callable[[int], None]) -> list[Finding]:
        options, images = self.options, [self._image(subject) for subject in group]
        latest: dict[int, Result] = {}
        saved_at = time.monotonic()

        def save() -> None:
            for index, result in latest.items():
                if self.out:
                    result.save(search_path(self.out, group[index]))

        def keep(index: int, result: Result) -> None:
            nonlocal saved_at
            latest[index] = result
            progress(sum(each.queries for each in latest.values()))
            if time.monotonic() - saved_at > _SAVE_EVERY:
                save()
                saved_at = time.monotonic()

        kind = "logits" if options.decimals is None else "probabilities"
        try:
            results = attack_batch(
                self._scores,
                images,
                k=options.k,
                targets=[subject.targets for subject in group],
                labels=[self._labels(subject) for subject in group],
                budget=self.budget,
                scores="multilabel" if self.classifier.multilabel else kind,
                preset=options.preset,
                reduction=options.reduction,
                seed=options.seed,
                margin=options.margin,
                eight_bit=options.eight_bit,
                batch_size=self.batch_size,
                resume=[earlier_search(self.out, subject, self.budget) for subject in group],
                callback=keep,
            )
            latest.update(enumerate(results))
        finally:
            save()
        findings = list(map(Finding.of, (subject.name for subject in group), images, results))
        for finding in findings:
            if self.out and options.eight_bit and len(finding.pictures) > 1:
                with atomic_write(self.out / "adversarial" / f"{finding.name}.png") as draft:
                    finding.pictures[1].save(draft)
        return findings
