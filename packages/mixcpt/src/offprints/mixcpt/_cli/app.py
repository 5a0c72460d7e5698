"""The command `mixcpt`. Torch is imported inside the commands, so that --help is quick."""

import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

from offprints.shared.cli.app import make_app, run
from offprints.shared.cli.options import (
    ChatTemplateKwargs,
    IgnoreSize,
    Json,
    JsonObject,
    LoadFlags,
    Seed,
    System,
    TrustRemoteCode,
    up_to,
)
from offprints.shared.cli.output import saves
from offprints.shared.progress import note

from .._method.formats import FIGURE_FILE, MANIFEST_FILE, STAGES
from .._method.limits import MOST
from .options import DataFlags, Length, Rows, Rule, Strings, TrainFlags

app = make_app("mixcpt", "Adapt a language model to a domain without forgetting (Mix-CPT).")


@app.command(name="run")
@saves(MANIFEST_FILE, FIGURE_FILE, *(f"{stage}/**/*" for stage in STAGES), has_own_key=True)
def run_stages(
    *,
    model: str,
    out: Path,
    data: DataFlags,
    training: TrainFlags = TrainFlags(),
    rule: Rule = "perplexity",
    keep_instructions: Rows = 10_000,
    keep_preferences: Rows = 5_000,
    chat_template: str | None = None,
    system: System = None,
    chat_template_kwargs: ChatTemplateKwargs = None,
    eval_domain: Strings | None = None,
    eval_general: Strings | None = None,
    eval_tokens: Annotated[int, up_to(MOST["eval_tokens"])] = 4096,
    trust_remote_code: TrustRemoteCode = False,
    ignore_size: IgnoreSize = False,
    overwrite: bool = False,
    json: Json = False,
) -> None:
    """Mix, pre-train on the mixture, select, and teach the chat format by SFT and DPO.

    Args:
        model: A Hugging Face model name, or a folder with a model or a LoRA adapter.
        out: The folder for each stage's model, the manifest and the figure. The same command
            resumes in it.
        rule: How the rows for SFT and DPO are chosen.
        keep_instructions: How many rows SFT is given, at most.
        keep_preferences: The same for DPO.
        chat_template: A .jinja file, or a model whose template to teach. By default it is the
            model's own, or a plain one.
        eval_domain: Documents that show learning. By default, some that are trained on.
        eval_general: Documents that show forgetting. By default, the starting model's own samples.
        eval_tokens: About how many tokens of each are measured.
        overwrite: Replace the stages in --out that were trained in another way.
    """
    arguments = data.arguments()
    sections = training.sections()  # Before anything touches CUDA.
    _silence_logs(bars=True)  # Tokenising a corpus can take long.
    from accelerate import PartialState

    from .._method.pipeline import adapt
    from .report import report_run

    manifest = adapt(
        model,
        **arguments,
        **sections,
        out=out,
        rule=rule,
        keep_instructions=keep_instructions,
        keep_preferences=keep_preferences,
        chat_template=chat_template,
        system=system,
        chat_template_kwargs=chat_template_kwargs,
        eval_domain=eval_domain,
        eval_general=eval_general,
        eval_tokens=eval_tokens,
        trust_remote_code=trust_remote_code,
        ignore_size=ignore_size,
        overwrite=overwrite,
    )
    if PartialState().is_main_process:
        report_run(manifest, out, as_json=json)


@app.command
@saves("mix.json", "mixture.jsonl", "instructions.jsonl", "preferences.jsonl")
def mix(*, data: DataFlags, out: Path, json: Json = False) -> None:
    """Write the template-free mixture as JSON Lines, for any trainer.

    Args:
        out: The folder for mixture.jsonl, and for the instructions and preferences that are in it.
    """
    arguments = data.arguments()
    from .commands import export_mixture
    from .report import report_mixture

    report_mixture(export_mixture(arguments, out), out, as_json=json)


@app.command
@saves("select.json", "selected.jsonl", untrusted_cache=lambda _: "the model's buffers")
def select(
    *,
    model: str,
    data: Strings,
    keep: Rows,
    out: Path,
    rule: Rule = "perplexity",
    chat_template: str | None = None,
    system: System = None,
    chat_template_kwargs: ChatTemplateKwargs = None,
    max_length: Length | None = None,
    loading: LoadFlags = LoadFlags(),
    seed: Seed = 0,
    columns: JsonObject = None,
    drop_bad_rows: bool = False,
    json: Json = False,
) -> None:
    """Choose the instructions or preferences with which to teach a model the chat format.

    Args:
        model: The model after stage 1: a name, or a folder with a model or a LoRA adapter.
        data: Instructions or preferences, as for mix.
        keep: How many rows to keep, at most.
        out: The folder for selected.jsonl. The same command resumes in it.
        rule: perplexity keeps the easiest responses, and format_alignment those that the templated
            query helps least. random is the control.
        chat_template: A .jinja file, or a model whose template will be taught.
        max_length: Longer dialogues are not chosen: 2048 tokens by default, or the model's limit.
        seed: For the random rule.
        columns: Your own names for prompt, chosen, rejected, system and tools, as a JSON object.
        drop_bad_rows: Leave out rows that cannot be used, instead of stopping.
    """
    _silence_logs()
    from .commands import export_selection, load_for_scoring, read_candidates
    from .report import report_selection

    rows = read_candidates(data, out, columns=columns, drop_bad_rows=drop_bad_rows)
    loaded = load_for_scoring(
        model, loading, chat_template, system=system, chat_template_kwargs=chat_template_kwargs
    )
    selection = export_selection(
        *loaded, rows, out, keep=keep, rule=rule, max_length=max_length, seed=seed
    )
    report_selection(selection, out, as_json=json)


@app.command
@saves("demo.json", "demo.png")
def demo(*, out: Path | None = None, seed: Seed = 0, json: Json = False) -> None:
    """Teach distilgpt2 a made-up handbook in three ways, and compare what each forgets.

    Args:
        out: A folder for the result and its figure.
        seed: For the order of the batches.
    """
    note("Loading distilgpt2 (a 350 MB download the first time).")
    _silence_logs()
    from .demo import run_demo
    from .report import report_demo

    report_demo(run_demo(seed), out, as_json=json)


def _silence_logs(*, bars: bool = False) -> None:
    import datasets

    from offprints.shared import lm

    lm.silence_logs()
    if not (bars and sys.stderr.isatty()):
        datasets.disable_progress_bars()


def main(arguments: Sequence[str] | None = None) -> None:
    """Run the command."""
    run(app, arguments)
