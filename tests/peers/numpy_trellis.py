"""Decodes the trellis types as docs/format.md describes them, and compares the weights with a dequantized export.

Usage: numpy_trellis.py ARTIFACT DEQUANTIZED.gguf
"""

import hashlib
import json
import re
import sys
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np
from gguf import GGUFReader, quants
from numpy.typing import NDArray

Array = NDArray[Any]
MANUAL = Path(__file__).resolve().parents[2] / "docs" / "format.md"
TAPS = [(2, 5, 6, 7), (1, 2, 3, 4, 5, 6), (0, 1, 8)]
SIGNS = np.where(np.unpackbits(np.frombuffer(hashlib.sha256(b"qconv").digest(), np.uint8), bitorder="little"), -1, 1)
HADAMARD = np.array([[(-1) ** (i & j).bit_count() for j in range(256)] for i in range(256)], float)


def levels(bits: int) -> Array:
    # Read from the manual, so that a wrong table there fails the comparison.
    tables = MANUAL.read_text("utf-8").partition("**Level.**")[2].split("```")[1]
    upper = np.array(re.split(r"\d:", tables)[bits].split(), int)
    assert len(upper) == 2 ** (bits + 1), f"the manual lists {len(upper)} levels for k = {bits}"
    return np.concatenate([-1 - upper[::-1], upper])


def row_bytes(bits: int, columns: int) -> int:
    return (columns + 255) // 256 + columns * bits // 8


def decode_blocks(blocks: Array, bits: int, table: Array) -> Array:
    """Decodes the same block of every row, since a path runs through 16 rows."""
    rows, e, m = len(blocks), blocks[:, :1].astype(int) >> 3, blocks[:, :1] & 7
    scale = np.where(e == 0, m / 8 * 2.0**-27, (1 + m / 8) * 2.0 ** (e - 28))
    words = np.unpackbits(blocks[:, 1:], axis=1, bitorder="little").reshape(rows, -1, bits, 32)
    rest = sum(words[:, :, word] << (word - 1) for word in range(1, bits))
    tiles = words[:, :, 0].reshape(rows // 16, 16, -1, 8).swapaxes(1, 2)
    path = tiles.reshape(-1, 128)
    subset = sum(sum(np.roll(path, tap, 1) for tap in taps) % 2 << p for p, taps in enumerate(TAPS))
    v = table[8 * rest + subset.reshape(tiles.shape).swapaxes(1, 2).reshape(rows, -1, 32)].reshape(rows, -1)
    # Sylvester's matrices nest, so the small one is a corner of the large one.
    size = 256 if v.shape[1] == 256 else 64
    u = (v.reshape(-1, size) @ HADAMARD[:size, :size]).reshape(rows, -1) / size**0.5
    return scale * u * SIGNS[: u.shape[1]]


def decode(data: Array, bits: int, shape: list[int]) -> Array:
    # Experts can be stacked as one matrix, because each has a whole number of tiles.
    rows, step, table = data.reshape(-1, row_bytes(bits, shape[-1])), row_bytes(bits, 256), levels(bits)
    blocks = [decode_blocks(rows[:, start : start + step], bits, table) for start in range(0, rows.shape[1], step)]
    return np.hstack(blocks).astype(np.float32).reshape(shape)


def round_to_bf16(x: Array) -> Array:
    raw = x.view(np.uint32)
    return ((raw + 0x7FFF + (raw >> 16 & 1)) & 0xFFFF0000).view(np.float32)


def main() -> None:
    folder, exported = Path(sys.argv[1]), {tensor.name: tensor for tensor in GGUFReader(sys.argv[2]).tensors}
    counts: Counter[str] = Counter()
    for entry in json.loads((folder / "qconv.json").read_text())["tensors"]:
        if entry["type"].startswith("trellis"):
            bits, shape, tensor = int(entry["type"].removeprefix("trellis")), entry["shape"], exported[entry["name"]]
            count = np.prod(shape[:-1]) * row_bytes(bits, shape[-1])
            ours = decode(np.fromfile(folder / entry["shard"], np.uint8, count, offset=entry["offset"]), bits, shape)
            assert np.array_equal(round_to_bf16(ours), quants.dequantize(tensor.data, tensor.tensor_type)), tensor.name
            counts[entry["type"]] += ours.size
    assert counts, "the artifact has no trellis tensor"
    for kind, weights in sorted(counts.items()):
        print(f"{kind}: {weights} weights are equal")


if __name__ == "__main__":
    main()
