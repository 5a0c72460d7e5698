"""The published table says what the tests beside this one show."""

import re
import runpy
from pathlib import Path

from testkit.families import FAMILIES

FOLDER = Path(__file__).parent


def test_each_package_has_a_row_with_exactly_its_refusals():
    page = (FOLDER.parents[1] / "docs/models.md").read_text("utf-8").partition("## Families")[2]
    header, _, *rows = (line.strip("| ").split(" | ") for line in re.findall(r"(?m)^\|.*", page))
    assert header[2:] == list(FAMILIES)
    published = {
        row[0]: {family for family, cell in zip(FAMILIES, row[2:], strict=True) if cell != "Yes"}
        for row in rows
    }
    tested = {
        path.stem.removeprefix("test_").replace("_", "-"): set(runpy.run_path(str(path))["REFUSED"])
        for path in FOLDER.glob("test_*.py")
        if path != Path(__file__)
    }
    assert published == tested
