"""The command `mixcpt`. Torch is imported inside the commands, so that --help is quick."""

import sys
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

from cyclopts import Parameter, validators
from cyclopts.types import PositiveFloat, PositiveInt

from offprints.shared.cli.app import make_app, run
from offprints.shared.cli.options import Seed
from offprints.shared.errors import InputError
from offprints.shared.progress import note

app = make_app("mixcpt", "Adapt a language model to a domain without forgetting (Mix-CPT).")

Places = Annotated[list[str], Parameter(consume_multiple=1)]
Share = Annotated[float, Parameter(validator=validators.Number(gte=0, lte=1))]
Rule = Literal["perplexity", "format_alignment", "random"]


@Parameter(name="*")
@dataclass(frozen=True, kw_only=True)
class Data:
    """What goes into a mixture.

    Args:
        domain: Documents: text, Markdown, JSONL, JSON, CSV or Parquet files, folders of them, or
            Hugging Face data sets as OWNER/NAME:CONFIG:SPLIT.
        instructions: General queries with responses: prompt and completion, or messages.
        preferences: General preferences: prompt, chosen and rejected.
        weights: How often each source's rows are used, such as domain=2 preferences=0.25.
        text_column: The column that holds a document.
        limit: Read no more than this many rows of each source.
        drop_bad_rows: Leave out rows that cannot be used, instead of stopping.
        seed: For the order of the samples, and for any training.
    """

    domain: Places
    instructions: Places | None = None
    preferences: Places | None = None
    weights: Places | None = None
    text_column: str = "text"
    limit: PositiveInt | None = None
    drop_bad_rows: bool = False
    seed: Seed = 0

    def arguments(self) -> dict[str, Any]:
        """These flags, as `mix` and `adapt` take them."""
        weights = {}
        for pair in self.weights or ():
            name, _, number = pair.partition("=")
            try:
                weights[name] = float(number)
            except ValueError:
                raise InputError(f"--weights has {pair!r}. Write it like domain=2.") from None
        return {**asdict(self), "weights": weights}


@Parameter(name="*")
@dataclass(frozen=True, kw_only=True)
class Training:
    """The usual options of a run.

    Args:
        config: A YAML file with any of TRL's options, under model_options, every_stage, cpt, sft
            and dpo. Flags override it.
        alpha: The weight of next-token prediction in stage 1: 0.5 by default, 1 for plain training.
        learning_rate: That of stage 1: 2e-5 by default, or 2e-4 with --lora.
        epochs: Passes over the mixture: 1 by default.
        max_steps: Stop stage 1 after this many steps, whatever the epochs.
        teacher_cache: A folder for the teacher's hidden states, which saves time from the second
            epoch or run on.
        max_length: Tokens in a row: 2048 by default, or the model's limit.
        batch_size: Rows that a device takes at once: 8 by default.
        accumulate: Batches in a step: 1 by default.
        lora: Train a LoRA adapter of this rank, instead of all weights.
    """

    config: Path | None = None
    alpha: Share | None = None
    learning_rate: PositiveFloat | None = None
    epochs: PositiveFloat | None = None
    max_steps: PositiveInt | None = None
    teacher_cache: Path | None = None
    max_length: PositiveInt | None = None
    batch_size: PositiveInt | None = None
    accumulate: PositiveInt | None = None
    lora: PositiveInt | None = None

    def sections(self) -> dict[str, Any]:
        """The configuration file with these flags written over it, as `adapt` takes it."""
        from ._options import CONFIGS, read_sections

        sections = read_sections(self.config) if self.config else {}
        flags = {
            "model_options": {"use_peft": self.lora and True, "lora_r": self.lora},
            "every_stage": {
                "max_length": self.max_length,
                "per_device_train_batch_size": self.batch_size,
                "gradient_accumulation_steps": self.accumulate,
            },
            "cpt": {
                "alpha": self.alpha,
                "learning_rate": self.learning_rate,
                "num_train_epochs": self.epochs,
                "max_steps": self.max_steps,
                "teacher_cache": self.teacher_cache,
            },
        }
        for section, options in flags.items():
            given = {name: value for name, value in options.items() if value is not None}
            sections[section] = sections.get(section, {}) | given
            for stage in CONFIGS if section == "every_stage" else ():
                sections[stage] = {
                    k: v for k, v in sections.get(stage, {}).items() if k not in given
                }
        return sections


