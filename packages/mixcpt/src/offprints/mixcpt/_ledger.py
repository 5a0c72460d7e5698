"""A run's folder: which stages in it are done, which were begun, and which are another run's."""

import json
import shutil
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch.distributed as distributed

from offprints.shared.errors import InputError
from offprints.shared.io.cache import content_key
from offprints.shared.io.formats import Format, to_json
from offprints.shared.io.run_dir import REPLACEMENT_FOLDER

from ._formats import RUN

MANIFEST_FILE, FIGURE_FILE = "manifest.json", "forgetting.png"
STAGES = ("mixture", "cpt", "selection", "sft", "dpo")
_RECORD, _RECORD_FILE = Format("mixcpt/stage", 1), "stage.json"
_TRAINED = ("cpt", "sft", "dpo")


def rank_and_size() -> tuple[int, int]:
    """This process's number, and how many there are."""
    is_one = not (distributed.is_available() and distributed.is_initialized())
    return (0, 1) if is_one else (distributed.get_rank(), distributed.get_world_size())


def on_first_rank(action: Callable[[], object]) -> None:
    """Have one process act while any others wait."""
    rank, size = rank_and_size()
    if size > 1:
        distributed.barrier()
    if rank == 0:
        action()
    if size > 1:
        distributed.barrier()


class Ledger:
    """The stages of one run. Each has a folder, and a key for all that it follows from.

    Stages that replace another run's are made aside, and move into `out` at the `finish`.

    Args:
        out: The run's folder.
        causes: For each stage that this run has, in order, what it follows from besides the
            stages before, by name.
        machines: For each trained stage, what may differ once it is done, but not half way.
        overwrite: Whether trained stages with another key may be replaced.
    """

    def __init__(
        self,
        out: Path,
        causes: Mapping[str, Mapping[str, object]],
        machines: Mapping[str, Mapping[str, object]],
        *,
        overwrite: bool,
    ) -> None:
        self._out, self._machines, self._causes, so_far = out, machines, {}, {}
        for stage, own in causes.items():
            self._causes[stage] = so_far = so_far | json.loads(to_json(own))
        self._keys = {stage: content_key(own) for stage, own in self._causes.items()}
        if (out / MANIFEST_FILE).exists():
            RUN.read(out / MANIFEST_FILE)  # Refuses a file of that name that is not ours.
        self._homes = dict.fromkeys(STAGES, out)
        self._stale = list(filter(self._is_stale, STAGES))
        trained = list(filter(self._has_training, self._stale))
        if trained and not overwrite:
            raise InputError(
                f"{out / trained[0]} was trained in another way: {self._difference(trained[0])}. "
                "Change that back, write somewhere else, or add `overwrite` to redo the stages "
                "that differ."
            )
        aside = out / REPLACEMENT_FOLDER
        was_moving_in = (aside / MANIFEST_FILE).exists() and not (out / MANIFEST_FILE).exists()
        self._work = aside if trained or was_moving_in else out
        self._homes |= {stage: self._work for stage in STAGES if self.result(stage) is None}

    def folder(self, stage: str) -> Path:
        """Where a stage is until the `finish`."""
        return self._homes[stage] / stage

    def result(self, stage: str) -> Any:
        """What a stage of this run came to, or None if it is not done."""
        record = self._record(stage)
        return record["result"] if record and record["key"] == self._keys.get(stage) else None

    def do(self, stage: str, work: Callable[[Path], object]) -> Any:
        """A stage's result. Unless it is stored, all ranks call `work` on the stage's folder."""
        if self.result(stage) is None:
            on_first_rank(lambda: self._begin(stage))
            result = work(self.folder(stage))
            on_first_rank(lambda: self._write(stage, result))
        return self.result(stage)

    def finish(self, manifest: object) -> None:
        """Store the manifest. What was made aside then moves in, which takes no space."""
        RUN.write(self._work / MANIFEST_FILE, manifest)
        if self._work == self._out:
            return
        made = [s for s in STAGES if self._homes[s] == self._work and self.result(s) is not None]
        old = Path(tempfile.mkdtemp(dir=self._work))
        for name in (MANIFEST_FILE, FIGURE_FILE, *{*self._stale, *made}):
            if (self._out / name).exists():
                (self._out / name).rename(old / name)
        for name in (*made, MANIFEST_FILE):
            (self._work / name).rename(self._out / name)
        shutil.rmtree(self._work)

    def abandon(self, stage: str) -> None:
        """Delete a stage, and the folders that it leaves empty."""
        self._discard(stage)
        for folder in (self._work, self._out):
            if folder.exists() and not any(folder.iterdir()):
                folder.rmdir()

    def _begin(self, stage: str) -> None:
        # Trained stages go only once the new data has proved readable.
        for stale in filter(self._is_stale, ["mixture"] if stage == "mixture" else STAGES):
            self._discard(stale)
        if stage != "mixture":
            (self._work / MANIFEST_FILE).unlink(missing_ok=True)
        self._write(stage, None)

    def _discard(self, stage: str) -> None:
        """Delete a stage. Its record goes last, so that half of one is still known as ours."""
        folder = self.folder(stage)
        _RECORD.write(folder / _RECORD_FILE, {"key": None, "result": None})
        for path in folder.iterdir():
            if path.name != _RECORD_FILE:
                shutil.rmtree(path) if path.is_dir() else path.unlink()
        shutil.rmtree(folder)

    def _is_stale(self, stage: str) -> bool:
        folder, record = self.folder(stage), self._record(stage)
        if record is None:  # Only a draft of the record may be there, if the run died writing it.
            return folder.is_file() or any(folder.glob("[!.]*"))
        if record["key"] is None or record["key"] != self._keys.get(stage):
            return True
        return record["result"] is None and record["machine"] != self._machines.get(stage, {})

    def _has_training(self, stage: str) -> bool:
        """Whether a stale stage holds a model or a checkpoint. What is not ours is refused."""
        folder, record = self.folder(stage), self._record(stage)
        if record is None:
            raise InputError(f"{folder} is in the way. Move it, or write somewhere else.")
        return stage in _TRAINED and bool(record["result"] or any(folder.glob("checkpoint-*")))

    def _difference(self, stage: str) -> str:
        """The first cause of a stale stage that is not this run's."""
        record = self._record(stage)
        if stage not in self._causes or record["key"] is None:
            return "it is no stage of this run"
        for was, now in (
            (record["causes"], self._causes[stage]),
            (record["machine"], self._machines[stage]),
        ):
            for name in now | was:
                if was.get(name) != now.get(name):
                    values = [own.get(name, "not set") for own in (was, now)]
                    if any(isinstance(value, list | dict) for value in values):
                        return f"{name} changed"
                    return "{} was {}, and is now {}".format(name, *values)
        return "its record was edited"

    def _record(self, stage: str) -> Any:
        path = self.folder(stage) / _RECORD_FILE
        return _RECORD.read(path) if path.exists() else None

    def _write(self, stage: str, result: object) -> None:
        causes, machine = self._causes[stage], self._machines.get(stage, {})
        record = {"key": self._keys[stage], "causes": causes, "machine": machine, "result": result}
        _RECORD.write(self.folder(stage) / _RECORD_FILE, record)
