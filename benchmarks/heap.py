"""Runs a command on Linux and reports its peak anonymous memory: the heap and anonymous maps, but no mapped files.

Each line that the command logs is repeated with the peak since the line before. Usage: heap.py COMMAND...
"""

import subprocess
import sys
import threading
import time
from pathlib import Path

SAMPLE_SECONDS = 0.01


def anonymous_mib(pid: int) -> int:
    """0 once the process has ended."""
    try:
        lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    except OSError:
        return 0
    return sum(int(line.split()[1]) for line in lines if line.startswith(("RssAnon:", "VmSwap:"))) // 1024


def main() -> int:
    process = subprocess.Popen(sys.argv[1:], stderr=subprocess.PIPE, text=True)
    peaks = [0]

    def sample() -> None:
        while process.poll() is None:
            peaks[-1] = max(peaks[-1], anonymous_mib(process.pid))
            time.sleep(SAMPLE_SECONDS)

    sampler = threading.Thread(target=sample)
    sampler.start()
    for line in process.stderr or []:
        print(f"{peaks[-1]:6} MiB | {line}", end="", file=sys.stderr, flush=True)
        peaks.append(anonymous_mib(process.pid))
    sampler.join()
    print(f"peak: {max(peaks)} MiB", file=sys.stderr)
    return process.returncode


if __name__ == "__main__":
    sys.exit(main())
