"""A browser profile and its tabs, with the moves that every check makes."""

import json
from pathlib import Path
from typing import Any

from playwright.sync_api import Browser, BrowserContext, ConsoleMessage, Locator, Page, expect

PATIENCE_MS = 60_000
DESKTOP = {"viewport": {"width": 1100, "height": 720}}
PHONE = {"viewport": {"width": 360, "height": 680}, "is_mobile": True, "has_touch": True, "color_scheme": "dark"}
CAPITAL = "What is the capital of France?"
MODELS = "**/v1/models"


class Tab:
    def __init__(self, page: Page) -> None:
        self.page = page
        self.box = page.get_by_role("textbox", name="Message")
        self.questions = page.locator(".user .text")
        self.answers = page.locator(".assistant .text")
        self.problem = page.locator(".problem").last
        self.titles = page.get_by_role("navigation").get_by_role("link")
        self.notices = page.locator("#notices")

    def button(self, name: str) -> Locator:
        return self.page.get_by_role("button", name=name, exact=True)

    def ask(self, question: str) -> None:
        expect(self.button("Send")).to_be_visible()
        self.box.fill(question)
        self.box.press("Control+Enter")

    def expect_answer(self, answer: str) -> None:
        expect(self.answers.last).to_have_text(answer)
        expect(self.button("Send")).to_be_visible()

    def set(self, settings: dict[str, str]) -> None:
        self.button("Settings").click()
        for label, value in settings.items():
            self.page.get_by_label(label).fill(value)
        self.button("Done").click()

    def last_request(self) -> dict[str, Any]:
        return self.page.evaluate("script.requests.at(-1)")

    def script_next(self) -> None:
        """The next reply is not the model's, but comes from `write`."""
        self.page.evaluate("Object.assign(script, { isNext: true, stream: null }) && 0")

    def begin(self, question: str) -> None:
        self.script_next()
        self.ask(question)

    def send(self, data: str) -> None:
        self.page.evaluate(
            """async (data) => {
              while (!script.stream) await new Promise((resolve) => setTimeout(resolve, 5));
              script.send(data);
            }""",
            data,
        )

    def write(self, content: str, **delta: str) -> None:
        self.send(json.dumps({"choices": [{"delta": {"content": content, **delta}}]}))

    def end(self, reason: str = "stop", **fields: object) -> None:
        self.send(json.dumps({"choices": [{"delta": {}, "finish_reason": reason}], **fields}))
        self.send("[DONE]")
        expect(self.button("Send")).to_be_visible()

    def exchange(self, question: str, answer: str) -> None:
        self.begin(question)
        self.write(answer)
        self.end()

    def notice_changes(self) -> None:
        self.page.evaluate("dispatchEvent(new Event('focus'))")

    def clipboard(self) -> str:
        return self.page.evaluate("navigator.clipboard.readText()")


class Profile:
    """Fails on closing if a page has thrown, broken its policy, or asked another server for anything."""

    context: BrowserContext

    def __init__(self, browser: Browser, url: str, key: str) -> None:
        self.browser, self.url, self.key = browser, url, key
        self.faults: list[str] = []

    def open(self, device: dict[str, Any] = DESKTOP, *, has_key: bool = True, setup: str = "") -> Tab:
        self.context = self.browser.new_context(**device, permissions=["clipboard-read", "clipboard-write"])
        self.context.set_default_timeout(PATIENCE_MS)
        self.context.add_init_script(path=Path(__file__).with_name("script.js"))
        if has_key:
            setup += f"; sessionStorage.setItem('qconv-key', {json.dumps(self.key)})"
        # A new tab is blank at first, and has no storage then.
        self.context.add_init_script(f"if (location.host) {{ {setup} }}")
        self.context.on("request", lambda request: self.note_request(request.url))
        self.context.on("weberror", lambda error: self.faults.append(str(error.error.stack)))
        self.context.on("console", self.note_message)
        return self.another_tab(self.url)

    def another_tab(self, url: str) -> Tab:
        tab = Tab(self.context.new_page())
        tab.page.goto(url)
        expect(tab.box).to_be_enabled()
        return tab

    def note_request(self, url: str) -> None:
        if not url.removeprefix("blob:").startswith((self.url, "data:")):
            self.faults.append(f"a request for {url}")

    def note_message(self, message: ConsoleMessage) -> None:
        if "Content Security Policy" in message.text:
            self.faults.append(message.text)

    def close(self) -> None:
        self.context.close()
        assert not self.faults, self.faults
