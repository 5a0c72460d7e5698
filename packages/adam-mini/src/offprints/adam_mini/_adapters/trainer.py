"""Adam-mini in a Hugging Face or TRL trainer, through its hook for optimiser factories."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import nn

from offprints.shared.errors import InputError

from .._method.backends import Backend
from .._method.marks import no_weight_decay
from .._method.optimizer import AdamMini
from .._method.options import Hidden, Momentum, Options
from .._method.overrides import Rule
from .._method.plan import FLATTENED_ADVICE, plan

Trainer = TypeVar("Trainer")


def use_adam_mini(
    trainer: Trainer,
    *,
    momentum: Momentum = "full",
    hidden: Hidden = "adam",
    single_value_block: bool = False,
    overrides: Mapping[str, Rule] | None = None,
    momentum_dtype: torch.dtype | None = None,
    stochastic_rounding: bool = True,
    backend: Backend = "auto",
) -> Trainer:
    """Make a trainer use Adam-mini when it creates its optimiser, in the place of `optim`.

    The rate, betas, epsilon and decay are the trainer's own, and so is the choice of which
    parameters decay, less any `no_weight_decay()`. Its checkpoints from AdamW can be resumed.

    Args:
        trainer: A `transformers.Trainer` or a subclass, such as TRL's, before it trains.
        momentum: As for `AdamMini`.
        hidden: As for `AdamMini`.
        single_value_block: As for `plan`.
        overrides: As for `plan`.
        momentum_dtype: As for `AdamMini`.
        stochastic_rounding: As for `AdamMini`.
        backend: As for `AdamMini`.

    Returns:
        The same trainer.
    """
    _check_trainer(trainer)
    options = Options(momentum, hidden, momentum_dtype, stochastic_rounding, backend)
    plan_options = {"single_value_block": single_value_block, "overrides": overrides}
    factory = _OptimizerFactory(trainer, plan_options, vars(options))
    from .callback import OptimizerCheck  # Late, as it imports Transformers.

    # For an optimiser factory, the trainer calls `cls()`, and then the result with its model.
    factory.trainer.optimizer_cls_and_kwargs = (lambda: factory, {})
    factory.trainer.add_callback(OptimizerCheck(factory.trainer))
    return trainer


@dataclass(frozen=True)
class _OptimizerFactory:
    trainer: Any
    plan_options: dict[str, Any]
    optimizer_options: dict[str, Any]

    def __call__(self, model: nn.Module) -> AdamMini:
        args, decaying = self.trainer.args, set(self.trainer.get_decay_parameter_names(model))
        blocks = plan(model, **self.plan_options)
        trained = {name: p for name, p in model.named_parameters() if p.requires_grad}
        # The two groups that the trainer gives AdamW, so that its checkpoints fit.
        groups = [
            {
                "params": [p for name, p in trained.items() if (name in decaying) == decays],
                "weight_decay": args.weight_decay if decays else 0.0,
            }
            for decays in (True, False)
        ]
        optimizer = AdamMini(
            groups,
            args.learning_rate,
            (args.adam_beta1, args.adam_beta2),
            args.adam_epsilon,
            plan=blocks,
            **self.optimizer_options,
        )
        exempt = {trained[name] for name in no_weight_decay(model) & trained.keys()}
        for group in optimizer.param_groups:
            group["decays"] = [parameter not in exempt for parameter in group["params"]]
        return optimizer


def _check_trainer(trainer: Any) -> None:
    if not hasattr(trainer, "optimizer_cls_and_kwargs"):
        raise TypeError(f"use_adam_mini takes a Trainer, not a {type(trainer).__name__}.")
    if trainer.optimizer is not None or trainer.optimizer_cls_and_kwargs is not None:
        raise InputError(
            "The trainer already has an optimiser. Call use_adam_mini once, before train(), and "
            "pass neither optimizers= nor optimizer_cls_and_kwargs=."
        )
    fsdp = trainer.accelerator.state.fsdp_plugin if trainer.is_fsdp_enabled else None
    if trainer.is_deepspeed_enabled or (fsdp and fsdp.fsdp_version != 2):
        raise InputError(FLATTENED_ADVICE)
    args = trainer.args
    if args.optim_args or args.optim_target_modules or "lomo" in args.optim:
        raise InputError(
            "optim_args, optim_target_modules and LOMO belong to the optimiser that Adam-mini "
            "replaces. Remove them."
        )
