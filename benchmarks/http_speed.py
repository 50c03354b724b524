"""Measures how soon `qconv serve` is ready, and its decoding with default sampling beside that of `qconv bench`."""

import argparse
import json
import statistics
import subprocess
from pathlib import Path

from serving import serve


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("qconv", type=Path)
    parser.add_argument("model", type=Path)
    parser.add_argument("--tokens", type=int, default=128)
    parser.add_argument("--runs", type=int, default=7)
    arguments = parser.parse_args()
    bench = [arguments.qconv.resolve(), "bench", arguments.model, "--json", "--draft=0", "--prefill=1"]
    starts, ratios = [], []
    for _ in range(arguments.runs):
        with serve(arguments.qconv, arguments.model) as server:
            starts.append(server.start_seconds)
        with serve(arguments.qconv, arguments.model, "--draft", 0) as server:
            times = server.token_times("Once upon a time", arguments.tokens + 1)
        report = json.loads(
            subprocess.run([*bench, f"--decode={arguments.tokens}"], capture_output=True, check=True).stdout
        )
        ratios.append(arguments.tokens / (times[-1] - times[0]) / report["decode_tokens_per_s"])
    for name, values in [("seconds to start", starts), ("HTTP over bench", ratios)]:
        print(f"{name}: {statistics.median(values):.3f} ({min(values):.3f} to {max(values):.3f})")


if __name__ == "__main__":
    main()
