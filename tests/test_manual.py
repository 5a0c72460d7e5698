"""The pages that list all packages, formats or flags leave none out."""

import re
import subprocess
import sys
from importlib import import_module
from pathlib import Path

import pytest

from offprints.shared.io.formats import Format

ROOT = Path(__file__).parents[1]


def text(path):
    return (ROOT / path).read_text(encoding="utf-8")


@pytest.mark.parametrize("page", ["README.md", "docs/choosing.md"])
def test_every_package_has_a_row(page):
    packages = {path.parent.name for path in ROOT.glob("packages/*/pyproject.toml")}
    assert set(re.findall(r"(?m)^\|.*packages/([\w-]+)/README", text(page))) == packages


def test_every_stored_format_is_listed_with_its_version():
    modules = [
        import_module(".".join(path.relative_to(source).with_suffix("").parts))
        for source in (ROOT / "shared/src", *ROOT.glob("packages/*/src"))
        for path in source.rglob("*.py")
        if "Format(" in text(path)
    ]
    values = [value for module in modules for value in vars(module).values()]
    values += [inner for value in values if isinstance(value, dict) for inner in value.values()]
    declared = {(kind.name, str(kind.version)) for kind in values if isinstance(kind, Format)}
    rows = re.findall(r"(?m)^\| (.*?) \| (\d+) \|", text("docs/formats.md"))
    listed = {(name, version) for names, version in rows for name in re.findall(r"`(.*?)`", names)}
    assert len(declared) > 50
    assert declared - listed == set()


def test_the_command_reference_explains_every_flag(tmp_path):
    folders = [tmp_path / path.parent.name for path in ROOT.glob("packages/*/pyproject.toml")]
    for folder in folders:
        folder.mkdir()
    subprocess.run([sys.executable, ROOT / "docs/command_reference.py", *folders], check=True)
    checked = 0
    for folder in folders:
        app = import_module(f"offprints.{folder.name.replace('-', '_')}._cli.app").app
        page = (folder / "commands.md").read_text("utf-8")
        for name in (name for name in app if not name.startswith("-")):
            section = page.split(f"\n## {folder.name} {name}\n")[1].split("\n## ")[0]
            for argument in app[name].assemble_argument_collection(parse_docstring=True):
                if argument.show and not argument.children:
                    flag = re.escape(argument.name)
                    assert re.search(rf"(?m)^\* `[^`]*{flag}\b[^`]*`: [^*\s]", section), (
                        name,
                        flag,
                    )
                    checked += 1
    assert checked > 1000
