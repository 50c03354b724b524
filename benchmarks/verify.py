"""Times `qconv verify` against `openssl dgst -sha256` on an artifact's files, from the page cache.

The commands take turns, and each keeps its best round. On a busy machine, processor time is the fairer figure,
and the busiest thread's share of it is what an idle machine would take. It needs Linux.
Usage: verify.py QCONV ARTIFACT [THREADS...]
"""

import contextlib
import os
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROUNDS = 5
SAMPLE_SECONDS = 0.01


def processor_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def measure(command: list[str], home: str) -> tuple[float, float, float]:
    """Processor seconds, those of the busiest thread, and elapsed seconds."""
    used, start, busiest = processor_seconds(), time.perf_counter(), 0
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL, env={**os.environ, "QCONV_HOME": home})
    while process.poll() is None:
        # A thread may end between the listing and the reading.
        with contextlib.suppress(OSError):
            for thread in Path(f"/proc/{process.pid}/task").iterdir():
                busiest = max(busiest, int((thread / "schedstat").read_text().split()[0]))
        time.sleep(SAMPLE_SECONDS)
    if process.returncode != 0:
        sys.exit(f"{command[0]} failed")
    return processor_seconds() - used, busiest / 1e9, time.perf_counter() - start


def main() -> None:
    qconv, artifact, *threads = sys.argv[1:]
    files = [Path(artifact, line.split()[1]) for line in Path(artifact, "SHA256SUMS").read_text().splitlines()]
    commands = {"openssl": ["openssl", "dgst", "-sha256", *map(str, files)]}
    for count in threads or ["1", str(os.cpu_count())]:
        commands[f"qconv --threads {count}"] = [qconv, "verify", artifact, "--threads", count]
    with tempfile.TemporaryDirectory() as home:
        rounds = [{name: measure(command, home) for name, command in commands.items()} for _ in range(ROUNDS)]
    sizes = sorted((file.stat().st_size for file in files), reverse=True)
    print(f"{sum(sizes) / 1e9:.2f} GB in {len(sizes)} files, the largest of {sizes[0] / 1e9:.2f} GB")
    for name in commands:
        processor, busiest, elapsed = (min(times[name][index] for times in rounds) for index in range(3))
        print(f"{name:20} {processor:6.2f} processor s {busiest:6.2f} s in one thread {elapsed:6.2f} s elapsed")


if __name__ == "__main__":
    main()
