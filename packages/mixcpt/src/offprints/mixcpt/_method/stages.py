"""The work of each stage. Each starts from the files of the one before, as it would on resuming."""

import gc
import json
import shutil
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from accelerate import PartialState
from datasets import Dataset

from offprints.shared import lm
from offprints.shared.io.cache import Cache
from offprints.shared.progress import tracker
from offprints.shared.trainer.policy import PolicySource
from offprints.shared.trainer.resume import remove_checkpoints, train_resumably
from offprints.shared.trainer.tables import to_dataset

from .._adapters.dpo import FormatDPOTrainer
from .._adapters.load import model_source
from .._adapters.scoring import EvalLossCallback, Passage
from .._adapters.template import with_template
from .._adapters.texts import added_bos
from .._adapters.trainer import MixCPTTrainer
from .eval_texts import first_passages, sample_passages
from .formats import write_jsonl
from .mixture import Mixture
from .selection import BLOCK_ROWS, Rule, Selector, summary
from .settings import CONFIGS, TRAINED_ON
from .stage_store import on_main_process

TITLES = {"cpt": "Continual pre-training", "sft": "SFT", "dpo": "DPO"}
# Prefixes of the model options that later stages also load with. The others describe a new adapter
# or a download, which only stage 1 needs.
_LOADING = ("dtype", "attn_implementation", "load_in_", "bnb_", "use_bnb_")


