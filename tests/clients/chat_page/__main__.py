"""Uses the chat page of a server of a tiny test model in headless Chromium, from PATH or QCONV_CHROMIUM.
The server needs `--context 16384`.

python tests/clients/chat_page http://127.0.0.1:8080 --api-key KEY [--only NAME] [--screenshots FOLDER]
"""

import argparse
import os
import shutil
import sys
import time
from pathlib import Path

import asking
import keeping
import reading
import sizes
from playwright.sync_api import expect, sync_playwright
from tab import PATIENCE_MS, Profile

CHECKS = {
    name: check
    for module in (asking, keeping, reading, sizes)
    for name, check in vars(module).items()
    if name.startswith("check_")
}
FLAGS = ["--disable-gpu", "--disable-quic", "--disable-sync", "--no-proxy-server"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("url")
    parser.add_argument("--api-key", required=True, help="the key that the server was started with")
    parser.add_argument("--only", metavar="NAME", action="append", choices=CHECKS, help="run only this check")
    parser.add_argument("--screenshots", metavar="FOLDER", type=Path, help="where to show how each check ended")
    arguments = parser.parse_args()
    chromium = os.environ.get("QCONV_CHROMIUM") or shutil.which("chromium") or shutil.which("chromium-browser")
    if not chromium:
        sys.exit("there is no chromium on PATH\nhint: install it, or name it in QCONV_CHROMIUM")

    expect.set_options(timeout=PATIENCE_MS)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=FLAGS)
        for name in arguments.only or CHECKS:
            began = time.monotonic()
            profile = Profile(browser, arguments.url, arguments.api_key)
            try:
                CHECKS[name](profile)
            finally:
                if arguments.screenshots:
                    profile.context.pages[-1].screenshot(path=arguments.screenshots / f"{name}.png")
            profile.close()
            print(f"{name}: passed in {time.monotonic() - began:.1f} s", flush=True)


if __name__ == "__main__":
    main()
