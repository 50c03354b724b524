"""Measures GGUF files with `qconv eval` and with llama-perplexity, and prints both KL divergences as a Markdown table.

Each tool compares with its own run of the unquantized model. Finished steps are kept under --work.
"""

import argparse
import json
from pathlib import Path

import gguf
from quality import CHUNK_TOKENS, figure, step


def block_types(path: Path) -> str:
    types = {tensor.tensor_type.name.lower() for tensor in gguf.GGUFReader(path).tensors}
    return ", ".join(sorted(types - {"f32"}))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("base", type=Path, help="the unquantized GGUF file")
    parser.add_argument("files", type=Path, nargs="+", help="what llama-quantize made of it")
    parser.add_argument("--qconv", type=Path, required=True)
    parser.add_argument("--llama-cpp", type=Path, required=True, help="the folder of llama.cpp's binaries")
    parser.add_argument("--text", type=Path, required=True)
    parser.add_argument("--chunks", type=int, default=2, help=f"of {CHUNK_TOKENS} tokens")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--work", type=Path, required=True)
    arguments = parser.parse_args()
    work: Path = arguments.work
    work.mkdir(parents=True, exist_ok=True)
    logits = work / f"{arguments.base.stem}.kld"
    perplexity = [arguments.llama_cpp / "llama-perplexity", "-c", CHUNK_TOKENS, "-b", CHUNK_TOKENS]
    perplexity += ["-t", arguments.threads, "--kl-divergence-base", logits]
    step(
        logits.with_suffix(".json"),
        *perplexity,
        "-m",
        arguments.base,
        "-f",
        arguments.text,
        "--chunks",
        arguments.chunks,
    )
    options = ["--base", arguments.base, "--text", arguments.text, "--chunks", arguments.chunks]
    options += ["--threads", arguments.threads, "--device", "cpu", "--json"]
    print("| File | Types | qconv | llama.cpp | Ratio |\n|---|---|---|---|---|")
    for file in arguments.files:
        judged = step(work / f"{file.stem}.llama.json", *perplexity, "-m", file, "--kl-divergence")
        theirs = figure(judged["output"], r"Mean\s+KLD")
        measured = step(work / f"{file.stem}.qconv.json", arguments.qconv, "eval", file, *options)
        ours = json.JSONDecoder().raw_decode(measured["output"])[0]["kld"]
        print(f"| {file.stem} | {block_types(file)} | {ours:.4g} | {theirs:.4g} | {ours / theirs:.2f} |", flush=True)


if __name__ == "__main__":
    main()
