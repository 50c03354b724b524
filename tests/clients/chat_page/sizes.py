"""The page with only a keyboard, and with only a finger."""

from playwright.sync_api import Locator, expect
from reading import SAMPLE
from tab import CAPITAL, PHONE, Profile, Tab

# Controls that are cut off at the side, or too small for a finger.
AWKWARD_CONTROLS = """() => [...document.querySelectorAll("button:not(#skip), nav a, textarea, .code, .table")]
  .filter((control) => control.checkVisibility())
  .filter((control) => {
    const { left, right, width, height } = control.getBoundingClientRect();
    return left < 0 || right > innerWidth || Math.min(width, height) < 40;
  })
  .map((control) => control.outerHTML.slice(0, 80))"""


def press(tab: Tab, control: Locator, key: str = "Tab") -> None:
    """Reaches the control with this key alone, and presses it."""
    expect(control).to_be_visible()
    for _ in range(30):
        if control.evaluate("(control) => control === document.activeElement"):
            return tab.page.keyboard.press("Enter")
        tab.page.keyboard.press(key)
    raise AssertionError(f"{key} does not reach {control}")


def check_keyboard(profile: Profile) -> None:
    tab = profile.open(has_key=False)
    keyboard = tab.page.keyboard

    def enter(text: str) -> None:
        keyboard.insert_text(text)
        keyboard.press("Enter")

    assert tab.page.evaluate("fetch('page/markdown', { method: 'POST' }).then(({ status }) => status)") == 401
    expect(tab.page.get_by_label("API key")).to_be_focused()
    enter("ключ 🔑")
    expect(tab.page.get_by_role("alert")).to_contain_text("That key is wrong")
    tab.page.reload()
    expect(tab.page.get_by_label("API key")).to_be_focused()
    enter(profile.key)
    expect(tab.box).to_be_focused()

    tab.script_next()
    keyboard.insert_text("Two")
    keyboard.press("Shift+Enter")
    enter("lines")
    tab.write("Begun")
    assert tab.last_request()["messages"][0]["content"] == "Two\nlines"
    keyboard.press("Escape")
    expect(tab.problem).to_contain_text("Stopped")

    press(tab, tab.button("Edit").first, "Shift+Tab")
    keyboard.press("Escape")
    expect(tab.button("Edit").first).to_be_focused()
    keyboard.press("Enter")
    tab.script_next()
    keyboard.press("Control+A")
    enter("Changed")
    tab.write("Read aloud")
    tab.end()
    expect(tab.questions).to_have_text("Changed")
    expect(tab.page.locator("[aria-live]")).to_have_text("Read aloud")
    press(tab, tab.button("Remove").last)
    expect(tab.page.get_by_role("region", name="Conversation")).to_be_focused()

    press(tab, tab.button("Settings"), "Shift+Tab")
    expect(tab.page.get_by_label("System prompt")).to_be_focused()
    keyboard.press("Escape")
    press(tab, tab.button("Rename, export or delete: Two lines"), "Shift+Tab")
    enter("Renamed")
    expect(tab.titles).to_have_text("Renamed")
    press(tab, tab.button("New chat"), "Shift+Tab")
    expect(tab.box).to_be_focused()
    expect(tab.questions).to_have_count(0)


def check_phone(profile: Profile) -> None:
    tab = profile.open(PHONE)

    def expect_fit() -> None:
        assert tab.page.evaluate(AWKWARD_CONTROLS) == []
        assert tab.page.evaluate("[document.documentElement.scrollWidth, reader.scrollWidth]") == [360, 360]

    tab.script_next()
    tab.box.fill(CAPITAL)
    tab.box.press("Enter")
    expect(tab.box).to_have_value(f"{CAPITAL}\n")
    tab.button("Send").tap()
    tab.write(f"{'unbroken' * 20}\n\n{SAMPLE}")
    tab.end()
    expect(tab.answers.get_by_role("table")).to_be_visible()
    expect_fit()
    tab.button("Settings").tap()
    expect_fit()
    tab.button("Done").tap()

    tab.button("New chat").tap()
    expect(tab.titles).to_be_hidden()
    tab.button("Conversations").tap()
    expect_fit()
    tab.titles.tap()
    expect(tab.titles).to_be_hidden()
    expect(tab.answers.get_by_role("table")).to_be_visible()
