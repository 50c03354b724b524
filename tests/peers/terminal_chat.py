"""`QCONV MODEL`: types into `qconv run` through a pseudo-terminal, and checks what it shows."""

import json
import os
import pty
import select
import sys
from typing import Any

# Only turns a hang into a failure.
WAIT_SECONDS = 120
# The editor turns bracketed paste on once it reads keys.
READY = "\x1b[?2004h"
UP, LEFT, CTRL_C, CTRL_D = "\x1b[A", "\x1b[D", "\x03", "\x04"


class Terminal:
    def __init__(self, options: str) -> None:
        qconv, model = sys.argv[1:]
        self.pid, self.descriptor = pty.fork()
        if self.pid == 0:
            arguments = [qconv, "run", model, "--threads", "1", "--skip-check", *options.split()]
            os.execve(qconv, arguments, {**os.environ, "TERM": "xterm"})
        self.unread = b""
        self.until(READY)

    def until(self, text: str) -> str:
        while text.encode() not in self.unread:
            assert select.select([self.descriptor], [], [], WAIT_SECONDS)[0], f"no {text!r} in {self.unread!r}"
            self.unread += os.read(self.descriptor, 1 << 16)
        shown, _, self.unread = self.unread.partition(text.encode())
        return shown.decode()

    def press(self, keys: str) -> None:
        os.write(self.descriptor, keys.encode())

    def enter(self, keys: str) -> str:
        """What appears before the next prompt."""
        self.press(keys)
        return self.until(READY)

    def reply(self, keys: str) -> Any:
        shown = self.enter(keys + "\r")
        assert shown.count('{"message"') == 1, shown
        return json.JSONDecoder().raw_decode(shown, shown.index('{"message"'))[0]

    def prompt_tokens(self, keys: str) -> int:
        return self.reply(keys)["usage"]["prompt_tokens"]

    def end(self, keys: str) -> None:
        self.press(keys)
        assert os.waitpid(self.pid, 0)[1] == 0


def check_editing() -> None:
    terminal = Terminal("--json --temperature 0 --max-tokens 8 --context 96 --system Rhyme.")
    question = "What is the capital of France?"
    first = terminal.reply(question)
    assert "Ctrl-D or /exit" in terminal.enter("never sent" + CTRL_C)
    assert "Ctrl-R" in terminal.enter("/help\r")
    assert "none of /clear" in terminal.enter("/claer\r")
    terminal.enter("/clear\r")
    assert terminal.reply(UP * 4)["message"] == first["message"]
    terminal.enter("/clear\r")
    alone = terminal.prompt_tokens("What is the capital of Fr界\x7fance?" + LEFT + "xyz" + "\x7f" * 3)
    assert alone == first["usage"]["prompt_tokens"]

    second = terminal.prompt_tokens("\x1b[200~one\rtwo\r\x1b[201~")
    terminal.enter("/clear\r")
    terminal.reply(question)
    assert "hint: /clear starts" in terminal.enter("word " * 100 + "\r")
    assert terminal.prompt_tokens(UP * 4) == second
    terminal.end("/exit\r")


def check_stopping() -> None:
    # At this temperature a reply is noise, and with this seed it is long.
    terminal = Terminal("--temperature 100 --seed 1 --no-think --draft 0")
    terminal.press("Go\r")
    terminal.until("\x1b[?2004l")
    while len(terminal.unread) < 40:
        terminal.unread += os.read(terminal.descriptor, 1 << 16)
    assert "; stopped]" in terminal.enter(CTRL_C)
    terminal.end(CTRL_D)


if __name__ == "__main__":
    check_editing()
    check_stopping()
