"""Compute G-effects, in total and by layer, example or token, for any number of objectives."""

import logging
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from functools import cached_property, partial
from itertools import chain, islice
from typing import Any

import torch
from torch import Tensor

from offprints.shared.errors import InputError, first_line

from .._math.inner_product import finite, norm
from .._math.objective import REGULARISERS, WEIGHTED
from .bound_loss import RISK, BoundLoss, refusal_of
from .encoding import Encoder, Example, batches
from .forecast import forecast_damage
from .forward_mode import tangent_tokens
from .ghost import ghost_table
from .gradients import dot_by_layer, gradient
from .layers import Layout
from .offload import copy_of
from .result import ExampleEffect, GEffect, Harm, Pair, TokenEffect
from .rows import Row
from .slow_path import loop_table, loop_tokens
from .teacher_forcing import Weights, run_batch

logger = logging.getLogger(__name__)


class Analyzer:
    """Holds the gradients of a model's forget and retain risks, which all objectives share.

    Use it within `analysis_mode(model)`, and only while the weights stay as they are. With
    `offload`, those gradients are in the host's memory, which does only for effects by layer.
    """

    def __init__(
        self,
        model: Any,
        encoder: Encoder,
        forget: Sequence[Row],
        retain: Sequence[Row],
        *,
        batch_size: int,
        seed: int,
        offload: bool = False,
    ) -> None:
        self._model, self._encoder, self._batch_size, self._seed = model, encoder, batch_size, seed
        self._kept_rows, self._offload = [encoder.split([row]) for row in retain], offload
        self._forget, self._retain = encoder.split(forget), list(chain(*self._kept_rows))
        self._slow_units: set[str] = set()
        self.layout = Layout.of(model)
        self.sets = [encoder.encode_rows(rows) for rows in (self._forget, self._retain)]

    @property
    def risk(self) -> Pair:
        return Pair(*(value for value, _, _ in self._risks))

    @property
    def risk_gradients(self) -> list[Weights]:
        return [risk_gradient for _, risk_gradient, _ in self._risks]

    @cached_property
    def _risks(self) -> list[tuple[float, Weights, float]]:
        """Each risk, its gradient, and the gradient's norm."""

        def measure(examples: Sequence[Example]) -> tuple[float, Weights, float]:
            value, found = gradient(self._model, RISK, examples, self._batch_size)
            kept = copy_of(found, offload=True) if self._offload else found
            return value, kept, norm(found.values())

        return list(map(measure, self.sets))

    def effect(self, loss: BoundLoss, by: Collection[str] = ()) -> GEffect:
        """The G-effect in total and by layer, and also by "example" or "token" if `by` says so."""
        rows, examples = self._data_of(loss)
        risk_norms = _tensor([length for _, _, length in self._risks])
        loss_gradient = gradient(self._model, loss, examples, self._batch_size)[1]
        dots = [dot_by_layer(loss_gradient, risk, self.layout) for risk in self.risk_gradients]
        table = _tensor(dots).T
        loss_norm, total = norm(loss_gradient.values()), table.sum(dim=0)
        del loss_gradient
        groups: dict[str, Any] = {}
        for group, values in zip(self.layout.groups, table, strict=True):
            groups[group] = groups.get(group, 0) + values
        found = GEffect(
            loss.objective,
            self.risk,
            _pair(total),
            cosine=_pair((total / (loss_norm * risk_norms)).nan_to_num(0.0)),
            layers=self._by_layer(table),
            groups={group: _pair(values) for group, values in groups.items()},
        )
        if "example" in by:
            tables = self.table(loss, examples, self.risk_gradients) / loss.count(examples)
            parts = [
                ExampleEffect(row.label, _pair(by_layer.sum(dim=0)), self._by_layer(by_layer))
                for row, by_layer in zip(rows, tables, strict=True)
            ]
            found = replace(found, examples=tuple(parts))
        if "token" in by:
            (by_token,) = self.preview([loss])
            check_rounding(found, by_token)
            found = replace(found, tokens=by_token.tokens)
        return found

    def preview(self, losses: Sequence[BoundLoss]) -> list[GEffect]:
        """Each loss's G-effect by token. Those on the same examples share their passes."""
        by_examples: dict[tuple[Example, ...], list[int]] = {}
        for index, loss in enumerate(losses):
            by_examples.setdefault(tuple(self._data_of(loss)[1]), []).append(index)
        found = {}
        for examples, indices in by_examples.items():
            effects = self._by_token([losses[index] for index in indices], examples)
            found.update(zip(indices, effects, strict=True))
        return [found[index] for index in range(len(losses))]

    def harms(self, loss: BoundLoss, target: float) -> list[Harm]:
        """The kept rows, the most damaged first, once the forget risk has risen by `target`."""
        given = self._model, loss, self._data_of(loss)[1], *self.sets
        rises = forecast_damage(*given, target=target, batch_size=self._batch_size)
        by_passage, harms = zip(rises, self.sets[1], strict=True), []
        for index, passages in enumerate(self._kept_rows):
            own = [(rise, len(e.answer)) for rise, e in islice(by_passage, len(passages))]
            damage = sum(rise * tokens for rise, tokens in own) / sum(tokens for _, tokens in own)
            harms.append(Harm(index, passages[0].label, damage))
        return sorted(harms, key=lambda harm: -harm.damage)

    def table(
        self, loss: BoundLoss, examples: Sequence[Example], directions: Sequence[Weights]
    ) -> Tensor:
        """Each example's gradient times each direction: `(examples, layers, directions)`."""
        table = torch.zeros(
            len(examples), len(self.layout.names), len(directions), dtype=torch.float64
        )
        for indices, batch in batches(examples, self._batch_size):
            given = self._model, loss, batch, directions, self.layout
            table[indices] = self._with_fallback(
                "example", partial(ghost_table, *given), partial(loop_table, *given)
            )
        return table

    def _by_token(self, losses: Sequence[BoundLoss], examples: Sequence[Example]) -> list[GEffect]:
        products: list[Any] = [None] * len(examples)  # For each example, (losses, tokens, 2).
        weights: list[list[Any]] = [[[None] * len(e.answer) for e in examples] for _ in losses]
        for indices, batch in batches(examples, self._batch_size):
            both = torch.stack(
                [self._tokens(losses, batch, direction) for direction in self.risk_gradients],
                dim=-1,
            )
            parts = both.split([len(example.answer) for example in batch], dim=1)
            for index, part in zip(indices, parts, strict=True):
                products[index] = part
            with torch.no_grad():
                batch_output = run_batch(self._model, batch)
            for loss_weights, loss in zip(weights, losses, strict=True):
                if loss.objective.name in WEIGHTED:
                    by_example = batch_output.split(loss.weights(batch_output))
                    for index, part in zip(indices, by_example, strict=True):
                        loss_weights[index] = part.tolist()

        token_texts, found = [self._encoder.token_texts(example) for example in examples], []
        for index, loss in enumerate(losses):
            count = loss.count(examples)
            shares = [by_loss[index] / count for by_loss in products]
            tokens = tuple(
                tuple(map(TokenEffect, texts, token_weights, map(_pair, share)))
                for texts, token_weights, share in zip(
                    token_texts, weights[index], shares, strict=True
                )
            )
            total = _pair(torch.cat(shares).sum(dim=0))
            found.append(GEffect(loss.objective, self.risk, total, tokens=tokens))
        return found

    def _tokens(
        self, losses: Sequence[BoundLoss], batch: Sequence[Example], direction: Weights
    ) -> Tensor:
        given = self._model, losses, batch, direction
        return self._with_fallback(
            "token", partial(tangent_tokens, *given), partial(loop_tokens, *given, self.layout)
        )

    def _with_fallback(
        self, unit: str, fast: Callable[[], Tensor], slow: Callable[[], Tensor]
    ) -> Tensor:
        """Call `fast`. Once the model has proved unsupported, warn and call `slow` from then on."""
        if unit not in self._slow_units:
            try:
                return fast()
            except NotImplementedError as error:
                self._slow_units.add(unit)
                reason = first_line(error).rstrip(".")
                logger.warning("This takes one backward pass for each %s: %.150s.", unit, reason)
        return slow()

    def _data_of(self, loss: BoundLoss) -> tuple[Sequence[Row], list[Example]]:
        objective = loss.objective
        if objective.name in REGULARISERS:
            return self._retain, self.sets[1]
        if objective.name == "po":
            refuse = partial(
                refusal_of, objective=objective, encoder=self._encoder, seed=self._seed
            )
            return self._forget, list(map(refuse, self._forget))
        return self._forget, self.sets[0]

    def _by_layer(self, table: Tensor) -> dict[str, Pair]:
        return dict(zip(self.layout.names, map(_pair, table), strict=True))


def check_rounding(backward: GEffect, forward: GEffect) -> None:
    """Refuse a G-effect on which the backward pass and forward mode disagree.

    The gap must be over 5% of the effect, and over 0.5% of the product of the gradients' norms.
    """
    for side in ("forget", "retain"):
        first, second = getattr(backward.total, side), getattr(forward.total, side)
        cosine, gap = getattr(backward.cosine, side), abs(first - second)
        if gap > 0.05 * abs(first) and gap * abs(cosine) > 0.005 * abs(first):
            raise InputError(
                f"The backward pass gives {first:.3g} on the {side} rows, and forward mode "
                f"{second:.3g}, so rounding swamps the G-effect. Load the model in a wider dtype, "
                "float32 or float64."
            )


def _pair(values: Tensor) -> Pair:
    return Pair(*map(finite, values.tolist()))


def _tensor(values: Any) -> Tensor:
    return torch.tensor(values, dtype=torch.float64)
