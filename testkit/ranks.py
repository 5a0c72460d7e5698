"""Run a script as two CPU ranks on loopback, with the variables that a launcher would set."""

import os
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

from .servers import free_port


def run_two_ranks(script, *arguments):
    environment = {
        **os.environ,
        "PYTHONPATH": str(Path(__file__).parents[1]),
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(free_port()),
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
        "WORLD_SIZE": "2",
        "LOCAL_WORLD_SIZE": "2",
        "OMP_NUM_THREADS": "1",
    }
    command = [sys.executable, *map(str, (script, *arguments))]
    with ExitStack() as stack:
        ranks = []
        for rank in "01":
            ranks.append(
                subprocess.Popen(command, env=environment | {"RANK": rank, "LOCAL_RANK": rank})
            )
            stack.callback(ranks[-1].kill)
        assert [rank.wait(timeout=600) for rank in ranks] == [0, 0]
