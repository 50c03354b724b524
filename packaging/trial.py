"""Installs a wheel or an archive as a new user would, outside the checkout and without NVRTC, and uses it."""

import json
import os
import shutil
import sys
import tarfile
import tempfile
import urllib.request
from pathlib import Path
from subprocess import PIPE, Popen

from project import HAS_CUDA, PROGRAM, ROOT, fail, run

QUESTION = "What is the capital of France?"
ANSWER = "Paris"
QUICKLY = ["--effort", "fast", "--calibration-tokens", "256", "--eval-chunks", "1"]


class User:
    """Has the release, a small checkpoint in `model`, and nothing else."""

    def __init__(self, release: Path, folder: Path) -> None:
        self.folder = folder
        self.environment = {name: os.environ[name] for name in ["SYSTEMROOT", "TEMP", "TMPDIR"] if name in os.environ}
        self.environment |= {
            "HOME": str(folder),
            "USERPROFILE": str(folder),
            "QCONV_HOME": str(folder / "home"),
            "HF_HUB_OFFLINE": "1",
            # Hides any NVRTC that this machine has.
            "QCONV_NVRTC": str(folder / "nowhere"),
        }
        self.program = install_wheel(release, folder) if release.suffix == ".whl" else unpack(release, folder)
        shutil.copytree(ROOT / "tests/fixtures/tiny-dense", folder / "model")

    def qconv(self, *arguments: object) -> str:
        return run(self.program, *arguments, folder=self.folder, environment=self.environment)

    def ask(self, model: str, device: str) -> None:
        """Through the server, whose start-up check compares the device with what the CPU recorded."""
        command = [str(self.program), "serve", model, "--device", device, "--port", "0", "--context", "256", "--json"]
        with Popen(command, cwd=self.folder, env=self.environment, stdout=PIPE, encoding="utf-8") as server:
            try:
                if not (ready := server.stdout and server.stdout.readline()):
                    fail(f"the server does not start on {device}", "its own error is above")
                reply = chat(json.loads(ready)["url"])
            finally:
                server.kill()
        if ANSWER not in reply:
            fail(f"on {device}, the reply to {QUESTION!r} is {reply!r}", "run the tests on this machine")


def chat(url: str) -> str:
    body = {"messages": [{"role": "user", "content": QUESTION}], "temperature": 0}
    headers = {"Content-Type": "application/json"}
    request = urllib.request.Request(f"{url}/chat/completions", json.dumps(body).encode(), headers)
    without_proxies = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with without_proxies.open(request, timeout=600) as response:
        return str(json.load(response)["choices"][0]["message"]["content"])


def install_wheel(wheel: Path, folder: Path) -> Path:
    run(sys.executable, "-m", "venv", "env", folder=folder)
    scripts = folder / "env" / ("Scripts" if sys.platform == "win32" else "bin")
    options = ["--quiet", "--no-index", "--disable-pip-version-check"]
    run(scripts / "python", "-m", "pip", "--isolated", "install", *options, wheel, folder=folder)
    return scripts / PROGRAM


def unpack(archive: Path, folder: Path) -> Path:
    with tarfile.open(archive) as files:
        files.extractall(folder, filter="data")
    return folder / archive.name.removesuffix(".tar.gz") / PROGRAM


def passed(step: str) -> None:
    print(f"passed: {step}", file=sys.stderr)


def main_job(user: User, device: str, output: str) -> None:
    user.qconv("quantize", "model", "--type", "q8_0", *QUICKLY, "--device", device, "-o", output)
    user.qconv("verify", output)
    user.ask(output, device)
    passed(f"quantizing, verifying and serving on {device}")


def has_every_kernel(user: User) -> None:
    """Without NVRTC, this can only copy them. So it fails on a pack that is damaged, partial or of other sources."""
    user.qconv("compile", "all", "-o", "copied")
    passed("every kernel is built in")


def on_emulated_gpus(user: User, gpus: list[int]) -> None:
    libraries = run(ROOT / "tests/with-emulated-gpus", "86:1", "printenv", "LD_LIBRARY_PATH")
    user.environment["LD_LIBRARY_PATH"] = libraries.split(":")[0]
    for gpu in gpus:
        user.environment["EMULATED_GPUS"] = f"{gpu}:512"
        report = json.loads(user.qconv("doctor", "--device", "cuda", "--skip-timing", "--only", "operations", "--json"))
        if nvrtc := report["devices"][0]["nvrtc"]:
            fail(f"qconv has found NVRTC {nvrtc}", "the trial must hide it")
        user.ask("small", "cuda")
        passed(f"serving on an emulated sm_{gpu}")
    main_job(user, "cuda", "made-on-gpu")


def run_on(release: Path, gpus: list[int]) -> None:
    """`gpus` are the compute capabilities to emulate, one after another."""
    # On Windows, a child of the killed server may hold the folder a moment longer.
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        user = User(release, Path(folder))
        main_job(user, "cpu", "small")
        if HAS_CUDA:
            has_every_kernel(user)
        if gpus:
            on_emulated_gpus(user, gpus)
