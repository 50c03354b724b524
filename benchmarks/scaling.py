"""Measures what ten times the calibration text, and ten times the prompt, cost in processor time and peak memory.

Everything runs on one thread, and memory is anonymous memory as in heap.py. It prints a Markdown table, and needs Linux.
"""

import argparse
import json
import os
import random
import subprocess
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from calls import ask
from heap import SAMPLE_SECONDS, anonymous_mib
from serving import serve

PROSE = Path(__file__).parent.parent / "quantize/text/calibration/prose.jsonl"


@contextmanager
def peak_of(pid: int) -> Iterator[list[int]]:
    """The list's one item is the most MiB so far."""
    peak, done = [anonymous_mib(pid)], threading.Event()

    def sample() -> None:
        while not done.wait(SAMPLE_SECONDS):
            peak[0] = max(peak[0], anonymous_mib(pid))

    sampler = threading.Thread(target=sample)
    sampler.start()
    try:
        yield peak
    finally:
        done.set()
        sampler.join()


def processor_seconds(pid: int) -> float:
    fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


def quantize(qconv: Path, model: Path, text: Path, tokens: int) -> tuple[float, int]:
    command = [
        str(qconv.resolve()),
        "quantize",
        str(model),
        "-o",
        str(text.with_name("model")),
        "--force",
        "--threads",
        "1",
    ]
    options = ["--type", "q4_k", "--eval-chunks", "1", "--calibration-tokens", str(tokens)]
    process = subprocess.Popen(
        [*command, *options, "--calibration", text], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    )
    with peak_of(process.pid) as peak:
        _, status, usage = os.wait4(process.pid, 0)
    if status != 0:
        raise SystemExit(f"quantize failed on {tokens} tokens")
    return usage.ru_utime + usage.ru_stime, peak[0]


def prefill(qconv: Path, model: Path, words: list[str], tokens: int) -> tuple[float, int]:
    """The time leaves out loading the model, and the memory does not."""
    with serve(qconv, model, "--threads", "1") as server:
        ids = ask(server, "/tokenize", {"prompt": " ".join(words[:tokens])})["tokens"][:tokens]
        prompt = ask(server, "/detokenize", {"tokens": ids})["prompt"]
        time.sleep(0.1)
        used = processor_seconds(server.pid)
        with peak_of(server.pid) as peak:
            ask(server, "/v1/completions", {"prompt": prompt, "max_tokens": 1})
        return processor_seconds(server.pid) - used, peak[0]


def write_records(path: Path, words: list[str], megabytes: int) -> Path:
    chance = random.Random(1)
    block = "".join(json.dumps({"text": " ".join(chance.choices(words, k=200))}) + "\n" for _ in range(1000))
    block = block[: block.rindex("\n", 0, 10**6) + 1]
    with path.open("w") as file:
        file.writelines([block] * megabytes)
    return path


def row(name: str, results: list[tuple[float, int]]) -> None:
    (time_before, memory_before), (time_after, memory_after) = results
    times = f"{time_before:.2f} to {time_after:.2f} ({time_after / time_before:.1f} times)"
    print(f"| {name} | {times} | {memory_before} to {memory_after} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("qconv", type=Path)
    parser.add_argument("checkpoint", type=Path)
    parser.add_argument("--calibration-tokens", type=int, default=2048)
    parser.add_argument("--megabytes", type=int, default=20)
    parser.add_argument("--prompt-tokens", type=int, default=2048)
    arguments = parser.parse_args()
    qconv, checkpoint, tokens = arguments.qconv, arguments.checkpoint, arguments.calibration_tokens
    prose = [word for line in PROSE.read_text().splitlines() for word in json.loads(line)["text"].split()]
    words = random.Random(1).choices(prose, k=10 * arguments.prompt_tokens)

    print("| What grows | Processor seconds | Peak MiB |\n|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        os.environ["QCONV_HOME"] = folder
        sizes = [arguments.megabytes, 10 * arguments.megabytes]
        small, large = (write_records(Path(folder, f"{size}.jsonl"), prose, size) for size in sizes)
        base = quantize(qconv, checkpoint, small, tokens)
        row(
            f"Calibration tokens, {tokens:,} to {10 * tokens:,}",
            [base, quantize(qconv, checkpoint, small, 10 * tokens)],
        )
        row(
            f"The file they are taken from, {sizes[0]} to {sizes[1]} MB",
            [base, quantize(qconv, checkpoint, large, tokens)],
        )
        lengths = [arguments.prompt_tokens, 10 * arguments.prompt_tokens]
        results = [prefill(qconv, Path(folder, "model"), words, length) for length in lengths]
        row(f"Prompt tokens, {lengths[0]:,} to {lengths[1]:,}", results)


if __name__ == "__main__":
    main()
