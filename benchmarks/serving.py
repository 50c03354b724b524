"""Starts `qconv serve` and times its replies as a client sees them."""

import json
import subprocess
import time
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path


@dataclass
class Server:
    url: str
    pid: int
    start_seconds: float

    def token_times(self, prompt: str | list[int], tokens: int, **sampling: float) -> list[float]:
        """When each piece of a streamed reply arrives, in seconds from the request."""
        request = {"prompt": prompt, "max_tokens": tokens, "ignore_eos": True, "stream": True, **sampling}
        opener, began = urllib.request.build_opener(urllib.request.ProxyHandler({})), time.perf_counter()
        with opener.open(f"{self.url}/completions", json.dumps(request).encode()) as reply:
            return [time.perf_counter() - began for line in reply if line.startswith(b"data: {")][:tokens]

    def peak_mib(self) -> float:
        """The most resident memory so far, mapped files included, plus what its children do not share. Linux only."""
        children = subprocess.run(["pgrep", "-P", str(self.pid)], capture_output=True, check=False).stdout.split()
        return status_mib(self.pid, "VmHWM") + sum(status_mib(int(child), "RssAnon") for child in children)


def status_mib(pid: int, field: str) -> float:
    lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(f"{field}:")) / 1024


@contextmanager
def serve(qconv: Path, model: Path, *options: object) -> Iterator[Server]:
    command = [str(part) for part in (qconv.resolve(), "serve", model, "--port", 0, "--json", *options)]
    began = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
        try:
            greeting = process.stdout.readline() if process.stdout else b""
            if not greeting:
                raise SystemExit(f"{' '.join(command)} did not start")
            yield Server(json.loads(greeting)["url"], process.pid, time.perf_counter() - began)
        finally:
            process.kill()
