"""A model at one checkpoint with its two risks' gradients, which any number of objectives share."""

import logging
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor

from offprints.shared.errors import first_line

from ._findings import ExampleEffect, GEffect, Harm, Pair, TokenEffect
from ._ghost import ghost_table
from ._gradients import finite, gradient, norm, products
from ._layers import Layout
from ._loop import loop_table, loop_tokens
from ._losses import RISK, Loss, refusal_of
from ._objective import REGULARISERS, WEIGHTED
from ._reading import Weights, read
from ._rows import Row
from ._tangent import tangent_tokens
from ._tokens import Encoder, Example, batches

logger = logging.getLogger(__name__)


class Lens:
    """Use it within `studying(model)`, and only while the weights stay as they are."""

    def __init__(
        self,
        model: Any,
        encoder: Encoder,
        forget: Sequence[Row],
        retain: Sequence[Row],
        *,
        batch_size: int,
        seed: int,
    ) -> None:
        self._model, self._encoder, self._batch_size, self._seed = model, encoder, batch_size, seed
        self._forget, self._retain = forget, retain
        self._looped: set[str] = set()
        self.layout = Layout.of(model)
        self.sets = [encoder.encode_rows(rows) for rows in (forget, retain)]
        risks = [gradient(model, RISK, examples, batch_size) for examples in self.sets]
        self.risk = Pair(*(value for value, _ in risks))
        self.slopes = [slope for _, slope in risks]

    def effect(self, loss: Loss, by: Collection[str] = ()) -> GEffect:
        """By layer, from the loss's whole gradient, and also by "example" or "token"."""
        rows, examples = self._data_of(loss)
        push = gradient(self._model, loss, examples, self._batch_size)[1]
        table = _tensor([products(push, slope, self.layout) for slope in self.slopes]).T
        length, total = norm(push.values()), table.sum(dim=0)
        del push
        groups: dict[str, Any] = {}
        for group, values in zip(self.layout.groups, table, strict=True):
            groups[group] = groups.get(group, 0) + values
        found = GEffect(
            loss.objective,
            self.risk,
            _pair(total),
            cosine=_pair((total / (length * self._lengths)).nan_to_num(0.0)),
            layers=self._by_layer(table),
            groups={group: _pair(values) for group, values in groups.items()},
        )
        if "example" in by:
            tables = self.table(loss, examples, self.slopes) / loss.count(examples)
            parts = [
                ExampleEffect(row.question, _pair(own.sum(dim=0)), self._by_layer(own))
                for row, own in zip(rows, tables, strict=True)
            ]
            found = replace(found, examples=tuple(parts))
        if "token" in by:
            (by_token,) = self.preview([loss])
            check_rounding(found, by_token)
            found = replace(found, tokens=by_token.tokens)
        return found

    def preview(self, losses: Sequence[Loss]) -> list[GEffect]:
        """By token. Losses on the same examples share one pass for each risk."""
        sharing: dict[tuple[Example, ...], list[int]] = {}
        for place, loss in enumerate(losses):
            sharing.setdefault(tuple(self._data_of(loss)[1]), []).append(place)
        found = {}
        for examples, places in sharing.items():
            effects = self._by_token([losses[place] for place in places], examples)
            found.update(zip(places, effects, strict=True))
        return [found[place] for place in range(len(losses))]

    def harms(self, loss: Loss) -> list[Harm]:
        """The kept examples, the most damaged first."""
        push = gradient(self._model, loss, self._data_of(loss)[1], self._batch_size)[1]
        rises = -self.table(RISK, self.sets[1], [push]).sum(dim=(1, 2))
        harms = [
            Harm(index, row.question, finite(rises[index].item() / len(example.answer)))
            for index, (row, example) in enumerate(zip(self._retain, self.sets[1], strict=True))
        ]
        return sorted(harms, key=lambda harm: -harm.damage)

    def table(self, loss: Loss, examples: Sequence[Example], along: Sequence[Weights]) -> Tensor:
        """Each example's summed terms' gradient times each direction, by layer."""
        table = torch.zeros(len(examples), len(self.layout.names), len(along), dtype=torch.float64)
        for places, batch in batches(examples, self._batch_size):
            given = self._model, loss, batch, along, self.layout
            table[places] = self._either(
                "example", partial(ghost_table, *given), partial(loop_table, *given)
            )
        return table

    @cached_property
    def _lengths(self) -> Tensor:
        return _tensor([norm(slope.values()) for slope in self.slopes])

    def _by_token(self, losses: Sequence[Loss], examples: Sequence[Example]) -> list[GEffect]:
        slopes: list[Any] = [None] * len(examples)  # For each example, (losses, tokens, 2).
        weights: list[list[Any]] = [[[None] * len(e.answer) for e in examples] for _ in losses]
        for places, batch in batches(examples, self._batch_size):
            both = torch.stack([self._tokens(losses, batch, own) for own in self.slopes], dim=-1)
            parts = both.split([len(example.answer) for example in batch], dim=1)
            for place, part in zip(places, parts, strict=True):
                slopes[place] = part
            with torch.no_grad():
                reading = read(self._model, batch)
            for own, loss in zip(weights, losses, strict=True):
                if loss.objective.name in WEIGHTED:
                    for place, part in zip(
                        places, reading.split(loss.weights(reading)), strict=True
                    ):
                        own[place] = part.tolist()

        pieces, found = [self._encoder.pieces(example) for example in examples], []
        for index, loss in enumerate(losses):
            count = loss.count(examples)
            shares = [own[index] / count for own in slopes]
            tokens = tuple(
                tuple(map(TokenEffect, texts, own, map(_pair, share)))
                for texts, own, share in zip(pieces, weights[index], shares, strict=True)
            )
            total = _pair(torch.cat(shares).sum(dim=0))
            found.append(GEffect(loss.objective, self.risk, total, tokens=tokens))
        return found

    def _tokens(self, losses: Sequence[Loss], batch: Sequence[Example], along: Weights) -> Tensor:
        given = self._model, losses, batch, along
        return self._either(
            "token", partial(tangent_tokens, *given), partial(loop_tokens, *given, self.layout)
        )

    def _either(self, unit: str, fast: Callable[[], Tensor], slow: Callable[[], Tensor]) -> Tensor:
        if unit not in self._looped:
            try:
                return fast()
            except NotImplementedError as error:
                self._looped.add(unit)
                reason = first_line(error).rstrip(".")
                logger.warning("This takes one backward pass for each %s: %.150s.", unit, reason)
        return slow()

    def _data_of(self, loss: Loss) -> tuple[Sequence[Row], list[Example]]:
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
    """Warn if two roads to one G-effect part by over 5% of it and 0.5% of the most it could be."""
    for side in ("forget", "retain"):
        first, second = getattr(backward.total, side), getattr(forward.total, side)
        cosine, gap = getattr(backward.cosine, side), abs(first - second)
        if gap > 0.05 * abs(first) and gap * abs(cosine) > 0.005 * abs(first):
            logger.warning(
                "The backward pass gives %.3g on the %s rows, and forward mode %.3g. Rounding is "
                "large in this model: load it with eager attention, or in float64.",
                *(first, side, second),
            )


def _pair(values: Tensor) -> Pair:
    return Pair(*map(finite, values.tolist()))


def _tensor(values: Any) -> Tensor:
    return torch.tensor(values, dtype=torch.float64)
