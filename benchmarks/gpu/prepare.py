"""Builds a folder that checks, times and tunes qconv on a GPU, given only Python 3 and NVIDIA's driver."""

from __future__ import annotations

import argparse
import json
import lzma
import os
import shutil
import subprocess
import sys
import tarfile
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import correctness
import tuning

HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[1]
SCRIPTS = ["run.py", "archive.py", "steps.py", "correctness.py", "timings.py", "torch_rates.py", "tuning.py"]
# Texts in the names of the programs that `run.py --small` launches.
SMALL_PROGRAMS = ["rows", "experts", "sampling", "attention", "DeltaNet", "vision", "statistics", "gemm", "factor"]
SMALL_PROGRAMS += ["linear f32", "linear bf16", "q8_0", "q4_k", "q4_0"]
MOST_BYTES = 40 << 20
# Codes the high and the low byte of each bf16 apart, since only the high one can be predicted.
WEIGHT_FILTERS = [{"id": lzma.FILTER_LZMA2, "preset": 0, "lc": 0, "lp": 1, "pb": 1, "dict_size": 4096}]


def program_filters(is_small: bool) -> list[dict[str, int]]:
    """The kernels of one type are much like those of the next, which only a large dictionary reaches."""
    return [{"id": lzma.FILTER_X86}, {"id": lzma.FILTER_LZMA2, "preset": 2 if is_small else 6, "dict_size": 64 << 20}]


def run(*command: object, variables: dict[str, str] | None = None) -> str:
    words = [str(word) for word in command]
    environment = {**os.environ, **(variables or {})}
    result = subprocess.run(words, cwd=ROOT, env=environment, stdout=subprocess.PIPE, text=True, check=False)
    if result.returncode != 0:
        sys.exit(f"error: `{' '.join(words)}` failed")
    return result.stdout.strip()


def release_build() -> Path:
    messages = run("cargo", "build", "--release", "--locked", "--message-format", "json-render-diagnostics")
    return next(Path(path) for line in messages.splitlines() if (path := json.loads(line).get("executable")))


def compile_kernels(qconv: Path, target: str, models: list[Path], folder: Path, is_small: bool) -> None:
    only = [word for text in SMALL_PROGRAMS if is_small for word in ("--only", text)]
    run(qconv, "compile", target, *models, *only, "-o", folder, variables={"QCONV_TUNING": ""})
    for family in tuning.families(is_small):
        programs = [word for text in family.programs for word in ("--only", text)]
        for setting in family.settings:
            run(qconv, "compile", target, *programs, "-o", folder, variables={"QCONV_TUNING": setting})


def pack(path: Path, folder: Path, files: list[Path], filters: list[dict[str, int]]) -> None:
    with lzma.open(path, "wb", filters=filters) as compressed, tarfile.open(fileobj=compressed, mode="w|") as packed:
        for file in files:
            entry = tarfile.TarInfo(file.relative_to(folder).as_posix())
            entry.size = file.stat().st_size
            entry.mode = 0o755 if file.name == "qconv" else 0o644
            with file.open("rb") as contents:
                packed.addfile(entry, contents)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("target", help="the GPU's compute capability, such as sm_90")
    parser.add_argument("-o", "--output", type=Path, default=ROOT / "target/gpu", help="default: target/gpu")
    parser.add_argument("--binary", type=Path, help="a qconv to take in place of a release build")
    parser.add_argument("--small", action="store_true", help="take only what `run.py --small` needs")
    arguments = parser.parse_args()
    output = arguments.output.resolve()
    shared = Path(os.environ.get("QCONV_SHARED") or ROOT.parent / "shared").resolve()
    models = [shared / "models" / name for name in correctness.model_names(arguments.small)]
    if not all(model.is_dir() for model in models):
        sys.exit(f"error: `{shared}` is not the reference folder\nhint: set QCONV_SHARED")
    if output.is_file() or output.is_dir() and any(output.iterdir()) and not (output / "bundle.json").exists():
        sys.exit(f"error: `{output}` holds something else\nhint: name a new folder with -o")
    qconv = arguments.binary.resolve() if arguments.binary else release_build()

    with tempfile.TemporaryDirectory() as temporary, ThreadPoolExecutor() as pool:
        staged, bundle = Path(temporary, "staged"), Path(temporary, "bundle")
        compile_kernels(qconv, arguments.target, models, staged / "kernels", arguments.small)
        run("strip", "-o", staged / "qconv", qconv)
        bundle.mkdir()
        weights = [file for model in models for file in sorted([*model.glob("*.*"), *model.glob("expected/*.json")])]
        packing = pool.submit(pack, bundle / "models.tar.xz", shared / "models", weights, WEIGHT_FILTERS)
        programs = [staged / "qconv", *sorted(staged.glob("kernels/*"))]
        pack(bundle / "programs.tar.xz", staged, programs, program_filters(arguments.small))
        packing.result()
        for script in SCRIPTS:
            shutil.copy(HERE / script, bundle)
        commit = run("git", "describe", "--always", "--dirty")
        (bundle / "bundle.json").write_text(json.dumps({"commit": commit, "target": arguments.target}))
        size = sum(file.stat().st_size for file in bundle.iterdir())
        shutil.copytree(bundle, output, dirs_exist_ok=True)
    print(f"{output} takes {size / 2**20:.1f} MiB. On the GPU's machine, run its run.py with python3")
    if size >= MOST_BYTES:
        sys.exit(f"error: that is over {MOST_BYTES >> 20} MiB\nhint: carry it without the repository's tests/fixtures")


if __name__ == "__main__":
    main()
