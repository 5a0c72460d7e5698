"""All of Mix-CPT in one resumable call: mixture, continual pre-training, selection, SFT and DPO."""

import copy
import hashlib
import os
import random
import re
from collections.abc import Generator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from accelerate import PartialState
from trl import ModelConfig

from offprints.shared import lm
from offprints.shared.errors import InputError
from offprints.shared.exports import public
from offprints.shared.io.cache import Cache, content_key
from offprints.shared.io.claim import lock_folder
from offprints.shared.io.identity import path_key
from offprints.shared.io.run_dir import REPLACEMENT_FOLDER
from offprints.shared.trainer.policy import PolicySource
from offprints.shared.trainer.tables import exact_rows
from offprints.shared.validate import check_choice, check_counts, check_int

from .._adapters.config import GENERAL_DIRECTION, GENERAL_WEIGHT
from .._adapters.load import model_source
from .._adapters.rows import Reader, is_plain_dialogue
from .._adapters.sources import Source, check_no_overlap, hub_commits, named_paths, source_digest
from .._adapters.template import response_passage, template_settings, with_template
from .eval_texts import first_passages
from .formats import STAGES
from .limits import MOST
from .mixture import KINDS, Mixture, assemble, check_columns, complete_weights, copy_to_arrow
from .selection import Rule, no_dialogue_fits
from .settings import (
    TRAINED_ON,
    Options,
    check_options,
    complete_settings,
    options_in_key,
    stage_options,
)
from .stage_store import StageStore, on_main_process, unfinished_dependencies
from .stages import Stages


@public
@dataclass(frozen=True)
class Manifest:
    """What a run used, chose and measured.

    Attributes:
        model: The folder of the finished model or adapter.
        start: The model that the run started from, as it was given.
        sources: For each, the fields of a mixture's share, and its `tokens` in one epoch.
        selections: For the instructions and the preferences, the fields of a `Selection`.
        stages: For `"cpt"`, `"sft"` and `"dpo"`: `steps`, `settings`, the trainer's `history`, and
            `readings` of the `domain` and `general` loss.
        measured_on: In words, the two texts of those readings.
    """

    model: str
    start: str
    sources: dict[str, dict[str, Any]]
    selections: dict[str, dict[str, Any]] = field(repr=False)
    stages: dict[str, dict[str, Any]] = field(repr=False)
    measured_on: dict[str, str]


@contextmanager
def _restoring_rng_state() -> Generator[None]:
    """Restore the global random states of Python, NumPy and torch, which every trainer seeds."""
    python, numpy = random.getstate(), np.random.get_state()
    # Forking a GPU's generator would start every GPU in every process.
    gpus = [torch.cuda.current_device()] if torch.cuda.is_initialized() else []
    try:
        with torch.random.fork_rng(gpus, device_type="cuda"):
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)


