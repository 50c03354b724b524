"""Measures what `qconv serve` spends on requests that it refuses, and the memory of log-probabilities. Linux only."""

import argparse
import http.client
import json
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from urllib.parse import urlsplit

from serving import Server, serve

OPTIONS = ("--context", 4096, "--parallel", 1, "--queue", 0, "--image-tokens", 0)
REPLY_TOKENS = 4000


def chat(text: str, **fields: object) -> bytes:
    return json.dumps({"messages": [{"role": "user", "content": text}], **fields}).encode()


def post(server: Server, body: bytes, status: int) -> http.client.HTTPResponse:
    connection = http.client.HTTPConnection(urlsplit(server.url).netloc)
    connection.request("POST", "/v1/chat/completions", body, {"Content-Type": "application/json"})
    response = connection.getresponse()
    if response.status != status:
        raise SystemExit(f"expected status {status}, and got {response.status}")
    return response


def measure(name: str, server: Server, bodies: list[bytes], status: int) -> None:
    before = server.peak_mib()
    began = time.perf_counter()
    with ThreadPoolExecutor(len(bodies)) as pool:
        list(pool.map(lambda body: post(server, body, status).read(), bodies))
    print(f"{name}: {time.perf_counter() - began:.2f} s, peak {server.peak_mib() - before:+.0f} MiB")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("qconv", type=Path)
    parser.add_argument("model", type=Path)
    arguments = parser.parse_args()
    words = "All work and no play. "
    with serve(arguments.qconv, arguments.model, *OPTIONS) as server:
        measure("a prompt of 15 MB", server, [chat(words * (15_000_000 // len(words)))], 400)
    with serve(arguments.qconv, arguments.model, "--parallel", 1, "--queue", 0) as server:
        running = post(server, chat("Hello!", stream=True, ignore_eos=True), 200)
        measure("32 prompts of 100 kB for a full queue", server, [chat(words * (100_000 // len(words)))] * 32, 429)
        running.close()
    with serve(arguments.qconv, arguments.model, *OPTIONS) as server:
        fields = {"ignore_eos": True, "max_tokens": REPLY_TOKENS}
        post(server, chat("Hello!", **fields), 200).read()
        with_top = chat("Hello!", logprobs=True, top_logprobs=20, **fields)
        measure(f"{REPLY_TOKENS} tokens with 20 log-probabilities each", server, [with_top], 200)


if __name__ == "__main__":
    main()
