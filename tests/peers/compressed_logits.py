"""Writes transformers' logits for a compressed-tensors checkpoint: `compressed_logits.py FOLDER OUT.f32 TOKEN...`."""

import sys

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

folder, output, *tokens = sys.argv[1:]
torch.set_grad_enabled(False)
config = AutoConfig.from_pretrained(folder)
assert config.quantization_config["quant_method"] == "compressed-tensors"
loader = AutoModelForImageTextToText if hasattr(config, "vision_config") else AutoModelForCausalLM
model, report = loader.from_pretrained(folder, dtype=torch.float32, output_loading_info=True)
# transformers has no MTP head.
unexpected = [name for name in report["unexpected_keys"] if not name.startswith("mtp.")]
assert not report["missing_keys"] and not report["mismatched_keys"] and not unexpected, report
model(torch.tensor([[int(token) for token in tokens]])).logits[0].numpy().tofile(output)
