"""Measures what --draft auto costs on a model whose MTP head is never right.

Whole replies differ by more than that from one process and one second to the next. So each reply's time is compared
with its own plain steps: the sum of the gaps between tokens, over the sum of each gap's local median. The same figure
for --draft 0 shows how much of the excess is noise.
"""

import argparse
import statistics
from itertools import pairwise
from pathlib import Path

from serving import serve

NEIGHBOURS = 4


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
        with serve(arguments.qconv, arguments.model, "--draft", draft) as server:
            times = server.token_times("Once upon a time", arguments.tokens, temperature=0)
        print(f"--draft {draft}: {excess(times):+.1%}", flush=True)


if __name__ == "__main__":
    main()
