"""The command `ted-thesaurus`. Heavy imports are inside the commands, so that --help is quick."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter
from cyclopts.types import NonNegativeFloat

from offprints.shared.cli.app import make_app, run
from offprints.shared.cli.options import (
    ChatTemplateKwargs,
    IgnoreSize,
    Json,
    Overwrite,
    Seed,
    Switch,
    TrustRemoteCode,
    WeightDtype,
    up_to,
)
from offprints.shared.cli.output import saves
from offprints.shared.errors import InputError
from offprints.shared.lm.options import LoadOptions
from offprints.shared.progress import note, stages

from .._adapters.sizes import MOST_NEW_TOKENS, MOST_PAIRS
from .._method.config import ENCODER, Method, Position, Setting, check_method, default_setting
from .options import (
    ChatFlags,
    EmbeddingsPath,
    FindingsPath,
    LabelFlags,
    ModelFlags,
    ServerFlags,
    ThresholdFlags,
    Words,
)
from .released_cache import OUTPUTS, REPLIES, untrusted

app = make_app("ted-thesaurus", "Find the words that a model understands differently from people.")

_LOADING, _THRESHOLDS, _SOURCES, _CHATTING = (
    ModelFlags(),
    ThresholdFlags(),
    LabelFlags(),
    ChatFlags(),
)
_SERVING = ServerFlags()
_EXIT_CODES = {"pass": 0, "fail": 1, "undecided": 3}
Limit = Annotated[int | None, up_to(10**6)]


def _of_the_model(name: str) -> str:
    """In `verify`, --endpoint and its like are the judge's, and --model-endpoint the model's."""
    return f"model-{name.replace('_', '-')}"


@app.command
@saves(
    *("embeddings.safetensors", "build.json", "build.html"),
    ignore=("phrases", "prompts", "limit", "batch_size", "device", "workers"),
    untrusted_cache=untrusted,
)
def build(
    model: str,
    *,
    out: Path,
    phrases: Path | None = None,
    prompts: Path | None = None,
    limit: Limit = None,
    method: Method = "outputs",
    encoder: str = ENCODER,
    setting: Setting | None = None,
    position: Position = "instruction",
    system: str | None = None,
    chat_template_kwargs: ChatTemplateKwargs = None,
    max_new_tokens: Annotated[int, up_to(MOST_NEW_TOKENS)] = 128,
    temperature: NonNegativeFloat = 0.0,
    loading: ModelFlags = _LOADING,
    serving: ServerFlags = _SERVING,
    seed: Seed = 0,
    overwrite: Overwrite = False,
    json: Json = False,
) -> None:
    """Embed phrases by what they make a model write.

    Args:
        model: A Hugging Face chat model's name or folder; with --endpoint, the server's model.
        out: A folder for the embeddings. The same command resumes in it. To extend them, give the
            old phrases and prompts with the new: a local model then writes only what is new.
        phrases: A .txt with one a line, or a table with the column phrase. By default our 80.
        prompts: Likewise, with the column prompt: requests for steering, in which {phrase} may mark
            the adjective's place, or questions for editing.
        limit: Use only the first so many prompts. The package has 50.
        method: outputs compares what the model wrote, with a sentence encoder. gradients is the
            paper's, and needs a local model.
        encoder: For outputs: a sentence encoder's name or folder. The default reads English.
        setting: steering writes afresh, and is the default for outputs. editing rewrites the
            model's own answers; it is the paper's, and the default for gradients.
        position: Gradients are taken at the first token of the instruction, or of the message.
        system: A system prompt.
        max_new_tokens: Where an output is cut off.
        temperature: 0 is greedy.
        seed: For sampling.
    """
    from .._method.embeddings import FILE, Embeddings
    from .._method.prompts import PHRASES, choose_prompts
    from .._method.thesaurus import FEWEST_PHRASES, FEWEST_PROMPTS
    from . import report
    from .commands import check_extends
    from .inputs import read_prompts, read_texts

    check_method(method, encoder, position, is_served=bool(serving.endpoint))
    setting = setting or default_setting(method)
    words = read_texts(phrases, "phrase") if phrases else PHRASES
    chosen = choose_prompts(read_prompts(prompts, limit), setting, held_out=False)
    earlier = Embeddings.load(out) if (out / FILE).exists() and not overwrite else None
    if earlier:
        check_extends(earlier, words, chosen)

    from .._method.embed import embed_phrases
    from .load import load_audited

    passes = (2 if setting == "editing" else 1) + (3 if method == "gradients" else 0)
    tokens = passes * max_new_tokens * len(words) * len(chosen)
    with stages(resumes=True) as on_progress:
        embeddings = embed_phrases(
            *load_audited(model, loading, serving, out, tokens=tokens),
            words,
            method=method,
            encoder=encoder,
            encoder_device=loading.device if serving.endpoint else None,
            prompts=chosen,
            setting=setting,
            position=position,
            system=system,
            chat_template_kwargs=chat_template_kwargs,
            max_new_tokens=max_new_tokens,
            temperature=temperature,
            seed=seed,
            batch_size=loading.batch_size,
            cache=out,
            on_progress=on_progress,
        )
    embeddings = replace(embeddings, model=model)  # An adapter knows only the name of its base.
    if earlier and earlier.model_key != embeddings.model_key:  # A Hub name has a new commit.
        raise InputError(
            f"{out} holds the embeddings of other weights. Repeat the command with --overwrite: "
            "its work is cached."
        )
    embeddings.save(out / FILE)
    if method == "outputs" and (len(words) < FEWEST_PHRASES or len(chosen) < FEWEST_PROMPTS):
        note(
            f"The signed test of `find` and `lint` needs {FEWEST_PHRASES} phrases and "
            f"{FEWEST_PROMPTS} prompts. This build has {len(words)} and {len(chosen)}."
        )
    report.report_build(embeddings, out, json)


@app.command
@saves(
    *("find.json", "find.html", "find.png"),
    ignore=("labels", "ask", "random_pairs", "llm_batch_size", "device"),
    untrusted_cache=lambda options: options["chatting.llm"] and untrusted(options, REPLIES),
)
def find(
    embeddings: EmbeddingsPath,
    *,
    sources: LabelFlags = _SOURCES,
    chatting: ChatFlags = _CHATTING,
    thresholds: ThresholdFlags = _THRESHOLDS,
    confident: Switch = False,
    ask: Path | None = None,
    asked: Words = (),
    random_pairs: Annotated[int, up_to(MOST_PAIRS, least=0)] = 0,
    device: str | None = None,
    dtype: WeightDtype = None,
    trust_remote_code: TrustRemoteCode = False,
    ignore_size: IgnoreSize = False,
    seed: Seed = 0,
    out: Path | None = None,
    json: Json = False,
) -> None:
    """List the pairs on which the model's thesaurus clashes with people's.

    Args:
        embeddings: The --out of `build`.
        confident: Flag by thresholds, and only if a cosine's whole interval clears them.
        ask: Ask you about each flagged pair that has no label, and add your answers to this CSV.
        asked: Only pairs in which one of these phrases is asked for.
        random_pairs: Also have so many random pairs labelled, for the baseline of `verify`.
        device: Of a local --llm: such as cpu, cuda:1, or auto for all cards.
        dtype: The same as --llm-dtype.
        seed: For the intervals and the random pairs.
        out: A folder for the result, an HTML report, the map and the queue of unlabelled pairs.
    """
    from .._adapters.phrases import phrase_key
    from .._method.failures import clashes
    from . import label_queue, report
    from .commands import collect_labels
    from .formats import Findings

    if (device or dtype) and (chatting.endpoint or not chatting.llm):
        raise InputError("--device and --dtype are for a local --llm. Leave them out.")
    if dtype and chatting.llm_dtype:
        raise InputError("--dtype and --llm-dtype are the same here. Give one of them.")
    chatting = replace(chatting, llm_dtype=chatting.llm_dtype or dtype)
    loading = LoadOptions(
        device=device, trust_remote_code=trust_remote_code, ignore_size=ignore_size
    )
    loaded = thresholds.load(embeddings)
    thesaurus = thresholds.thesaurus(loaded, confident=confident, seed=seed)
    wanted, sample = label_queue.worth_labelling(
        thesaurus, asked=asked, extra=random_pairs, seed=seed
    )
    labels, labeller = collect_labels(
        loaded, wanted, sources, chatting, ask=ask, loading=loading, out=out
    )

    queue = [pair for pair in wanted if pair not in labels]
    if out and queue:
        note(f"Fill in {label_queue.write_queue(queue, out)}, and give it as --labels.")
    only = set(map(phrase_key, asked or loaded))
    labels = {pair: label for pair, label in labels.items() if phrase_key(pair[0]) in only}
    if not (sources.labels or ask or chatting.llm):  # WordNet's pairs owe nothing to the model.
        sample = list(labels)
    findings = Findings(embeddings, loaded, labels, clashes(thesaurus, labels), sample)
    settings = vars(thresholds) | {"confident": confident, "llm": chatting.llm, "seed": seed}
    report.report_find(findings, thesaurus, queue, settings, labeller, out, json)


@app.command
@saves(
    *("verify.json", "verify.html"),
    ignore=("batch_size", "llm_batch_size", "device", "workers"),
    untrusted_cache=partial(untrusted, pieces=OUTPUTS),
)
def verify(
    model: str,
    findings: FindingsPath,
    *,
    chatting: ChatFlags = _CHATTING,
    nli: str | None = None,
    function: str | None = None,
    prompts: Path | None = None,
    limit: Limit = None,
    setting: Setting | None = None,
    pairs: Annotated[int, up_to(MOST_PAIRS)] = 30,
    max_new_tokens: Annotated[int | None, up_to(MOST_NEW_TOKENS)] = None,
    loading: ModelFlags = _LOADING,
    serving: Annotated[ServerFlags, Parameter(name="*", name_transform=_of_the_model)] = _SERVING,
    seed: Seed = 0,
    out: Path | None = None,
    json: Json = False,
) -> int:
    """Have a judge test the failures on new prompts, beside pairs that ignore the model.

    The exit code is 3 if the prompts, the verdicts or the labels are too few for that.

    Args:
        model: The one that was embedded.
        findings: The --out of `find`.
        nli: An inference model as the judge, such as facebook/bart-large-mnli.
        function: A Python judge, as FILE.py:NAME. It takes a quality and a list of pairs of texts.
        prompts: As for `build`, but none that it used. The package has 50 more.
        limit: Use only the first so many prompts.
        setting: By default that of the embeddings.
        pairs: The most that are drawn, for each kind of failure and for its baseline.
        max_new_tokens: By default that of the embeddings.
        seed: For the draws, the intervals and any sampling.
        out: A folder for the result and an HTML report. The same command resumes in it.
    """
    from . import report
    from .formats import Findings
    from .inputs import read_prompts

    if sum(map(bool, (chatting.llm, nli, function))) != 1:
        raise InputError("Give one judge: --llm MODEL, --nli MODEL or --function FILE.py:NAME.")
    found, chosen = Findings.load(findings), read_prompts(prompts, limit)
    if not found.failures:
        raise InputError(
            f"{findings} has no failure. Label more pairs, or flag more with --fdr or --similar."
        )

    from .._method.verify import verify as verify_failures
    from .commands import opened_judge
    from .load import load_audited

    count = chosen if isinstance(chosen, int) else len(chosen)
    length = max_new_tokens or found.embeddings.recipe.max_new_tokens
    tokens = 3 * length * count * min(len(found.embeddings), 4 * pairs)
    audited = load_audited(
        model, loading, serving, out, dtype=found.embeddings.dtype, tokens=tokens
    )
    judging = opened_judge(chatting, nli, function, loading=loading.options(), out=out)
    with judging as judge, stages(resumes=bool(out)) as on_progress:
        result = verify_failures(
            *audited,
            found.embeddings,
            found.labels,
            found.failures,
            judge=judge,
            prompts=chosen,
            setting=setting,
            pairs=pairs,
            random_pairs=found.random_pairs,
            max_new_tokens=max_new_tokens,
            seed=seed,
            batch_size=loading.batch_size,
            cache=out,
            on_progress=on_progress,
        )
    report.report_verify(result, model, str(chatting.llm or nli or function), out, json)
    return 0 if result else _EXIT_CODES["undecided"]


@app.command
@saves("lint.json", "lint.html")
def lint(
    prompt: Path,
    embeddings: EmbeddingsPath,
    *,
    sources: LabelFlags = _SOURCES,
    thresholds: ThresholdFlags = _THRESHOLDS,
    confident: Switch = False,
    seed: Seed = 0,
    out: Path | None = None,
    json: Json = False,
) -> int:
    """Check a system prompt's words. Exit with 1 on a side effect, and 3 if that cannot be told.

    Args:
        prompt: A text file.
        embeddings: The --out of `build`.
        confident: Flag by thresholds, and only if a cosine's whole interval clears them.
        seed: For the intervals.
        out: A folder for the result and an HTML report.
    """
    from offprints.shared.io.text import read_text

    from .._method.lint import lint as lint_prompt
    from . import report

    text, loaded = read_text(prompt), thresholds.load(embeddings)
    thesaurus = thresholds.thesaurus(loaded, confident=confident, seed=seed)
    result = lint_prompt(text, thesaurus, sources.read(loaded.phrases))
    report.report_lint(result, loaded, out, json)
    return _EXIT_CODES[result.verdict]


@app.command
@saves("diff.json", "diff.html", "diff.png")
def diff(
    before: EmbeddingsPath,
    after: EmbeddingsPath,
    *,
    thresholds: ThresholdFlags = _THRESHOLDS,
    seed: Seed = 0,
    out: Path | None = None,
    json: Json = False,
) -> None:
    """List the pairs of which two models, such as one and its fine-tune, have different opinions.

    Args:
        before: The --out of `build` for one model.
        after: The same for another.
        seed: For the intervals.
        out: A folder for the result, an HTML report and both maps.
    """
    from .._method.diff import diff as diff_embeddings
    from .._method.embeddings import Embeddings
    from . import report

    old, new = Embeddings.load(before), Embeddings.load(after)
    result = diff_embeddings(old, new, **vars(thresholds), seed=seed)
    report.report_diff(result, old, new, out, json)


@app.command
@saves("demo.json", "demo.html", "demo.png", untrusted_cache=untrusted)
def demo(*, seed: Seed = 0, out: Path | None = None, json: Json = False) -> None:
    """Plant a side effect in a real chat model, and look for it beside two controls.

    Args:
        seed: For the intervals and the shuffles.
        out: A folder for the result, an HTML report and the map.
    """
    from .demo import run_demo

    run_demo(seed, out, json)


def main(arguments: Sequence[str] | None = None) -> None:
    """Run the command."""
    run(app, arguments)