@_restoring_rng_state()
def adapt(
    model: str | os.PathLike[str],
    domain: Source,
    instructions: Source | None = None,
    preferences: Source | None = None,
    *,
    out: str | os.PathLike[str],
    weights: Mapping[str, float] | None = None,
    rule: Rule = "perplexity",
    keep_instructions: int = 10_000,
    keep_preferences: int = 5_000,
    chat_template: str | os.PathLike[str] | None = None,
    system: str | None = None,
    chat_template_kwargs: Mapping[str, Any] | None = None,
    eval_domain: Source | None = None,
    eval_general: Source | None = None,
    eval_tokens: int = 4096,
    model_options: Options = None,
    every_stage: Options = None,
    cpt: Options = None,
    sft: Options = None,
    dpo: Options = None,
    seed: int = 0,
    text_column: str = "text",
    columns: Mapping[str, str] | None = None,
    exclude: Sequence[str] = (),
    limit: int | None = None,
    drop_bad_rows: bool = False,
    trust_remote_code: bool = False,
    ignore_size: bool = False,
    overwrite: bool = False,
) -> Manifest:
    """Teach a model a domain from plain text, and then the chat format from rows that it has seen.

    The same call goes on from where it was stopped. Without instructions there is no SFT, and
    without preferences no DPO. The sources, `weights`, `text_column`, `columns`, `exclude`,
    `limit` and `drop_bad_rows` are as in `mix`.

    Args:
        model: A model's name, or a folder with a model or a LoRA adapter.
        out: The folder for each stage's model and for `manifest.json`.
        rule: As in `select`.
        keep_instructions: How many rows SFT is given, at most.
        keep_preferences: The same for DPO.
        chat_template: A `.jinja` file, or a model whose template to teach. By default it is the
            model's own, or a plain one if it has none.
        system: A system message in stage 2, for each dialogue that has none.
        chat_template_kwargs: Variables for that template.
        eval_domain: Documents that show learning. By default, some of those that are trained on.
        eval_general: Documents that show forgetting. By default, the starting model's own samples.
        eval_tokens: About how many tokens of each are measured.
        model_options: Options of TRL's `ModelConfig`, such as `use_peft` and `dtype`.
        every_stage: Options that all three trainers get, unless their own say otherwise.
        cpt: Options of `MixCPTConfig` for stage 1.
        sft: The same for SFT, where α is 1.
        dpo: Options of TRL's `DPOConfig`.
        seed: For the mixture and for training.
        trust_remote_code: Run the Python code that comes with the model.
        ignore_size: Start even if the model seems too large for this machine.
        overwrite: Replace the stages in `out` that were trained in another way. They stay
            until the new run is whole.
    """
    if not isinstance(model, str | os.PathLike):
        raise InputError(
            "`model` must be a name or a folder, as a run resumes from files. Save the model and "
            "its tokenizer with save_pretrained, or use MixCPTTrainer."
        )
    sources = {"domain": domain, "instructions": instructions, "preferences": preferences}
    given = {"domain": eval_domain, "general": eval_general}
    keep = {"instructions": keep_instructions, "preferences": keep_preferences}
    reader_options: dict[str, Any] = {
        "text_column": text_column,
        "limit": limit,
        "drop_bad_rows": drop_bad_rows,
    }
    reader_options |= {"columns": dict(columns)} if columns else {}
    reader_options |= {"exclude": exclude} if exclude else {}
    check_columns(columns, preferences)
    weights, reader, out = complete_weights(weights, sources), Reader(**reader_options), Path(out)
    check_choice("rule", rule, Rule)
    check_counts(keep_instructions=keep_instructions, keep_preferences=keep_preferences)
    check_int("eval_tokens", eval_tokens, below=MOST["eval_tokens"] + 1)
    options = stage_options(every_stage, {"cpt": cpt, "sft": sft, "dpo": dpo}, weights)
    chat: dict[str, Any] = {"system": system, "chat_template_kwargs": chat_template_kwargs}
    is_chat_set = system is not None or bool(chat_template_kwargs)
    if len(options) == 1 and (chat_template is not None or is_chat_set or rule != "perplexity"):
        raise InputError(
            "`chat_template`, `system`, `chat_template_kwargs` and `rule` are for stage 2. Give "
            "it instructions or preferences, or leave them out."
        )
    loading = check_options(model_options, ModelConfig, "model_options")

    start = model_source(os.fspath(model), loading, options["cpt"], trust=trust_remote_code)
    settings = complete_settings(options, start, loading, out, seed=seed, ignore_size=ignore_size)
    template = template_settings(start.tokenizer, chat_template) if len(options) > 1 else {}
    taught = None
    if template:
        taught = lm.ChatTemplate(with_template(copy.deepcopy(start.tokenizer), template), **chat)
    length = settings["cpt"]["max_length"]
    held_out = {
        name: first_passages(
            (row["text"] for row in reader.documents(source, f"eval_{name}")),
            *(start.tokenizer, eval_tokens, length),
        )
        for name, source in given.items()
        if source is not None
    }

    inputs = [path for source in (start.names, *sources.values()) for path in named_paths(source)]
    check_no_overlap(out, [out / name for name in (*STAGES, REPLACEMENT_FOLDER)], inputs)
    # A hash is wrapped in a list, so that a message says that it "changed" and does not show it.
    dependencies = {
        "mixture": _mixture_dependencies(sources, reader_options, out),
        "cpt": {
            "the model": [_model_digest(name) for name in start.names],
            **_model_versions(start),
            "the text to measure on": [content_key(held_out)],
            **{"weights": weights, "seed": seed, "eval_tokens": eval_tokens},
            **options_in_key(loading, "model_options"),
            **_pretraining_dependencies(options["cpt"], is_mixed=len(weights) > 1),
        },
        "selection": {
            **{"rule": rule, "the chat template": [content_key(template)]},
            **_chat_dependencies(taught, is_chat_set),
            **{f"keep_{name}": count for name, count in keep.items()},
            **{
                f"the length in {stage}": config["max_length"] for stage, config in settings.items()
            },
        },
        **{
            stage: options_in_key(options[stage], stage) for stage in TRAINED_ON if stage in options
        },
    }
    ranks = {"the number of processes": PartialState().num_processes}
    machines = {
        stage: ranks | {name: bool(config.get(name)) for name in ("bf16", "fp16")}
        for stage, config in settings.items()
    }
    is_lora = start.adapter or loading.get("use_peft")
    if is_lora and "dtype" not in loading and (dtype := start.checkpoint.dtype) != "float32":
        machines = {stage: {**known, "dtype": dtype} for stage, known in machines.items()}

    with lock_folder(out):
        store = StageStore(out, dependencies, machines, overwrite=overwrite)
        skipped = _copy_sources(store, sources, reader)
        mixture = assemble(store.folder("mixture"), skipped, weights, seed)
        if taught:
            _check_fit(taught, mixture, settings)
        stages = Stages(
            *(start, loading, trust_remote_code, settings, template, chat, held_out, eval_tokens),
            eval_cache=Cache(store.folder("cpt") / "cache"),
            seed=seed,
            out=out,
        )
        manifest = _run_stages(os.fspath(model), stages, store, mixture, rule, keep)
        on_main_process(lambda: store.finish(manifest))
    return manifest


