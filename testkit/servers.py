"""Servers on loopback: a stub of the chat completions API that follows a script."""

import json
import socket
import threading
import time
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class LoopbackServer(ThreadingHTTPServer):
    request_queue_size = 256  # The default drops some of 32 connections that come at once.


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def completion(text, finish_reason="stop", *, model=None, prompt_tokens=None, **message):
    """An answer for `chat_stub`. `message` has more fields, such as `reasoning_content`."""
    message = {"role": "assistant", "content": text, **message}
    body = {"choices": [{"index": 0, "message": message, "finish_reason": finish_reason}]}
    body |= {"model": model} if model else {}
    if prompt_tokens:
        body["usage"] = {"prompt_tokens": prompt_tokens, "completion_tokens": 1}
    return 200, body, {}


def failure(status, message="no", **headers):
    return status, {"error": {"message": message}}, {"retry-after-ms": "1", **headers}


@contextmanager
def chat_stub(script, headers_seen=None):
    """Give the stub's URL and the requests that it has had.

    `script` is a list of answers, or a function from a request to one. An answer is (status, body,
    headers), or None to hang up.
    """
    seen = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            request |= {"path": self.path, "key": self.headers["Authorization"], "at": time.time()}
            seen.append(request)
            if headers_seen is not None:
                headers_seen.append(dict(self.headers))
            answer = script(request) if callable(script) else script[len(seen) - 1]
            if answer is None:
                return
            status, body, headers = answer
            content = json.dumps(body).encode()
            self.send_response(status)
            fixed = {"Content-Type": "application/json", "Content-Length": len(content)}
            for name, value in {**fixed, **headers}.items():
                if value is not None:
                    self.send_header(name, value)
            self.end_headers()
            self.wfile.write(content)

        def log_message(self, *_):
            pass

    with LoopbackServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/v1", seen
        finally:
            server.shutdown()
