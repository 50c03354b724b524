"""Writes small random Llama, Qwen2 and Qwen3 checkpoints, and transformers' logits for each, into the given folder."""

import sys
from pathlib import Path

import torch
from safetensors.torch import save_file
from transformers import AutoConfig, AutoModelForCausalLM

STRETCHED = {"factor": 4.0, "original_max_position_embeddings": 256}
CASES = {
    "llama": ("llama", {"rope_type": "default"}),
    "llama3": ("llama", {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0, **STRETCHED}),
    "qwen2-linear": ("qwen2", {"rope_type": "linear", "factor": 2.0}),
    "qwen3": ("qwen3", {"rope_type": "default"}),
    "qwen3-yarn": ("qwen3", {"rope_type": "yarn", **STRETCHED}),
}

torch.set_grad_enabled(False)
for name, (family, rope) in CASES.items():
    config = AutoConfig.for_model(
        family,
        vocab_size=300,
        hidden_size=192,
        intermediate_size=200,
        num_hidden_layers=2,
        num_attention_heads=6,
        num_key_value_heads=2,
        head_dim=32,
        max_position_embeddings=1024 if "factor" in rope else 256,
        rope_parameters={"rope_theta": 10000.0, **rope},
    )
    model = AutoModelForCausalLM.from_config(config).eval()
    torch.manual_seed(0)
    for key, parameter in model.named_parameters():
        parameter.normal_(1.0 if "norm" in key else 0.0, 0.1)
    ids = torch.randint(300, (70,))
    folder = Path(sys.argv[1]) / name
    model.save_pretrained(folder)
    save_file({"input_ids": ids.int(), "logits": model(ids[None]).logits[0]}, f"{folder}.safetensors")
