"""Runs qconv and other engines in turn on the same weights, and prints medians and ratios as a Markdown table.

A peer is a folder with `llama-bench` and `llama-batched-bench`, from llama.cpp or a fork. It gets an artifact's GGUF
export, or the same GGUF file. Nothing drafts. Linux only.
"""

import argparse
import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

from serving import serve

PREFILL, DECODE = 512, 64
Figures = dict[str, float]


def run(*command: object) -> tuple[str, float]:
    """A command's output, and its peak resident memory in MiB."""
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        process = subprocess.Popen([str(part) for part in command], stdout=subprocess.PIPE, stderr=log, text=True)
        output = process.stdout.read() if process.stdout else ""
        _, status, usage = os.wait4(process.pid, 0)
        log.seek(0)
        if status != 0:
            sys.exit(f"{command[0]} failed:\n{log.read()[-2000:]}")
        return output, usage.ru_maxrss / 1024


def long_figures(context: int, prefill: float, decode: float, peak_mib: float) -> Figures:
    return {f"prefill of {context:,}": prefill, f"decode after {context:,}": decode, "peak MiB": peak_mib}


class Qconv:
    name = "qconv"

    def __init__(self, binary: Path, threads: int) -> None:
        self.binary, self.options = binary.resolve(), ["--device", "cpu", "--threads", threads, "--draft", 0]

    def short(self, model: Path, _export: Path) -> Figures:
        output, _ = run(self.binary, "bench", model, "--json", "--prefill", PREFILL, "--decode", DECODE, *self.options)
        report = json.loads(output)
        return {"prefill": report["prefill_tokens_per_s"], "decode": report["decode_tokens_per_s"]}

    def long(self, model: Path, _export: Path, context: int) -> Figures:
        """The prompt and the reply together fill the context. As in the peers' programs, there is no prompt cache and
        no vision tower."""
        prompt = random.Random(0).choices(range(2000), k=context - DECODE)
        options = ["--context", context, "--prompt-cache", 0, "--image-tokens", 0, *self.options]
        with serve(self.binary, model, *options) as server:
            times = server.token_times(prompt, DECODE, temperature=0)
            decode = (len(times) - 1) / (times[-1] - times[0])
            return long_figures(context, len(prompt) / times[0], decode, server.peak_mib())


class Peer:
    def __init__(self, argument: str, threads: int) -> None:
        self.name, folder = argument.split("=", 1)
        self.folder, self.threads = Path(folder), threads

    def short(self, _model: Path, export: Path) -> Figures:
        options = ["-m", export, "-t", self.threads, "-p", PREFILL, "-n", DECODE, "-r", 1, "-o", "json"]
        output, _ = run(self.folder / "llama-bench", *options)
        # ik_llama.cpp prints notes before and between the results.
        rates = [float(line.split(":")[1].strip(" ,")) for line in output.splitlines() if '"avg_ts"' in line]
        return dict(zip(["prefill", "decode"], rates, strict=True))

    def long(self, _model: Path, export: Path, context: int) -> Figures:
        options = ["-m", export, "-t", self.threads, "-tb", self.threads, "-c", context]
        options += ["-npp", context - DECODE, "-ntg", DECODE, "-npl", 1]
        output, peak_mib = run("sh", "-c", 'exec "$@" 2>&1', "sh", self.folder / "llama-batched-bench", *options)
        cells = [line for line in output.splitlines() if line.startswith("|")][-1].split("|")
        return long_figures(context, float(cells[6]), float(cells[8]), peak_mib)


def print_rows(model: Path, figures: dict[str, dict[str, list[float]]]) -> None:
    for measure, by_engine in figures.items():
        ours, *theirs = (statistics.median(runs) for runs in by_engine.values())
        cells = " | ".join(f"{value:,.{0 if value >= 100 else 1}f}" for value in (ours, *theirs))
        ratios = ", ".join(f"{ours / peer:.2f}" for peer in theirs)
        print(f"| {model.name} | {measure} | {cells} | {ratios} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", type=Path, nargs="+", help="artifacts or GGUF files")
    parser.add_argument("--qconv", type=Path, required=True)
    parser.add_argument("--peer", action="append", required=True, metavar="NAME=FOLDER")
    parser.add_argument("--threads", type=int, default=os.cpu_count())
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--context", type=int, default=8192)
    parser.add_argument("--long-rounds", type=int, default=1, help="rounds that fill the context")
    parser.add_argument("--work", type=Path, required=True, help="where the exports are kept")
    arguments = parser.parse_args()
    engines: list[Qconv | Peer] = [Qconv(arguments.qconv, arguments.threads)]
    engines += [Peer(peer, arguments.threads) for peer in arguments.peer]
    arguments.work.mkdir(parents=True, exist_ok=True)
    print(f"| Model | Measure | {' | '.join(engine.name for engine in engines)} | qconv over each |")
    print("|---" * (len(engines) + 3) + "|")
    for model in arguments.models:
        export = model if model.is_file() else arguments.work / f"{model.name}.gguf"
        if not export.exists():
            run(arguments.qconv.resolve(), "export", model, "-o", export, "--no-mtp")
        figures: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
        for is_long in [False] * arguments.rounds + [True] * arguments.long_rounds:
            for engine in engines:
                found = engine.long(model, export, arguments.context) if is_long else engine.short(model, export)
                print(model.name, engine.name, found, file=sys.stderr, flush=True)
                for measure, value in found.items():
                    figures[measure][engine.name].append(value)
        print_rows(model, figures)


if __name__ == "__main__":
    main()
