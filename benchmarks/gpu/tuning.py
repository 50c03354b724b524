"""Which variants of the kernels are faster on this GPU? Each must give the default's bits."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial
from typing import Any

from steps import Attempt, Failed, Setup, Step


@dataclass(frozen=True)
class Family:
    """Values of QCONV_TUNING, and the texts that pick out what they change."""

    name: str
    settings: list[str]
    programs: list[str]
    checks: list[str]
    timings: list[str]


LINEAR = Family(
    "linear",
    [
        "LARGE_TOKENS=64",
        "LARGE_FROM=0",
        "LARGE_FROM=1000",
        "MATMUL_STAGES=2",
        "MATMUL_BLOCKS=2",
        "SPLIT_BLOCKS=4",
        "SKINNY_FROM=1",
        "SKINNY_STAGES=2,SKINNY_BLOCKS=4",
        "MATVEC_BLOCKS=2",
        "OVERLAP=0",
    ],
    programs=["linear q4_k"],
    checks=["q4_k: ragged", "q4_k: the same bits", "of them, in q4_k"],
    timings=["q4_k"],
)
ATTENTION = Family(
    "attention",
    ["ATTENTION_STAGES=3", "ATTENTION_WARPS=4"],
    # The number before the x, of query heads, is 1 on tensor cores and varies without them.
    programs=["x256 Bf16"],
    checks=["12 / 2 heads of 256, Bf16"],
    timings=["attention Bf16"],
)


def families(is_small: bool) -> list[Family]:
    if is_small:
        return [Family(LINEAR.name, LINEAR.settings[:1], LINEAR.programs, LINEAR.checks[:1], ["linear q4_k"])]
    return [LINEAR, ATTENTION]


def steps(setup: Setup) -> list[Step]:
    all_steps = []
    for family in families(setup.is_small):
        default_outputs: dict[str, Any] = {}
        # The default comes again at the end. How far it is from itself is the noise.
        names = ["default", *family.settings, *([] if setup.is_small else ["default-again"])]
        for name in names:
            setting = name if name in family.settings else ""
            step_name = f"{family.name}-{name}".replace("=", "-").replace(",", "-")
            all_steps.append(Step(step_name, 60, partial(variant, family, setting, default_outputs)))
    return all_steps


def variant(family: Family, setting: str, default_outputs: dict[str, Any], run: Attempt) -> None:
    run.figures.update(family=family.name, setting=setting)
    checks = ["--outputs", "--timeout", 20, *(word for text in family.checks for word in ("--only", text))]
    if setting and not default_outputs:
        # The default's own step was left out, or failed.
        run.doctor(*checks, "--skip-timing")
        default_outputs.update(take_outputs(run))
    run.doctor(*checks, *(word for text in family.timings for word in ("--time", text)), tuning=setting)
    outputs = take_outputs(run)
    if changed := [name for name, bits in outputs.items() if default_outputs.setdefault(name, bits) != bits]:
        raise Failed(f"other bits than the default's in {'; '.join(changed)}")


def take_outputs(run: Attempt) -> dict[str, Any]:
    return {check["name"]: check.pop("outputs")["sha256"] for check in run.figures["checks"]}
