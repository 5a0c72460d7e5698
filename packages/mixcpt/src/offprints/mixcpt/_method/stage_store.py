"""A run's folder, with a subfolder for each stage that is finished, unfinished or out of date."""

import json
import shutil
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from accelerate import PartialState

from offprints.shared.errors import InputError
from offprints.shared.io.cache import content_key
from offprints.shared.io.formats import Format, to_json
from offprints.shared.io.run_dir import REPLACEMENT_FOLDER

from .formats import FIGURE_FILE, MANIFEST_FILE, RUN, STAGES

_RECORD, _RECORD_FILE = Format("mixcpt/stage", 2), "stage.json"
_TRAINED = ("cpt", "sft", "dpo")


def on_main_process(action: Callable[[], object]) -> None:
    """Run `action` on the main process, with a barrier for all processes before and after it."""
    state = PartialState()
    state.wait_for_everyone()
    if state.is_main_process:
        action()
    state.wait_for_everyone()


def unfinished_dependencies(out: Path, stage: str) -> dict[str, Any]:
    """What a finished stage depends on, if the run that it belongs to is not finished."""
    path = out / stage / _RECORD_FILE
    if (out / MANIFEST_FILE).exists() or not path.is_file():
        return {}
    record = _RECORD.read(path)
    return {} if record["result"] is None else record["causes"]


