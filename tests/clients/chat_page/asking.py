"""Models, settings, images, and what the page does when a request fails."""

import json
import re
from pathlib import Path

from playwright.sync_api import expect
from tab import CAPITAL, MODELS, Profile

CIRCLE = Path(__file__).parents[2] / "fixtures/tiny-dense/expected/image.png"
COPY_TEXT_WITH_LARGE_IMAGE = """async () => {
  const canvas = new OffscreenCanvas(3000, 1500);
  canvas.getContext("2d").fillRect(0, 0, 100, 100);
  const parts = { "image/png": canvas.convertToBlob(), "text/plain": new Blob(["A chart"], { type: "text/plain" }) };
  await navigator.clipboard.write([new ClipboardItem(parts)]);
}"""


def model(name: str, *features: str, loaded: bool = True) -> dict[str, object]:
    return {
        "id": name,
        "loaded": loaded,
        "max_model_len": 100,
        "thinks_by_default": False,
        "features": features,
        "default_settings": {"temperature": 0.699999988},
    }


def check_a_real_conversation(profile: Profile) -> None:
    tab = profile.open()
    expect(tab.button("Think")).to_have_attribute("aria-pressed", "true")
    tab.set({"Temperature": "0"})
    for question, answer in [("My name is Ada.", "Nice to meet you, Ada."), ("What is my name?", "Your name is Ada.")]:
        tab.ask(question)
        tab.expect_answer(answer)
    assert set(tab.last_request()) == {"model", "messages", "temperature", "stream", "stream_options"}
    statistics = re.compile(r"^tiny · \d+ tokens · [\d.]+ tokens/s · \d+% of drafts accepted$")
    expect(tab.page.locator(".statistics").last).to_have_text(statistics)
    tab.page.locator("summary").last.click()
    expect(tab.page.get_by_text("The user told me earlier.")).to_be_visible()

    # The model goes on from where a limit stopped it.
    tab.button("New chat").click()
    tab.button("Think").click()
    tab.set({"Token limit": "3"})
    tab.ask("Write a Python function that adds two numbers.")
    expect(tab.problem).to_contain_text("reached its limit")
    tab.set({"Token limit": ""})
    tab.button("Continue").click()
    expect(tab.answers.locator("pre")).to_have_text("def add(a, b):\n    return a + b\n")

    tab.button("New chat").click()
    with tab.page.expect_file_chooser() as chooser:
        tab.button("Attach an image").click()
    chooser.value.set_files(CIRCLE)
    tab.ask("What is in this picture?")
    tab.expect_answer("A red circle on a blue background.")
    expect(tab.page.locator(".user img")).to_be_visible()

    # A full context, first through one question and then through the history.
    tab.button("New chat").click()
    tab.ask("x y " * 10_000)
    expect(tab.problem).to_contain_text("longer than the model can read")
    expect(tab.problem.get_by_role("button")).to_have_text(["Edit the question", "New chat"])
    tab.ask(CAPITAL)
    tab.button("Leave out older messages").click()
    tab.expect_answer("Paris.")
    expect(tab.page.get_by_text("no longer reads the messages above")).to_be_visible()

    # Stopping reaches the server, where this reply would fill the context.
    tab.button("New chat").click()
    tab.page.route(
        "**/v1/chat/completions",
        lambda route: route.continue_(post_data={**route.request.post_data_json, "ignore_eos": True}),
    )
    tab.ask("Tell me a story.")
    expect(tab.answers).not_to_be_empty()
    tab.button("Stop").click()
    expect(tab.problem).to_contain_text("Stopped")


