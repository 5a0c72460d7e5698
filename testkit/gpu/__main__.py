"""Run the CUDA tests and the GPU benchmarks in this environment, and write one JSON file.

It needs no network and no pretrained weights. The part "toy" is the benchmarks on a tiny model,
and the only one that runs without a card.
"""

import argparse
import json
import multiprocessing
import os
import subprocess
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import ExitStack
from importlib.metadata import version
from pathlib import Path
from xml.etree import ElementTree

from . import benchmarks
from .benchmarks import ROOT

FOLDERS = {path.name: path for path in [ROOT / "shared", *sorted(ROOT.glob("packages/*"))]}
NO_TESTS = 5  # Pytest's exit code.


def cuda_tests(name):
    """Run a package's tests that take `device`, and its main job in `tests/devices`."""
    paths = [FOLDERS[name] / "tests", *ROOT.glob(f"tests/devices/test_{name.replace('-', '_')}.py")]
    if not any("device" in file.read_text("utf-8") for file in paths[0].glob("*.py")):
        paths = paths[1:]
    if not paths:
        return {"passed": 0, "failed": []}
    with tempfile.TemporaryDirectory() as folder:
        report = Path(folder, "report.xml")
        command = [sys.executable, "-m", "pytest", "-q", "--cuda", "--tb=short", *paths]
        done = subprocess.run(
            [*command, f"--junitxml={report}", f"--basetemp={folder}/files"],
            cwd=ROOT,
            env=os.environ | {"OMP_NUM_THREADS": "1"},
            capture_output=True,
            text=True,
        )
        cases = list(ElementTree.parse(report).iter("testcase")) if report.exists() else []
    outcomes = [(case.get("name"), {part.tag for part in case}) for case in cases]
    failed = [test for test, tags in outcomes if tags & {"failure", "error"}]
    if done.returncode not in (0, NO_TESTS):
        print(done.stdout, done.stderr, file=sys.stderr)
        failed = failed or [f"pytest exited with {done.returncode}"]
    passed = sum(not tags & {"failure", "error", "skipped"} for _, tags in outcomes)
    print(f"{name}: {passed} passed, {len(failed)} failed", file=sys.stderr, flush=True)
    return {"passed": passed, "failed": failed}


def run_benchmarks(names, sizes):
    """Each package has a process. They start side by side, and then have the machine in turn."""
    spawn = multiprocessing.get_context("spawn")
    with ExitStack() as stack:
        processes = {name: stack.enter_context(ProcessPoolExecutor(1, spawn)) for name in names}
        for started in [one.submit(benchmarks.warm_up, name) for name, one in processes.items()]:
            started.exception()  # A failure comes again in `run`, which records it.
        for name, process in processes.items():
            for size in sizes:
                yield name, size, process.submit(benchmarks.run, name, size).result()
            process.shutdown()


def parse():
    parser = argparse.ArgumentParser("python -m testkit.gpu", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="PACKAGE", help="by default, all")
    parts = ["tests", "1B", "8B"]
    parser.add_argument("--parts", nargs="+", choices=[*parts, "toy"], default=parts)
    parser.add_argument("--out", type=Path, default=Path("runs/gpu.json"))
    options = parser.parse_args()
    if unknown := set(options.names) - set(FOLDERS):
        parser.error(f"there is no package {min(unknown)!r}, only {', '.join(FOLDERS)}")
    return options


def main():
    options = parse()
    # The trainers refuse several cards in one process.
    first_card = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    os.environ |= {"CUDA_VISIBLE_DEVICES": first_card, "HF_HUB_OFFLINE": "1"}
    import torch

    if not torch.cuda.is_available() and options.parts != ["toy"]:
        sys.exit("There is no CUDA device. Only `--parts toy` runs without one.")
    results = {
        "device": torch.cuda.get_device_name() if torch.cuda.is_available() else "cpu",
        "versions": {name: version(name) for name in ("torch", "transformers", "trl")},
        "tests": {},
        "benchmarks": [],
    }

    def save():
        options.out.parent.mkdir(parents=True, exist_ok=True)
        options.out.write_text(json.dumps(results, indent=1, ensure_ascii=False), "utf-8")

    names = options.names or list(FOLDERS)
    if "tests" in options.parts:
        with ThreadPoolExecutor(os.cpu_count()) as threads:
            results["tests"] = dict(zip(names, threads.map(cuda_tests, names), strict=True))
    save()
    sizes = [part for part in options.parts if part != "tests"]
    timed = [name for name in names if sizes and name in benchmarks.SCRIPTS]
    for name, size, rows in run_benchmarks(timed, sizes):
        results["benchmarks"] += [{"package": name, "size": size, **row} for row in rows]
        save()

    failures = sum(len(tests["failed"]) for tests in results["tests"].values())
    failures += sum("failure" in row for row in results["benchmarks"])
    print(f"{failures} failed. The results are in {options.out}.")
    sys.exit(bool(failures))


if __name__ == "__main__":
    main()
