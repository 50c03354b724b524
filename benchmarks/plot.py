"""Reads the JSON rows of quality.py, prints them as a Markdown table, and plots KL divergence against size.

Usage: plot.py docs/quality.svg < rows.jsonl
"""

import json
import sys
from collections import Counter
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import NullFormatter

Row = dict[str, Any]

COLOURS = {"llama.cpp": "#b5531c", "qconv gguf": "#1c62b5", "qconv trellis": "#1d8a4e"}
TEXTS = {"prose": ("-", "o"), "code": ("--", "s")}


def print_table(rows: list[Row]) -> None:
    columns = ["Model", "Size of", "Calibration", "Effort", "Bytes", *(f"KLD, {text}" for text in TEXTS), "CPU seconds"]
    print("| " + " | ".join(columns) + " |\n" + "|---" * len(columns) + "|")
    for row in rows:
        theirs, ours = row["llama.cpp"], row["qconv gguf"]
        cells = [row["model"], row["preset"], row["calibration"], row["effort"]]
        cells.append(f"{ours['bytes']:,} / {theirs['bytes']:,}")
        for text in TEXTS:
            kld, peer = ours["kld"][text], theirs["kld"][text]
            cells.append(f"{kld:.4f} / {peer:.4f} = **{kld / peer:.2f}**")
        seconds, peer_seconds = ours["cpu_seconds"], theirs["cpu_seconds"]
        cells.append(f"{seconds} / {peer_seconds} = {seconds / peer_seconds:.2f}")
        print("| " + " | ".join(cells) + " |")


def print_codecs(rows: list[Row]) -> None:
    columns = ["Model", "Size of", "Text", "Trellis", "GGUF types", "llama.cpp", "Over GGUF types", "Over llama.cpp"]
    print("| " + " | ".join(columns) + " |\n" + "|---" * len(columns) + "|")
    for row in rows:
        for text in TEXTS:
            klds = [row[tool]["kld"][text] for tool in reversed(COLOURS)]
            cells = [row["model"], row["preset"], text, *(f"{kld:.4f}" for kld in klds)]
            print("| " + " | ".join(cells + [f"**{klds[0] / other:.2f}**" for other in klds[1:]]) + " |")


def draw(axes: Axes, model: str, rows: list[Row]) -> None:
    rows = sorted(rows, key=lambda row: row["llama.cpp"]["tensor_bytes"])
    for tool, colour in COLOURS.items():
        if tool not in rows[0]:
            continue
        sizes = [row[tool]["tensor_bytes"] / 1e6 for row in rows]
        for text, (line, marker) in TEXTS.items():
            klds = [row[tool]["kld"][text] for row in rows]
            axes.plot(sizes, klds, linestyle=line, marker=marker, color=colour, label=f"{tool}, {text}")
    for row in rows:
        peer = row["llama.cpp"]
        place = (peer["tensor_bytes"] / 1e6, max(peer["kld"].values()))
        axes.annotate(row["preset"], place, xytext=(5, 5), textcoords="offset points", fontsize=8)
    axes.set(title=model, xlabel="Size of the tensors (MB)", yscale="log")
    axes.margins(x=0.15, y=0.12)
    low, high = axes.get_ylim()
    ticks = [tick for power in range(-4, 1) for digit in (1, 2, 3, 5) if low <= (tick := digit * 10.0**power) <= high]
    axes.set_yticks(ticks, [f"{tick:g}" for tick in ticks])
    axes.yaxis.set_minor_formatter(NullFormatter())
    axes.grid(alpha=0.3)


def main() -> None:
    rows = [json.loads(line) for line in sys.stdin if line.startswith("{")]
    (print_codecs if "qconv trellis" in rows[0] else print_table)(rows)
    comparable = [row for row in rows if row["effort"] == "normal"]
    models = [model for model, sizes in Counter(row["model"] for row in comparable).items() if sizes > 1]
    if not models:
        sys.exit("nothing to plot: a curve needs two sizes of one model at normal effort")
    figure = Figure(figsize=(6.4 * len(models), 4.0), layout="constrained")
    panels = [figure.add_subplot(1, len(models), index + 1) for index in range(len(models))]
    for axes, model in zip(panels, models, strict=True):
        draw(axes, model, [row for row in comparable if row["model"] == model])
    panels[0].set_ylabel("KL divergence from bf16 (nats)")
    panels[0].legend(fontsize=8)
    with matplotlib.rc_context({"svg.hashsalt": "qconv", "svg.fonttype": "none"}):
        figure.savefig(sys.argv[1], metadata={"Date": None})


if __name__ == "__main__":
    main()
