"""Runs llama.cpp's server on loopback for the length of a check."""

import json
import socket
import subprocess
import tempfile
import time
import urllib.error
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

START_SECONDS = 300
REPLY_SECONDS = 300


class Client:
    def __init__(self, port: int) -> None:
        self.base = f"http://127.0.0.1:{port}"
        # A proxy named in the environment cannot reach this machine's loopback.
        self.opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def is_ready(self) -> bool:
        try:
            with self.opener.open(f"{self.base}/health", timeout=5):
                return True
        except OSError:
            return False

    def post(self, route: str, body: dict[str, Any]) -> Any:
        headers = {"Content-Type": "application/json"}
        request = urllib.request.Request(self.base + route, json.dumps(body).encode(), headers)
        try:
            with self.opener.open(request, timeout=REPLY_SECONDS) as response:
                return json.load(response)
        except urllib.error.HTTPError as error:
            raise SystemExit(f"{route} answered {error.code}: {error.read().decode(errors='replace')}") from error


@contextmanager
def reserved_port() -> Iterator[int]:
    """A port that a server can listen on, and that the system gives to nobody else meanwhile."""
    with socket.socket() as holder:
        for option in (socket.SO_REUSEADDR, socket.SO_REUSEPORT):
            holder.setsockopt(socket.SOL_SOCKET, option, 1)
        holder.bind(("127.0.0.1", 0))
        yield holder.getsockname()[1]


@contextmanager
def serve(llama_cpp: Path, model: Path, options: list[str]) -> Iterator[Client]:
    with reserved_port() as port, serve_on(port, llama_cpp, model, options) as client:
        yield client


@contextmanager
def serve_on(port: int, llama_cpp: Path, model: Path, options: list[str]) -> Iterator[Client]:
    command = [str(llama_cpp / "llama-server"), "--model", str(model), "--host", "127.0.0.1", "--port", str(port)]
    # One thread is the fastest for a tiny model on a busy machine.
    command += ["--threads", "1", "--parallel", "1", "--ctx-size", "2048", "--no-warmup", "--offline", *options]
    with tempfile.TemporaryFile() as log, subprocess.Popen(command, stdout=log, stderr=log) as server:
        try:
            client, deadline = Client(port), time.monotonic() + START_SECONDS
            while not client.is_ready():
                if server.poll() is not None or time.monotonic() > deadline:
                    log.seek(0)
                    raise SystemExit(f"llama-server did not start:\n{log.read().decode(errors='replace')[-4000:]}")
                time.sleep(0.1)
            yield client
        finally:
            server.kill()
