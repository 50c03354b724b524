"""Quantizes one model with llama.cpp and with qconv at the same size, and lets llama-perplexity judge both.

With --trellis, qconv also quantizes with that codec. llama.cpp cannot run that, so `qconv eval` then judges all three.

Every finished step is kept under --work, so a second run only does what is missing. docs/benchmarks.md has the calls.
"""

import argparse
import json
import re
import resource
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import gguf

CHUNK_TOKENS = 512
PURE = "pure-"


@dataclass
class Text:
    """An evaluation text, given as NAME:CHUNKS:FILE."""

    name: str
    chunks: int
    path: Path

    @staticmethod
    def parse(argument: str) -> "Text":
        name, chunks, path = argument.split(":", 2)
        return Text(name, int(chunks), Path(path))


def step(record: Path, *command: object) -> dict[str, Any]:
    """Runs a command unless its record exists. The record holds its output and its time."""
    if not record.exists():
        print(record, file=sys.stderr)
        began, before = time.monotonic(), resource.getrusage(resource.RUSAGE_CHILDREN)
        run = subprocess.run(
            [str(part) for part in command], capture_output=True, text=True, errors="replace", check=False
        )
        if run.returncode != 0:
            sys.exit(f"{command[0]} failed:\n{run.stderr[-4000:]}")
        after = resource.getrusage(resource.RUSAGE_CHILDREN)
        cpu_seconds = after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime
        result = {"output": run.stdout + run.stderr, "seconds": time.monotonic() - began, "cpu_seconds": cpu_seconds}
        record.write_text(json.dumps(result))
    return dict(json.loads(record.read_text()))


def figure(output: str, label: str) -> float:
    found = re.search(label + r":\s*(-?[0-9.]+(?:e-[0-9]+)?)", output)
    if found is None:
        sys.exit(f"the judge printed no {label!r}:\n{output[-2000:]}")
    return float(found.group(1))


def tensor_bytes(path: Path) -> int:
    return sum(int(tensor.n_bytes) for tensor in gguf.GGUFReader(path).tensors)


