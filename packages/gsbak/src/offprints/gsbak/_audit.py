"""An audit's searches: a few images in step, each saved as it goes."""

import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from PIL import Image
from torch import Tensor

from offprints.shared.cli import note, tracker
from offprints.shared.errors import InputError, first_line
from offprints.shared.results import Format, content_key, replacing
from offprints.shared.runs import RUN

from ._attack import attack_batch
from ._classifier import Classifier, as_picture
from ._ledger import State
from ._options import Options
from ._result import Result
from ._search import fingerprint
from ._subjects import Subject

AUDIT = Format("gsbak/audit", 1, ["offprints-gsbak", "torch"])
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

    def run(self, subjects: list[Subject], *, overwrite: bool, max_hours: float) -> list[Finding]:
        """Search each image, from where `out` left it."""
        key = content_key(self.classifier.key, self.options)
        marker = self.out / "run.json" if self.out else None
        is_other = bool(marker and marker.exists() and RUN.read(marker) != key)
        spent = [0 if is_other else self._spent(subject) for subject in subjects]
        if (is_stale := is_other or max(spent) > self.budget) and not overwrite:
            raise InputError(
                f"{self.out} holds results of another model or other options. Choose another "
                "--out, or add --overwrite."
                if is_other
                else f"--budget is {self.budget}, but {self.out} holds a search of {max(spent)} "
                "queries. Raise it, choose another --out, or add --overwrite."
            )
        left = sum(self.budget - (0 if is_stale else each) for each in spent)
        self._estimate(subjects[0], left, max_hours)
        if marker:
            if is_stale:
                self._clear(marker.parent, subjects)
            RUN.write(marker, key)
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

    def _path(self, subject: Subject) -> Path | None:
        key = content_key(subject.name, fingerprint(subject.pixels), subject.labels)
        return self.out / "searches" / f"{key}.safetensors" if self.out else None

    def _earlier(self, subject: Subject) -> Result | None:
        path = self._path(subject)
        return Result.load(path) if path and path.exists() else None

    def _spent(self, subject: Subject) -> int:
        if (earlier := self._earlier(subject)) is None:
            return 0
        is_open = earlier.status in ("running", "budget")
        return earlier.queries if is_open else max(earlier.queries, self.budget)

    @staticmethod
    def _clear(out: Path, subjects: list[Subject]) -> None:
        """Delete the searches, and the pictures of this audit's images and the last one's."""
        names = {subject.name for subject in subjects}
        if (out / "audit.json").exists():
            names |= {image["name"] for image in AUDIT.read(out / "audit.json")["images"]}
        for picture in (folder := out / "adversarial").rglob("*.png"):
            if picture.relative_to(folder).as_posix().removesuffix(".png") in names:
                picture.unlink()
        for stale in out.glob(f"searches/{'[0-9a-f]' * 32}.safetensors"):
            stale.unlink()
        (out / "audit.png").unlink(missing_ok=True)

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
                if path := self._path(group[index]):
                    result.save(path)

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
                resume=[self._earlier(subject) for subject in group],
                callback=keep,
            )
            latest.update(enumerate(results))
        finally:
            save()
        findings = list(map(Finding.of, (subject.name for subject in group), images, results))
        for finding in findings:
            if self.out and options.eight_bit and len(finding.pictures) > 1:
                with replacing(self.out / "adversarial" / f"{finding.name}.png") as draft:
                    finding.pictures[1].save(draft)
        return findings
