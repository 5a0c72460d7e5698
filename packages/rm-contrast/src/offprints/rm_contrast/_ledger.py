"""A bank's file: JSON Lines that are only ever added to, so that a kill loses nothing written."""

import json
import os
from dataclasses import asdict
from pathlib import Path

from offprints.shared.errors import InputError
from offprints.shared.io.atomic import atomic_write
from offprints.shared.io.formats import MALFORMED, Format

from ._attributes import Attribute
from ._request import Draft

FORMAT = Format("rm-contrast/bank", 1, ("offprints-rm-contrast",))


class Ledger:
    """The drafts and attributes of one rewriter. With no path, they are only held in memory."""

    def __init__(self, path: Path | None) -> None:
        self.path = path
        self.rewriter: str | None = None
        self.drafts: dict[str, Draft] = {}
        self.attributes: dict[str, Attribute] = {}
        self._is_begun = False
        self._whole: int | None = None  # Where the last whole line ends, if another follows.
        if path and path.exists() and (content := path.read_bytes()):
            self._read(content)

    def add_attribute(self, attribute: Attribute) -> None:
        if self.attributes.get(attribute.name) != attribute:
            self._append({"attribute": asdict(attribute)})
            self.attributes[attribute.name] = attribute

    def add_draft(self, key: str, draft: Draft, **labels: str) -> None:
        """`labels` are for a person who reads the file."""
        if self.drafts.get(key) != draft:
            entry = {"key": key, **labels, "text": draft.text, "fault": draft.fault}
            self._append({**entry, **({"verbatim": True} if draft.verbatim else {})})
            self.drafts[key] = draft

    def _append(self, entry: dict[str, object]) -> None:
        if self.path is None:
            return
        if not self._is_begun:
            header = FORMAT.document({"rewriter": self.rewriter})
            with atomic_write(self.path) as draft:
                draft.write_bytes(f"{json.dumps(header)}\n".encode())
            self._is_begun = True
        mend = ""
        if self._whole is not None:
            os.truncate(self.path, self._whole)
            mend, self._whole = "\n", None
        with self.path.open("ab") as file:
            file.write(f"{mend}{json.dumps(entry)}\n".encode())

    def _read(self, content: bytes) -> None:
        header, *lines = content.split(b"\n")
        self._read_header(header)
        if not content.endswith(b"\n"):
            self._whole = len(content)
        for number, line in enumerate(lines, 2):
            try:
                self._read_entry(line)
            except MALFORMED as error:
                if number <= len(lines):
                    raise InputError(
                        f"{self.path}, line {number}: this is no entry of a bank. Delete the line."
                    ) from error
                self._whole = len(content) - len(line) - 1  # The kill came in the middle of it.

    def _read_header(self, line: bytes) -> None:
        try:
            header = json.loads(line)
            self._is_begun = header["format"] == FORMAT.name
            version, self.rewriter = int(header["version"]), header["data"]["rewriter"]
        except MALFORMED:
            self._is_begun = False
        if not self._is_begun:
            raise InputError(f"{self.path}: this is no bank of rewrites. Give another path.")
        if version > FORMAT.version:
            raise InputError(
                f"{self.path}: its format has version {version}, and this release reads up to "
                f"{FORMAT.version}. Upgrade the package."
            )

    def _read_entry(self, line: bytes) -> None:
        if not line.strip():
            return
        entry = json.loads(line)
        if "key" not in entry:
            self.attributes[entry["attribute"]["name"]] = Attribute(**entry["attribute"])
        elif isinstance(entry["text"], str) and isinstance(entry["fault"], str | None):
            self.drafts[entry["key"]] = Draft(entry["text"], entry["fault"], "verbatim" in entry)
        else:
            raise TypeError("the text or the fault is no string")
