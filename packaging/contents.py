"""What the wheel and the archive share: their arguments, the program with its kernels, and the licences."""

import argparse
import hashlib
import os
import re
import sys
from dataclasses import dataclass
from pathlib import Path

from project import DIST, HAS_CUDA, ROOT, WORK, crates, fail, host, package, run

# By their paths within a release.
Files = dict[str, bytes]


@dataclass
class Program:
    binary: Path
    kernels: Path | None

    @staticmethod
    def from_arguments(description: str | None) -> "Program":
        """Makes the parts that the command line does not name."""
        parser = argparse.ArgumentParser(description=description)
        parser.add_argument("binary", nargs="?", type=existing, help="default: what packaging/make-binary builds")
        parser.add_argument("--kernels", type=existing, help="from `qconv compile all --pack`; default: runs that")
        arguments = parser.parse_args()
        binary = arguments.binary or Path(run(sys.executable, "-X", "utf8", ROOT / "packaging/make-binary"))
        if (version := run(binary, "--version").split()[-1]) != package()["version"]:
            fail(f"`{binary}` is version {version}, unlike this checkout", "build it again")
        return Program(binary, (arguments.kernels or pack_kernels(binary)) if HAS_CUDA else None)

    def read(self) -> bytes:
        """qconv finds its kernels at the end of its own file, wherever an installer links or copies that."""
        return self.binary.read_bytes() + (self.kernels.read_bytes() if self.kernels else b"")


def existing(text: str) -> Path:
    if not Path(text).is_file():
        raise argparse.ArgumentTypeError(f"`{text}` is not a file")
    return Path(text).resolve()


def pack_kernels(binary: Path) -> Path:
    pack = WORK / "kernels.pack"
    WORK.mkdir(parents=True, exist_ok=True)
    run(binary, "compile", "all", "--pack", pack, "--force", environment={**os.environ, "QCONV_TUNING": ""})
    return pack


def licences() -> Files:
    """Those of the crates that are linked in, and an index of them."""
    options = ["--locked", "--edges", "normal,no-proc-macro", "--prefix", "none", "--format", "{p} {l}"]
    tree = run("cargo", "tree", "--color", "never", "--target", host(), *options)
    lines = sorted({line.removesuffix(" (*)") for line in tree.splitlines() if not line.startswith("qconv")})
    folders = {(crate["name"], f"v{crate['version']}"): Path(crate["manifest_path"]).parent for crate in crates()}
    files = {"INDEX": "".join(f"{line}\n" for line in lines).encode()}
    for name, version, *_ in map(str.split, lines):
        for path in folders[name, version].iterdir():
            if path.is_file() and re.match("licen[cs]e|copying|notice", path.name, re.IGNORECASE):
                files[f"{name}-{version[1:]}/{path.name}"] = path.read_bytes()
    return files


def under(folder: str, files: Files) -> Files:
    return {f"{folder}/{name}": contents for name, contents in files.items()}


def publish(tried: Path) -> None:
    """Only a file that has passed its trial gets into target/dist."""
    contents = tried.read_bytes()
    DIST.mkdir(parents=True, exist_ok=True)
    (DIST / tried.name).write_bytes(contents)
    (DIST / f"{tried.name}.sha256").write_bytes(f"{hashlib.sha256(contents).hexdigest()}  {tried.name}\n".encode())
    print(DIST / tried.name)
