"""The console in Chromium: double taps, undo, and dialogs whose subject changes while they are open."""

import re

from live.helpers import wait_until
from playwright.sync_api import expect
from server.browser import (
    PHONE,
    Finger,
    browser,
    click,
    confirm_dialog,
    find_button,
    find_class_row,
    open_console,
    slow_machine_limits,
    undo_from_toast,
)
from server.helpers import get_shot_ids

from edgefsl.server import edits, review_capture

__all__ = ["browser", "open_console", "slow_machine_limits"]


def test_a_double_tap_does_not_go_through_a_dialog_and_each_edit_can_be_undone(server, recognizer, open_console):
    page, initial_ids = open_console(server.link, **PHONE), get_shot_ids(server.api)
    row, confirm_button = find_class_row(page, "gear"), page.locator("#dialog-confirm")

    def tap_twice(locator):
        """Double-tap `locator`, with the button of the dialog that it opens under the finger."""
        page.locator("#dialog").evaluate("(dialog) => dialog.style.translate = ''")
        (finger := Finger(locator)).tap()
        finger.cover_with(confirm_button, "dialog")
        finger.tap(0.2)
        expect(page.locator("#dialog")).to_be_visible()
        return finger

    for locator, summary in [
        (find_button(row, "Delete"), "Deleted “gear” and its 5 shots"),
        (row.locator(".shots button").first, "Deleted 1 shot of “gear”"),
    ]:
        finger = tap_twice(locator)
        assert get_shot_ids(server.api) == initial_ids
        finger.tap(1.0)  # a separate tap on the same point confirms
        undo_from_toast(page, summary)
        assert get_shot_ids(server.api) == initial_ids

    tap_twice(find_button(row, "Rename"))
    page.locator("#dialog").evaluate("(dialog) => dialog.style.translate = ''")
    page.get_by_label("Name", exact=True).fill("board")
    (finger := Finger(confirm_button)).tap()
    expect(confirm_button).to_have_text("Merge")
    finger.cover_with(confirm_button, "dialog")
    finger.tap(0.2)
    expect(page.locator("#dialog")).to_be_visible()
    finger.tap(1.0)
    expect(page.locator("#classes strong")).to_have_text(["board"])

    page.reload()  # the device keeps what can be undone
    change = page.locator("#changes li").first
    expect(change).to_contain_text("Merged “gear” into “board”")
    click(find_button(change, "Undo"))
    expect(page.locator("#classes strong")).to_have_text(["board", "gear"])
    assert get_shot_ids(server.api) == initial_ids

    find_button(row, "Delete").focus()
    page.keyboard.down("Enter")
    page.keyboard.down("Enter")  # repeats, on the dialog's focused button
    page.keyboard.up("Enter")
    expect(page.locator("#dialog")).to_be_visible()
    expect(find_button(page, "Cancel")).to_be_focused()


def test_a_double_tap_files_one_picture_and_undo_puts_it_back(
    server, open_console, camera, synthetic_frames, monkeypatch
):
    monkeypatch.setattr(review_capture, "_CAPTURE_INTERVAL_SECONDS", 0)
    for item_count, frame in enumerate([synthetic_frames["mug"][0], 255 - synthetic_frames["table"][0]], 1):
        camera.set_frames(frame)
        wait_until(lambda count=item_count: len(server.api.get("/api/review").json()) >= count)
    camera.set_frames(synthetic_frames["gear"][0])
    wait_until(lambda: server.camera.zone_states[0].match.label == "gear")
    items = server.api.get("/api/review").json()
    page = open_console(server.link, **PHONE)
    rows = page.locator("#review-items li")
    expect(rows).to_have_count(len(items))

    (finger := Finger(find_button(rows.first, "Background"))).tap()
    expect(rows).to_have_count(len(items) - 1)
    finger.cover_with(find_button(rows.first, "Background"), "ul")
    finger.tap(0.2)
    undo_from_toast(page, "Added 1 shot to the background")
    assert (get_shot_ids(server.api)[None], server.api.get("/api/review").json()) == ([], items)
    assert len(server.api.get("/api/edits").json()) == 1

    page.locator("#review-items").evaluate("(list) => list.style.translate = ''")
    expect(rows).to_have_count(len(items))
    click(rows.first.get_by_label("Dismiss"))
    undo_from_toast(page, "Dismissed an item to review")
    expect(rows).to_have_count(len(items))


def test_a_dialog_acts_only_on_what_it_showed(
    enrolled_recognizer, start_monitor, open_console, synthetic_frames, monkeypatch
):
    monkeypatch.setattr(edits, "UNDO_SECONDS", 0.0)
    recognizer, toast_text = enrolled_recognizer, "Nothing was changed"
    recognizer.enroll("mug", synthetic_frames["mug"][0])
    page = open_console(start_monitor(console={}).link)
    click(find_button(find_class_row(page, "mug"), "Delete"))
    expect(page.locator("#dialog-confirm")).to_have_text("Delete 1 shot")
    recognizer.enroll("mug", synthetic_frames["mug"][1:3])
    expect(find_class_row(page, "mug")).to_contain_text("3 shots")
    confirm_dialog(page)
    expect(page.locator("#toast")).to_contain_text(
        f"Class 'mug' has changed since it was shown, and now has 3 shots. {toast_text}"
    )

    click(find_button(find_class_row(page, "mug"), "Merge…"))
    click(find_button(page.locator("#dialog"), "board"))
    confirm_dialog(page)
    expect(page.locator("#dialog-title")).to_have_text("Merge “mug” into “board”?")
    recognizer.delete("board")
    confirm_dialog(page)
    expect(page.locator("#toast")).to_contain_text(re.compile(f"'board' has changed.*is gone. {toast_text}"))
    assert recognizer.classes() == {"gear": 5, "mug": 3}

    click(find_button(find_class_row(page, "mug"), "Delete"))
    confirm_dialog(page)
    click(find_button(page.locator("#toast"), "Undo"))
    expect(page.locator("#toast")).to_contain_text("undo expires")
    assert recognizer.classes() == {"gear": 5}


def test_a_keyboard_hold_ends_when_the_focus_leaves_its_button(server, recognizer, open_console):
    page = open_console(server.link)
    page.fill("#class-name", "cog")
    page.focus("#record-class")
    page.keyboard.down(" ")
    expect(page.locator("#record-class")).to_have_text(re.compile(r"Recording [1-9]"))
    server.wait_frames(8)
    page.keyboard.press("Tab")
    page.keyboard.up(" ")
    assert page.text_content("#record-class") == "Hold to teach"
    expect(page.locator(".report")).to_contain_text("to “cog”")
    assert get_shot_ids(server.api)[None] == []
