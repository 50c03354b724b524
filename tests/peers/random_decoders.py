"""Saves small random models with transformers, each in a folder of its own with the answer to a fixed prompt."""

import json
import sys
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM

SHARED = {
    "vocab_size": 320,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "max_position_embeddings": 256,
}
ROPE = {"rope_theta": 1000.0, "factor": 4.0}
SHORT = {**ROPE, "original_max_position_embeddings": 64}
MODELS: dict[str, dict[str, Any]] = {
    "llama": {"rope_parameters": {**SHORT, "rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}},
    "qwen2": {"rope_parameters": {**SHORT, "rope_type": "yarn"}, "head_dim": 16},
    "qwen3": {"rope_parameters": {**ROPE, "rope_type": "linear"}, "tie_word_embeddings": True},
    "qwen3_5_text": {
        "rope_parameters": {"rope_type": "default", "rope_theta": 1000.0, "mrope_section": [2, 1, 1]},
        "layer_types": ["linear_attention", "full_attention"],
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 6,
        "linear_key_head_dim": 32,
        "linear_value_head_dim": 32,
    },
}


def save(model_type: str, folder: Path) -> None:
    torch.manual_seed(1)
    config = AutoConfig.for_model(model_type, **{**SHARED, **MODELS[model_type]})
    model = AutoModelForCausalLM.from_config(config).float().eval()
    # As initialized, norms and biases are constant and attention is flat, which would hide most mistakes.
    for parameter in model.parameters():
        parameter.add_(0.15 * torch.randn_like(parameter))
    model.save_pretrained(folder)
    tokens = torch.randint(0, 256, (1, 48))
    logprobs = model(tokens).logits[0, -1].log_softmax(-1)
    (folder / "expected.json").write_text(json.dumps({"tokens": tokens[0].tolist(), "logprobs": logprobs.tolist()}))


if __name__ == "__main__":
    torch.set_num_threads(1)
    torch.set_grad_enabled(False)
    for name in MODELS:
        save(name, Path(sys.argv[1]) / name)
