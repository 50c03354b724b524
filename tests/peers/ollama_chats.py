"""Checks that Ollama gives a tiny model's expected chats from a GGUF file. Exits 1 on any mismatch."""

import argparse
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from llama_server import START_SECONDS, Client, reserved_port

# Ollama has its own template for tools and for earlier turns, which the tiny models never saw.
CHATS = ("hello", "plain", "thinking_off")


@contextmanager
def serve(programs: Path) -> Iterator[tuple[Client, dict[str, str]]]:
    """Gives a client, and the environment in which `ollama` speaks to this server."""
    with reserved_port() as port, tempfile.TemporaryDirectory() as home, tempfile.TemporaryFile() as log:
        environment = {
            "PATH": f"{programs}{os.pathsep}{os.defpath}",
            "HOME": home,
            "TMPDIR": home,
            "OLLAMA_MODELS": f"{home}/models",
            "OLLAMA_HOST": f"127.0.0.1:{port}",
            # Without this, it asks its makers' servers for recommendations as it starts.
            "OLLAMA_NO_CLOUD": "1",
        }
        command = [str(programs / "ollama"), "serve"]
        with subprocess.Popen(command, env=environment, stdout=log, stderr=log, start_new_session=True) as server:
            try:
                deadline = time.monotonic() + START_SECONDS
                while subprocess.run(["ollama", "list"], env=environment, capture_output=True, check=False).returncode:
                    if server.poll() is not None or time.monotonic() > deadline:
                        raise SystemExit("ollama did not start")
                    time.sleep(0.1)
                yield Client(port), environment
            except BaseException:
                log.seek(0)
                print(log.read().decode(errors="replace")[-4000:])
                raise
            finally:
                # The model runs in a child of the server.
                if server.poll() is None:
                    os.killpg(server.pid, signal.SIGKILL)


def check(client: Client, model: str, chat: dict[str, Any]) -> bool:
    request = chat["request"]
    reply = client.post(
        "/api/chat",
        {
            "model": model,
            "messages": request["messages"],
            "think": request.get("chat_template_kwargs", {}).get("enable_thinking", True),
            "stream": False,
            "options": {"temperature": 0, "repeat_penalty": 1, "num_ctx": 512, "num_predict": 64, "num_thread": 1},
        },
    )
    ours, theirs = chat["message"], reply["message"]
    expected = (ours["content"], ours.get("reasoning_content") or "", chat["finish_reason"], len(chat["prompt_ids"]))
    found = (theirs["content"], theirs.get("thinking", ""), reply["done_reason"], reply["prompt_eval_count"])
    if found != expected:
        print(f"{chat['name']}: expected {expected}\n  but got {found}")
    return found == expected


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ollama", type=Path, help="the folder of the program")
    parser.add_argument("create", help="a shell command that ends in `ollama create NAME`")
    parser.add_argument("chats", type=Path, help="the model's expected/chats.json")
    arguments = parser.parse_args()

    chats = {chat["name"]: chat for chat in json.loads(arguments.chats.read_text(encoding="utf-8"))}
    with serve(arguments.ollama) as (client, environment):
        subprocess.run(["sh", "-c", arguments.create], env=environment, check=True)
        matches = sum(check(client, arguments.create.split()[-1], chats[name]) for name in CHATS)
    print(f"{matches} of {len(CHATS)} chats match")
    return 0 if matches == len(CHATS) else 1


if __name__ == "__main__":
    sys.exit(main())
