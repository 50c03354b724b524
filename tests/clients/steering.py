"""Starts a server for a real client, with a tiny model that is steered to replies it knows.

A tiny model cannot follow a client's prompt. So its template renders each request as Qwen's does, to see that it can,
and then gives the model a prompt that it was trained on.
"""

import json
import os
import shutil
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

KEY = "secret"


def known_chats(model: Path) -> dict[str, Any]:
    chats = json.loads((model / "expected/chats.json").read_text(encoding="utf-8"))
    return {chat["name"]: chat for chat in chats}


def steered_copy(model: Path, copy: Path, prompts: dict[str, str]) -> Path:
    """`prompts` maps a text to the prompt for requests that contain it. The first match wins, and none is an error."""
    shutil.copytree(model, copy, ignore=shutil.ignore_patterns("expected"), copy_function=shutil.copyfile)
    template = (model / "chat_template.jinja").read_text(encoding="utf-8")
    choices = [f"{json.dumps(prompt)} if {json.dumps(text)} in rendered else " for text, prompt in prompts.items()]
    (copy / "chat_template.jinja").write_text(
        "{% set rendered %}" + template + "{% endset %}{{ " + "".join(choices) + "raise_exception('not steered') }}",
        encoding="utf-8",
    )
    (copy / "generation_config.json").write_text('{"do_sample": false}', encoding="utf-8")
    return copy


def bare_environment(home: Path) -> dict[str, str]:
    """Keeps the user's settings and keys from a program."""
    return {"PATH": os.environ["PATH"], "HOME": str(home)}


@contextmanager
def serve(qconv: Path, home: Path, *arguments: object) -> Iterator[str]:
    """Gives the URL, which ends in /v1."""
    command = [qconv.resolve(), "serve", *arguments, "--port", 0, "--threads", 1, "--json", "--api-key", KEY]
    with subprocess.Popen(list(map(str, command)), env=bare_environment(home), stdout=subprocess.PIPE) as server:
        try:
            assert server.stdout
            yield json.loads(server.stdout.readline())["url"]
        finally:
            server.terminate()
