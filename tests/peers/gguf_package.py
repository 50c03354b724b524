"""The `gguf` package as a second opinion.

`read FILE` describes a file as JSON, `decode FILE` gives checksums of its weights, and `write FILE` makes an imatrix.
"""

import hashlib
import json
import sys
import zlib

import gguf
import numpy as np


def read(path: str) -> None:
    reader = gguf.GGUFReader(path)
    keys = {name: field.contents() for name, field in reader.fields.items()}
    tensors = {
        tensor.name: {
            "type": tensor.tensor_type.name.lower(),
            "shape": tensor.shape.tolist()[::-1],
            "adler32": zlib.adler32(tensor.data.tobytes()),
        }
        for tensor in reader.tensors
    }
    file_type = gguf.LlamaFileType(keys["general.file_type"]).name
    json.dump({"keys": keys, "tensors": tensors, "file_type": file_type}, sys.stdout)


def decode(path: str) -> None:
    """The SHA-256 of each tensor's values as little-endian f32."""
    sums = {}
    for tensor in gguf.GGUFReader(path).tensors:
        values = gguf.dequantize(tensor.data, tensor.tensor_type)
        sums[tensor.name] = hashlib.sha256(values.astype("<f4").tobytes()).hexdigest()
    json.dump(sums, sys.stdout)


def write(path: str) -> None:
    """One entry, among keys of every type and tensors that a reader has to step over."""
    writer = gguf.GGUFWriter(path, "none")
    writer.add_custom_alignment(128)
    for kind in gguf.GGUFValueType:
        if kind not in (gguf.GGUFValueType.STRING, gguf.GGUFValueType.ARRAY):
            writer.add_key_value(f"one.{kind.name}", 1, kind)
            writer.add_key_value(f"many.{kind.name}", [1, 0, 1], gguf.GGUFValueType.ARRAY, kind)
    writer.add_array("imatrix.datasets", ["prose.txt"])
    writer.add_uint32("imatrix.chunk_count", 3)
    writer.add_uint32("imatrix.chunk_size", 512)
    writer.add_tensor("a.weight.statistics", np.ones(5, np.float16))
    writer.add_tensor("a.weight.in_sum", np.full((2, 3), -1, np.float32))
    writer.add_tensor("a.weight.in_sum2", np.arange(6, dtype=np.float32).reshape(2, 3))
    writer.add_tensor("a.weight.counts", np.array([[7], [0]], np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


if __name__ == "__main__":
    {"read": read, "decode": decode, "write": write}[sys.argv[1]](sys.argv[2])
