"""Run a package's command, and the example in its README."""

import contextlib
import io
import re
from dataclasses import dataclass

import pytest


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
            assert word in self.err


def invoke(main, *arguments):
    out, err = io.StringIO(), io.StringIO()
    with (
        contextlib.redirect_stdout(out),
        contextlib.redirect_stderr(err),
        pytest.raises(SystemExit) as stop,
    ):
        main([str(argument) for argument in arguments])
    return Outcome(stop.value.code, out.getvalue(), err.getvalue())


def readme_examples(path):
    """Each `python` block that a `text` block follows, as (code, what it prints)."""
    pattern = r"```python\n((?:(?!```).)*)```\s+```text\n(.*?)```"
    return re.findall(pattern, path.read_text(encoding="utf-8"), flags=re.DOTALL)
