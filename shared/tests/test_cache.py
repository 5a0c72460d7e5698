import json
import math
import sqlite3
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from offprints.shared.errors import InputError
from offprints.shared.io.cache import Cache, content_key
from offprints.shared.io.formats import Format
from testkit.fuzz import assert_reads_or_refuses


@pytest.mark.parametrize("value", [[1.5, -math.inf], {"a": "χ\n"}, b"\0\n", 0, False])
def test_a_value_is_on_disk_at_once_and_is_found_by_content(value, tmp_path):
    reader = Cache(tmp_path / "new")
    assert reader.get("absent") is None and not (tmp_path / "new").exists()
    Cache(tmp_path / "new").put({"beta": 0.1, "seed": 0}, value)
    assert reader.get({"seed": 0, "beta": 0.1}) == value
    assert reader.get({"seed": 1, "beta": 0.1}) is None


def test_the_latest_value_wins_and_one_cut_short_costs_no_other(tmp_path):
    cache = Cache(tmp_path)
    for key, value in [("a", 1), ("a", 2), ("b", [3, 4])]:
        cache.put(key, value)
    path = tmp_path / "cache.jsonl"
    path.write_bytes(path.read_bytes()[:-3])
    Cache(tmp_path).put("c", 5)
    assert [Cache(tmp_path).get(key) for key in "abc"] == [2, None, 5]


def test_threads_lose_nothing(tmp_path):
    cache = Cache(tmp_path)
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda number: cache.put(number, "x" * number), range(300)))
    assert [cache.get(number) for number in range(300)] == ["x" * number for number in range(300)]


@pytest.mark.parametrize("on_disk", [False, True])
def test_fill_computes_each_new_item_once_and_tries_failures_again(on_disk, tmp_path):
    cache, asked = Cache(tmp_path if on_disk else None), []

    def halve(items):
        asked.append(items)
        yield {index: None if item % 2 else item // 2 for index, item in enumerate(items)}

    assert cache.fill("halve", [2, 3, 2], halve) == [1, None, 1]
    assert cache.fill("halve", [4, 3, 2], halve) == [2, None, 1]
    assert asked == [[2, 3], [4, 3]]


def test_what_cannot_be_identified_is_kept_only_until_the_run_finishes(tmp_path):
    with pytest.raises(KeyboardInterrupt), Cache(tmp_path).until_finished("run") as replies:
        replies.put("question", "old")
        raise KeyboardInterrupt
    with Cache(tmp_path).until_finished("another") as replies:
        assert replies.get("question") is None
    with Cache(tmp_path).until_finished("run") as replies:
        assert replies.get("question") == "old"
    with Cache(tmp_path).until_finished("run") as replies:
        assert replies.get("question") is None
    assert not list(tmp_path.iterdir())


def test_version_1_is_still_read(tmp_path):
    Format("offprints/cache", 1).write(tmp_path / f"{content_key('a')}.json", [1])
    with closing(sqlite3.connect(tmp_path / "cache.sqlite")) as database, database:
        database.execute("CREATE TABLE pieces (key TEXT PRIMARY KEY, value)")
        rows = [(content_key("b"), "[2]"), (content_key("c"), b"3")]
        database.executemany("INSERT INTO pieces VALUES (?, ?)", rows)
    assert [Cache(tmp_path).get(key) for key in "abcd"] == [[1], [2], b"3", None]


@pytest.mark.parametrize(
    ("header", "message"),
    [({"text": "mine"}, "no offprints/cache"), ({"format": "offprints/cache", "version": 3}, "Up")],
)
def test_another_programs_file_or_a_later_version_is_left_alone(header, message, tmp_path):
    (tmp_path / "cache.jsonl").write_text(json.dumps(header))
    with pytest.raises(InputError, match=message):
        Cache(tmp_path).put("a", 1)
    assert json.loads((tmp_path / "cache.jsonl").read_text()) == header


def test_a_damaged_cache_is_read_or_refused(tmp_path):
    Cache(tmp_path).put("a", b"bytes")
    assert_reads_or_refuses(lambda: Cache(tmp_path).get("a"), tmp_path / "cache.jsonl")


@pytest.mark.parametrize(
    ("error", "is_audited", "is_kept"),
    [
        (KeyboardInterrupt, True, True),
        (ConnectionError, True, True),
        (ValueError, True, False),
        (ValueError, False, True),
    ],
)
def test_an_audit_resumes_only_from_an_interruption(error, is_audited, is_kept, tmp_path):
    def attempt(key, ending):
        with Cache(tmp_path).until_finished("run", is_audited=is_audited) as answers:
            answers.put(key, "answer")
            raise ending

    for key, ending in (("first", KeyboardInterrupt), ("second", error)):
        with pytest.raises(ending):
            attempt(key, ending)
    with Cache(tmp_path).until_finished("run") as answers:
        assert (answers.get("first"), bool(answers.get("second"))) == ("answer", is_kept)
