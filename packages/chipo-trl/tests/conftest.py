import pytest

from offprints.chipo_trl._cli.app import main
from testkit.commands import in_folder


@pytest.fixture
def command(tmp_path, monkeypatch):
    """Runs `chipo-trl` in a folder that holds `model` and `pairs.jsonl`."""
    monkeypatch.chdir(tmp_path)
    return in_folder(main, model="model", data="pairs.jsonl", out="out", learning_rate=0.01)
