"""A command's requests a second against a stub with 50 ms of latency, beside 32 bare threads."""

import json
import multiprocessing
import statistics
import subprocess
import sys
import tempfile
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler

import openai

from .servers import LoopbackServer

LATENCY, WORKERS, REPEATS = 0.05, 32, 3


def measure(module, arguments, answer, *, codes=(0, 1, 3)):
    """Print the median ratio of a few runs.

    A rate counts from the stub's first request to its last response, so it leaves out the start of
    Python, but no pause between requests.

    Args:
        module: The package, as in `python -m`.
        arguments: Given the stub's URL and an empty folder, it writes the input there and returns
            the command's arguments, without --workers and --out.
        answer: From a request to the response, as for `chat_stub`.
        codes: The exit codes of a run that worked.
    """
    rows = []
    with _stub(answer) as url:
        for _ in range(REPEATS):
            with tempfile.TemporaryDirectory() as folder:
                command = [sys.executable, "-m", module, *map(str, arguments(url, folder))]
                command += ["--workers", str(WORKERS), "--out", f"{folder}/out"]
                done = subprocess.run(command, capture_output=True, text=True, check=False)
            assert done.returncode in codes, done.stderr
            count, rate, at_once = _statistics(url)
            _bare_threads(url, count)
            bare = _statistics(url)[1]
            rows.append((rate / bare, count, rate, bare, at_once))
    _, count, rate, bare, at_once = statistics.median_low(rows)
    sys.stdout.write(
        f"{module}: {count:,} requests, at most {at_once} at once, {rate:.0f} a second against "
        f"{bare:.0f}: {rate / bare:.0%} ({min(rows)[0]:.0%} to {max(rows)[0]:.0%})\n"
    )


def _bare_threads(url, count):
    client = openai.OpenAI(base_url=url, api_key="none")
    request = {"model": "bare", "messages": [{"role": "user", "content": "Hello."}]}
    with ThreadPoolExecutor(WORKERS) as pool:
        list(pool.map(lambda _: client.chat.completions.create(**request), range(count)))


def _statistics(url):
    """The count and rate of requests since the last call, and the most that ran at once."""
    with urllib.request.urlopen(f"{url}/spans") as response:
        spans = json.load(response)
    edges = sorted([(start, 1) for start, _ in spans] + [(end, -1) for _, end in spans])
    running = most = 0
    for _, change in edges:
        most = max(most, running := running + change)
    return len(spans), len(spans) / (edges[-1][0] - edges[0][0]), most


@contextmanager
def _stub(answer):
    """It runs in a process of its own, so that it takes no time from a client's threads."""
    spans = []

    class Handler(BaseHTTPRequestHandler):
        protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

        def do_POST(self):
            start = time.monotonic()
            request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            status, body, _ = (200, {}, {}) if request["model"] == "bare" else answer(request)
            time.sleep(max(0, start + LATENCY - time.monotonic()))
            spans.append((start, time.monotonic()))
            self.send(status, body)

        def do_GET(self):
            taken = spans[:] if self.path.endswith("/spans") else []
            del spans[: len(taken)]
            self.send(200, taken)

        def send(self, status, body):
            content = json.dumps(body).encode()
            self.send_response(status)
            self.send_header("Content-Type", "application/json")
            self.send_header("Content-Length", len(content))
            self.end_headers()
            self.wfile.write(content)

        def log_message(self, *_):
            pass

    with LoopbackServer(("127.0.0.1", 0), Handler) as server:
        process = multiprocessing.get_context("fork").Process(target=server.serve_forever)
        process.start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/v1"
        finally:
            process.terminate()
