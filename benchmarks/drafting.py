"""Measures what --draft auto costs on a model whose MTP head is never right.

Whole replies differ by more than that from one process and one second to the next. So each reply's time is compared
with its own plain steps: the sum of the gaps between tokens, over the sum of each gap's local median. The same figure
for --draft 0 shows how much of the excess is noise.
"""

import argparse
import json
import statistics
import subprocess
import time
import urllib.request
from itertools import pairwise
from pathlib import Path

NEIGHBOURS = 4


def token_times(qconv: Path, model: Path, draft: str, tokens: int) -> list[float]:
    """When each token of a fresh server's first reply arrives."""
    command = [str(qconv.resolve()), "serve", str(model), "--port", "0", "--draft", draft, "--json"]
    request = {"prompt": "Once upon a time", "max_tokens": tokens, "temperature": 0, "ignore_eos": True, "stream": True}
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as server:
        try:
            greeting = server.stdout.readline() if server.stdout else b""
            if not greeting:
                raise SystemExit(f"{' '.join(command)} did not start")
            reply = opener.open(f"{json.loads(greeting)['url']}/completions", json.dumps(request).encode())
            return [time.perf_counter() for line in reply if line.startswith(b"data: {")][:tokens]
        finally:
            server.kill()


def excess(times: list[float]) -> float:
    gaps = [later - earlier for earlier, later in pairwise(times)]
    windows = (gaps[max(0, index - NEIGHBOURS) : index + NEIGHBOURS + 1] for index in range(len(gaps)))
    return sum(gaps) / sum(statistics.median(window) for window in windows) - 1


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("qconv", type=Path)
    parser.add_argument("model", type=Path)
    parser.add_argument("--tokens", type=int, default=256)
    parser.add_argument("--runs", type=int, default=3)
    arguments = parser.parse_args()
    for draft in ["auto", "0"] * arguments.runs:
        times = token_times(arguments.qconv, arguments.model, draft, arguments.tokens)
        print(f"--draft {draft}: {excess(times):+.1%}", flush=True)


if __name__ == "__main__":
    main()
