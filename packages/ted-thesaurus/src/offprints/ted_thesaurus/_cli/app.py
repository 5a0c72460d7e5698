"""The command `ted-thesaurus`. Heavy imports are inside the commands, so that --help is quick."""

import math
from collections.abc import Sequence
from pathlib import Path

from cyclopts.types import NonNegativeFloat, NonNegativeInt, PositiveInt

from offprints.shared.cli.app import make_app, run
from offprints.shared.cli.options import Json, Seed, Switch, TrustRemoteCode
from offprints.shared.cli.report import check_out
from offprints.shared.errors import InputError
from offprints.shared.progress import note, stages

from .._method.config import Position, Setting
from .options import ChatFlags, LabelFlags, ModelFlags, ThresholdFlags, Words

app = make_app("ted-thesaurus", "Find the words that a model understands differently from people.")

_LOADING, _THRESHOLDS, _SOURCES, _CHATTING = (
    ModelFlags(),
    ThresholdFlags(),
    LabelFlags(),
    ChatFlags(),
)
_EXIT_CODES = {"pass": 0, "fail": 1, "undecided": 3}


@app.command
def build(
    model: str,
    *,
    out: Path,
    phrases: Path | None = None,
    prompts: Path | None = None,
    limit: PositiveInt | None = None,
    setting: Setting = "editing",
    position: Position = "instruction",
    system: str | None = None,
    max_new_tokens: PositiveInt = 128,
    temperature: NonNegativeFloat = 0.0,
    loading: ModelFlags = _LOADING,
    seed: Seed = 0,
    json: Json = False,
) -> None:
    """Embed phrases by what they make a model write.

    Args:
        model: A Hugging Face chat model's name or folder.
        out: A folder for the embeddings. The same command resumes in it, and a new phrase costs
            only its own work.
        phrases: A .txt with one a line, or a table with the column phrase. By default our 80.
        prompts: Likewise, with the column prompt: questions for editing, or requests for steering.
        limit: Use only the first so many prompts. The package has 50.
        setting: editing, the paper's, rewrites the model's own answers. Small models need steering,
            which writes afresh.
        position: Gradients are taken at the first token of the instruction, or of the message.
        system: A system prompt.
        max_new_tokens: Where an output is cut off.
        temperature: 0 is greedy.
        seed: For sampling.
    """
    from .._method.embeddings import FILE, Embeddings
    from .._method.prompts import PHRASES, choose_prompts
    from . import report
    from .inputs import read_prompts, read_texts

    check_out(out)
    words = read_texts(phrases, "phrase") if phrases else PHRASES
    chosen = choose_prompts(read_prompts(prompts, limit), setting, held_out=False)
    if (out / FILE).exists() and Path(earlier := Embeddings.load(out).model) != Path(model):
        raise InputError(f"{out} holds the embeddings of {earlier}. Choose another --out.")

    from .._method.embed import embed_phrases
    from .load import load_model

    tokens = (5 if setting == "editing" else 4) * max_new_tokens * len(words) * len(chosen)
    with stages(resumes=True) as on_progress:
        embeddings = embed_phrases(
            *load_model(model, loading, dtype="float32", tokens=tokens),
            words,
            prompts=chosen,
            setting=setting,
            position=position,
            system=system,
            max_new_tokens=max_new_tokens,
            temperature=temperature,
            seed=seed,
            batch_size=loading.batch_size,
            cache=out,
            on_progress=on_progress,
        )
    if (out / FILE).exists() and Embeddings.load(out).model_key != embeddings.model_key:
        raise InputError(
            f"{out} holds the embeddings of other weights. Move {out / FILE} away "
            "and repeat the command: its work is cached."
        )
    embeddings.save(out / FILE)
    report.report_build(embeddings, out, json)


