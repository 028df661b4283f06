"""Fixtures and gestures for the tests of the console in Chromium."""

import re

import pytest
from live.helpers import TIMEOUT_SECONDS, require_executable
from playwright.sync_api import expect, sync_playwright

PHONE = {"viewport": {"width": 390, "height": 844}, "is_mobile": True, "has_touch": True}

_TIMEOUT_MS = 3000 * TIMEOUT_SECONDS
_KEEP_TOAST_SCRIPT = """{
    const startTimer = setTimeout;
    window.setTimeout = (callback, ...rest) => (callback.name === "hideToast" ? 0 : startTimer(callback, ...rest));
}"""

expect.set_options(timeout=_TIMEOUT_MS)


@pytest.fixture(autouse=True)
def slow_machine_limits(monkeypatch):
    """Lift the server's time limits, which a slow machine could reach, and shorten the work on a take."""
    monkeypatch.setattr("edgefsl.server.edits.UNDO_SECONDS", 3600.0)
    monkeypatch.setattr("edgefsl.server.frame_history._HISTORY_SECONDS", 120.0)
    monkeypatch.setattr("edgefsl.server.frame_history._MAX_HISTORY_BYTES", 1 << 40)
    monkeypatch.setattr("edgefsl.live.monitor._STALL_TIMEOUT_SECONDS", 3600.0)
    monkeypatch.setattr("edgefsl.enrollment.frame_selection._MIN_CANDIDATE_COUNT", 1)


@pytest.fixture(scope="module")
def browser():
    arguments = ["--disable-background-networking", "--disable-component-update", "--disable-quic", "--disable-gpu"]
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=require_executable("chromium"), args=arguments)


@pytest.fixture
def open_console(browser):
    """A function that opens a page. An exception, a CSP violation or a request to another origin fails the test."""
    errors = []

    def open_page(url, context=None, **options):
        page, origin = (context or browser.new_context(**options)).new_page(), re.match(r"http://[^/]+/", url)[0]
        page.set_default_timeout(_TIMEOUT_MS)
        page.add_init_script(_KEEP_TOAST_SCRIPT)
        page.on("pageerror", lambda error: errors.append(error))
        page.on("console", lambda message: "Content Security" in message.text and errors.append(message.text))
        page.on("request", lambda request: request.url.startswith(origin) or errors.append(request.url))
        page.goto(url, wait_until="domcontentloaded")
        expect(page.locator("#connection")).to_have_text("Live")
        expect(page.locator("#outage")).to_be_hidden()
        return page

    yield open_page
    for context in browser.contexts:
        context.close()
    assert not errors


def click(locator):
    """Click as a new gesture. A key ends the previous gesture, which saves waiting out the double-tap interval."""
    locator.page.keyboard.press("Shift")
    locator.click()


def find_button(parent, name):
    return parent.get_by_role("button", name=name, exact=True)


def find_class_row(page, name):
    return page.locator("#classes > li", has=page.locator("summary").get_by_text(name, exact=True))


def confirm_dialog(page, text=None):
    if text:
        page.get_by_label("Name", exact=True).fill(text)
    click(page.locator("#dialog-confirm"))


def undo_from_toast(page, summary):
    expect(page.locator("#toast")).to_contain_text(summary)
    click(find_button(page.locator("#toast"), "Undo"))
    expect(page.locator("#toast")).to_contain_text(f"Undone: {summary}")


def press_hold_button(page, selector, server=None):
    """Press the button for a second, and with `server` until it has processed several frames. Do not release it."""
    expect(page.locator("#enrollment")).not_to_have_attribute("aria-busy", "true")
    page.hover(selector)
    page.mouse.down()
    expect(page.locator(selector)).to_have_text(re.compile(r"Recording [1-9]"))
    if server:
        server.wait_frames(8)


def hold_button(page, selector, server=None):
    press_hold_button(page, selector, server)
    page.mouse.up()
    expect(page.locator("#enrollment")).to_have_attribute("aria-busy", "false")
    expect(page.locator(".report").first).to_contain_text("Added")


def drag_on_video(page, start, end):
    """Drag the mouse between two (x, y) points, in fractions of the frame."""
    bounds = page.locator("#viewport").bounding_box()
    for (x, y), mouse_action in (start, page.mouse.down), (end, page.mouse.up):
        page.mouse.move(bounds["x"] + x * bounds["width"], bounds["y"] + y * bounds["height"])
        mouse_action()


def drop_paths(page, *paths):
    """Drop files or directories on the page, as a file manager does."""
    session = page.context.new_cdp_session(page)
    data = {"items": [], "files": [*map(str, paths)], "dragOperationsMask": 1}
    for event_type in ("dragEnter", "dragOver", "drop"):
        session.send("Input.dispatchDragEvent", {"type": event_type, "x": 100, "y": 30, "data": data})


class Finger:
    """Taps one point of a page. It sets the times of the page's events, so a slow machine stretches no double tap."""

    def __init__(self, locator):
        self._page, self._time_ms = locator.page, 0
        self._page.keyboard.press("Shift")
        locator.hover()  # scrolls to it, and waits until it is stable
        bounds = locator.bounding_box()
        self._point = {"x": bounds["x"] + bounds["width"] / 2, "y": bounds["y"] + bounds["height"] / 2}

    def tap(self, delay_seconds=0.0):
        self._time_ms += 1000 * delay_seconds
        script = """(time) => {
            Object.defineProperty(PointerEvent.prototype, "timeStamp", { get: () => time, configurable: true });
            // Even a click that the page cancels has been handled once the task of its capture phase is over.
            window.clicked = new Promise((resolve) => addEventListener("click", () => setTimeout(resolve), true));
        }"""
        self._page.evaluate(script, self._time_ms)
        self._page.touchscreen.tap(**self._point)
        self._page.evaluate("clicked")

    def cover_with(self, locator, container_selector):
        """Move the ancestor `container_selector` of `locator`, so that `locator` lies under the finger."""
        script = """(element, [selector, {x, y}]) => {
            const bounds = element.getBoundingClientRect();
            const offsets = [x - bounds.x - bounds.width / 2, y - bounds.y - bounds.height / 2];
            element.closest(selector).style.translate = offsets.map((offset) => `${offset}px`).join(" ");
        }"""
        locator.evaluate(script, [container_selector, self._point])
        locator.hover()


def list_layout_faults(page):
    """Return the visible controls that are under 44 px, the names that are cut off, and any horizontal overflow."""
    return page.evaluate("""() => [
        ...[...document.querySelectorAll("button, input, select, summary")].filter((element) => {
            const { width, height } = element.getBoundingClientRect();
            return element.checkVisibility() && Math.min(width, height) < 43.9;
        }),
        ...[...document.querySelectorAll("button, summary strong, .box span")].filter(
            (element) => element.checkVisibility() && element.scrollWidth > element.clientWidth + 1),
        ...(document.documentElement.scrollWidth > visualViewport.width + 1 ? [document.documentElement] : []),
    ].map((element) => element.outerHTML.slice(0, 120))""")
