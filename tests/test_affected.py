"""Which packages the workflow tests for a change."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
ALL = ["shared", *sorted(path.parent.name for path in ROOT.glob("packages/*/pyproject.toml"))]


@pytest.mark.parametrize(
    ("paths", "expected"),
    [
        (
            ["packages/sahara/README.md", "packages/mcci/tests/a.py", "docs/a.md"],
            ["mcci", "sahara"],
        ),
        (["README.md", "tests/test_manual.py", "packages/removed/pyproject.toml"], []),
        (["shared/src/offprints/shared/stats.py"], ALL),
        (["testkit/tiny.py"], ALL),
        (["pyproject.toml"], ALL),
    ],
)
def test_a_change_reaches_its_package_and_any_dependants(paths, expected):
    script = [sys.executable, ROOT / ".ci/affected.py"]
    printed = subprocess.check_output(script, input="\n".join(paths), text=True)
    assert json.loads(printed) == expected
