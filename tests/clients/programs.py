"""Has Claude Code and Codex each complete a turn with a tool call against a qconv server that this script starts.

programs.py target/debug/qconv ../shared/models/tiny-dense --claude PATH --codex PATH

The tiny model cannot follow an agent's prompt. So its template renders each request as Qwen's does, to see that it
can, and then gives the model a prompt that it was trained on. The programs do not have the tool that it calls, and
send back an error as the result. They run in an empty home folder, with telemetry and update checks off.
"""

import argparse
import json
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

QUESTION = "What is the weather in Paris?"
KEY = "secret"


def scripted_copy(source: Path, copy: Path) -> str:
    """Gives the answer that follows a tool's result."""
    shutil.copytree(source, copy, ignore=shutil.ignore_patterns("expected"), copy_function=shutil.copyfile)
    chats = {chat["name"]: chat for chat in json.loads((source / "expected/chats.json").read_text(encoding="utf-8"))}
    call, result = (json.dumps(chats[name]["prompt"]) for name in ("tool_call", "tool_result"))
    template = (source / "chat_template.jinja").read_text(encoding="utf-8")
    has_result = "messages | selectattr('role', 'eq', 'tool') | list"
    (copy / "chat_template.jinja").write_text(
        "{% set unused %}" + template + "{% endset %}{{ " + f"{result} if {has_result} else {call}" + " }}",
        encoding="utf-8",
    )
    (copy / "generation_config.json").write_text('{"do_sample": false}', encoding="utf-8")
    return str(chats["tool_result"]["message"]["content"])


def claude_code(program: str, url: str) -> tuple[list[str], dict[str, str]]:
    environment = {
        "ANTHROPIC_BASE_URL": url.removesuffix("/v1"),
        "ANTHROPIC_AUTH_TOKEN": KEY,
        "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
        "DISABLE_AUTOUPDATER": "1",
        "DISABLE_ERROR_REPORTING": "1",
        "DISABLE_TELEMETRY": "1",
    }
    return [program, "--model", "qconv", "--print", QUESTION], environment


def codex(program: str, url: str) -> tuple[list[str], dict[str, str]]:
    settings = [
        'model="qconv"',
        'model_provider="qconv"',
        f'model_providers.qconv={{name="qconv", base_url="{url}", wire_api="responses", env_key="QCONV_API_KEY"}}',
        "check_for_update_on_startup=false",
        "analytics.enabled=false",
        "feedback.enabled=false",
        'otel.metrics_exporter="none"',
        "features.plugins=false",
        "features.apps=false",
        "features.daemon_auto_start=false",
        "features.daemon_updates=false",
    ]
    options = [word for setting in settings for word in ("--config", setting)]
    return [program, "exec", "--skip-git-repo-check", *options, QUESTION], {"QCONV_API_KEY": KEY}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("qconv", help="the binary")
    parser.add_argument("model", type=Path, help="a tiny model with its expected chats")
    parser.add_argument("--claude", default="claude", help="the program of @anthropic-ai/claude-code")
    parser.add_argument("--codex", default="codex", help="the program of @openai/codex")
    arguments = parser.parse_args()

    with tempfile.TemporaryDirectory() as folder:
        home, model = Path(folder, "home"), Path(folder, "model")
        home.mkdir()
        answer = scripted_copy(arguments.model, model)
        common = {"PATH": os.environ["PATH"], "HOME": str(home)}
        command = [arguments.qconv, "serve", str(model), "--port", "0", "--threads", "1", "--json", "--api-key", KEY]
        with subprocess.Popen(command, env=common, stdout=subprocess.PIPE, text=True) as server:
            try:
                assert server.stdout
                url = json.loads(server.stdout.readline())["url"]
                for command, environment in (claude_code(arguments.claude, url), codex(arguments.codex, url)):
                    said = subprocess.check_output(
                        command, env=common | environment, cwd=home, stdin=subprocess.DEVNULL, text=True, timeout=300
                    )
                    print(f"{command[0]}: {said.strip()}")
                    assert said.strip() == answer
            finally:
                server.terminate()


if __name__ == "__main__":
    main()
