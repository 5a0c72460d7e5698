"""Several behaviours under one α."""

import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, Self

from offprints.shared.errors import InputError
from offprints.shared.exports import public
from offprints.shared.validate import check_float

from .audit import Audit
from .calibration import Tolerance
from .formats import read_state, write_state
from .validate import Bettor, Direction


@public
class Panel(Mapping[str, Audit]):
    """An audit for each behaviour, by name. The chance of any false alarm is at most α.

    Args:
        behaviours: Their names, or a mapping from each to its ε.
        alpha: It is divided equally among them.
        direction: As for `Audit`.
        bettor: As for `Audit`.
        seed: As for `Audit`.
    """

    def __init__(
        self,
        behaviours: Iterable[str] | Mapping[str, float | Tolerance],
        *,
        alpha: float = 0.05,
        direction: Direction = "both",
        bettor: Bettor = "mixture",
        seed: int = 0,
    ) -> None:
        epsilons: dict[Any, Any] = (
            dict(behaviours) if isinstance(behaviours, Mapping) else dict.fromkeys(behaviours, 0.0)
        )
        if isinstance(behaviours, str) or set(map(type, epsilons)) != {str}:
            raise InputError(f"behaviours is {behaviours!r:.60}. Give a list of names.")
        share = check_float("alpha", alpha, above=0, below=1) / len(epsilons)
        self._audits = {
            name: Audit(epsilon=epsilon, alpha=share, direction=direction, bettor=bettor, seed=seed)
            for name, epsilon in epsilons.items()
        }

    def update(self, baseline_scores: Any, audited_scores: Any) -> Self:
        """Take more pairs, from two mappings or DataFrames with a column for each behaviour."""
        checked = {}
        for name, audit in self.items():
            try:
                checked[name] = audit._validated_pairs(baseline_scores[name], audited_scores[name])
            except (LookupError, TypeError):
                raise InputError(f"There are no scores for {name!r}. Give both models'.") from None
            except InputError as error:
                raise InputError(f"{name}, {error}") from None
        try:
            for name, pairs in checked.items():
                self[name]._add_pairs(pairs)
        except BaseException:  # Some audits have taken these pairs, and others have not.
            for audit in self.values():
                audit._is_mid_update = True
            raise
        return self

    @property
    def rejected(self) -> list[str]:
        """The behaviours that have shifted."""
        return [name for name, audit in self.items() if audit.rejected]

    @property
    def undecided(self) -> list[str]:
        """The behaviours that could not have been found to shift. Each one's audit says why."""
        return [name for name, audit in self.items() if audit.undecided]

    def save(self, path: str | os.PathLike[str]) -> None:
        """Store all that is needed to go on, the scores included."""
        write_state(Path(path), {name: audit._to_stored() for name, audit in self.items()})

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        """Go on from where `save` was called."""
        tests, _ = read_state(Path(path))
        panel = cls(list(tests))
        panel._audits = {name: Audit._from_stored(stored, path) for name, stored in tests.items()}
        return panel

    def __getitem__(self, name: str) -> Audit:
        return self._audits[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._audits)

    def __len__(self) -> int:
        return len(self._audits)

    def __repr__(self) -> str:
        return f"<Panel({list(self)}): rejected={self.rejected}>"
