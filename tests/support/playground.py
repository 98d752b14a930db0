"""A browser on the playground, and what a user does there."""

import json
import subprocess
from contextlib import contextmanager

from playwright.sync_api import expect

from .media import b64

PHONE = {"width": 390, "height": 720}
LAPTOP = {"width": 1280, "height": 800}
AWKWARD = 'It\'s "$HOME" `id` \\n ! <img src=x onerror="document.title=1"><b>සිංහල</b> «a» $&\nEND_OF_BODY'

_TRANSFER = """([encoded, name, type]) => {
    const transfer = new DataTransfer();
    transfer.items.add(new File([Uint8Array.from(atob(encoded), (byte) => byte.charCodeAt(0))], name, { type }));
    return transfer;
}"""
_UNCOVERED = """(node, edge) => {
    const { left, top, width, bottom } = node.getBoundingClientRect();
    return node.contains(document.elementFromPoint(left + width / 2, edge === "top" ? top + 2 : bottom - 2));
}"""


@contextmanager
def visiting(browser):
    """Gives a function that opens a playground. Its pages may have no script errors, and ask no other host."""
    errors, foreign = [], []
    with browser.new_context(permissions=["clipboard-read", "clipboard-write"]) as context:

        def visit(server, size=LAPTOP, key=None):
            page = context.new_page()
            page.set_viewport_size(size)
            page.on("pageerror", lambda error: errors.append(error))
            page.on("request", lambda request: server.url in request.url or foreign.append(request.url))
            page.goto(f"{server.url}/playground")
            if key:
                expect(page.get_by_label("API_KEY")).to_be_focused()
                page.keyboard.type(key)
            expect(page.locator("#health")).to_have_text("Ready")
            return page

        yield visit
    assert (errors, foreign) == ([], [])


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


def click(page, name):
    button(page, name).click()


def write_json(page, text):
    if page.locator("#json").is_hidden():
        click(page, "JSON")
    page.locator("#json").fill(text)


def run_copied_curl(page):
    click(page, "Copy")
    expect(page.locator("#copy")).to_have_text("Copied")
    command = page.evaluate("navigator.clipboard.readText()")
    return json.loads(subprocess.run(["sh"], input=command.encode(), capture_output=True, check=True).stdout)


def is_post(request):
    return request.method == "POST"


def send(page):
    """Click Send, wait for the end, and give the body that was sent."""
    with page.expect_request(is_post) as posted:
        click(page, "Send")
    expect(page.locator("#send")).to_be_enabled()
    return json.loads(posted.value.post_data)


def drop(page, target, data, name="file", type=""):
    transfer = page.evaluate_handle(_TRANSFER, [b64(data), name, type])
    target.dispatch_event("drop", {"dataTransfer": transfer})


def paste_picture(page, png):
    """Through the browser's own clipboard, which names it image.png."""
    page.evaluate(
        """(encoded) => {
            const blob = new Blob([Uint8Array.from(atob(encoded), (byte) => byte.charCodeAt(0))], {type: "image/png"});
            return navigator.clipboard.write([new ClipboardItem({ "image/png": blob })]);
        }""",
        b64(png),
    )
    page.keyboard.press("Control+V")


def in_sight(locator):
    """Whether it is on screen from top to bottom, with nothing in front of it."""
    return locator.evaluate(_UNCOVERED, "top") and end_in_sight(locator)


def end_in_sight(locator):
    return locator.evaluate(_UNCOVERED, "bottom")
