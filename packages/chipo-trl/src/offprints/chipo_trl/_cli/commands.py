"""The work behind `sweep`: set one up on a user's model and pairs, and run its arms."""

import copy
import os
import random
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from datasets import Dataset

from offprints.shared.errors import InputError
from offprints.shared.io.pairs import TEMPLATE_COLUMNS, as_pair, with_prompt
from offprints.shared.lm import ChatTemplate, max_positions
from offprints.shared.lm.chat import as_turns
from offprints.shared.progress import note
from offprints.shared.trainer.setup import Setup
from offprints.shared.trainer.tables import exact_rows, to_dataset
from offprints.shared.trainer.tokenization import TOKEN_COLUMNS

from .._adapters.config import ChiPOConfig
from .._adapters.evaluation import Evaluator
from .._adapters.reward_model import RewardModel
from .._adapters.sweep import Arm, Sweep, trainable_copy
from .._adapters.trainer import ChiPOTrainer
from .._method.frontier import Point

# A sweep sets these for each arm, or keeps no model for them to act on.
_NOT_IN_A_SWEEP = (
    "beta",
    "sync_ref_model",
    "push_to_hub",
    "load_best_model_at_end",
    "resume_from_checkpoint",
    "eval_strategy",
    "save_strategy",
)


def preference_sweep(
    setup: Setup,
    key: str,
    *,
    held_out_share: float | None,
    reward: RewardModel | None,
    samples: int,
    max_new_tokens: int,
    thinking: bool,
) -> Sweep:
    """A sweep that trains on a setup's pairs, and samples answers to held-out prompts."""
    _refuse_unsupported(setup)
    if held_out_share and setup.held_out is not None:
        raise InputError("--held-out and --eval-data both give held-out pairs. Use one of them.")

    # A trainer checks and tokenises the rows, once for all arms.
    settings: dict[str, Any] = {**setup.settings, "precompute_ref_log_probs": False}
    config, model = ChiPOConfig(**settings), setup.policy.load()
    trainer = ChiPOTrainer(
        trainable_copy(model, shares_weights=setup.peft_config is not None),
        model,
        config,
        train_dataset=setup.train,
        eval_dataset=setup.held_out,
        processing_class=setup.policy.tokenizer,
        peft_config=copy.deepcopy(setup.peft_config),
    )
    splits = trainer.train_dataset, trainer.eval_dataset
    train, held_out = (_tokens_of(pairs, config.system) for pairs in splits)
    assert train is not None
    if held_out is None:
        train, held_out = split_by_prompt(train, held_out_share or 0.1)

    prompts = list({tuple(row["prompt_ids"]): row for row in exact_rows(held_out)}.values())
    open_thought = ""
    if not isinstance(prompts[0]["prompt"], str):
        template = ChatTemplate(
            setup.policy.tokenizer,
            chat_template_kwargs=config.chat_template_kwargs,
            thinking=thinking,
            model=model,
        )
        prompts = [{**row, "prompt_ids": _sampling_prompt(template, row)} for row in prompts]
        open_thought = template.open_thought
    elif thinking:
        raise InputError("--thinking is for conversations. Add --chat, or leave it out.")
    _check_room(prompts, model, max_new_tokens)
    return Sweep(
        model,
        setup.policy.tokenizer,
        train,
        None if reward else held_out,
        Evaluator(prompts, reward, samples, max_new_tokens, open_thought),
        setup.settings,
        Path(setup.settings["output_dir"]) / "cache",
        key,
        setup.peft_config,
    )


def run_arms(task: Sweep, arms: Sequence[Arm], seed: int) -> list[Point]:
    """The reference's point, and then each arm's."""
    points = [task.reference(seed)]
    for number, arm in enumerate(arms, 1):
        note(f"Run {number} of {len(arms)}, seed {seed}: {arm.method} with β = {arm.beta:g}.")
        points += task.run(arm, seed)
    return points


def split_by_prompt(pairs: Dataset, share: float) -> tuple[Dataset, Dataset]:
    """Hold out a share of the prompts, the same ones each time, so that none is on both sides."""
    prompts = [tuple(ids) for ids in pairs["prompt_ids"]]
    distinct = list(dict.fromkeys(prompts))
    count = max(1, round(share * len(distinct)))
    if count >= len(distinct):
        raise InputError(
            f"Holding out {count} of {len(distinct)} prompts leaves none to train on. "
            "Lower --held-out, or give --eval-data."
        )
    held = set(random.Random(0).sample(distinct, count))
    return (
        pairs.select([index for index, prompt in enumerate(prompts) if prompt not in held]),
        pairs.select([index for index, prompt in enumerate(prompts) if prompt in held]),
    )


def _tokens_of(pairs: Any, system: str | None) -> Dataset | None:
    """Each pair's tokens, and what its prompt is made from."""

    def reduced(row: dict[str, Any]) -> dict[str, Any]:
        prompt = with_prompt(as_pair(row))["prompt"]
        kept = {name: row[name] for name in (*TOKEN_COLUMNS, *TEMPLATE_COLUMNS) if name in row}
        return kept | {"prompt": prompt if isinstance(prompt, str) else as_turns(prompt, system)}

    return pairs and to_dataset(list(map(reduced, exact_rows(pairs))))


def _sampling_prompt(template: ChatTemplate, row: dict[str, Any]) -> list[int]:
    """The prompt that is trained on may end in an open thought. A row's system turn is in it."""
    tools, variables = row.get("tools"), row.get("chat_template_kwargs") or {}
    return template.encode(
        row["prompt"],
        tools=tools,
        **{name: value for name, value in variables.items() if name != "enable_thinking"},
    )


def _check_room(prompts: list[dict[str, Any]], model: Any, max_new_tokens: int) -> None:
    longest = max(len(row["prompt_ids"]) for row in prompts)
    positions = max_positions(model)
    if positions and longest + max_new_tokens > positions:
        raise InputError(
            f"A held-out prompt of {longest} tokens and --max-new-tokens {max_new_tokens} exceed "
            f"the model's {positions} positions. Lower --max-new-tokens."
        )


def _refuse_unsupported(setup: Setup) -> None:
    for name in _NOT_IN_A_SWEEP:
        if setup.settings.get(name) not in (None, False, "no"):
            raise InputError(f"`{name}` has no place in a sweep. Remove it from the --config file.")
    if setup.policy.adapter or setup.policy.is_quantised:
        raise InputError(
            "A sweep starts from a full model, not an adapter or a quantised one. "
            "Merge an adapter first; --lora trains new ones."
        )
    if not isinstance(setup.train, Dataset):
        raise InputError(
            "A sweep cannot cache the reference for a stream. Remove `dataset_streaming`."
        )
    if int(os.environ.get("WORLD_SIZE", 1)) > 1:
        raise InputError("A sweep runs in one process. Start it without a launcher.")
