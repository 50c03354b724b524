"""How a reply is shown, also while it grows."""

from playwright.sync_api import expect
from tab import MODELS, Profile, Tab

RENDER = "**/page/markdown"
CODE = '''def area(r):
    """In m²."""
    if r < 0:
        raise ValueError(r)  # no such circle
    return 3.14 * r**2'''
INDENTED = "\n".join(f"   {line}" for line in CODE.splitlines())
SAMPLE = f"""## Areas

The sum `s` is 2**3 + 4**2, or $a^*_1 + b^*_2$, and **not** a*b*c. See https://example.com/areas.

1. Define the function:

   ```python
{INDENTED}
   ```
2. Call it.
   - [x] with a radius

| Shape | Area | Perimeter | Corners | Symmetries | Remarks |
|---|--:|---|---|---|---|
| Circle | 3.14 | 6.28 | 0 | infinitely many | *round* |

> Measure twice.
"""
HTML = '<img src="x" onerror="document.title = 1"><script>document.title = 2</script><style>*{color:red}</style>'
NO_LINKS = "[a](javascript:1) [b](JaVa&#83;cript:1) [c](/v1/models) ![d](data:image/png;base64,AA) <javascript:1>"
SELECT = """(root, words) => {
  const texts = document.createTreeWalker(root, NodeFilter.SHOW_TEXT);
  let node = texts.nextNode();
  while (!node.data.includes(words)) node = texts.nextNode();
  const start = node.data.indexOf(words);
  getSelection().setBaseAndExtent(node, start, node, start + words.length);
}"""
DISTANCE_TO_END = "(reader) => reader.scrollHeight - reader.scrollTop - reader.clientHeight"


def selection(tab: Tab) -> str:
    return tab.page.evaluate("getSelection().toString()")


def check_markdown(profile: Profile) -> None:
    tab = profile.open()
    answer = tab.answers.last
    tab.exchange("Show me everything.", SAMPLE)
    expect(answer.locator("p").first).to_contain_text("2**3 + 4**2, or $a^*_1 + b^*_2$, and not a*b*c.")
    expect(answer.locator("ol > li > ul > li")).to_have_text("☑ with a radius")
    expect(answer.get_by_role("cell", name="3.14")).to_have_css("text-align", "right")
    expect(answer.get_by_role("link")).to_have_attribute("href", "https://example.com/areas")
    expect(answer.locator(".keyword").last).to_have_text("return")
    tab.button("Copy code").click()
    assert tab.clipboard() == CODE
    # As on plain HTTP.
    tab.page.evaluate("navigator.clipboard.writeText = undefined")
    tab.button("Copy").last.click()
    assert tab.clipboard() == SAMPLE

    tab.button("New chat").click()
    hostile = f'{HTML}\n\n**{HTML} a**\n\n{NO_LINKS}\n\n![e]({profile.url}/health)\n\n```"><b>\n{HTML}'
    tab.begin(HTML)
    tab.write(hostile, reasoning_content=hostile)
    tab.end()
    tab.page.locator("summary").last.click()
    for part in (answer, tab.page.locator(".thoughts").last):
        expect(part.locator("pre")).to_have_text(HTML)
        expect(part.locator("p")).to_contain_text([HTML, HTML, NO_LINKS, "e"])
        expect(part.locator("a")).to_have_attribute("rel", "noopener noreferrer")
    expect(tab.questions).to_have_text(HTML)
    expect(tab.page.locator(":is(#messages, nav, #spoken) :is(img, script, style, b, [onerror])")).to_have_count(0)
    assert tab.page.title().startswith("<img")


def check_growing(profile: Profile) -> None:
    tab = profile.open()
    answer, reader = tab.answers.last, tab.page.locator("#reader")
    sent: list[str] = []
    tab.page.on("request", lambda request: request.post_data and sent.append(request.post_data))
    tab.begin("Go on.")
    tab.write("First 👋 block.\n\nSecond block.\n\nThird is **still open")
    expect(answer.locator("p")).to_have_count(3)
    first = answer.locator("p").first.element_handle()

    # The selected words move into another element, and then their list becomes a loose one.
    answer.evaluate(SELECT, "still")
    tab.write("** here.\n\n- an item\n- another")
    expect(answer.locator("li")).to_have_count(2)
    assert selection(tab) == "still"
    answer.evaluate(SELECT, "item")
    tab.write("\n\n- loose\n\n")
    expect(answer.locator("li p")).to_have_count(3)
    assert selection(tab) == "item" and "First" not in sent[-1], sent

    def grow(lines: int) -> None:
        tab.write("Line.\n\n" * lines + f"Mark {lines}.\n\n")
        expect(answer.locator("p").last).to_have_text(f"Mark {lines}.")
        tab.page.evaluate("new Promise((done) => requestAnimationFrame(() => requestAnimationFrame(done)))")

    grow(40)
    assert reader.evaluate(DISTANCE_TO_END) <= 1
    top = reader.evaluate("(reader) => (reader.scrollBy(0, -30), reader.scrollTop)")
    grow(10)
    assert reader.evaluate("(reader) => reader.scrollTop") == top > 0
    tab.button("Go to the end").click()
    grow(11)
    assert reader.evaluate(DISTANCE_TO_END) <= 1

    # Without the server, what is rendered stays so and the rest is plain, until it is back.
    answer.evaluate(SELECT, "block")
    for address in (RENDER, MODELS):
        tab.page.route(address, lambda route: route.abort())
    tab.write("**Late** <b>")
    tab.end()
    tab.notice_changes()
    expect(answer.locator("p").last).to_have_text("**Late** <b>")
    expect(tab.notices).to_contain_text("cannot be reached")
    tab.page.unroute_all()
    tab.notice_changes()
    expect(answer.locator("p").last).to_have_text("Late <b>")
    expect(tab.notices).to_be_empty()
    assert first.evaluate("(block) => block.isConnected") and selection(tab) == "block"
