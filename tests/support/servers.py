"""Servers on loopback: the real tool server, and simulations of services that tests cannot reach."""

import contextlib
import json
import os
import re
import socket
import subprocess
import sys
import threading
import urllib.error
import urllib.request
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace


@contextlib.contextmanager
def started(*words, **environment):
    """Start a strop command, and yield it once it has printed a line that ends in its URL."""
    command = [sys.executable, "-m", "strop", *map(str, words)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen(command, **pipes, text=True, env=os.environ | environment) as process:
        try:
            said = ""
            while not (url := re.search(r"http://127\S+$", said)):
                line = process.stdout.readline()
                said += line
                assert line, said
            threading.Thread(target=_pass_on, args=(process.stdout,), daemon=True).start()
            yield SimpleNamespace(url=url[0], said=said, process=process)
        finally:
            process.terminate()


def _pass_on(lines):
    with contextlib.suppress(ValueError):  # the pipe has been closed
        for line in lines:
            print(line, end="", file=sys.stderr)


def tool_server(*words, **environment):
    return started("tools", "serve", "--port", "0", *words, **environment)


@contextlib.contextmanager
def simulated(answer, retry_after="0"):
    """Run a simulated service, and yield its `url` and the `requests` that it has had.

    `answer(request)` returns JSON, or a status and JSON, or None to stall.
    """
    requests = []
    over = threading.Event()

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))) or "null")
            request = SimpleNamespace(path=self.path, headers=self.headers, body=body)
            requests.append(request)
            reply = answer(request)
            if reply is None:
                return over.wait(60)
            status, value = reply if isinstance(reply, tuple) else (200, reply)
            self.send_response(status)
            self.send_header("Retry-After", retry_after)
            self.end_headers()
            self.wfile.write(json.dumps(value).encode())

        do_GET = do_POST

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield SimpleNamespace(url=f"http://127.0.0.1:{server.server_port}", requests=requests)
        finally:
            over.set()
            server.shutdown()


@contextlib.contextmanager
def closed_port():
    """Yield a URL that refuses connections. We hold its port, so that nothing else can be listening on it."""
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{held.getsockname()[1]}"


def completion(text):
    """Return a chat completion with this text, in OpenAI's format."""
    return {"choices": [{"message": {"role": "assistant", "content": text}}]}


def ask(url, body=None, timeout=60, **headers):
    """POST the body, or without one GET, and return the status and the JSON."""
    data = None if body is None else json.dumps(body).encode()
    request = urllib.request.Request(url, data, {"Content-Type": "application/json", **headers})
    try:
        response = urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=timeout)
    except urllib.error.HTTPError as error:
        response = error
    with response:
        return response.status, json.load(response)
