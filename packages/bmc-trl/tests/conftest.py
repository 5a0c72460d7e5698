import pytest

from offprints.bmc_trl._cli.app import main
from testkit.commands import in_folder


@pytest.fixture
def command(tmp_path, monkeypatch):
    """Runs `bmc-trl` in a folder that holds `model` and `pairs.jsonl`."""
    monkeypatch.chdir(tmp_path)
    return in_folder(main, data="pairs.jsonl", out="out")
