import json

import pytest

from offprints.chipo_trl._cli import main
from testkit.commands import invoke
from testkit.tiny import tiny_model, tiny_pairs, tiny_tokenizer


@pytest.fixture
def command(tmp_path, monkeypatch):
    """Runs `chipo-trl` in a folder that holds `model` and `pairs.jsonl`."""
    monkeypatch.chdir(tmp_path)
    tiny_model().save_pretrained("model")
    tiny_tokenizer().save_pretrained("model")
    lines = [f"{json.dumps(row)}\n" for row in tiny_pairs()]
    (tmp_path / "pairs.jsonl").write_text("".join(lines))

    def run(name, *flags, **named):
        named = {
            "model": "model",
            "data": "pairs.jsonl",
            "out": "out",
            "learning_rate": 0.01,
            **named,
        }
        pairs = [(f"--{key.replace('_', '-')}", value) for key, value in named.items() if value]
        return invoke(main, name, *flags, *(part for pair in pairs for part in pair))

    return run