def check_models_and_settings(profile: Profile) -> None:
    tab = profile.open()
    name, choice = tab.page.locator("#model-name"), tab.page.get_by_role("combobox", name="Model")
    expect(name).to_have_text("tiny")
    expect(choice).to_be_hidden()

    # The server has been started again with another model.
    listed = [model("small", "chat")]
    tab.page.route(MODELS, lambda route: route.fulfill(json={"data": listed}))
    tab.exchange("One", "1")
    expect(name).to_have_text("small")
    for control in ("Think", "Attach an image"):
        expect(tab.button(control)).to_be_hidden()

    listed += [model("large", "chat", "vision", "reasoning", loaded=False), model("vectors", "embeddings")]
    tab.notice_changes()
    expect(choice.get_by_role("option")).to_have_text(["small", "large (not loaded)"])
    choice.select_option("large")
    tab.button("Settings").click()
    expect(tab.page.get_by_label("Temperature")).to_have_attribute("placeholder", "0.7")
    tab.page.get_by_label("Min-p").fill("7")
    tab.page.keyboard.press("Escape")
    tab.set({"System prompt": "Be brief.", "Top-k": "5"})
    tab.button("Think").click()
    tab.page.reload()
    tab.begin("Two")
    expect(tab.page.get_by_text("Loading large")).to_be_visible()
    tab.send(json.dumps({"error": {"code": "model_load_failed", "message": "it is damaged\nhint: use --force"}}))
    turns = [("system", "Be brief."), ("user", "One"), ("assistant", "1"), ("user", "Two")]
    assert tab.last_request() == {
        "model": "large",
        "messages": [{"role": role, "content": content} for role, content in turns],
        "top_k": 5,
        "chat_template_kwargs": {"enable_thinking": True},
        "stream": True,
        "stream_options": {"continuous_usage_stats": True},
    }
    expect(tab.problem.locator("p")).to_have_text("The model could not be loaded.it is damaged")
    expect(tab.button("Choose another model")).to_be_visible()

    # A short reply that comes in one piece has only the rate that the server has measured.
    choice.select_option("small")
    tab.script_next()
    tab.button("Try again").click()
    tab.write("2")
    tab.end("length", usage={"completion_tokens": 2, "total_tokens": 100}, timings={"predicted_per_second": None})
    expect(tab.page.locator(".statistics").last).to_have_text("small · 2 tokens")
    expect(tab.problem).to_contain_text("as long as the model can read")
    assert "chat_template_kwargs" not in tab.last_request()


def check_images_and_failures(profile: Profile) -> None:
    tab = profile.open()
    attached = tab.page.locator("#attached img")
    expect(tab.button("Attach an image")).to_be_visible()
    tab.page.locator("#picker").set_input_files({"name": "a.png", "mimeType": "image/png", "buffer": b"not one"})
    expect(tab.notices).to_contain_text("“a.png” is damaged")

    tab.page.evaluate(COPY_TEXT_WITH_LARGE_IMAGE)
    tab.box.press("Control+V")
    expect(attached).to_have_js_property("naturalWidth", 2048)
    tab.page.reload()
    expect(tab.box).to_have_value("A chart")
    expect(attached).to_have_js_property("naturalHeight", 1024)

    # The image is damaged on its way, so that the refusal is the real server's.
    tab.page.route(
        "**/v1/chat/completions",
        lambda route: route.continue_(post_data=re.sub(r"(base64,.{200})[^\"]*", r"\1", route.request.post_data or "")),
    )
    tab.button("Send").click()
    expect(tab.problem).to_contain_text("could not use an image")
    tab.script_next()
    tab.button("Send without images").click()
    tab.write("Half")
    assert tab.last_request()["messages"] == [{"role": "user", "content": "A chart"}]

    expect(tab.answers).to_have_text("Half")
    tab.page.evaluate("script.stream.error(new TypeError())")
    expect(tab.problem).to_contain_text("connection was lost")
    tab.script_next()
    tab.button("Continue").click()
    tab.write(" and half")
    tab.end()
    tab.expect_answer("Half and half")

    tab.script_next()
    tab.box.fill("Twice")
    tab.button("Send").dblclick(delay=30)
    tab.write("Not stopped")
    tab.end()
    tab.expect_answer("Not stopped")
    expect(tab.questions).to_have_text(["A chart", "Twice"])