class StageStore:
    """The stages of one run. Each has a folder, and a key that hashes all it depends on.

    Stages that replace another run's are built in a staging folder, and `finish` moves them into
    `out`. So the old run stays whole until the new one is.

    Args:
        out: The run's folder.
        dependencies: For each stage of this run, in order, the named inputs and options that it
            depends on. Those of the earlier stages are added.
        machines: For each trained stage, the precision and number of processes. A finished stage
            is reused if these change, but an unfinished one cannot resume.
        overwrite: Whether trained stages with another key may be replaced.
    """

    def __init__(
        self,
        out: Path,
        dependencies: Mapping[str, Mapping[str, object]],
        machines: Mapping[str, Mapping[str, object]],
        *,
        overwrite: bool,
    ) -> None:
        self._out, self._machines, self._dependencies, so_far = out, machines, {}, {}
        for stage, added in dependencies.items():
            self._dependencies[stage] = so_far = so_far | json.loads(to_json(added))
        self._keys = {stage: content_key(inputs) for stage, inputs in self._dependencies.items()}
        if (out / MANIFEST_FILE).exists():
            RUN.read(out / MANIFEST_FILE)  # Refuses a file of that name that is not ours.
        self._parents = dict.fromkeys(STAGES, out)
        self._stale = list(filter(self._is_stale, STAGES))
        trained = list(filter(self._has_training, self._stale))
        if trained and not overwrite:
            raise InputError(
                f"{out / trained[0]} was trained in another way: {self._difference(trained[0])}. "
                "Change that back, write somewhere else, or add `overwrite` to redo the stages "
                "that differ."
            )
        staging = out / REPLACEMENT_FOLDER
        was_moving_in = (staging / MANIFEST_FILE).exists() and not (out / MANIFEST_FILE).exists()
        self._work_dir = staging if trained or was_moving_in else out
        self._parents |= {stage: self._work_dir for stage in STAGES if self.result(stage) is None}

    def folder(self, stage: str) -> Path:
        """A stage's folder: in `out`, or in the staging folder until `finish`."""
        return self._parents[stage] / stage

    def result(self, stage: str) -> Any:
        """A stage's stored result, or None if it is unfinished or belongs to another run."""
        record = self._record(stage)
        return record["result"] if record and record["key"] == self._keys.get(stage) else None

    def run(self, stage: str, work: Callable[[Path], object]) -> Any:
        """A stage's result. Unless it is stored, all ranks call `work` on the stage's folder."""
        if self.result(stage) is None:
            on_main_process(lambda: self._begin(stage))
            result = work(self.folder(stage))
            on_main_process(lambda: self._write(stage, result))
        return self.result(stage)

    def finish(self, manifest: object) -> None:
        """Store the manifest, and move any staged stages into `out` by renaming them."""
        RUN.write(self._work_dir / MANIFEST_FILE, manifest)
        if self._work_dir == self._out:
            return
        made = [
            s for s in STAGES if self._parents[s] == self._work_dir and self.result(s) is not None
        ]
        old = Path(tempfile.mkdtemp(dir=self._work_dir))
        for name in (MANIFEST_FILE, FIGURE_FILE, *{*self._stale, *made}):
            if (self._out / name).exists():
                (self._out / name).rename(old / name)
        for name in (*made, MANIFEST_FILE):
            (self._work_dir / name).rename(self._out / name)
        shutil.rmtree(self._work_dir)

    def abandon(self, stage: str) -> None:
        """Delete a stage, and the folders that it leaves empty."""
        self._discard(stage)
        for folder in (self._work_dir, self._out):
            if folder.exists() and not any(folder.iterdir()):
                folder.rmdir()

    def _begin(self, stage: str) -> None:
        # Trained stages go only once the new data has proved readable.
        for stale in filter(self._is_stale, ["mixture"] if stage == "mixture" else STAGES):
            self._discard(stale)
        if stage != "mixture":
            (self._work_dir / MANIFEST_FILE).unlink(missing_ok=True)
        self._write(stage, None)

    def _discard(self, stage: str) -> None:
        """Delete a stage. Its record goes last, so a half-deleted folder is still recognised."""
        folder = self.folder(stage)
        _RECORD.write(folder / _RECORD_FILE, {"key": None, "result": None})
        for path in folder.iterdir():
            if path.name != _RECORD_FILE:
                shutil.rmtree(path) if path.is_dir() else path.unlink()
        shutil.rmtree(folder)

    def _is_stale(self, stage: str) -> bool:
        """Whether a stage's folder holds something that this run can neither reuse nor resume."""
        folder, record = self.folder(stage), self._record(stage)
        if record is None:  # Only a draft of the record may be there, if the run died writing it.
            return folder.is_file() or any(folder.glob("[!.]*"))
        if record["key"] is None or record["key"] != self._keys.get(stage):
            return True
        return record["result"] is None and record["machine"] != self._machines.get(stage, {})

    def _has_training(self, stage: str) -> bool:
        """Whether a stale stage holds a model or checkpoint. One with no record is refused."""
        folder, record = self.folder(stage), self._record(stage)
        if record is None:
            raise InputError(f"{folder} is in the way. Move it, or write somewhere else.")
        return stage in _TRAINED and bool(record["result"] or any(folder.glob("checkpoint-*")))

    def _difference(self, stage: str) -> str:
        """In words, the first dependency in which a stale stage differs from this run."""
        record = self._record(stage)
        if stage not in self._dependencies or record["key"] is None:
            return "it is no stage of this run"
        for was, now in (
            (record["causes"], self._dependencies[stage]),
            (record["machine"], self._machines[stage]),
        ):
            for name in now | was:
                if was.get(name) != now.get(name):
                    values = [side.get(name, "not set") for side in (was, now)]
                    if name not in was and isinstance(now[name], list):
                        return f"{name} was not recorded"
                    if any(isinstance(value, list | dict) for value in values):
                        return f"{name} changed"
                    return "{} was {}, and is now {}".format(name, *values)
        return "its record was edited"

    def _record(self, stage: str) -> Any:
        path = self.folder(stage) / _RECORD_FILE
        return _RECORD.read(path) if path.exists() else None

    def _write(self, stage: str, result: object) -> None:
        dependencies, machine = self._dependencies[stage], self._machines.get(stage, {})
        record = {
            "key": self._keys[stage],
            "causes": dependencies,
            "machine": machine,
            "result": result,
        }
        _RECORD.write(self.folder(stage) / _RECORD_FILE, record)
