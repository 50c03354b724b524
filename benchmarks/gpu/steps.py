"""Runs steps, each within a time limit and whatever became of those before it, and keeps what they print."""

from __future__ import annotations

import json
import os
import shlex
import signal
import subprocess
import time
import traceback
import urllib.error
import urllib.request
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

# The steps calibrate briefly, and draft with random weights, on purpose.
EXPECTED_WARNINGS = ["calibration tokens are too few", "may not belong to these weights"]
# The doctor stops this long before its step does, so that it can report what it has.
REPORTING_SECONDS = 8


class Failed(Exception):
    """The step ran, and found something wrong."""


class Unfinished(Exception):
    """The step's time ran out, and what it got to was right."""


class Skipped(Exception):
    """The step needs something that is not there."""


@dataclass(frozen=True)
class Setup:
    """What all steps share."""

    # The unpacked bundle, where steps also keep the models that they make.
    work: Path
    device: str
    is_small: bool
    torch_python: str


@dataclass(frozen=True)
class Step:
    name: str
    seconds: float
    body: Callable[[Attempt], None]


class Attempt:
    """One run of a step. Its figures and the files in its folder go into the archive, even if it fails."""

    def __init__(self, setup: Setup, folder: Path, seconds: float) -> None:
        self.setup = setup
        self.folder = folder
        self.deadline = time.monotonic() + seconds
        self.figures: dict[str, Any] = {}
        self.commands: list[str] = []

    def seconds_left(self) -> float:
        left = self.deadline - time.monotonic()
        if left <= 0:
            raise TimeoutError
        return left

    @contextmanager
    def start(self, command: Sequence[object], variables: Mapping[str, str]) -> Iterator[subprocess.Popen[bytes]]:
        """Leaving ends the program, and all that it started."""
        words = [str(word) for word in command]
        self.commands.append(shlex.join([*(f"{name}={value}" for name, value in variables.items()), *words]))
        work = self.setup.work
        own = {"QCONV_HOME": str(work / "home"), "QCONV_KERNELS": str(work / "kernels"), "HF_HUB_OFFLINE": "1"}
        inherited = {name: value for name, value in os.environ.items() if name not in ("QCONV_API_KEY", "QCONV_TUNING")}
        with self.output("out").open("wb") as out, self.output("log").open("wb") as log:
            process = subprocess.Popen(
                words,
                cwd=work,
                env={**inherited, **own, **variables},
                stdin=subprocess.DEVNULL,
                stdout=out,
                stderr=log,
                start_new_session=True,
            )
        try:
            yield process
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            # A process that is stuck in the driver does not die, and must not hold up the run.
            with suppress(subprocess.TimeoutExpired):
                process.wait(2)

    def output(self, kind: str) -> Path:
        """The latest command's standard output (`out`) or standard error (`log`)."""
        return self.folder / f"{len(self.commands)}.{kind}"

    def failure(self, status: int) -> Failed:
        lines = self.output("log").read_text(errors="replace").splitlines()
        errors = [line for line in lines if line.startswith("error")]
        return Failed(f"exit status {status}: {' '.join(errors or lines[-3:])}")

    def run(self, *command: object) -> Any:
        """The JSON that a program prints."""
        with self.start(command, {}) as process:
            status = process.wait(self.seconds_left())
        if status != 0:
            raise self.failure(status)
        return json.loads(self.output("out").read_bytes())

    def qconv_command(self, *arguments: object, device: str | None = None) -> list[object]:
        return [self.setup.work / "qconv", *arguments, "--device", device or self.setup.device, "--json"]

    def qconv(self, *arguments: object, device: str | None = None) -> Any:
        return self.run(*self.qconv_command(*arguments, device=device))

    def doctor(self, *arguments: object, under: Sequence[object] = (), tuning: str = "") -> None:
        """Makes the doctor's report on the device the step's figures, and fails on whatever it found wrong."""
        limit = ["--max-seconds", max(int(self.seconds_left()) - REPORTING_SECONDS, 1)]
        command = [*under, *self.qconv_command("doctor", *arguments, *limit)]
        with self.start(command, {"QCONV_TUNING": tuning} if tuning else {}) as process:
            status = process.wait(self.seconds_left())
        printed = self.output("out")
        if printed.stat().st_size == 0:
            raise self.failure(status)
        report = json.loads(printed.read_bytes())
        printed.unlink()
        self.figures.update(*report["devices"][:1], driver=report["driver"], cards=report["cards"])
        checks = [check for device in report["devices"] for check in device["checks"]]
        faults = [f"{check['name']}: {check['failure']}" for check in checks if check["failure"]] + report["problems"]
        late = [fault for fault in faults if "--max-seconds" in fault]
        if wrong := [fault for fault in faults if fault not in late]:
            raise Failed("; ".join(wrong + late[:1]))
        if status != 0:
            is_only_late = late and status == 1
            raise Unfinished(f"{len(late)} tasks were left, from {late[0]}") if is_only_late else self.failure(status)

    @contextmanager
    def serve(self, model: Path, *options: object) -> Iterator[Callable[[str, object], Any]]:
        """Gives a function that posts a request to a route."""
        with self.start(self.qconv_command("serve", model, "--port", 0, *options), {}) as process:
            while not (greeting := self.output("out").read_text()).endswith("\n"):
                if (status := process.poll()) is not None:
                    raise self.failure(status)
                time.sleep(min(0.05, self.seconds_left()))
            url = json.loads(greeting)["url"]
            opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

            def post(route: str, request: object) -> Any:
                try:
                    with opener.open(f"{url}/{route}", json.dumps(request).encode(), self.seconds_left()) as reply:
                        return json.load(reply)
                except urllib.error.HTTPError as error:
                    raise Failed(f"{route} answered {error.code}: {error.read().decode()}") from None

            yield post

    def warnings(self) -> list[str]:
        lines = (line for log in self.folder.glob("*.log") for line in log.read_text(errors="replace").splitlines())
        found = {line.split(" WARN ")[-1] for line in lines if line.startswith("warning:") or " WARN " in line}
        return sorted(warning for warning in found if not any(text in warning for text in EXPECTED_WARNINGS))


def attempt(step: Step, setup: Setup, folder: Path, seconds_left: float) -> dict[str, Any]:
    """The step's result, whose `status` is `ok`, `failed`, `timed out`, `not reached` or `skipped`."""
    began = time.monotonic()
    seconds = min(step.seconds, seconds_left)
    run = Attempt(setup, folder, seconds)
    status, reason = "ok", ""
    try:
        if seconds > 0:
            step.body(run)
        else:
            status, reason = "not reached", "the steps before it took all of the part's time"
    except Unfinished as error:
        status, reason = "timed out", str(error)
    except Skipped as error:
        status, reason = "skipped", str(error)
    except Exception as error:  # noqa: BLE001 - nothing in one step may end the run
        if time.monotonic() >= run.deadline:
            status, reason = "timed out", f"it was stopped after {seconds:.0f} s"
        else:
            status, reason = "failed", str(error) if isinstance(error, Failed) else traceback.format_exc()
    return {
        "step": step.name,
        "status": status,
        "reason": reason,
        "seconds": time.monotonic() - began,
        "warnings": run.warnings(),
        "commands": run.commands,
        "figures": run.figures,
    }
