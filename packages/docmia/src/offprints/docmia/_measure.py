"""Probe one model's documents, by the quickest exact path, and keep what is finished."""

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path

from offprints.shared.io.cache import Cache, content_key

from ._borrow import at_rest, with_dropout
from ._documents import Document
from ._paths import PlainPath, Shelf, model_key
from ._probe import Probe, probe
from ._reader import Example, Reader
from ._settings import Settings
from ._tail import tail_of
from ._variants import choose_layer, starter


class Prober:
    """Measures documents on a model, whose weights must stay as they are meanwhile.

    Attributes:
        layer: The name of the layer that is traced, if one is.
        is_cached: Whether it lies in a tail, so that the cached path is taken.
    """

    def __init__(
        self, reader: Reader, settings: Settings, folder: Path | None, *, plain: bool = False
    ) -> None:
        self.reader, self._settings = reader, settings
        model, is_image = reader.model, settings.variant == "image"
        self.layer, layer = (None, None) if is_image else choose_layer(model, settings.layer)
        self._start = starter(reader, layer, settings)
        tail = None if plain or settings.dropout else tail_of(model)
        self._shelf = Shelf(reader, tail, folder) if tail and layer and tail.holds(layer) else None
        self.is_cached = self._shelf is not None
        self._finished = Cache(folder) if folder else None
        self._key = folder and content_key(
            model_key(model),
            replace(
                settings, layer=self.layer, clustering="k-means", min_k=1, pixel_distance=False
            ),
            reader.tokenizer.get_vocab(),
            reader.ends,
            self.is_cached,
        )

    def __call__(self, document: Document) -> tuple[Probe, ...]:
        examples = self.reader.encode(document)
        key = ("docmia/probes", 1, self._key, [(x.key, x.target, x.references) for x in examples])
        if self._finished and (stored := self._finished.get(key)):
            return tuple(map(Probe.from_json, stored))
        with at_rest(self.reader.model):
            probes = self._probe(examples)
        if self._finished:
            self._finished.put(key, probes)
        return tuple(probes)

    def _probe(self, examples: Sequence[Example]) -> list[Probe]:
        reader, settings, probes = self.reader, self._settings, []
        with self._shelf.open(examples) if self._shelf else nullcontext(PlainPath(reader)) as path:
            for start in range(0, len(examples), path.together):
                group = examples[start : start + path.together]
                seed = int(content_key(settings.seed, group[0].key)[:8], 16)
                with with_dropout(reader.model, seed) if settings.dropout else nullcontext():
                    probes += probe(reader, path, list(map(self._start, group)), settings)
        return probes
