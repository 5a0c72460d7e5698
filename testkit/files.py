"""See what a folder holds, and make writing to it fail."""

import errno
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

from offprints.shared.io.formats import Format


def snapshot(folder):
    """The bytes of each file under a folder."""
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


@contextmanager
def failing_writes(name):
    """The disk is full when a result of this file name is stored."""
    write = Format.write

    def fail(self, path, data):
        if path.name == name:
            raise OSError(errno.ENOSPC, "No space left on device", str(path))
        write(self, path, data)

    with mock.patch.object(Format, "write", fail):
        yield