@dataclass(frozen=True)
class Stages:
    """What the stages of one run have in common.

    Attributes:
        start: The model that stage 1 starts from.
        settings: The options of each trained stage's configuration.
        template: The tokenizer's attributes in stage 2.
        chat: The `system` message and `chat_template_kwargs` of stage 2.
        held_out: The passages that the user gave to measure on, by name.
        eval_cache: Stores the passages on which losses are measured, so all stages use the same.
        out: The folder that all stages are in at the end.
    """

    start: PolicySource
    model_options: Mapping[str, Any]
    trust_remote_code: bool
    settings: Mapping[str, Mapping[str, Any]]
    template: Mapping[str, Any]
    chat: Mapping[str, Any]
    held_out: Mapping[str, list[Passage]]
    eval_tokens: int
    eval_cache: Cache
    seed: int
    out: Path

    def pretrain(self, mixture: Mixture, folder: Path) -> dict[str, Any]:
        """Stage 1: continual pre-training on the mixture, with self-distillation."""
        args = self._config("cpt", folder)
        with args.main_process_first(local=False):
            samples, tokens = _tokenise(mixture.dataset, self.start.tokenizer, args)
        trainer = MixCPTTrainer(
            self.start.load(),
            args,
            train_dataset=samples,
            processing_class=self.start.tokenizer,
            peft_config=self.start.new_adapter(),
        )
        on_main_process(lambda: self._store_eval_texts(mixture, trainer.model, args.max_length))
        # Measuring a token costs a quarter of training on it. So measuring on both texts this often
        # adds about an eighth to the stage's time.
        readings = args.num_train_epochs * sum(tokens.values()) // (4 * self.eval_tokens)
        result = self._train("cpt", trainer, self.start, int(min(max(readings, 4), 20)))
        return {**result, "tokens": tokens}

    def select_rows(
        self, mixture: Mixture, adapted: Path, rule: Rule, keep: Mapping[str, int], folder: Path
    ) -> dict[str, Any]:
        """Score the mixture's dialogues under the model of stage 1, and store the best."""
        args, source = self._config("cpt", folder), self._source("cpt", adapted)
        model = source.load(trains=False)
        model = model if source.is_quantised else model.to(args.device)
        tokenizer, state = with_template(source.tokenizer, self.template), PartialState()
        template = lm.ChatTemplate(tokenizer, **self.chat, model=model)
        rank, size = state.process_index, state.num_processes
        precision = torch.bfloat16 if args.bf16 else torch.float16
        results = {}
        for stage, kind in TRAINED_ON.items():
            if (rows := getattr(mixture, kind)) is None:
                continue
            length = self.settings[stage]["max_length"]
            selector = Selector(model, template, rule, length, self.seed, adapted / "cache")
            with (
                torch.autocast(args.device.type, precision, enabled=args.bf16 or args.fp16),
                tracker(f"Scoring the {kind}") as track,
            ):
                if size > 1:  # Each rank puts its share of the scores into the cache.
                    for start in range(rank * BLOCK_ROWS, len(rows), size * BLOCK_ROWS):
                        selector.score_block(rows, start)
                    state.wait_for_everyone()
                if rank == 0:
                    selection = selector.select(rows, keep[kind], track)
                    write_jsonl(folder / f"{kind}.jsonl", selection.rows)
                    results[kind] = summary(selection)
        return results

    def align(self, stage: str, previous: Path, selected: Path, folder: Path) -> dict[str, Any]:
        """SFT or DPO on the selected rows, from the model in `previous`."""
        args, source = self._config(stage, folder), self._source(stage, previous)
        with (selected / f"{TRAINED_ON[stage]}.jsonl").open(encoding="utf-8") as file:
            rows = to_dataset([json.loads(line) for line in file])
        trainer = (MixCPTTrainer if stage == "sft" else FormatDPOTrainer)(
            source.load(),
            args=args,
            train_dataset=rows,
            processing_class=with_template(source.tokenizer, self.template),
        )
        return self._train(stage, trainer, source, 1)

    def _train(
        self, stage: str, trainer: Any, source: PolicySource, readings: int
    ) -> dict[str, Any]:
        stored = self.eval_cache.get("passages")
        texts = {name: [Passage(**passage) for passage in stored[name]] for name in stored}
        callback = EvalLossCallback(trainer, texts, readings, at_start=stage == "cpt")
        trainer.add_callback(callback)
        train_resumably(trainer, TITLES[stage])
        folder = Path(trainer.args.output_dir)
        trainer.create_model_card(model_name=f"{self.out.resolve().name}-{stage}")
        trainer.save_model()
        if trainer.args.should_save:
            source.checkpoint.save_processor(folder)
        if hasattr(trainer.model, "peft_config") and trainer.args.should_save:
            trainer.model.generation_config.save_pretrained(folder)  # It names the end tokens.
        return {
            "steps": trainer.state.global_step,
            "settings": self.settings[stage],
            "readings": callback.readings,
            "history": [entry for entry in trainer.state.log_history if "loss" in entry],
        }

    def clean_up(self, stage: str, folder: Path, mixture_folder: Path) -> None:
        """Delete what a finished stage needed only for resuming."""
        if self.settings[stage].get("save_strategy") == "no":
            remove_checkpoints(folder)
        shutil.rmtree(folder / "ref", ignore_errors=True)  # DPO's copy of the adapter.
        for tokenised in mixture_folder.glob("cache-*.arrow"):
            tokenised.unlink()

    def _store_eval_texts(self, mixture: Mixture, model: Any, limit: int) -> None:
        """Fix the domain and general passages on which every stage's losses are measured."""
        if self.eval_cache.get("passages") is not None:
            return
        tokenizer, tokens = self.start.tokenizer, self.eval_tokens
        seen = (
            row["text"]
            for row in mixture.dataset.to_iterable_dataset()
            if row["source"] == "domain"
        )
        domain = self.held_out.get("domain") or first_passages(seen, tokenizer, tokens, limit)
        general = self.held_out.get("general") or sample_passages(
            model, tokenizer, tokens, limit, self.seed
        )
        self.eval_cache.put("passages", {"domain": domain, "general": general})

    def _config(self, stage: str, folder: Path) -> Any:
        chat = self.chat if stage in TRAINED_ON else {}
        return CONFIGS[stage](str(folder), **self.settings[stage], **chat)

    def _source(self, stage: str, folder: Path) -> PolicySource:
        gc.collect()  # The last trainer refers to itself, and holds a model and its optimiser.
        options = {k: v for k, v in self.model_options.items() if k.startswith(_LOADING)}
        return model_source(folder, options, self.settings[stage], trust=self.trust_remote_code)


def _tokenise(dataset: Dataset, tokenizer: Any, args: Any) -> tuple[Dataset, dict[str, int]]:
    """The samples as the trainer would tokenise them, and each source's number of tokens."""
    bos, end = added_bos(tokenizer), args.eos_token or tokenizer.eos_token

    def encode(texts: list[str]) -> dict[str, list]:
        ended = [text if text.endswith(end) else text + end for text in texts]
        ids = tokenizer([text.removeprefix(bos) for text in ended], verbose=False)["input_ids"]
        return {"input_ids": ids, "tokens": list(map(len, ids))}

    samples = dataset.map(
        encode,
        input_columns="text",
        remove_columns="text",
        batched=True,
        batch_size=64,
        num_proc=args.dataset_num_proc,
        desc="Tokenising the mixture",
    )
    counts = samples.data.table.select(["source", "tokens"]).group_by("source")
    sums = counts.aggregate([("tokens", "sum")]).to_pylist()
    return samples.remove_columns("tokens"), {row["source"]: row["tokens_sum"] for row in sums}