@app.command(name="run")
def run_stages(
    *,
    model: str,
    out: Path,
    data: Data,
    training: Training = Training(),
    rule: Rule = "perplexity",
    keep_instructions: PositiveInt = 10_000,
    keep_preferences: PositiveInt = 5_000,
    chat_template: str | None = None,
    eval_domain: Places | None = None,
    eval_general: Places | None = None,
    eval_tokens: PositiveInt = 4096,
    trust_remote_code: bool = False,
    ignore_size: bool = False,
    overwrite: bool = False,
    json: bool = False,
) -> None:
    """Mix, pre-train with self-distillation, select, and teach the chat format by SFT and DPO.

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
        trust_remote_code: Run the Python code that comes with the model.
        ignore_size: Start even if the model seems too large for this machine.
        overwrite: Replace the stages in --out that were trained in another way.
        json: Print the manifest as JSON.
    """
    arguments = data.arguments()
    _quieten(bars=True)  # Tokenising a corpus can take long.
    from ._adapt import adapt
    from ._report import report_run

    manifest = adapt(
        model,
        **arguments,
        **training.sections(),
        out=out,
        rule=rule,
        keep_instructions=keep_instructions,
        keep_preferences=keep_preferences,
        chat_template=chat_template,
        eval_domain=eval_domain,
        eval_general=eval_general,
        eval_tokens=eval_tokens,
        trust_remote_code=trust_remote_code,
        ignore_size=ignore_size,
        overwrite=overwrite,
    )
    report_run(manifest, out, as_json=json)


@app.command
def mix(*, data: Data, out: Path, json: bool = False) -> None:
    """Write the template-free mixture as JSON Lines, for any trainer.

    Args:
        out: The folder for mixture.jsonl, and for the instructions and preferences that are in it.
        json: Print the summary as JSON.
    """
    arguments = data.arguments()
    from ._export import export_mixture
    from ._report import report_mixture

    report_mixture(export_mixture(arguments, out), out, as_json=json)


@app.command
def select(
    *,
    model: str,
    data: Places,
    keep: PositiveInt,
    out: Path,
    rule: Rule = "perplexity",
    chat_template: str | None = None,
    max_length: PositiveInt | None = None,
    dtype: Literal["float32", "bfloat16", "float16"] = "float32",
    seed: Seed = 0,
    drop_bad_rows: bool = False,
    trust_remote_code: bool = False,
    ignore_size: bool = False,
    json: bool = False,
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
        dtype: That of the model's weights.
        seed: For the random rule.
        drop_bad_rows: Leave out rows that cannot be used, instead of stopping.
        trust_remote_code: Run the Python code that comes with the model.
        ignore_size: Start even if the model seems too large for this machine.
        json: Print the result as JSON.
    """
    _quieten()
    from ._export import export_selection, load_for_scoring, read_candidates
    from ._report import report_selection

    rows = read_candidates(data, out, drop_bad_rows=drop_bad_rows)
    trust = trust_remote_code
    loaded = load_for_scoring(model, chat_template, dtype, trust=trust, any_size=ignore_size)
    selection = export_selection(
        *loaded, rows, out, keep=keep, rule=rule, max_length=max_length, seed=seed
    )
    report_selection(selection, out, as_json=json)


@app.command
def demo(*, out: Path | None = None, seed: Seed = 0, json: bool = False) -> None:
    """Teach distilgpt2 a made-up handbook in three ways, and compare what each forgets.

    Args:
        out: A folder for the result and its figure.
        seed: For the order of the batches.
        json: Print the result as JSON.
    """
    note("Loading distilgpt2 (a 350 MB download the first time).")
    _quieten()
    from ._demo import run_demo
    from ._report import report_demo

    report_demo(run_demo(seed), out, as_json=json)


def _quieten(*, bars: bool = False) -> None:
    import datasets

    from offprints.shared import lm

    lm.silence_logs()
    if not (bars and sys.stderr.isatty()):
        datasets.disable_progress_bars()


def main(arguments: Sequence[str] | None = None) -> None:
    """Run the command."""
    run(app, arguments)
