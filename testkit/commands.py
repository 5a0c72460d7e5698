"""Run a package's command, and the example in its README."""

import contextlib
import io
import json
import re
from dataclasses import dataclass
from pathlib import Path

import pytest

from offprints.shared.io.claim import OWNERS, OWNERS_FILE


@dataclass
class Outcome:
    code: int
    out: str
    err: str

    def assert_refused(self, *words):
        """Exit code 2, no output, and one line that holds all the words."""
        assert (self.code, self.out) == (2, ""), self
        assert len(self.err.splitlines()) == 1, self.err
        assert "--debug" not in self.err, self.err
        for word in words:
            assert word in self.err, self.err


def invoke(main, *arguments):
    arguments = list(map(str, arguments))
    folder = Path(arguments[arguments.index("--out") + 1]) if "--out" in arguments[:-1] else None
    before = _files_in(folder)
    out, err = io.StringIO(), io.StringIO()
    with (
        contextlib.redirect_stdout(out),
        contextlib.redirect_stderr(err),
        pytest.raises(SystemExit) as stop,
    ):
        main(arguments)
    if folder and (folder / OWNERS_FILE).exists():
        unguarded = _files_in(folder) - before - OWNERS.read(folder / OWNERS_FILE)["files"].keys()
        assert not unguarded, f"{unguarded} must be among the command's patterns in `saves`"
    return Outcome(stop.value.code, out.getvalue(), err.getvalue())


def _files_in(folder):
    """Those that a run could replace. The others are only added to, or get a new name."""
    paths = folder.glob("[!.]*") if folder and folder.is_dir() else ()
    kept = re.compile(
        r"(run|unfinished)\.json|(cache|bank|replies|unfinished-\w+)\.jsonl|(queue(-\d+)?|llm-labels)\.csv"
    )
    return {path.name for path in paths if path.is_file() and not kept.fullmatch(path.name)}


def in_folder(main, **defaults):
    """Put `model` and `pairs.jsonl` into this folder, and give a way to run commands on them."""
    from .tiny import tiny_model, tiny_pairs, tiny_tokenizer  # Not every package has torch.

    tiny_model().save_pretrained("model")
    tiny_tokenizer().save_pretrained("model")
    Path("pairs.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in tiny_pairs()))

    def run(name, *flags, **named):
        named = {**defaults, **named}
        pairs = [(f"--{key.replace('_', '-')}", value) for key, value in named.items() if value]
        return invoke(main, name, *flags, *(part for pair in pairs for part in pair))

    return run


def assert_prints(code, shown):
    """The code's last lines are those shown, with decimals that may differ in the second place."""
    with contextlib.redirect_stdout(io.StringIO()) as out:
        exec(code, {})
    printed = "".join(out.getvalue().splitlines(keepends=True)[-shown.count("\n") :])
    number = re.compile(r"-?\d+\.\d+")
    assert number.sub("", printed) == number.sub("", shown), printed
    found, expected = ([float(text) for text in number.findall(out)] for out in (printed, shown))
    assert found == pytest.approx(expected, abs=0.011), printed


def readme_examples(path):
    """Each `python` block that a `text` block follows, as (code, what it prints)."""
    pattern = r"```python\n((?:(?!```).)*)```\s+```text\n(.*?)```"
    return re.findall(pattern, path.read_text(encoding="utf-8"), flags=re.DOTALL)


def result_on(device, dtype, main, *arguments):
    """The `data` that a command prints with `--json`, `--device` and `--dtype`."""
    outcome = invoke(main, *arguments, "--json", "--device", device, "--dtype", dtype)
    assert outcome.code != 2, outcome.err
    return json.loads(outcome.out)["data"]
