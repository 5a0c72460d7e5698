import os
import subprocess
import sys

import pytest

from offprints.shared.cli.user_code import load_function
from offprints.shared.io import identity
from offprints.shared.io.identity import function_identity, path_key

SOURCES = {
    "code": "def f(x): return x + {}",
    "default": "def f(x, n={}): return x + n",
    "global": "N = [{}]\ndef f(x): return [x + n for n in N]",
    "closure": "def make(n): return lambda x: x + n\nf = make({})",
    "helper": "def g(x): return x + {} if x else f(1)\ndef f(x): return g(x)",
    "partial": "from functools import partial\nf = partial(lambda n, x: x + n, {})",
    "cached": "from functools import cache\n@cache\ndef f(x): return x + {}",
    "object": "class F:\n def __init__(s): s.n = {}\n def __call__(s, x): return x + s.n\nf = F()",
    "method": "class F:\n def g(s): return {}\n def f(s, x): return s.g()\nf = F().f",
    "static": "class F:\n @staticmethod\n def g(): return {}\ndef f(x): return F.g()",
    "init": "class F:\n def __init__(s): s.n = {}\ndef f(x): return F().n",
    "factory": "from dataclasses import dataclass, field\n@dataclass\nclass F:\n"
    " n: int = field(default_factory=lambda: {})\ndef f(x): return F().n",
    "attribute": "def f(x): return f.n\nf.n = {}",
    "pattern": "import re\nP = re.compile('a' * 300 + '{}').search\ndef f(x): return P(x)",
    "set": "WORDS = set(['a', 'b', 'c', '{}'])\ndef f(x): return x in WORDS",
    "array": "import numpy as np\nW = np.arange(5000.); W[2000] = {}\ndef f(x): return np.exp(W)",
    "tensor": "import torch\nW = torch.zeros(5000); W[2000] = {}\ndef f(x): return W",
}


def identity_of(source, folder):
    (folder / "user.py").write_text(source)
    return function_identity(load_function(f"{folder / 'user.py'}:f", "--function"))


@pytest.mark.parametrize("name", SOURCES)
def test_a_functions_key_follows_what_it_computes_with_and_not_its_comments(name, tmp_path):
    first, second = (identity_of(SOURCES[name].format(n), tmp_path) for n in (1, 2))
    assert first.key != second.key
    assert first == identity_of(f"# A comment.\n{SOURCES[name].format(1)}", tmp_path)
    assert first.is_complete


def test_a_functions_key_follows_the_users_other_modules(tmp_path):
    keys = set()
    for number in (1, 2):
        (tmp_path / "users_helper.py").write_text(f"def g(): return {number}")
        keys.add(identity_of("import users_helper\nf = lambda: users_helper.g()", tmp_path).key)
        del sys.modules["users_helper"]
    assert len(keys) == 2


@pytest.mark.parametrize(
    "source",
    [
        "import urllib.request\ndef f(x): return urllib.request.urlopen(x)",
        "from subprocess import run\ndef f(x): return run(x)",
        "def f(x):\n import socket",
        "import numpy as np\ndef f(x): return np.genfromtxt('table')",
        "from numpy import load as get\ndef f(x): return get('table')",
        "def f(x): return open('table').read()",
        "import sqlite3\nC = sqlite3.connect(':memory:')\ndef f(x): return C.execute(x)",
    ],
)
def test_a_function_that_may_reach_outside_is_not_fully_identified(source, tmp_path):
    assert not identity_of(source, tmp_path).is_complete


def test_a_functions_key_is_the_same_in_another_process():
    script = "from offprints.shared.io.identity import function_identity as key\n"
    script += f"{SOURCES['set']}\nprint(key(f).key, key(lambda x: x in {{'a', 'b'}}).key)"
    keys = {
        subprocess.check_output(
            [sys.executable, "-c", script], env=os.environ | {"PYTHONHASHSEED": n}
        )
        for n in "12"
    }
    assert len(keys) == 1


@pytest.mark.parametrize("is_large", [False, True])
def test_a_folders_key_follows_its_files(is_large, tmp_path, monkeypatch):
    if is_large:
        monkeypatch.setattr(identity, "_MOST_HASHED_BYTES", 0)
    (tmp_path / "a").write_text("1")
    before = path_key(tmp_path)
    os.utime(tmp_path / "a", (0, 0))
    assert (path_key(tmp_path) != before) == is_large
    (tmp_path / "a").write_text("22")
    assert path_key(tmp_path) != before
