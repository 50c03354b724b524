"""Saves PEFT adapters of many kinds for the tiny models, and what `merge_and_unload` makes of each.

peft_merges.py MODELS FOLDER

Each case gets a folder with `adapter`, whose config names its base, and `logits.safetensors`. Where the vision tower
changes, it also has the `merged` checkpoint. PEFT merges in f32, and the result is rounded once to the base's type.
"""

import copy
import sys
import warnings
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, PreTrainedModel
from transformers.utils import logging

MODELS, FOLDER = map(Path, sys.argv[1:3])
EXPERTS = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
ENDS = ["embed_tokens", "lm_head"]
TOWER = ["qkv", "proj", "linear_fc1", "linear_fc2"]


@dataclass
class Case:
    name: str
    options: dict[str, Any]
    models: tuple[str, ...] = ("dense", "moe")
    text_only: bool = False
    vocabulary: int | None = None
    saving: dict[str, Any] = field(default_factory=dict)


def lora(*modules: str, **options: Any) -> dict[str, Any]:
    return {"target_modules": list(modules or ["q_proj"]), **options}


PATTERNS = {
    "rank_pattern": {"in_proj_[ab]": 2, r"^model\.layers\.1\..*down_proj": 6, "proj": 7, "experts.gate_up_proj": 3},
    "alpha_pattern": {
        "layers.2.linear_attn.out_proj": 20,
        "out_proj": 3.5,
        "gate.weight": 30,
        r"layers\.(?!0)\d\..*_z": 1,
    },
}
SAVE_ENDS = {"save_embedding_layers": True}
DENSE, MOE = ("dense",), ("moe",)
# DoRA's norms depend on the order of their sums. In bf16, that would tip some weights to the next value.
IN_F32 = ("dense-f32", "moe-f32")
CASES = [
    Case("all-linear", {"target_modules": "all-linear"}),
    Case("dora", {"target_modules": "all-linear", "use_dora": True}, IN_F32),
    Case("rslora-patterns", {"target_modules": "all-linear", "use_rslora": True, **PATTERNS}, text_only=True),
    Case("experts", lora(target_parameters=[*EXPERTS, "mlp.gate.weight"], **PATTERNS), MOE),
    Case("mica", lora(init_lora_weights="mica"), DENSE),
    Case("experts-down", lora(target_parameters=EXPERTS[1:], use_rslora=True), MOE, text_only=True),
    Case("experts-apart", lora(target_parameters=EXPERTS), ("moe-apart",), text_only=True),
    Case("saved", lora(modules_to_save=["embed_tokens", "q_norm", "merger", "layers.0.linear_attn", "layers.1.mlp"])),
    Case("saved-head", lora(modules_to_save=["lm_head"]), DENSE),
    Case("saved-tied", lora(modules_to_save=ENDS, ensure_weight_tying=True), DENSE),
    Case("embedding", lora("embed_tokens", "pos_embed"), DENSE),
    Case("ends-dora", lora(*ENDS, use_dora=True), IN_F32),
    Case("ends-tied", lora("embed_tokens", ensure_weight_tying=True), DENSE),
    Case("tower-biases", lora(*TOWER, bias="all", lora_bias=True), DENSE),
    Case("tower-dora", lora(*TOWER, use_dora=True), MOE),
    Case("grown", lora(modules_to_save=ENDS), vocabulary=2051, saving=SAVE_ENDS),
    Case("grown-lora", lora("q_proj", "lm_head"), DENSE, text_only=True, vocabulary=2051),
    Case("grown-frozen", lora(), DENSE, text_only=True, vocabulary=2051),
    Case("shrunk", lora(modules_to_save=["lm_head"]), vocabulary=2013),
    Case("tokens", lora(trainable_token_indices=[2020, 37, 74])),
    Case("tokens-saved", lora(trainable_token_indices=[2050, 37]), DENSE, vocabulary=2051, saving=SAVE_ENDS),
    Case("tokens-grown", lora(trainable_token_indices={end: [2049, 37, 2048] for end in ENDS}), vocabulary=2050),
]


@cache
def base_folder(model: str) -> Path:
    original, _, variant = model.partition("-")
    if not variant:
        return MODELS / f"tiny-{model}"
    # The text-only class saves its experts one by one.
    base = load(original, True, torch.bfloat16) if variant == "apart" else load(original, False)
    base.save_pretrained(FOLDER / "bases" / model)
    return FOLDER / "bases" / model


@cache
def load(model: str, text_only: bool, dtype: torch.dtype = torch.float32) -> PreTrainedModel:
    kind = AutoModelForCausalLM if text_only else AutoModelForImageTextToText
    return kind.from_pretrained(base_folder(model), dtype=dtype).eval()


def fresh_base(case: Case, model: str) -> PreTrainedModel:
    base = copy.deepcopy(load(model, case.text_only))
    if case.vocabulary:
        base.resize_token_embeddings(case.vocabulary, mean_resizing=False)
        round_to_bf16(base)
    return base


def round_to_bf16(model: torch.nn.Module) -> None:
    for parameter in model.parameters():
        if parameter.ndim > 1:
            parameter.copy_(parameter.bfloat16())


def write(case: Case, model: str) -> None:
    folder = FOLDER / "cases" / f"{case.name}-{model}"
    tuned = get_peft_model(fresh_base(case, model), LoraConfig(r=4, lora_alpha=6, **copy.deepcopy(case.options)))
    for name, parameter in tuned.named_parameters():
        if parameter.requires_grad:
            parameter.add_(torch.randn_like(parameter), alpha=0.002 if "lora_embedding_A" in name else 0.02)
    round_to_bf16(tuned)
    tuned.save_pretrained(folder / "adapter", **case.saving)

    merged = PeftModel.from_pretrained(fresh_base(case, model), folder / "adapter").merge_and_unload().eval()
    if model not in IN_F32:
        round_to_bf16(merged)
    ids = torch.tensor([index * 37 % 1980 for index in range(22)] + [(case.vocabulary or 2021) - 1, 5])
    save_file({"input_ids": ids.int(), "logits": merged(ids[None]).logits[0]}, folder / "logits.safetensors")
    trained = [name for name, parameter in tuned.named_parameters() if parameter.requires_grad]
    if model not in IN_F32 and any("visual" in name for name in trained):
        merged.bfloat16().save_pretrained(folder / "merged")


torch.set_grad_enabled(False)
torch.set_num_threads(1)
torch.manual_seed(0)
logging.disable_progress_bar()
warnings.simplefilter("ignore")
for case in CASES:
    for model in case.models:
        write(case, model)
