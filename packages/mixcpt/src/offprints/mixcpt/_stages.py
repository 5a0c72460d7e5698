"""The work of each stage. Each starts from the files of the one before, as it would on resuming."""

import gc
import json
import shutil
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from datasets import Dataset

from offprints.shared.io.cache import Cache
from offprints.shared.progress import tracker
from offprints.shared.trainer.policy import PolicySource
from offprints.shared.trainer.resume import remove_checkpoints, train_resumably

from ._dpo import FormatDPOTrainer
from ._formats import write_lines
from ._ledger import on_first_rank, rank_and_size
from ._measure import Gauge, Passage
from ._mixture import Mixture
from ._options import CONFIGS, model_source
from ._probes import first_passages, own_samples
from ._selection import BLOCK_ROWS, Judge, Rule, summary
from ._template import with_template
from ._trainer import MixCPTTrainer

TITLES = {"cpt": "Continual pre-training", "sft": "SFT", "dpo": "DPO"}
TRAINED_ON = {"sft": "instructions", "dpo": "preferences"}
# How the weights are held. The other options of a model are those of a new adapter, or of the Hub.
_LOADING = ("dtype", "attn_implementation", "load_in_", "bnb_", "use_bnb_")


@dataclass(frozen=True)
class Stages:
    """What the stages of one run have in common.

    Attributes:
        start: The model that stage 1 starts from.
        settings: The options of each trained stage's configuration.
        template: The tokenizer's attributes in stage 2.
        held_out: The passages that the user gave to measure on, by name.
        probes: Keeps all passages that are measured on, for later stages.
        out: The folder that all stages are in at the end.
    """

    start: PolicySource
    model_options: Mapping[str, Any]
    trust_remote_code: bool
    settings: Mapping[str, Mapping[str, Any]]
    template: Mapping[str, Any]
    held_out: Mapping[str, list[Passage]]
    eval_tokens: int
    probes: Cache
    seed: int
    out: Path

    def pretrain(self, mixture: Mixture, folder: Path) -> dict[str, Any]:
        """Stage 1."""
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
        on_first_rank(lambda: self._choose_probes(mixture, trainer.model, args.max_length))
        # A reading costs a quarter of training on as many tokens: this keeps it near an eighth.
        readings = args.num_train_epochs * sum(tokens.values()) // (4 * self.eval_tokens)
        return {**self._train("cpt", trainer, int(min(max(readings, 4), 20))), "tokens": tokens}

    def choose(
        self, mixture: Mixture, adapted: Path, rule: Rule, keep: Mapping[str, int], folder: Path
    ) -> dict[str, Any]:
        """Score the mixture's dialogues under the model of stage 1, and store the best."""
        args, source = self._config("cpt", folder), self._source(adapted)
        model = source.load()
        model = model if source.is_quantised else model.to(args.device)
        tokenizer, (rank, size) = with_template(source.tokenizer, self.template), rank_and_size()
        precision = torch.bfloat16 if args.bf16 else torch.float16
        results = {}
        for stage, kind in TRAINED_ON.items():
            if (rows := getattr(mixture, kind)) is None:
                continue
            length = self.settings[stage]["max_length"]
            judge = Judge(model, tokenizer, rule, length, self.seed, adapted / "cache")
            with (
                torch.autocast(args.device.type, precision, enabled=args.bf16 or args.fp16),
                tracker(f"Scoring the {kind}") as track,
            ):
                if size > 1:  # Each rank puts its share of the scores into the cache.
                    for start in range(rank * BLOCK_ROWS, len(rows), size * BLOCK_ROWS):
                        judge.block(rows, start)
                    torch.distributed.barrier()
                if rank == 0:
                    selection = judge.select(rows, keep[kind], track)
                    write_lines(folder / f"{kind}.jsonl", selection.rows)
                    results[kind] = summary(selection)
        return results

    def align(self, stage: str, previous: Path, selected: Path, folder: Path) -> dict[str, Any]:
        """SFT or DPO on the selected rows, from the model in `previous`."""
        args, source = self._config(stage, folder), self._source(previous)
        with (selected / f"{TRAINED_ON[stage]}.jsonl").open(encoding="utf-8") as file:
            rows = Dataset.from_list([json.loads(line) for line in file])
        trainer = (MixCPTTrainer if stage == "sft" else FormatDPOTrainer)(
            source.load(),
            args=args,
            train_dataset=rows,
            processing_class=with_template(source.tokenizer, self.template),
        )
        return self._train(stage, trainer, 1)

    def _train(self, stage: str, trainer: Any, readings: int) -> dict[str, Any]:
        stored = self.probes.get("passages")
        texts = {name: [Passage(**passage) for passage in stored[name]] for name in stored}
        gauge = Gauge(trainer, texts, readings, at_start=stage == "cpt")
        trainer.add_callback(gauge)
        train_resumably(trainer, TITLES[stage])
        folder = Path(trainer.args.output_dir)
        trainer.create_model_card(model_name=f"{self.out.resolve().name}-{stage}")
        trainer.save_model()
        if hasattr(trainer.model, "peft_config") and trainer.args.should_save:
            trainer.model.generation_config.save_pretrained(folder)  # It names the end tokens.
        return {
            "steps": trainer.state.global_step,
            "settings": self.settings[stage],
            "readings": gauge.readings,
            "history": [entry for entry in trainer.state.log_history if "loss" in entry],
        }

    def tidy(self, stage: str, folder: Path, spooled: Path) -> None:
        """Delete what a finished stage needed only for resuming."""
        if self.settings[stage].get("save_strategy") == "no":
            remove_checkpoints(folder)
        shutil.rmtree(folder / "ref", ignore_errors=True)  # DPO's copy of the adapter.
        for tokenised in spooled.glob("cache-*.arrow"):
            tokenised.unlink()

    def _choose_probes(self, mixture: Mixture, model: Any, limit: int) -> None:
        if self.probes.get("passages") is not None:
            return
        tokenizer, tokens = self.start.tokenizer, self.eval_tokens
        seen = (
            row["text"]
            for row in mixture.dataset.to_iterable_dataset()
            if row["source"] == "domain"
        )
        domain = self.held_out.get("domain") or first_passages(seen, tokenizer, tokens, limit)
        general = self.held_out.get("general") or own_samples(
            model, tokenizer, tokens, limit, self.seed
        )
        self.probes.put("passages", {"domain": domain, "general": general})

    def _config(self, stage: str, folder: Path) -> Any:
        return CONFIGS[stage](str(folder), **self.settings[stage])

    def _source(self, folder: Path) -> PolicySource:
        gc.collect()  # The last trainer refers to itself, and holds a model and its optimiser.
        options = {k: v for k, v in self.model_options.items() if k.startswith(_LOADING)}
        return model_source(folder, options, trust=self.trust_remote_code)


def _tokenise(dataset: Dataset, tokenizer: Any, args: Any) -> tuple[Dataset, dict[str, int]]:
    """The samples as the trainer would tokenise them, and each source's number of tokens."""
    end = args.eos_token or tokenizer.eos_token

    def encode(texts: list[str]) -> dict[str, list]:
        ended = [text if text.endswith(end) else text + end for text in texts]
        ids = tokenizer(ended, verbose=False)["input_ids"]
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
    return samples.select_columns("input_ids"), {row["source"]: row["tokens_sum"] for row in sums}