class Comparison:
    def __init__(self, arguments: argparse.Namespace) -> None:
        self.arguments = arguments
        self.shared: Path = arguments.work / arguments.name
        self.folder: Path = self.shared / arguments.calibration.stem
        self.folder.mkdir(parents=True, exist_ok=True)
        self.bf16 = self.shared / "bf16.gguf"

    def llama(self, record: Path, tool: str, *options: object) -> dict[str, Any]:
        return step(record, self.arguments.llama_cpp / f"llama-{tool}", *options)

    def judge(self, model: Path, steps: list[dict[str, Any]]) -> dict[str, Any]:
        sizes = {"bytes": model.stat().st_size, "tensor_bytes": tensor_bytes(model)} if model.is_file() else {}
        kld = self.qconv_kld if self.arguments.trellis else self.llama_kld
        seconds = round(sum(taken["cpu_seconds"] for taken in steps))
        return {**sizes, "kld": {text.name: kld(model, text) for text in self.arguments.text}, "cpu_seconds": seconds}

    def qconv_kld(self, model: Path, text: Text) -> float:
        arguments = self.arguments
        options = ["--base", arguments.model, "--text", text.path, "--chunks", text.chunks]
        options += ["--threads", arguments.threads, "--json"]
        judged = step(model.with_suffix(f".{text.name}.eval.json"), arguments.qconv, "eval", model, *options)
        return figure(judged["output"], '"kld"')

    def llama_kld(self, model: Path, text: Text) -> float:
        base = self.shared / f"{text.name}.kld"
        options = ["-c", CHUNK_TOKENS, "-b", CHUNK_TOKENS, "-t", self.arguments.threads, "--kl-divergence-base", base]
        recording = ["-m", self.bf16, "-f", text.path, "--chunks", text.chunks]
        self.llama(base.with_suffix(".json"), "perplexity", *recording, *options)
        record = model.with_suffix(f".{text.name}.json")
        judged = self.llama(record, "perplexity", "-m", model, "--kl-divergence", *options)
        return figure(judged["output"], r"Mean\s+KLD")

    def with_llama_cpp(self, preset: str) -> dict[str, Any]:
        arguments, imatrix, model = self.arguments, self.folder / "imatrix.gguf", self.folder / f"llama-{preset}.gguf"
        convert = [arguments.converter, arguments.model, "--outtype", "bf16", "--outfile", self.bf16]
        calibrate = ["-m", self.bf16, "-f", arguments.calibration, "-c", CHUNK_TOKENS, "-b", CHUNK_TOKENS, "--no-ppl"]
        calibrate += ["--chunks", arguments.chunks, "-t", arguments.threads, "-o", imatrix]
        pure = ["--pure", "--token-embedding-type", "q8_0"] if preset.startswith(PURE) else []
        quantize = ["--imatrix", imatrix, *pure, self.bf16, model, preset.removeprefix(PURE), arguments.threads]
        steps = [
            step(self.bf16.with_suffix(".json"), sys.executable, *convert),
            self.llama(imatrix.with_suffix(".json"), "imatrix", *calibrate),
            self.llama(model.with_suffix(".json"), "quantize", *quantize),
        ]
        return self.judge(model, steps)

    def with_qconv(self, preset: str, peer: dict[str, Any], codec: str) -> dict[str, Any]:
        arguments = self.arguments
        has_one_type = preset.startswith(PURE) and not arguments.trellis
        artifact = self.folder / f"qconv-{'one-type' if has_one_type else codec}-{arguments.effort}-{preset}"
        model = artifact.with_suffix(".gguf")
        if has_one_type:
            target = ["--type", preset.removeprefix(PURE).lower(), "--set", "token_embd=q8_0"]
        else:
            target = ["--size", peer["tensor_bytes"], "--codec", codec]
        options = ["--calibration", arguments.calibration, "--calibration-tokens", arguments.chunks * CHUNK_TOKENS]
        options += ["--calibration-length", CHUNK_TOKENS, "--effort", arguments.effort, "--threads", arguments.threads]
        options += ["--eval-chunks", arguments.eval_chunks, "--json"]
        quantize = [arguments.qconv, "quantize", arguments.model, "-o", artifact, "--force", *target, *options]
        quantized = step(artifact.with_suffix(".json"), *quantize)
        if arguments.trellis:
            size = int(figure(quantized["output"], '"language_bytes"'))
            return {"tensor_bytes": size, **self.judge(artifact, [quantized])}
        step(artifact.with_suffix(".export.json"), arguments.qconv, "export", artifact, "-o", model, "--force")
        return self.judge(model, [quantized])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, help="a checkpoint folder")
    parser.add_argument("presets", nargs="+", help=f"llama-quantize's, such as Q4_K_M, or {PURE}IQ4_NL for one type")
    parser.add_argument("--name", required=True, help="the model's name in the results")
    parser.add_argument("--llama-cpp", type=Path, required=True, help="the folder of llama.cpp's binaries")
    parser.add_argument("--converter", type=Path, required=True, help="llama.cpp's convert_hf_to_gguf.py")
    parser.add_argument("--qconv", type=Path, help="without it, only llama.cpp runs")
    parser.add_argument("--trellis", action="store_true", help="compare both codecs; needs --qconv")
    parser.add_argument("--effort", default="normal")
    parser.add_argument("--eval-chunks", type=int, default=8, help="of qconv's own closing evaluation")
    parser.add_argument("--calibration", type=Path, required=True)
    parser.add_argument("--chunks", type=int, default=32, help=f"calibration chunks of {CHUNK_TOKENS} tokens")
    parser.add_argument("--text", type=Text.parse, action="append", required=True, metavar="NAME:CHUNKS:FILE")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--work", type=Path, required=True)
    arguments = parser.parse_args()
    comparison = Comparison(arguments)
    for preset in arguments.presets:
        row = {"model": arguments.name, "calibration": arguments.calibration.stem, "preset": preset}
        peer = comparison.with_llama_cpp(preset)
        codecs = ["gguf", "trellis"] if arguments.trellis else ["gguf"] if arguments.qconv else []
        ours = {f"qconv {codec}": comparison.with_qconv(preset, peer, codec) for codec in codecs}
        print(json.dumps({**row, "effort": arguments.effort, "llama.cpp": peer, **ours}), flush=True)


if __name__ == "__main__":
    main()