def _pretraining_dependencies(options: Mapping[str, Any], *, is_mixed: bool) -> dict[str, Any]:
    """The options of stage 1. With the swap they are as in 0.1, whose runs then still resume."""
    options = dict(options)
    if not options.pop("swap", False) and options.get("alpha") != 1:
        options["swap"] = False
        if is_mixed and options.get("alpha") is None:
            options["general_weight"] = options.get("general_weight") or GENERAL_WEIGHT
            options["kl_direction"] = options.get("kl_direction") or GENERAL_DIRECTION
    found = options_in_key(options, "cpt")
    is_wrapped = options.get("packing", True) and options.get("packing_strategy") != "bfd"
    return found if is_wrapped else found | {"whether long documents were split": [True]}


def _chat_dependencies(template: lm.ChatTemplate | None, is_set: bool) -> dict[str, Any]:
    """The template's settings, unless it renders as in 0.1, whose runs then still resume."""
    source = str(template.tokenizer.chat_template) if template else ""
    if template and (is_set or re.search("strftime_now|think|channel", source, re.IGNORECASE)):
        return {"the template's date, variables or system message": [template.about()]}
    return {}


def _mixture_dependencies(
    sources: Mapping[str, Any], reader_options: Mapping[str, Any], out: Path
) -> dict[str, Any]:
    """What the copied rows depend on. An unfinished run keeps its copy if the Hub's has changed."""
    reading = reader_options["limit"], reader_options.get("exclude", ())
    digests = {
        f"the {name}": [source_digest(rows, name, *reading)] for name, rows in sources.items()
    }
    given, begun = {**digests, **reader_options}, unfinished_dependencies(out, "mixture")
    kept = "whether dialogues kept their tools and reasoning"  # 0.1 dropped them.
    kinds = [kind for kind in KINDS if kind != "domain" and sources[kind] is not None]
    if begun and all(begun.get(name) == value for name, value in given.items()):
        reader = Reader(**reader_options)
        rows = (row for kind in kinds for row in reader.dialogues(sources[kind], kind))
        if kept in begun or all(map(is_plain_dialogue, rows)):
            return begun
    if kinds:
        given[kept] = [True]
    commits = hub_commits(list(sources.values()))
    return given | ({"the version of the data on the Hub": commits} if commits else {})


