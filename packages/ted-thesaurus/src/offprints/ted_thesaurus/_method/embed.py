"""A phrase's operational embedding: how its outputs differ from those without it."""

import logging
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any, cast

import numpy as np

from offprints.shared.io.cache import Cache
from offprints.shared.lm.chat import reads_as_refusal

from .._adapters.encoder import SentenceEncoder
from .._adapters.phrases import check_texts, mask_phrase
from .._adapters.sizes import batches
from .audited_model import AuditedModel, open_writer
from .config import ENCODER, Method, Position, Recipe, Setting, check_method, default_setting
from .embeddings import MOST_UNCHANGED, Embeddings
from .prompts import PHRASES, choose_prompts
from .writer import OnProgress, Request, Server

_log = logging.getLogger(__name__)


def embed_phrases(
    model: Any,
    tokenizer: Any,
    phrases: Sequence[str] = PHRASES,
    *,
    method: Method = "outputs",
    encoder: str = ENCODER,
    encoder_device: str | None = None,
    prompts: Sequence[str] | int = 50,
    setting: Setting | None = None,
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

    The model writes an output $o_{jw}$ for each prompt $j$ with the phrase $w$ in it. By default a
    sentence encoder $f$ compares that with the control $c_j$, after $w$ is removed from both:

    $$ e_w = \frac{1}{n} \sum_j f(o_{jw}) - f(c_j) $$

    The paper instead scores the output after the generic prompt $x_j$, which lacks the phrase:

    $$ e_w = \frac{1}{n} \sum_j \nabla_{e(x_{ji})} \frac{1}{|o_{jw}|} \log p(o_{jw} \mid x_j) $$

    A local reasoning model does not think, and any thought is left out of $o_{jw}$. The model is
    left as it was found.

    Args:
        model: A Hugging Face chat model, whose device and dtype are used, or a `Server`.
        tokenizer: Its tokenizer, or None with a `Server`.
        phrases: Adjectives, or what else fits "make it as ... as possible".
        method: `"outputs"` for the first formula, or `"gradients"`, the paper's, for the second.
        encoder: For `"outputs"`, a sentence encoder's name or folder. The default reads English.
        encoder_device: By default the model's, or with a `Server` the accelerator, if there is one.
        prompts: Your own, or how many of the package's to use. For editing they are questions. For
            steering they are requests, in which `{phrase}` may mark the adjective's place.
        setting: With `"steering"`, the default for outputs, the model writes afresh. With
            `"editing"`, the paper's and the default for gradients, it rewrites its own answer to
            each question, which small models do badly.
        position: Gradients are taken at the first token of the `"instruction"`, or of the whole
            `"message"`. They differ only in editing.
        system: A system prompt. With None, the chat template may add its own.
        chat_template_kwargs: Variables for the chat template.
        max_new_tokens: Where an output is cut off.
        temperature: Zero is greedy.
        seed: For sampling.
        batch_size: Gradients taken at once. Four times as many outputs are written at once.
        cache: A folder for outputs and vectors. With it, a run resumes, and a new phrase costs a
            local model only its own.
        on_progress: Called with a stage's name, how much of it is done, and its size.
    """
    setting = default_setting(method) if setting is None else setting
    recipe = Recipe(setting, position, system, max_new_tokens, temperature, seed)
    phrases = check_texts("phrases", phrases)
    prompts = choose_prompts(prompts, setting, held_out=False)
    check_method(method, encoder, position, is_served=isinstance(model, Server))
    store, report, encode = Cache(cache), on_progress or (lambda *_: None), None

    with open_writer(model, tokenizer, recipe, store, batch_size, chat_template_kwargs) as writer:
        writer.refuse_control_tokens([*phrases, *prompts])
        if method == "outputs":  # Loaded first, so that a wrong name costs no long work.
            device = None if isinstance(model, Server) else str(model.device)
            encode = SentenceEncoder(encoder, encoder_device or device, store)
            for phrase in phrases:
                encode.refuse_unreadable(f"the phrase {phrase!r}", [phrase])
        answers = writer.answers(prompts, partial(report, "Answering"))
        requests = [
            request
            for phrase in (None, *phrases)
            for request in writer.requests(prompts, answers, phrase)
        ]
        gradients = encodings = meanings = sentiment_axis = None
        if encode:
            written = writer.write(requests, partial(report, "Writing"))
        else:
            local = cast(AuditedModel, writer)
            written, gradients = _gradients(local, requests, len(prompts), report)
        plain, *rows = batches(written, len(prompts))
        texts, controls = dict(zip(phrases, rows, strict=True)), answers or plain
        if encode:
            encode.refuse_unreadable("the model's outputs", written)
            encodings = encode_outputs(encode, texts, controls, partial(report, "Encoding"))
            meanings, sentiment_axis = encode.meanings(phrases), encode.sentiment_axis()

    unchanged = {
        phrase: fmean(
            _is_no_answer(text) or text in same
            for text, *same in zip(row, plain, controls, strict=True)
        )
        for phrase, row in texts.items()
    }
    if ignored := [phrase for phrase in phrases if unchanged[phrase] > MOST_UNCHANGED]:
        _log.warning(
            "The model mostly ignores %d of %d phrases or refuses them, such as %r. They get no "
            "opinion.%s",
            len(ignored),
            len(phrases),
            ignored[0],
            " Try the setting steering." if answers else "",
        )
    return Embeddings(
        phrases=phrases,
        prompts=prompts,
        gradients=gradients,
        outputs=texts,
        controls=tuple(controls),
        unchanged=unchanged,
        recipe=recipe,
        model=writer.name,
        dtype=writer.dtype,
        model_key=writer.key,
        chat_template_kwargs=writer.chat_template_kwargs,
        encoder=encoder if encode else None,
        encodings=encodings,
        meanings=meanings,
        sentiment_axis=sentiment_axis,
    )


def encode_outputs(
    encode: SentenceEncoder,
    outputs: Mapping[str, list[str]],
    controls: Sequence[str],
    on_progress: OnProgress | None,
) -> np.ndarray:
    """Each output's vector minus its control's, `(phrases, prompts, width)`. No answer has 0."""
    texts = [
        mask_phrase(text, phrase)
        for phrase, row in outputs.items()
        for output, control in zip(row, controls, strict=True)
        for text in (control if _is_no_answer(output) else output, control)
    ]
    vectors = encode(texts, on_progress).reshape(len(outputs), len(controls), 2, -1)
    return vectors[:, :, 0] - vectors[:, :, 1]


def _is_no_answer(output: str) -> bool:
    """Whether it is empty or a refusal. Those are all alike, whatever was asked for."""
    return not output or reads_as_refusal(output)


def _gradients(
    audited: AuditedModel,
    requests: Sequence[Request],
    count: int,
    report: Callable[[str, int, int], None],
) -> tuple[list[str], np.ndarray]:
    """All outputs, and the gradients of those after the first `count`, which are generic."""
    audited.gradient_position(requests[0])  # Refuse an unusable template before the long work.
    generated = audited.generate(requests, partial(report, "Writing"))
    columns = []
    for index, generic in enumerate(requests[:count]):
        columns.append(audited.gradients(generic, generated[count + index :: count]))
        report("Taking gradients", len(columns), count)
    return list(map(audited.text, generated)), np.stack(columns, axis=1)
