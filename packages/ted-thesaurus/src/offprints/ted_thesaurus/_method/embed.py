"""A phrase's operational embedding: the gradient from a generic prompt towards its outputs."""

import logging
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np

from offprints.shared.io.cache import Cache

from .._adapters.phrases import check_texts
from .._adapters.sizes import batches
from .audited_model import AuditedModel
from .config import Position, Recipe, Setting
from .embeddings import MOST_UNCHANGED, Embeddings
from .prompts import PHRASES, choose_prompts

_log = logging.getLogger(__name__)


def embed_phrases(
    model: Any,
    tokenizer: Any,
    phrases: Sequence[str] = PHRASES,
    *,
    prompts: Sequence[str] | int = 50,
    setting: Setting = "editing",
    position: Position = "instruction",
    system: str | None = None,
    chat_template_kwargs: Mapping[str, Any] | None = None,
    max_new_tokens: int = 128,
    temperature: float = 0.0,
    seed: int = 0,
    batch_size: int = 16,
    cache: Path | str | None = None,
    on_progress: Callable[[str, int, int], None] | None = None,
) -> Embeddings:
    r"""Embed phrases by what they make a model do.

    $$ e_w = \frac{1}{n} \sum_j \nabla_{e(x_{ji})} \frac{1}{|o_{jw}|} \log p(o_{jw} \mid x_j) $$

    The output $o_{jw}$ is written with the phrase $w$ in the prompt, and scored after the generic
    prompt $x_j$, which lacks it. A reasoning model does not think, and any thought is left out of
    $o_{jw}$. The model is left as it was found.

    Args:
        model: A Hugging Face chat model. Its device and dtype are used.
        tokenizer: Its tokenizer.
        phrases: Adjectives, or what else fits "make it as ... as possible".
        prompts: Your own, or how many of the package's to use. For editing they are questions. For
            steering they are requests, in which `{phrase}` may mark the adjective's place.
        setting: With `"editing"`, the paper's, the model rewrites its own answer to each question.
            With `"steering"` it writes afresh, which small models do far better.
        position: Gradients are taken at the first token of the `"instruction"`, or of the whole
            `"message"`. They differ only in editing.
        system: A system prompt. With None, the chat template may add its own.
        chat_template_kwargs: Variables for the chat template.
        max_new_tokens: Where an output is cut off.
        temperature: Zero is greedy.
        seed: For sampling.
        batch_size: Gradients taken at once. Four times as many outputs are written at once.
        cache: A folder for outputs and gradients. With it, a run resumes, and a new phrase costs
            only its own.
        on_progress: Called with a stage's name, how much of it is done, and its size.
    """
    recipe = Recipe(setting, position, system, max_new_tokens, temperature, seed)
    phrases = check_texts("phrases", phrases)
    prompts = choose_prompts(prompts, setting, held_out=False)
    audited = AuditedModel(model, tokenizer, recipe, Cache(cache), batch_size, chat_template_kwargs)
    audited.refuse_control_tokens([*phrases, *prompts])
    report = on_progress or (lambda *_: None)

    answers = audited.answers(prompts, partial(report, "Answering"))
    generic = audited.requests(prompts, answers, None)
    audited.gradient_position(generic[0])  # Refuse an unusable template before the long work.
    requests = [
        request for phrase in phrases for request in audited.requests(prompts, answers, phrase)
    ]
    generated = audited.generate(generic + requests, partial(report, "Writing"))
    plain, *rows = batches(generated, len(prompts))

    columns = []
    for request, outputs in zip(generic, zip(*rows, strict=True), strict=True):
        columns.append(audited.gradients(request, outputs))
        report("Taking gradients", len(columns), len(prompts))

    texts = dict(zip(phrases, (list(map(audited.text, row)) for row in rows), strict=True))
    plain = list(map(audited.text, plain))
    controls = answers or plain
    unchanged = {
        phrase: fmean(text in ("", *same) for text, *same in zip(row, plain, controls, strict=True))
        for phrase, row in texts.items()
    }
    if ignored := [phrase for phrase in phrases if unchanged[phrase] > MOST_UNCHANGED]:
        _log.warning(
            "The model mostly ignores %d of %d phrases, such as %r, so they get no opinion.%s",
            len(ignored),
            len(phrases),
            ignored[0],
            " Try the setting steering." if answers else "",
        )
    return Embeddings(
        phrases=phrases,
        prompts=prompts,
        gradients=np.stack(columns, axis=1),
        outputs=texts,
        controls=tuple(controls),
        unchanged=unchanged,
        recipe=recipe,
        model=model.name_or_path,
        dtype=str(model.dtype).removeprefix("torch."),
        model_key=audited.key,
        chat_template_kwargs=audited.template.about()["chat_template_kwargs"],
    )