def _model_versions(start: PolicySource) -> dict[str, Any]:
    """What `_model_digest` cannot see: a commit on the Hub, and a folder's own code."""
    versions = [start.source_key(name) for name in start.names if not Path(name).is_dir()]
    versions += [path_key(path) for name in start.names for path in sorted(Path(name).glob("*.py"))]
    return {"the model's version": versions} if versions else {}


def _model_digest(name: str) -> str:
    """A hash of the content of a model's files, or of its name on the Hub, as 0.1 stored it."""
    hashes = {}
    for file, *_ in lm.files_stamp(name):
        with (Path(name) / file).open("rb") as stream:
            hashes[file] = hashlib.file_digest(stream, "sha256").hexdigest()
    return content_key(hashes or name)


def _copy_sources(store: StageStore, sources: Mapping[str, Any], reader: Reader) -> dict[str, int]:
    """Run the stage "mixture", which copies the rows to Arrow files, and count skipped rows."""

    def work(folder: Path) -> dict[str, int] | None:
        try:
            if PartialState().is_main_process:
                return copy_to_arrow(sources, reader, folder)
            return None
        except InputError:
            store.abandon("mixture")
            raise

    return store.run("mixture", work)


def _run_stages(
    start: str,
    stages: Stages,
    store: StageStore,
    mixture: Mixture,
    rule: Rule,
    keep: Mapping[str, int],
) -> Manifest:
    format_stages = [stage for stage in TRAINED_ON if stage in stages.settings]
    results, latest, mixture_folder = {}, store.folder("cpt"), store.folder("mixture")
    results["cpt"] = store.run("cpt", partial(stages.pretrain, mixture))
    on_main_process(partial(stages.clean_up, "cpt", latest, mixture_folder))

    select_rows = partial(stages.select_rows, mixture, latest, rule, keep)
    selections = store.run("selection", select_rows) if format_stages else {}
    for stage in format_stages:
        align = partial(stages.align, stage, latest, store.folder("selection"))
        results[stage], latest = store.run(stage, align), store.folder(stage)
        on_main_process(partial(stages.clean_up, stage, latest, mixture_folder))

    tokens = results["cpt"].pop("tokens")
    sources = {name: {**asdict(s), "tokens": tokens[name]} for name, s in mixture.shares.items()}
    measured_on = {
        "domain": "your domain text" if "domain" in stages.held_out else "training text",
        "general": "your general text"
        if "general" in stages.held_out
        else "the model's own samples",
    }
    model = str(stages.out / latest.name)
    return Manifest(model, start, sources, selections, results, measured_on)


def _check_fit(template: lm.ChatTemplate, mixture: Mixture, settings: Mapping[str, Any]) -> None:
    """Find out before stage 1 whether stage 2 will have a row to train on."""
    for stage in filter(settings.__contains__, TRAINED_ON):
        rows, length = getattr(mixture, TRAINED_ON[stage]), settings[stage]["max_length"]
        if not any(response_passage(row, template, length) for row in exact_rows(rows)):
            raise no_dialogue_fits(length)
