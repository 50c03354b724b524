"""What is kept: across reloads, between tabs, and when the browser's storage fails."""

import json
from pathlib import Path

from playwright.sync_api import expect
from tab import Profile, Tab

STORED_KEYS = """() => new Promise((resolve) => {
  indexedDB.open("qconv").onsuccess = ({ target }) => {
    const keys = target.result.transaction("records").objectStore("records").getAllKeys();
    keys.onsuccess = () => resolve(keys.result);
  };
})"""


def download(tab: Tab, button: str) -> str:
    with tab.page.expect_download() as started:
        tab.button(button).click()
    return Path(started.value.path()).read_text()


def open_details(tab: Tab, title: str) -> None:
    tab.button(f"Rename, export or delete: {title}").click()


def delete(tab: Tab, title: str) -> None:
    open_details(tab, title)
    tab.button("Delete…").click()
    tab.button("Delete").click()


def check_editing_and_reloading(profile: Profile) -> None:
    tab = profile.open()
    tab.exchange("One", "1")
    tab.exchange("Two", "2")
    tab.button("Remove").nth(1).dblclick()
    expect(tab.page.locator("article .text")).to_have_text(["One", "Two", "2"])
    tab.button("Undo").click()

    tab.script_next()
    tab.button("Retry").first.click()
    tab.write("Another")
    expect(tab.page.locator("article .text")).to_have_text(["One", "Another"])
    tab.button("Undo").click()
    expect(tab.answers).to_have_text(["1", "2"])

    editor = tab.page.get_by_role("textbox", name="Edited text")
    tab.button("Edit").nth(1).click()
    editor.fill("**Uno**")
    tab.button("Save").click()
    expect(tab.answers.locator("strong")).to_have_text("Uno")
    tab.button("Edit").nth(2).click()
    editor.fill("Deux")
    tab.box.fill("Unsent")
    tab.page.reload()
    expect(tab.box).to_have_value("Unsent")
    expect(editor).to_have_value("Deux")

    tab.script_next()
    tab.button("Save and send").click()
    tab.write("```\nCut")
    assert [message["content"] for message in tab.last_request()["messages"]] == ["One", "**Uno**", "Deux"]
    tab.page.reload()
    expect(tab.answers).to_have_text(["Uno", "Cut"])
    expect(tab.problem).to_contain_text("reloaded before the reply ended")

    open_details(tab, "One")
    tab.page.get_by_label("Title", exact=True).fill("<b>Counting")
    exported = download(tab, "Export as Markdown")
    assert exported.startswith("# \\<b\\>Counting\n\n## You\n\n```text\nOne\n```\n\n## tiny\n\n**Uno**\n"), exported
    assert exported.endswith("```\nCut\n```\n"), exported
    assert json.loads(download(tab, "Export as JSON"))["messages"][2] == {"role": "user", "content": "Deux"}
    tab.button("Done").click()
    tab.button("New chat").click()
    tab.box.fill("An idea")
    expect(tab.titles).to_have_text(["Draft: An idea", "<b>Counting"])
    assert [entry["draft"] for entry in json.loads(download(tab, "Export all"))] == ["An idea", "Unsent"]


def check_two_tabs(profile: Profile) -> None:
    first = profile.open()
    first.exchange("Kept", "Yes")
    first.button("New chat").click()
    first.begin("Shared")
    first.write("So far")
    second = profile.another_tab(first.page.url)
    expect(second.answers).to_have_text("So far")
    first.write(" and more")
    expect(second.answers).to_have_text("So far and more")
    second.button("Stop").click()
    expect(first.problem).to_contain_text("Stopped")

    # Deleting ends the other tab's reply, which must not bring anything back.
    second.begin("Again")
    second.write("Going")
    expect(first.answers).to_have_text(["So far and more", "Going"])
    deleted = first.page.url.split("#")[1]
    delete(first, "Shared")
    expect(second.titles).to_have_text(["Kept"])
    expect(second.button("Send")).to_be_visible()
    for _ in range(200):
        if deleted not in (stored := str(first.page.evaluate(STORED_KEYS))):
            break
        first.page.wait_for_timeout(50)
    assert deleted not in stored and "message" in stored, stored

    # A tab that dies says nothing more.
    second.begin("Crash")
    second.write("Saved")
    expect(first.answers).to_have_text("Saved")
    second.page.evaluate("BroadcastChannel.prototype.postMessage = () => {}; 0")
    first.page.evaluate("{ const now = Date.now; Date.now = () => now() + 60_000; } 0")
    first.notice_changes()
    expect(first.problem).to_contain_text("before the reply ended")
    first.page.close()
    second.page.close()
    third = profile.another_tab(profile.url)
    third.titles.get_by_text("Kept").click()
    expect(third.answers).to_have_text("Yes")


def check_full_storage(profile: Profile) -> None:
    tab = profile.open()
    browser = profile.context.new_cdp_session(tab.page)
    browser.send("Storage.overrideQuotaForOrigin", {"origin": profile.url, "quotaSize": 1})
    tab.exchange("Unsaved", "Still here")
    expect(tab.notices).to_contain_text("storage is full")
    expect(tab.answers).to_have_text("Still here")

    browser.send("Storage.overrideQuotaForOrigin", {"origin": profile.url})
    tab.box.fill("Room again")
    expect(tab.notices).to_be_empty()
    expect(profile.another_tab(tab.page.url).questions).to_have_text("Unsaved")


def check_absent_storage(profile: Profile) -> None:
    tab = profile.open(setup="Object.defineProperty(window, 'indexedDB', { value: undefined })")
    expect(tab.notices).to_contain_text("does not let this page save")
    tab.exchange("One", "1")
    tab.box.fill("Unsent")
    tab.page.reload()
    expect(tab.answers).to_have_text("1")
    expect(tab.box).to_have_value("Unsent")
