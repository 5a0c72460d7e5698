"""Measure documents on one model by the fastest exact path, and cache the results."""

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path

from offprints.shared.io.cache import Cache, content_key
from offprints.shared.lm import model_key
from offprints.shared.torch_utils import eval_mode, frozen

from .._adapters.documents import Document
from .._adapters.final_layers import find_final_layers
from .._adapters.hooks import with_dropout
from .._adapters.local_model import DocQAModel, Example
from .._adapters.paths import PlainPath, ResidualStore
from .._adapters.residuals import can_cache
from .config import Settings
from .probe import Probe, probe
from .variants import choose_layer, initializer

_NOT_FOR_PROBES = (
    *("clustering", "min_k", "pixel_distance"),
    *("shadows", "shadow_train", "shadow_epochs", "shadow_learning_rate"),
)


class Prober:
    """Measures documents on a model, whose weights must not change while it is in use.

    Args:
        qa_model: The model.
        settings: What is traced, and how.
        folder: Where finished documents and their residuals are cached, if anywhere.
        plain: Always run the whole model, as the tests and the benchmark do for comparison.

    Attributes:
        layer: The name of the layer that is traced, if one is.
    """

    def __init__(
        self, qa_model: DocQAModel, settings: Settings, folder: Path | None, *, plain: bool = False
    ) -> None:
        self.qa_model, self._settings = qa_model, settings
        model, is_image = qa_model.model, settings.variant == "image"
        self.layer, layer = (None, None) if is_image else choose_layer(model, settings.layer)
        self._initialize = initializer(qa_model, layer, settings)
        self._store = None
        if layer is not None and not (plain or settings.dropout):
            final_layers = find_final_layers(model)
            if final_layers and final_layers.holds(layer):
                self._store = ResidualStore(qa_model, final_layers, folder)
        self._finished = Cache(folder) if folder else None
        self._keys = self._cache_keys() if folder else {}

    def __call__(self, document: Document) -> tuple[Probe, ...]:
        examples = self.qa_model.encode(document)
        questions = [(example.key, example.target, example.references) for example in examples]
        key = ("docmia/probes", 1, self._keys.get(self.is_cached(examples)), questions)
        if self._finished and (stored := self._finished.get(key)):
            return tuple(map(Probe.from_json, stored))
        with frozen(self.qa_model.model), eval_mode(self.qa_model.model):
            probes = self._probe(examples)
        if self._finished:
            self._finished.put(key, probes)
        return tuple(probes)

    def is_cached(self, examples: Sequence[Example]) -> bool:
        """Whether the document with these questions takes the cached path."""
        return self._store is not None and can_cache(self.qa_model, examples)

    def _cache_keys(self) -> dict[bool, str]:
        """A hash of all but the document that its probes depend on, for either path."""
        unused = {name: getattr(Settings, name) for name in _NOT_FOR_PROBES}
        parts = (
            model_key(self.qa_model.model, self.qa_model.tokenizer),
            replace(self._settings, layer=self.layer, **unused),
            self.qa_model.eos_ids,
        )
        return {is_cached: content_key(*parts, is_cached) for is_cached in (False, True)}

    def _probe(self, examples: Sequence[Example]) -> list[Probe]:
        qa_model, settings, probes = self.qa_model, self._settings, []
        store = self._store if self.is_cached(examples) else None
        with store.open(examples) if store else nullcontext(PlainPath(qa_model)) as path:
            for start in range(0, len(examples), path.group_size):
                group = examples[start : start + path.group_size]
                seed = int(content_key(settings.seed, group[0].key)[:8], 16)
                with with_dropout(qa_model.model, seed) if settings.dropout else nullcontext():
                    probes += probe(qa_model, path, list(map(self._initialize, group)), settings)
        return probes
