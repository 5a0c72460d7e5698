"""Shadow models: what each answer's odds would be, had its document been trained on or not.

A low loss may mean that a page was memorised, or only that it is easy. Models that were trained as
the audited one was, on random halves of the pool, show how easy each page is.
"""

import random
from collections.abc import Sequence
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import torch

from offprints.shared.errors import InputError
from offprints.shared.torch_utils import eval_mode, frozen

from .._adapters.documents import Document
from .._adapters.final_layers import find_final_layers
from .._adapters.local_model import DocQAModel
from .._adapters.paths import ResidualStore, TracedQuestion, trunk_key
from .._adapters.residuals import can_cache
from .._math.log_odds import mean_log_odds
from .config import USUAL_SHADOWS, Settings
from .fine_tune import Progress, document_key, fine_tuned

_BATCH_SIZE = 16


def shadow_count(
    target: DocQAModel, base: DocQAModel | None, pool: Sequence[Document], settings: Settings
) -> int:
    """How many shadow models to train from `base`.

    By default four, if they train the same layers as `target` did. Otherwise their score can be
    worse than the plain loss.
    """
    if settings.shadows == 0:
        return 0
    is_asked_for = settings.asks_for_shadows
    if base is None:
        if is_asked_for:
            raise InputError("Shadow models are trained from `reference`. Give that checkpoint.")
        return 0
    if settings.shadow_train == "last" and not (
        find_final_layers(base.model) and all(can_cache(base, base.encode(x)) for x in pool)
    ):
        if is_asked_for:
            raise InputError(
                "This model's last block cannot be trained from the cache. Set `shadow_train` to "
                '"all".'
            )
        return 0
    if not (is_asked_for or _differ_only_in_final_layers(target, base)):
        return 0
    return settings.shadows or USUAL_SHADOWS


def _differ_only_in_final_layers(*qa_models: DocQAModel) -> bool:
    keys = set()
    for qa_model in qa_models:
        if (final_layers := find_final_layers(qa_model.model)) is None:
            return False
        keys.add(trunk_key(qa_model.model, final_layers))
    return len(keys) == 1


def shadow_log_odds(
    base: DocQAModel,
    pool: Sequence[Document],
    settings: Settings,
    count: int,
    folder: Path | None,
    on_progress: Progress,
) -> list[tuple[float, ...]]:
    """For each document and question, the answer's log-odds as a mean over the shadow models.

    They come in pairs that split the pool between them, so each document is in exactly half of
    them. Neither the labels nor the pool's order decide the splits.
    """
    ordered = sorted(pool, key=lambda document: document_key(base.encode(document)))
    half, measured = len(pool) // 2, []
    for number in range(count):
        stage = f"Shadow model {number + 1} of {count}"
        shuffled = random.Random(f"shadows {settings.seed} {number // 2}").sample(
            ordered, len(pool)
        )
        with fine_tuned(
            base,
            shuffled[half:] if number % 2 else shuffled[:half],
            train=settings.shadow_train,
            epochs=settings.shadow_epochs,
            learning_rate=settings.shadow_learning_rate,
            batch_size=_BATCH_SIZE,
            seed=settings.seed,
            folder=folder,
            on_progress=lambda _, done, total, stage=stage: on_progress(stage, done, total),
        ):
            measured.append(_log_odds(base, pool, settings.shadow_train == "last", folder))
    return [tuple(np.mean(models, axis=0).tolist()) for models in zip(*measured, strict=True)]


@torch.no_grad()
def _log_odds(
    qa_model: DocQAModel, pool: Sequence[Document], is_cached: bool, folder: Path | None
) -> list[list[float]]:
    final_layers = find_final_layers(qa_model.model) if is_cached else None
    store = ResidualStore(qa_model, final_layers, folder) if final_layers else None
    found = []
    with frozen(qa_model.model), eval_mode(qa_model.model):
        for examples in map(qa_model.encode, pool):
            with store.open(examples) if store else nullcontext() as path:
                questions = [TracedQuestion(example, []) for example in examples]
                logits = path.logits(questions) if path else map(qa_model.logits, examples)
                found.append([])
                for rows, example in zip(logits, examples, strict=True):
                    log_p = rows.cpu().double().log_softmax(dim=-1)
                    found[-1].append(
                        mean_log_odds(log_p[range(len(rows)), example.target].tolist())
                    )
    return found
