"""Reads a Qwen3.5 artifact as docs/format.md describes it, and compares what it computes with the fingerprint.

Usage: numpy_reader.py ARTIFACT
"""

import json
import sys
from pathlib import Path
from typing import Any

import numpy as np
import numpy_trellis
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType, quants
from numpy.typing import NDArray

Array = NDArray[Any]
Tensors = dict[str, Array]
LIMIT = 0.05

FOLDER = Path(sys.argv[1])
MANIFEST = json.loads((FOLDER / "qconv.json").read_text())
SIZES = MANIFEST["architecture"]


def read(entry: dict[str, Any]) -> Array:
    if entry["type"].startswith("trellis"):
        bits, shape = int(entry["type"].removeprefix("trellis")), entry["shape"]
        count = np.prod(shape[:-1]) * numpy_trellis.row_bytes(bits, shape[-1])
        data = np.fromfile(FOLDER / entry["shard"], np.uint8, count, offset=entry["offset"])
        return numpy_trellis.decode(data, bits, shape)
    kind = GGMLQuantizationType[entry["type"].upper()]
    values, size = GGML_QUANT_SIZES[kind]
    count = np.prod(entry["shape"]) // values * size
    blocks = np.fromfile(FOLDER / entry["shard"], np.uint8, count, offset=entry["offset"])
    return quants.dequantize(blocks, kind).reshape(entry["shape"])


def section(prefix: str) -> Tensors:
    entries = (entry for entry in MANIFEST["tensors"] if entry["name"].startswith(prefix))
    return {entry["name"].removeprefix(prefix).removesuffix(".weight"): read(entry) for entry in entries}


def norm(x: Array, weight: Array) -> Array:
    return weight * x / np.sqrt((x**2).mean(-1, keepdims=True) + SIZES["norm_eps"])


def sigmoid(x: Array) -> Array:
    return 1 / (1 + np.exp(-x))


def silu(x: Array) -> Array:
    return x * sigmoid(x)


def softmax(x: Array) -> Array:
    weights = np.exp(x - x.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)


def turn(x: Array) -> Array:
    dims, theta = SIZES["rope"]["dims"], SIZES["rope"]["theta"]
    angles = np.arange(len(x))[:, None, None] * theta ** (-2 * np.arange(dims // 2) / dims)
    first, second, rest = np.split(x, [dims // 2, dims], -1)
    cos, sin = np.cos(angles), np.sin(angles)
    return np.concatenate([first * cos - second * sin, second * cos + first * sin, rest], -1)


def attention(x: Array, w: Tensors) -> Array:
    heads, kv_heads, size = (SIZES["attention"][key] for key in ["heads", "kv_heads", "head_size"])
    q, gate = np.split((x @ w["attn_q"].T).reshape(-1, heads, 2 * size), 2, -1)
    k, v = ((x @ w[name].T).reshape(-1, kv_heads, size).repeat(heads // kv_heads, 1) for name in ["attn_k", "attn_v"])
    scores = np.einsum("thd,shd->hts", turn(norm(q, w["attn_q_norm"])), turn(norm(k, w["attn_k_norm"]))) / size**0.5
    mixed = np.einsum("hts,shd->thd", softmax(np.where(np.tri(len(x)), scores, -np.inf)), v)
    return (mixed * sigmoid(gate)).reshape(len(x), -1) @ w["attn_output"].T


def delta_net(x: Array, w: Tensors) -> Array:
    keys, values, size, taps = (SIZES["delta_net"][k] for k in ["key_heads", "value_heads", "head_size", "conv_kernel"])
    padded = np.pad(x @ w["attn_qkv"].T, [(taps - 1, 0), (0, 0)])
    mixed = silu(sum(padded[tap : tap + len(x)] * w["ssm_conv1d"][:, tap] for tap in range(taps)))
    q, k, v = np.split(mixed.reshape(len(x), -1, size), [keys, 2 * keys], 1)
    q, k = ((part / np.sqrt((part**2).sum(-1, keepdims=True) + 1e-6))[:, np.arange(values) % keys] for part in [q, k])
    decay = np.exp(w["ssm_a"] * np.logaddexp(0, x @ w["ssm_alpha"].T + w["ssm_dt.bias"]))
    beta, state, outputs = sigmoid(x @ w["ssm_beta"].T), np.zeros((values, size, size)), []
    for t in range(len(x)):
        state *= decay[t, :, None, None]
        state += np.einsum("hk,hv->hkv", k[t], beta[t, :, None] * (v[t] - np.einsum("hkv,hk->hv", state, k[t])))
        outputs.append(np.einsum("hkv,hk->hv", state, q[t] / size**0.5))
    return (norm(np.array(outputs), w["ssm_norm"]).reshape(len(x), -1) * silu(x @ w["attn_gate"].T)) @ w["ssm_out"].T


def feed_forward(x: Array, w: Tensors, experts: list[int]) -> Array:
    def network(x: Array, suffix: str, expert: Any = ...) -> Array:
        gate, up, down = (w[f"ffn_{name}{suffix}"][expert] for name in ["gate", "up", "down"])
        return (silu(x @ gate.T) * (x @ up.T)) @ down.T

    if SIZES["feed_forward"]["kind"] == "dense":
        return network(x, "")
    output = sigmoid(x @ w["ffn_gate_inp_shexp"])[:, None] * network(x, "_shexp")
    for t, chosen in enumerate(np.reshape(experts, (len(x), -1))):
        output[t] += softmax(w["ffn_gate_inp"][chosen] @ x[t]) @ [network(x[t], "_exps", expert) for expert in chosen]
    return output


def compare(name: str, ours: Any, recorded: Any) -> None:
    error = np.linalg.norm(np.ravel(ours) - np.ravel(recorded)) / np.linalg.norm(recorded)
    print(f"{name}: {error:.1e}")
    assert error < LIMIT, name


def layer(x: Array, w: Tensors, kind: str, recorded: dict[str, Any]) -> Array:
    x = x + {"attention": attention, "delta_net": delta_net}[kind](norm(x, w["attn_norm"]), w)
    x = x + feed_forward(norm(x, w["post_attention_norm"]), w, recorded["experts"])
    rms, signs = np.sqrt((x**2).mean(-1)), np.where(np.arange(x.shape[1]) * 0x9E3779B1 & 1 << 31, -1, 1)
    compare(f"{kind} rms", rms, recorded["rms"])
    compare(f"{kind} sketch", (x * signs / rms[:, None]).reshape(len(x), -1, 4).sum(1), recorded["sketch"])
    return x


def main() -> None:
    recorded, w = MANIFEST["fingerprint"], section("")
    x = embeddings = w["token_embd"][recorded["tokens"]]
    for index, kind in enumerate(SIZES["layers"]):
        x = layer(x, section(f"blk.{index}."), kind, recorded["layers"][index])
    h, head = norm(x, w["output_norm"]), section(f"blk.{len(SIZES['layers'])}.")
    joined = np.hstack([norm(embeddings[1:], head["nextn.enorm"]), norm(h[:-1], head["nextn.hnorm"])])
    x = layer(joined @ head["nextn.eh_proj"].T, head, "attention", recorded["mtp_layer"])
    for name, states in [("logits", h), ("mtp_logits", norm(x, head["nextn.shared_head_norm"]))]:
        logits = states[-4:] @ w["token_embd" if SIZES["tied_embeddings"] else "output"].T
        ours = [row[best["tokens"]] for row, best in zip(logits, recorded[name], strict=True)]
        compare(name, ours, [best["logits"] for best in recorded[name]])


if __name__ == "__main__":
    main()
