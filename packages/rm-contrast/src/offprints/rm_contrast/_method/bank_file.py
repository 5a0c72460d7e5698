"""A bank's file. It is append-only JSON Lines, so a killed run loses no finished rewrite."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import BinaryIO

from offprints.shared.errors import InputError
from offprints.shared.io.atomic import atomic_write, naming_failures
from offprints.shared.io.formats import MALFORMED, Format, check_version

from .attributes import Attribute
from .request import Draft

FORMAT = Format("rm-contrast/bank", 1, ("offprints-rm-contrast",))


class BankFile:
    """The drafts and attributes of one rewriter. With no path, they are only held in memory."""

    def __init__(self, path: Path | None) -> None:
        self.path = path
        self.rewriter: str | None = None
        self.drafts: dict[str, Draft] = {}
        self.attributes: dict[str, Attribute] = {}
        self._has_header = False
        self._writer: BinaryIO | None = None
        # If the file does not end with a line feed: the offset at which its last valid line ends.
        self._truncate_at: int | None = None
        if path and path.exists() and (content := path.read_bytes()):
            self._read(path, content)

    def add_attribute(self, attribute: Attribute) -> None:
        if self.attributes.get(attribute.name) != attribute:
            self._append({"attribute": asdict(attribute)})
            self.attributes[attribute.name] = attribute

    def add_draft(self, key: str, draft: Draft, **labels: str) -> None:
        """Add a draft. A failed one stays out of the file, whose `labels` are for people."""
        if not draft.has_failed and self.drafts.get(key) != draft:
            entry = {"key": key, **labels, "text": draft.text, "fault": draft.fault}
            self._append({**entry, **({"verbatim": True} if draft.verbatim else {})})
        self.drafts[key] = draft

    def forget_failures(self) -> None:
        """Drop the failed drafts, of this process or in a file of release 0.1, to ask again."""
        self.drafts = {key: draft for key, draft in self.drafts.items() if not draft.has_failed}

    def close(self) -> None:
        """Close the file, which stays open from one addition to the next."""
        writer, self._writer = self._writer, None
        if writer and self.path:
            with naming_failures(self.path):
                writer.close()

    def _append(self, entry: dict[str, object]) -> None:
        if self.path is None:
            return
        with naming_failures(self.path):
            self._writer = self._writer or self._open(self.path)
            self._writer.write(f"{json.dumps(entry)}\n".encode())
            self._writer.flush()

    def _open(self, path: Path) -> BinaryIO:
        """The file, with its header, and ready for a new line."""
        if not self._has_header:
            header = FORMAT.document({"rewriter": self.rewriter})
            with atomic_write(path) as draft:
                draft.write_bytes(f"{json.dumps(header)}\n".encode())
            self._has_header = True
        writer = path.open("ab")
        if self._truncate_at is not None:
            writer.truncate(self._truncate_at)
            writer.write(b"\n")
            self._truncate_at = None
        return writer

    def _read(self, path: Path, content: bytes) -> None:
        header, *lines = content.split(b"\n")
        self._read_header(path, header)
        if not content.endswith(b"\n"):
            self._truncate_at = len(content)
        for number, line in enumerate(lines, 2):
            try:
                self._read_entry(line)
            except MALFORMED as error:
                if number <= len(lines):
                    raise InputError(
                        f"{path}, line {number}: this is no entry of a bank. Delete the line."
                    ) from error
                self._truncate_at = len(content) - len(line) - 1  # A half-written last line.

    def _read_header(self, path: Path, line: bytes) -> None:
        try:
            header = json.loads(line)
            self._has_header = header["format"] == FORMAT.name
            version, self.rewriter = int(header["version"]), header["data"]["rewriter"]
        except MALFORMED:
            self._has_header = False
        if not self._has_header:
            raise InputError(f"{path}: this is no bank of rewrites. Give another path.")
        check_version(path, version, FORMAT.version)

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
