"""Damage a good file in seeded ways, and see that its reader either reads it or names the fault.

Set OFFPRINTS_FUZZ=50 for fifty times as many tries.
"""

import json
import logging
import os
import random
import re
import traceback
import warnings
from pathlib import Path

from offprints.shared.errors import InputError

WORDS = [
    *(b"", b"0", b"-1", b"1", b"7", b"1.5", b"1e999", b"-0", b"nan", b"inf", b"99999999999"),
    *(b"9" * 30, b"9" * 5000, b"null", b"true", b"x", b"[]", b"{}", b'""', b'"', b"'", b"\\"),
    *(b",", b";", b"\t", b"\n", b"\r", b"\0", b"\xff", b"\xef\xbb\xbf", b"\\ud800", b"[" * 5000),
    *("²".encode(), "٣".encode(), "\u2028".encode()),
]
VALUES = [None, True, 0, -1, 7, 1.5, 10**30, 10**400, float("nan"), float("inf"), "", "x", "\ud800"]
VALUES += [[], [[]], [None], [0, "x"], {}, {"x": 1}]


def assert_reads_or_refuses(read, path, tries=150):
    """`read()` must work on the file as it is, and raise nothing but InputError on any damage."""
    path, faults, refusals = Path(path), {}, 0
    good = path.read_bytes()
    read()
    logging.disable(logging.WARNING)
    try:
        for seed in range(tries * int(os.environ.get("OFFPRINTS_FUZZ", 1))):
            content, change = _damage(good, random.Random(seed))
            path.write_bytes(content)
            try:
                with warnings.catch_warnings(action="ignore"):
                    read()
            except InputError:
                refusals += 1
            except Exception as error:
                frames = traceback.extract_tb(error.__traceback__)
                ours = [frame for frame in frames if "offprints" in frame.filename] or frames
                where = f"{Path(ours[-1].filename).name}:{ours[-1].lineno} {type(error).__name__}"
                faults.setdefault(where, f"{where} {error!s:.80} (seed {seed}: {change:.120})")
    finally:
        logging.disable(logging.NOTSET)
        path.write_bytes(good)
    assert not faults, "\n".join(faults.values())
    assert refusals, "No damage was noticed, so the file may not be the one that is read."


def _damage(good, chance):
    kind = chance.randrange(8)
    if kind < 4 and (changed := _damage_json(good, chance)):
        return changed
    if kind == 7:
        cut = chance.randrange(len(good))
        return good[:cut], f"cut at {cut}"
    if kind == 6:
        at, byte = chance.randrange(len(good)), chance.randbytes(1)
        return good[:at] + byte + good[at + 1 :], f"byte {at} is {byte}"
    if kind == 5:
        lines = good.splitlines(keepends=True)
        at, times = chance.randrange(len(lines)), chance.choice((0, 2))
        return b"".join(lines[:at] + [lines[at]] * times + lines[at + 1 :]), f"line {at} × {times}"
    found, word = chance.choice([*re.finditer(rb"[\w.+-]+|[^\w ]", good)]), chance.choice(WORDS)
    start, end = found.span()
    return good[:start] + word + good[end:], f"{good[max(start - 20, 0) : end]} ends {word[:20]}"


def _damage_json(good, chance):
    """Replace or delete one value of a JSON file, or of one line of JSON Lines."""
    for parts in ([good], good.splitlines()):
        try:
            documents = [json.loads(part) for part in parts]
        except ValueError:
            continue
        owner, keys = documents, [chance.randrange(len(documents))]
        while isinstance(node := owner[keys[-1]], dict | list) and node and chance.random() < 0.9:
            owner = node
            keys.append(chance.choice(list(node) if isinstance(node, dict) else range(len(node))))
        if chance.random() < 0.2:
            del owner[keys[-1]]
            change = f"{keys} deleted"
        else:
            owner[keys[-1]] = chance.choice(VALUES)
            change = f"{keys} is {owner[keys[-1]]!r:.20}"
        return "\n".join(map(json.dumps, documents)).encode(), change
    return None
