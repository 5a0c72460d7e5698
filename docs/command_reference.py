"""Write a page of commands and flags for each package: `python command_reference.py FOLDER...`."""

import sys
from importlib import import_module
from pathlib import Path

for folder in map(Path, sys.argv[1:]):
    app = import_module(f"offprints.{folder.name.replace('-', '_')}._cli.app").app
    page = app.generate_docs()
    # The list of commands that follows says the same, with a summary for each.
    contents = page[page.index("## Table of Contents") : page.index("**Commands**")]
    (folder / "commands.md").write_text(page.replace(contents, ""), "utf-8")
