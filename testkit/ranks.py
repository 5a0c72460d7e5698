"""Run a script as two CPU ranks on loopback."""

import os
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

from .servers import free_port

_ENVIRONMENT = {
    "PYTHONPATH": os.pathsep.join(
        filter(None, [os.environ.get("PYTHONPATH"), str(Path(__file__).parents[1])])
    ),
    "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
    "OMP_NUM_THREADS": "1",
}


def run_two_ranks(script, *arguments):
    """With the variables that a launcher would set, which is quicker than starting one."""
    world = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    world |= {"WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2"}
    _run([([script, *arguments], world | {"RANK": rank, "LOCAL_RANK": rank}) for rank in "01"])


def run_two_machines(*arguments):
    """Through one `accelerate launch` each. Returns what each printed."""
    launch = [
        "-m",
        "accelerate.commands.launch",
        "--multi_gpu",
        "--num_machines=2",
        "--num_processes=2",
    ]
    launch += ["--main_process_ip=127.0.0.1", f"--main_process_port={free_port()}"]
    return _run([([*launch, f"--machine_rank={rank}", *arguments], {}) for rank in "01"])


def _run(commands):
    with ExitStack() as stack:
        processes, outputs = [], []
        for arguments, variables in commands:
            outputs.append(stack.enter_context(tempfile.TemporaryFile("w+", encoding="utf-8")))
            command = [sys.executable, *map(str, arguments)]
            environment = os.environ | _ENVIRONMENT | variables
            processes.append(subprocess.Popen(command, env=environment, stdout=outputs[-1]))
            stack.callback(processes[-1].terminate)  # A launcher passes this on to its ranks.
        assert [process.wait(timeout=600) for process in processes] == [0] * len(commands)
        for output in outputs:
            output.seek(0)
        return [output.read() for output in outputs]
