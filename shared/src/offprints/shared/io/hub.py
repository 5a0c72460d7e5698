"""Data sets on the Hugging Face Hub, written as OWNER/NAME:CONFIG:SPLIT."""

import os
import re
from pathlib import Path
from typing import Any, NamedTuple, Self

from ..errors import InputError, first_line

_NAME = re.compile(r"(\w[\w.-]*/[\w.-]+)(?::([^:]*))?(?::([^:]+))?")
_FILE = re.compile(r"\.(csv|tsv|tab|txt|mdx?|rst|html?|pdf|jsonl?|ndjson|parquet|gz)$", re.I)


class HubDataset(NamedTuple):
    """One split of a data set."""

    name: str
    config: str | None
    split: str

    @classmethod
    def named(cls, place: str) -> Self | None:
        """The data set that `place` names. None if it is a path, or looks like a mistyped one."""
        match = _NAME.fullmatch(place)
        if not match or os.path.exists(place) or _FILE.search(place):  # noqa: PTH110
            return None
        if Path(place).parent.is_dir():
            return None
        return cls(match[1], match[2] or None, match[3] or "train")

    def stream(self) -> Any:
        """Its rows, as an `IterableDataset`. This needs `datasets`."""
        import datasets

        try:
            return datasets.load_dataset(self.name, self.config, split=self.split, streaming=True)
        except (OSError, ValueError) as error:
            raise InputError(
                f"{self.name} is no file or folder, and cannot be loaded from the Hugging Face "
                f"Hub: {first_line(error).rstrip('.')}. Write it as OWNER/NAME:CONFIG:SPLIT."
            ) from error
