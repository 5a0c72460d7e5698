"""Read changed paths from stdin, and write the packages whose tests they can affect, as JSON."""

import json
import sys
from pathlib import Path, PurePosixPath

FOLDERS = sorted(Path(__file__).parents[1].glob("packages/*/pyproject.toml"))
PACKAGES = ["shared", *(path.parent.name for path in FOLDERS)]
NO_PACKAGE = {"docs", "tests", "README.md", "mkdocs.yml"}  # The checks of every change cover these.

affected = set()
for line in sys.stdin.read().splitlines():
    top, *rest = PurePosixPath(line).parts
    if top == "packages":
        affected.add(rest[0])  # No package imports another.
    elif top not in NO_PACKAGE:
        affected.update(PACKAGES)
json.dump([name for name in PACKAGES if name in affected], sys.stdout)
