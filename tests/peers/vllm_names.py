"""Takes a MoE export's tensor names through vLLM's loader: `vllm_names.py WHEEL_FOLDER SOURCE EXPORT`.

vLLM cannot be imported without its GPU libraries, so the code that maps names and picks each module's scheme is taken
from its wheel and run alone. The export must fill the same modules as its source, whose layout is Qwen's own, each
with the parameters that vLLM creates for the scheme it picks.
"""

import ast
import dataclasses
import json
import re
import sys
import zipfile
from collections import defaultdict
from pathlib import Path
from types import MappingProxyType, SimpleNamespace
from typing import Any

from safetensors import safe_open

[wheel] = Path(sys.argv[1]).glob("vllm-*.whl")
QUANTIZATION = "layers/quantization/compressed_tensors"
scope: dict[str, Any] = {
    **vars(dataclasses),
    "__name__": __name__,
    "re": re,
    "MappingProxyType": MappingProxyType,
    "EplbState": SimpleNamespace(build_initial_global_physical_to_logical_map=lambda count, _: list(range(count))),
}


def text(path: str) -> str:
    return zipfile.ZipFile(wheel).read(f"vllm/model_executor/{path}.py").decode()


def define(path: str, *names: str) -> None:
    for node in ast.walk(ast.parse(text(path))):
        if isinstance(node, ast.FunctionDef | ast.ClassDef) and node.name in names:
            exec(f"from __future__ import annotations\n{ast.unparse(node)}", scope)  # noqa: S102


def define_tables(path: str, name: str) -> Any:
    """Defines a model class as only its tables of names, including those it inherits from a class defined before."""
    [node] = [node for node in ast.parse(text(path)).body if isinstance(node, ast.ClassDef) and node.name == name]
    tables = {key: value for base in node.bases for key, value in vars(scope.get(ast.unparse(base), object)).items()}
    for line in node.body:
        if isinstance(line, ast.Assign | ast.AnnAssign):
            key = ast.unparse(line.targets[0] if isinstance(line, ast.Assign) else line.target)
            if key in ("hf_to_vllm_mapper", "packed_modules_mapping"):
                tables[key] = eval(ast.unparse(line.value), scope)
    scope[name] = SimpleNamespace(**tables)
    return scope[name]


def registered(path: str) -> set[str]:
    """A symmetric scheme's parameters."""
    names = re.findall(r'register_parameter\("(\w+)"', text(f"{QUANTIZATION}/{path}"))
    return {name for name in names if "weight" in name and "zero_point" not in name}


define("models/utils", "WeightsMapper")
define("layers/fused_moe/routed_experts", "build_expert_params_mapping")
define("layers/quantization/utils/config_utils", "find_matching_patterns", "is_equal_or_regex_match")
define(f"{QUANTIZATION}/utils", "should_ignore_layer", "find_matched_target", "_find_first_match", "_match_fused_layer")
define_tables("models/qwen3_next", "Qwen3NextModel")
define_tables("models/qwen3_vl", "Qwen3VLForConditionalGeneration")
INNER = define_tables("models/qwen3_5", "Qwen3_5Model")
OUTER = define_tables("models/qwen3_5", "Qwen3_5ForConditionalGeneration")
DRAFT = define_tables("models/qwen3_5_mtp", "Qwen3_5MTP")
LINEAR_PARAMETERS = registered("schemes/compressed_tensors_wNa16")
EXPERT_PARAMETERS = registered("compressed_tensors_moe/compressed_tensors_moe_wna16")

config = json.loads(Path(sys.argv[3], "config.json").read_text())
quantization, expert_count = config["quantization_config"], config["text_config"]["num_experts"]
EXPERTS = scope["build_expert_params_mapping"](
    "gate_proj", "down_proj", "up_proj", expert_count, routed_experts_prefix="", include_fused=True
)


def destinations(folder: str) -> dict[str, dict[str, dict[Any, Any]]]:
    """For each of vLLM's modules and each parameter, the shape of the tensor that goes into each slice."""
    modules: dict[str, dict[str, dict[Any, Any]]] = defaultdict(lambda: defaultdict(dict))
    for shard in Path(folder).glob("*.safetensors"):
        file = safe_open(shard, "numpy")
        for stored in file.offset_keys():
            name, place = stored if stored.startswith("mtp.") else OUTER.hf_to_vllm_mapper.map_name(stored), None
            if ".experts." in name:
                parameter, pattern, *place = next(entry for entry in EXPERTS if entry[1] in name)
                name = name.replace(pattern, parameter)
            elif not name.startswith("visual."):
                name, place = INNER.hf_to_vllm_mapper._map_name_with_shard(name)
            module, parameter = name.rsplit(".", 1)
            modules[module][parameter][repr(place)] = file.get_slice(stored).get_shape()
    return modules


def bits_for(name: str) -> int | None:
    """As `CompressedTensorsConfig.get_scheme_dict` decides."""
    fused = (DRAFT if name.startswith("mtp.") else OUTER).packed_modules_mapping
    if scope["should_ignore_layer"](name, quantization["ignore"], fused):
        return None
    groups = quantization["config_groups"].values()
    bits = {target: group["weights"]["num_bits"] for group in groups for target in group["targets"]}
    return bits[scope["find_matched_target"](name, type("ColumnParallelLinear", (), {})(), bits, fused)]


source, export = destinations(sys.argv[2]), destinations(sys.argv[3])
assert source.keys() == export.keys(), source.keys() ^ export.keys()
widths = []
for module, parameters in export.items():
    if module.endswith(".experts"):
        [bits] = {bits_for(f"{module}.0.{projection}_proj") for projection in ("gate", "up", "down")}
        assert parameters.keys() == (EXPERT_PARAMETERS if bits else {"w13_weight", "w2_weight"}), module
        for name, slices in parameters.items():
            assert len(slices) == expert_count * (2 if name.startswith("w13") else 1), (module, name)
    else:
        is_matrix = any(len(shape) == 2 for shape in source[module].get("weight", {}).values())
        bits = bits_for(module) if is_matrix else None
        assert parameters.keys() == (LINEAR_PARAMETERS if bits else source[module].keys()), module
        for name, slices in parameters.items():
            original = source[module]["weight" if bits else name]
            assert slices.keys() == original.keys() and (bits or slices == original), (module, name)
    for name in filter(lambda name: name.endswith("_packed"), parameters):
        for place, (rows, words) in parameters[name].items():
            # A group of 32 values takes as many words as a value has bits.
            assert parameters[name.replace("_packed", "_scale")][place] == [rows, words / bits], (module, name)
    widths.append(bits)
assert {4, 8, None} == set(widths) and any(module.startswith("mtp.") for module in export)
print(f"{wheel.name}: {len(export)} modules, {widths.count(4)} of 4 bits and {widths.count(8)} of 8")
