"""What the packaging scripts know of the project and of this machine."""

import json
import os
import re
import subprocess
import sys
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from subprocess import PIPE
from typing import Any, NoReturn

ROOT = Path(__file__).resolve().parents[1]
DIST = ROOT / "target/dist"
# The toolchain, the build and the packed kernels, which later runs use again.
WORK = ROOT / "target/packaging"
PROGRAM = "qconv.exe" if sys.platform == "win32" else "qconv"
HAS_CUDA = sys.platform != "darwin"
OLDEST_GLIBC = 28
OLDEST_MACOS = 11
# Every manylinux system has these.
SYSTEM_LIBRARIES = re.compile(r"(lib(c|m|dl|rt|pthread|util|gcc_s)|ld-linux[-\w]*)\.so\.\d")


def fail(message: str, hint: str) -> NoReturn:
    sys.exit(f"error: {message}\nhint: {hint}")


def run(*command: object, folder: Path = ROOT, environment: Mapping[str, str] = os.environ) -> str:
    """Gives what the command prints. Its standard error is passed on."""
    words = [str(word) for word in command]
    try:
        result = subprocess.run(words, cwd=folder, env=environment, stdout=PIPE, encoding="utf-8", check=False)
    except OSError as error:
        fail(f"cannot start `{words[0]}`: {error.strerror}", "docs/install.md lists what packaging needs")
    if result.returncode != 0:
        sys.exit(f"{result.stdout}error: `{' '.join(words)}` failed")
    return result.stdout.strip()


@cache
def host() -> str:
    return run("rustc", "--print", "host-tuple")


@cache
def crates() -> list[dict[str, Any]]:
    described = run("cargo", "metadata", "--locked", "--format-version", "1", "--filter-platform", host())
    return list(json.loads(described)["packages"])


def package() -> dict[str, Any]:
    return next(crate for crate in crates() if crate["name"] == "qconv")


def timestamp() -> int:
    """For every file of a release, so that one commit always gives the same bytes."""
    return int(run("git", "log", "-1", "--format=%ct"))


def glibc_needed(binary: Path) -> int:
    """The minor version. It fails if a Linux binary needs anything else of the machine that built it."""
    listing = run("readelf", "--wide", "--dynamic", "--version-info", binary, environment={**os.environ, "LC_ALL": "C"})
    needs = re.findall(r"\((?:NEEDED|RPATH|RUNPATH)\).*\[(.*)\]", listing)
    if others := [name for name in needs if not SYSTEM_LIBRARIES.fullmatch(name)]:
        fail(f"`{binary}` needs {', '.join(others)}, which other machines may lack", "use packaging/make-binary")
    return max(int(minor) for minor in re.findall(r"Name: GLIBC_2\.(\d+)", listing))
