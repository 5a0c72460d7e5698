"""What the commands store."""

import json
from pathlib import Path
from typing import Any

from offprints.shared.io.atomic import atomic_write
from offprints.shared.io.formats import Format

_STACK = ("offprints-mixcpt", "offprints-shared", "torch", "transformers", "trl")
RUN = Format("mixcpt/run", 2, _STACK)
MIX = Format("mixcpt/mix", 1, _STACK[:2])
SELECT = Format("mixcpt/select", 2, _STACK)
DEMO = Format("mixcpt/demo", 1, _STACK)

STAGES = ("mixture", "cpt", "selection", "sft", "dpo")
MANIFEST_FILE, FIGURE_FILE = "manifest.json", "forgetting.png"


def write_jsonl(path: Path, dataset: Any) -> None:
    """Write a `Dataset` as JSON Lines, whole or not at all."""
    from offprints.shared.trainer.tables import exact_rows

    rows = exact_rows(dataset)
    with atomic_write(path) as draft, draft.open("w", encoding="utf-8") as file:
        file.writelines(f"{json.dumps(row, ensure_ascii=False)}\n" for row in rows)
