"""The command `ted-thesaurus`. Heavy imports are inside the commands, so that --help is quick."""

import math
from collections.abc import Sequence
from pathlib import Path

from cyclopts.types import NonNegativeFloat, NonNegativeInt, PositiveInt

from offprints.shared.cli.app import make_app, run
from offprints.shared.cli.options import Seed, Switch
from offprints.shared.cli.report import check_out
from offprints.shared.cli.user_code import load_function
from offprints.shared.errors import InputError
from offprints.shared.progress import note, stages, tracker

from ._names import Position, Setting
from ._options import Chatting, Loading, Sources, Thresholds, Words

app = make_app("ted-thesaurus", "Find the words that a model understands differently from people.")

_LOADING, _THRESHOLDS, _SOURCES, _CHATTING = Loading(), Thresholds(), Sources(), Chatting()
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
    loading: Loading = _LOADING,
    seed: Seed = 0,
    json: Switch = False,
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
        json: Print the result as JSON.
    """
    from . import _files, _prompts, _report
    from ._embeddings import FILE, Embeddings

    check_out(out)
    words = _files.read_texts(phrases, "phrase") if phrases else _prompts.PHRASES
    chosen = _prompts.choose_prompts(_files.choose(prompts, limit), setting, held_out=False)
    if (out / FILE).exists() and Path(earlier := Embeddings.load(out).model) != Path(model):
        raise InputError(f"{out} holds the embeddings of {earlier}. Choose another --out.")

    from ._embed import embed_phrases
    from ._running import load

    passes = (5 if setting == "editing" else 4) * max_new_tokens * len(words) * len(chosen)
    with stages(resumes=True) as on_progress:
        embeddings = embed_phrases(
            *load(model, loading, dtype="float32", passes=passes),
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
    _report.report_build(embeddings, out, json)


@app.command
def find(
    embeddings: Path,
    *,
    sources: Sources = _SOURCES,
    chatting: Chatting = _CHATTING,
    thresholds: Thresholds = _THRESHOLDS,
    confident: Switch = False,
    ask: Path | None = None,
    asked: Words = (),
    random_pairs: NonNegativeInt = 0,
    trust_remote_code: Switch = False,
    seed: Seed = 0,
    out: Path | None = None,
    json: Switch = False,
) -> None:
    """List the pairs on which the model's thesaurus clashes with people's.

    Args:
        embeddings: The --out of `build`.
        confident: Flag a pair only if its cosine's whole interval clears the threshold.
        ask: Ask you about each flagged pair that has no label, and add your answers to this CSV.
        asked: Only pairs in which one of these phrases is asked for.
        random_pairs: Also have so many random pairs labelled, for the baseline of `verify`.
        trust_remote_code: Run the Python code that comes with --llm.
        seed: For the intervals and the random pairs.
        out: A folder for the result, an HTML report, the map and the queue of unlabelled pairs.
        json: Print the result as JSON.
    """
    from . import _queue, _report
    from ._failures import clashes, labels_among
    from ._files import Findings
    from ._llm import llm_labels
    from ._names import fold
    from ._store import batches

    check_out(out)
    loaded = thresholds.load(embeddings)
    thesaurus = thresholds.thesaurus(loaded, confident=confident, seed=seed)
    wanted = _queue.worth_labelling(thesaurus, asked=asked, extra=random_pairs, seed=seed)

    def known() -> dict[tuple[str, str], int]:
        answers = [ask] if ask and _queue.answered(ask) else []
        return labels_among(loaded, sources.read(loaded.phrases, *answers))

    labels, chat = known(), chatting.load(out, trust_remote_code=trust_remote_code)
    if ask:
        _queue.ask([pair for pair in wanted if pair not in labels], ask)
        labels = known()
    if chat:
        guessed, groups = {}, batches([pair for pair in wanted if pair not in labels], 200)
        with tracker("Labelling") as update:
            for done, group in enumerate(groups):
                update(done, len(groups))
                guessed |= llm_labels(group, chat)
        labels |= guessed
        if out and guessed:
            _queue.add_labels(guessed, out / "llm-labels.csv")

    queue = [pair for pair in wanted if pair not in labels]
    if out and queue:
        note(f"Fill in {_queue.write_queue(queue, out)}, and give it as --labels.")
    only = set(map(fold, asked or loaded))
    labels = {pair: label for pair, label in labels.items() if fold(pair[0]) in only}
    findings = Findings(embeddings, loaded, labels, clashes(thesaurus, labels))
    settings = vars(thresholds) | {"confident": confident, "llm": chatting.llm, "seed": seed}
    _report.report_find(findings, thesaurus, queue, settings, out, json)


@app.command
def verify(
    model: str,
    findings: Path,
    *,
    chatting: Chatting = _CHATTING,
    nli: str | None = None,
    function: str | None = None,
    prompts: Path | None = None,
    limit: PositiveInt | None = None,
    setting: Setting | None = None,
    pairs: PositiveInt = 30,
    max_new_tokens: PositiveInt | None = None,
    loading: Loading = _LOADING,
    seed: Seed = 0,
    out: Path | None = None,
    json: Switch = False,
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
        json: Print the result as JSON.
    """
    from . import _files, _report

    check_out(out)
    if sum(map(bool, (chatting.llm, nli, function))) != 1:
        raise InputError("Give one judge: --llm MODEL, --nli MODEL or --function FILE.py:NAME.")
    found, chosen = _files.Findings.load(findings), _files.choose(prompts, limit)
    if not found.failures:
        raise InputError(f"{findings} has no failure. Label more pairs, or widen the thresholds.")

    from . import _llm, _nli, _running, _verify

    count = chosen if isinstance(chosen, int) else len(chosen)
    length = max_new_tokens or found.embeddings.recipe.max_new_tokens
    passes = 3 * length * count * min(len(found.embeddings), 4 * pairs)
    audited = _running.load(model, loading, dtype=found.embeddings.dtype, passes=passes)
    if chat := chatting.load(out, trust_remote_code=loading.trust_remote_code):
        chat(["Say yes."])  # A wrong address or key must show before the long work.
        judge = _llm.llm_judge(chat)
    elif nli:
        judge = _nli.nli_judge(nli, cache=out, trust_remote_code=loading.trust_remote_code)
    else:
        judge = load_function(str(function), "--function")
    with stages(resumes=bool(out)) as on_progress:
        result = _verify.verify(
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
    _report.report_verify(result, model, str(chatting.llm or nli or function), out, json)
    return 3 * all(math.isnan(own.ted.rate) for own in result.kinds.values())


@app.command
def lint(
    prompt: Path,
    embeddings: Path,
    *,
    sources: Sources = _SOURCES,
    thresholds: Thresholds = _THRESHOLDS,
    confident: Switch = False,
    seed: Seed = 0,
    out: Path | None = None,
    json: Switch = False,
) -> int:
    """Check a system prompt's words. Exit with 1 on a side effect, and 3 if that cannot be told.

    Args:
        prompt: A text file.
        embeddings: The --out of `build`.
        confident: Flag a pair only if its cosine's whole interval clears the threshold.
        seed: For the intervals.
        out: A folder for the result and an HTML report.
        json: Print the result as JSON.
    """
    from offprints.shared.io.text import read_text

    from . import _lint, _report

    check_out(out)
    text, loaded = read_text(prompt), thresholds.load(embeddings)
    thesaurus = thresholds.thesaurus(loaded, confident=confident, seed=seed)
    result = _lint.lint(text, thesaurus, sources.read(loaded.phrases))
    _report.report_lint(result, loaded, out, json)
    return _EXIT_CODES[result.verdict]


@app.command
def diff(
    before: Path,
    after: Path,
    *,
    thresholds: Thresholds = _THRESHOLDS,
    seed: Seed = 0,
    out: Path | None = None,
    json: Switch = False,
) -> None:
    """List the pairs of which two models, such as one and its fine-tune, have different opinions.

    Args:
        before: The --out of `build` for one model.
        after: The same for another.
        seed: For the intervals.
        out: A folder for the result, an HTML report and both maps.
        json: Print the result as JSON.
    """
    from . import _diff, _report
    from ._embeddings import Embeddings

    check_out(out)
    old, new = Embeddings.load(before), Embeddings.load(after)
    result = _diff.diff(old, new, **vars(thresholds), seed=seed)
    _report.report_diff(result, (old.model, new.model), out, json)


@app.command
def demo(*, seed: Seed = 0, out: Path | None = None, json: Switch = False) -> None:
    """Plant a side effect in a real chat model, and look for it beside two controls.

    Args:
        seed: For the intervals and the shuffles.
        out: A folder for the result, an HTML report and the map.
        json: Print the result as JSON.
    """
    check_out(out)

    from ._demo import run_demo

    run_demo(seed, out, json)


def main(arguments: Sequence[str] | None = None) -> None:
    """Run the command."""
    run(app, arguments)
