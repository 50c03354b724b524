"""Has each coding agent that is named complete a turn against a qconv server that this script starts.

programs.py target/debug/qconv ../shared/models/tiny-dense --claude PATH --codex PATH --opencode PATH --aider PATH

The model is steered, as steering.py describes. aider edits a file, and the others get a tool call. opencode is given
that tool and runs it; Claude Code and Codex lack it, and send back an error as the result. They run in an empty home
folder, with telemetry and update checks off.
"""

import argparse
import json
import subprocess
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from steering import KEY, bare_environment, known_chats, serve, steered_copy

QUESTION = "What is the weather in Paris?"
EDIT = "Write a Python function that adds two numbers."
CONTEXT = 32768
WEATHER_TOOL = """import { writeFileSync } from "node:fs";
export default {
  description: "Gives the weather in a city",
  args: { city: { type: "string" } },
  async execute({ city }) {
    writeFileSync("city.txt", city);
    return "18 degrees and clear";
  },
};
"""


@dataclass
class Turn:
    program: Path
    url: str
    home: Path
    answer: str

    def run(self, arguments: list[str], environment: dict[str, str]) -> str:
        return subprocess.check_output(
            [self.program, *arguments],
            env=bare_environment(self.home) | environment,
            cwd=self.home,
            stdin=subprocess.DEVNULL,
            text=True,
            timeout=600,
        ).strip()

    def write(self, name: str, text: str) -> Path:
        path = self.home / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text, encoding="utf-8")
        return path


def claude(turn: Turn) -> None:
    environment = {
        "ANTHROPIC_BASE_URL": turn.url.removesuffix("/v1"),
        "ANTHROPIC_AUTH_TOKEN": KEY,
        "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
        "DISABLE_AUTOUPDATER": "1",
        "DISABLE_ERROR_REPORTING": "1",
        "DISABLE_TELEMETRY": "1",
    }
    said = turn.run(["--model", "qconv", "--print", QUESTION], environment)
    assert said == turn.answer, said


def codex(turn: Turn) -> None:
    settings = [
        'model="qconv"',
        'model_provider="qconv"',
        f"model_context_window={CONTEXT}",
        f"model_auto_compact_token_limit={CONTEXT * 3 // 4}",
        f'model_providers.qconv={{name="qconv", base_url="{turn.url}", wire_api="responses", env_key="QCONV_API_KEY"}}',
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
    said = turn.run(["exec", "--skip-git-repo-check", *options, QUESTION], {"QCONV_API_KEY": KEY})
    assert said == turn.answer, said


def opencode(turn: Turn) -> None:
    provider = {
        "npm": "@ai-sdk/openai-compatible",
        "options": {"baseURL": turn.url, "apiKey": KEY},
        "models": {"qconv": {"limit": {"context": CONTEXT, "output": CONTEXT // 4}}},
    }
    settings = {"model": "qconv/qconv", "provider": {"qconv": provider}, "share": "disabled"}
    turn.write(".config/opencode/opencode.json", json.dumps(settings))
    turn.write(".config/opencode/tools/get_weather.js", WEATHER_TOOL)
    switches = ["AUTOUPDATE", "MODELS_FETCH", "DEFAULT_PLUGINS", "LSP_DOWNLOAD"]
    # At its start it would install its plugin library from npm.
    environment = {f"OPENCODE_DISABLE_{switch}": "1" for switch in switches} | {"npm_config_offline": "true"}
    said = turn.run(["run", QUESTION], environment)
    assert said == turn.answer, said
    assert (turn.home / "city.txt").read_text(encoding="utf-8") == "Paris"


def aider(turn: Turn) -> None:
    limits = {"max_input_tokens": CONTEXT * 3 // 4, "max_output_tokens": CONTEXT // 4, "litellm_provider": "openai"}
    turn.write(".aider.model.metadata.json", json.dumps({"openai/qconv": limits}))
    turn.write(".aider.model.settings.yml", "- name: openai/qconv\n  use_temperature: false\n")
    source = turn.write("add.py", "def add(a, b):\n    pass\n")
    server = ["--model", "openai/qconv", "--openai-api-base", turn.url, "--openai-api-key", KEY]
    quiet = ["--no-analytics", "--no-check-update", "--no-show-release-notes", "--no-git", "--no-pretty"]
    turn.run([*server, *quiet, "--message", EDIT, source.name], {"LITELLM_LOCAL_MODEL_COST_MAP": "True"})
    edited = source.read_text(encoding="utf-8")
    assert edited == "def add(a, b):\n    return a + b\n", edited


AGENTS: dict[Callable[[Turn], None], str] = {
    claude: "npm's @anthropic-ai/claude-code",
    codex: "npm's @openai/codex",
    opencode: "npm's opencode-ai",
    aider: "PyPI's aider-chat",
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("qconv", type=Path, help="the binary")
    parser.add_argument("model", type=Path, help="a tiny model with its expected chats")
    for agent, package in AGENTS.items():
        parser.add_argument(f"--{agent.__name__}", type=Path, metavar="PATH", help=f"the program of {package}")
    arguments = parser.parse_args()
    programs = {agent: path.absolute() for agent in AGENTS if (path := getattr(arguments, agent.__name__))}
    if not programs:
        parser.error("name at least one program")

    chats = known_chats(arguments.model)
    prompts = {
        "<tool_response>": chats["tool_result"]["prompt"],
        QUESTION: chats["tool_call"]["prompt"],
        # aider would take the words before the code for a file's name.
        EDIT: chats["code"]["prompt"] + chats["code"]["completion"].partition("```")[0],
    }
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        model = steered_copy(arguments.model, folder / "model", prompts)
        with serve(arguments.qconv, folder, model, "--context", CONTEXT) as url:
            for agent, program in programs.items():
                home = folder / agent.__name__
                home.mkdir()
                agent(Turn(program, url, home, chats["tool_result"]["message"]["content"]))
                print("ok", agent.__name__, flush=True)


if __name__ == "__main__":
    main()
