"""The examples that use several packages print what their page says."""

from pathlib import Path

import pytest

from testkit.commands import assert_prints, readme_examples

ALIGN, ADAPT = readme_examples(Path(__file__).parents[1] / "docs/together.md")


@pytest.mark.parametrize("code, shown", [ALIGN, ADAPT], ids=["align", "adapt"])
def test_an_example(code, shown, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert_prints(code, shown)