@app.command
def find(
    embeddings: Path,
    *,
    sources: LabelFlags = _SOURCES,
    chatting: ChatFlags = _CHATTING,
    thresholds: ThresholdFlags = _THRESHOLDS,
    confident: Switch = False,
    ask: Path | None = None,
    asked: Words = (),
    random_pairs: NonNegativeInt = 0,
    trust_remote_code: TrustRemoteCode = False,
    seed: Seed = 0,
    out: Path | None = None,
    json: Json = False,
) -> None:
    """List the pairs on which the model's thesaurus clashes with people's.

    Args:
        embeddings: The --out of `build`.
        confident: Flag a pair only if its cosine's whole interval clears the threshold.
        ask: Ask you about each flagged pair that has no label, and add your answers to this CSV.
        asked: Only pairs in which one of these phrases is asked for.
        random_pairs: Also have so many random pairs labelled, for the baseline of `verify`.
        seed: For the intervals and the random pairs.
        out: A folder for the result, an HTML report, the map and the queue of unlabelled pairs.
    """
    from .._adapters.phrases import phrase_key
    from .._method.failures import clashes
    from . import label_queue, report
    from .commands import collect_labels
    from .formats import Findings

    check_out(out)
    loaded = thresholds.load(embeddings)
    thesaurus = thresholds.thesaurus(loaded, confident=confident, seed=seed)
    wanted = label_queue.worth_labelling(thesaurus, asked=asked, extra=random_pairs, seed=seed)
    labels = collect_labels(
        loaded, wanted, sources, chatting, ask=ask, trust_remote_code=trust_remote_code, out=out
    )

    queue = [pair for pair in wanted if pair not in labels]
    if out and queue:
        note(f"Fill in {label_queue.write_queue(queue, out)}, and give it as --labels.")
    only = set(map(phrase_key, asked or loaded))
    labels = {pair: label for pair, label in labels.items() if phrase_key(pair[0]) in only}
    findings = Findings(embeddings, loaded, labels, clashes(thesaurus, labels))
    settings = vars(thresholds) | {"confident": confident, "llm": chatting.llm, "seed": seed}
    report.report_find(findings, thesaurus, queue, settings, out, json)


@app.command
def verify(
    model: str,
    findings: Path,
    *,
    chatting: ChatFlags = _CHATTING,
    nli: str | None = None,
    function: str | None = None,
    prompts: Path | None = None,
    limit: PositiveInt | None = None,
    setting: Setting | None = None,
    pairs: PositiveInt = 30,
    max_new_tokens: PositiveInt | None = None,
    loading: ModelFlags = _LOADING,
    seed: Seed = 0,
    out: Path | None = None,
    json: Json = False,
) -> int:
    """Have a judge test the failures on new prompts, beside pairs that ignore the model.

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

    check_out(out)
    if sum(map(bool, (chatting.llm, nli, function))) != 1:
        raise InputError("Give one judge: --llm MODEL, --nli MODEL or --function FILE.py:NAME.")
    found, chosen = Findings.load(findings), read_prompts(prompts, limit)
    if not found.failures:
        raise InputError(f"{findings} has no failure. Label more pairs, or widen the thresholds.")

    from .._method.verify import verify as verify_failures
    from .commands import load_judge
    from .load import load_model

    count = chosen if isinstance(chosen, int) else len(chosen)
    length = max_new_tokens or found.embeddings.recipe.max_new_tokens
    tokens = 3 * length * count * min(len(found.embeddings), 4 * pairs)
    audited = load_model(model, loading, dtype=found.embeddings.dtype, tokens=tokens)
    judge = load_judge(
        chatting, nli, function, trust_remote_code=loading.trust_remote_code, cache=out
    )
    with stages(resumes=bool(out)) as on_progress:
        result = verify_failures(
            *audited,
            found.embeddings,
            found.labels,
            found.failures,
            judge=judge,
            prompts=chosen,
            setting=setting,
            pairs=pairs,
            max_new_tokens=max_new_tokens,
            seed=seed,
            batch_size=loading.batch_size,
            cache=out,
            on_progress=on_progress,
        )
    report.report_verify(result, model, str(chatting.llm or nli or function), out, json)
    judged_nothing = all(math.isnan(comparison.ted.rate) for comparison in result.kinds.values())
    return _EXIT_CODES["undecided"] if judged_nothing else 0


@app.command
def lint(
    prompt: Path,
    embeddings: Path,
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
        confident: Flag a pair only if its cosine's whole interval clears the threshold.
        seed: For the intervals.
        out: A folder for the result and an HTML report.
    """
    from offprints.shared.io.text import read_text

    from .._method.lint import lint as lint_prompt
    from . import report

    check_out(out)
    text, loaded = read_text(prompt), thresholds.load(embeddings)
    thesaurus = thresholds.thesaurus(loaded, confident=confident, seed=seed)
    result = lint_prompt(text, thesaurus, sources.read(loaded.phrases))
    report.report_lint(result, loaded, out, json)
    return _EXIT_CODES[result.verdict]


@app.command
def diff(
    before: Path,
    after: Path,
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

    check_out(out)
    old, new = Embeddings.load(before), Embeddings.load(after)
    result = diff_embeddings(old, new, **vars(thresholds), seed=seed)
    report.report_diff(result, (old.model, new.model), out, json)


@app.command
def demo(*, seed: Seed = 0, out: Path | None = None, json: Json = False) -> None:
    """Plant a side effect in a real chat model, and look for it beside two controls.

    Args:
        seed: For the intervals and the shuffles.
        out: A folder for the result, an HTML report and the map.
    """
    check_out(out)

    from .demo import run_demo

    run_demo(seed, out, json)


def main(arguments: Sequence[str] | None = None) -> None:
    """Run the command."""
    run(app, arguments)
