import json
from pathlib import Path

import datasets
import pytest

from offprints.mixcpt._cli.app import main
from testkit.commands import in_folder
from testkit.tiny import tiny_pairs

datasets.disable_progress_bars()


@pytest.fixture
def command(tmp_path, monkeypatch):
    """Runs `mixcpt` beside `model`, `docs/`, `instructions.jsonl` and `pairs.jsonl`."""
    monkeypatch.chdir(tmp_path)
    Path("docs").mkdir()
    for number, row in enumerate(tiny_pairs(6, seed=1, prompt=(30, 90))):
        Path(f"docs/{number}.md").write_text(f"{row['prompt']}\n")
    rows = [{"prompt": r["prompt"], "completion": r["chosen"]} for r in tiny_pairs(10, seed=2)]
    Path("instructions.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    return in_folder(main, out="out")
