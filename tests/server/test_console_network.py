"""The console in Chromium, behind a proxy that loses, delays and cuts its requests, and across restarts."""

import re

import cv2
import pytest
from gallery.helpers import hold_lock
from live.helpers import wait_until
from media import write_images
from playwright.sync_api import expect
from server.browser import (
    browser,
    click,
    confirm_dialog,
    find_button,
    find_class_row,
    open_console,
    press_hold_button,
    slow_machine_limits,
)
from server.proxy import FaultyProxy

from edgefsl.gallery.shots import decode_shot, shrink_shot

__all__ = ["browser", "open_console", "slow_machine_limits"]


@pytest.fixture
def proxy(server, stack):
    return stack.enter_context(FaultyProxy(server.api.base_url.port).serve_connections())


def wait_for_color(page, frame):
    """Wait until the video's mean red level is that of `frame`."""
    script = """() => {
        const canvas = document.querySelector("#video");
        const { data } = canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height);
        return data.reduce((sum, value, index) => sum + (index % 4 ? 0 : value), 0) / (data.length / 4);
    }"""
    wait_until(lambda: abs(page.evaluate(script) - frame[..., 2].mean()) < 5)


def test_lost_replies_store_one_copy_and_end_in_a_true_report(
    proxy, recognizer, open_console, synthetic_frames, tmp_path
):
    page = open_console(proxy.url)
    page.fill("#class-name", "mug")
    proxy.lost_reply_pattern = "PUT"
    page.set_input_files("#file-input", write_images(tmp_path / "images", synthetic_frames["mug"][::4]))
    expect(page.locator("#unconfirmed")).to_be_visible()
    proxy.lost_reply_pattern = "POST .*/finish"
    expect(find_class_row(page, "mug")).to_contain_text("3 shots")
    wait_until(lambda: proxy.count_requests("POST .*/finish") >= 3)
    expect(page.locator(".report")).to_have_text(re.compile("^Learning"))
    proxy.lost_reply_pattern = None
    expect(page.locator(".report")).to_contain_text("Added 3 photos to “mug”.")
    expect(page.locator("#unconfirmed")).to_be_hidden()

    proxy.lost_reply_pattern = "DELETE"
    click(find_button(find_class_row(page, "gear"), "Delete"))
    confirm_dialog(page)
    expect(page.locator("#unconfirmed")).to_be_visible()
    proxy.lost_reply_pattern = None
    expect(page.locator("#toast")).to_contain_text("Deleted “gear” and its 5 shots.")
    assert recognizer.classes() == {"board": 5, "mug": 3}


def test_a_delayed_hold_records_from_the_press_to_the_release(
    server, proxy, recognizer, open_console, camera, synthetic_frames
):
    def list_recorded_clips(name):
        """Return the synthetic clips that the shots of the class `name` show."""
        shots = (
            decode_shot(recognizer.gallery.read_shot_image(shot.id)) for shot in recognizer.gallery.list_shots(name)
        )
        frames = [(clip, shrink_shot(frame)) for clip, clip_frames in synthetic_frames.items() for frame in clip_frames]
        return {min(frames, key=lambda pair: cv2.norm(pair[1], shot))[0] for shot in shots}

    page = open_console(proxy.url)
    page.fill("#class-name", "cog")
    proxy.held_request_pattern = "POST .*/finish"
    press_hold_button(page, "#record-class", server)
    page.mouse.up()
    camera.set_frames(*synthetic_frames["mug"])
    wait_until(lambda: server.camera.zone_states[0].match.label is None)
    server.wait_frames(30)
    proxy.held_request_pattern = None
    expect(page.locator(".report")).to_contain_text("to “cog”")
    assert list_recorded_clips("cog") == {"gear"}

    page.fill("#class-name", "mug")
    proxy.held_request_pattern = "POST"  # now the start arrives after the release too
    press_hold_button(page, "#record-class", server)
    page.mouse.up()
    camera.set_frames(synthetic_frames["board"][0])
    server.wait_frames(10)
    proxy.held_request_pattern = None
    expect(page.locator(".report")).to_contain_text("to “mug”")
    assert list_recorded_clips("mug") == {"mug"}


@pytest.mark.slow
def test_the_page_recovers_from_idle_timeouts_and_failed_loads(
    server, proxy, recognizer, open_console, camera, synthetic_frames
):
    page = open_console(proxy.url)
    proxy.idle_timeout, proxy.lost_request_pattern = 2.5, "GET /api/(classes|shots)"
    recognizer.enroll("mug", synthetic_frames["mug"][0])
    expect(page.locator("#connection")).to_have_text("Reloading lists")
    proxy.lost_request_pattern = "GET /api/shots"
    thumbnail = find_class_row(page, "mug").locator(".shots img")
    thumbnail.scroll_into_view_if_needed()
    shot_id = recognizer.gallery.list_shots("mug")[0].id
    wait_until(lambda: proxy.count_requests(rf"GET /api/shots/{shot_id}\b"))
    proxy.lost_request_pattern = "GET"
    expect(page.locator("#connection")).to_have_text("Reconnecting")
    expect(page.locator(".readout .label")).to_have_text("–")
    camera.set_frames(bright_frame := synthetic_frames["gear"][0] // 8 + 220)
    proxy.lost_request_pattern = None
    expect(thumbnail).to_have_js_property("naturalWidth", 160)
    wait_for_color(page, bright_frame)

    with hold_lock(recognizer.gallery.path, "BEGIN EXCLUSIVE"):  # the write now outlasts the proxy's timeout
        click(find_button(find_class_row(page, "mug"), "Delete"))
        confirm_dialog(page)
        wait_until(lambda: proxy.count_requests("DELETE") >= 3)
        expect(page.locator("#connection")).to_have_text("Live")
    expect(page.locator("#toast")).to_contain_text("Deleted “mug”")


@pytest.mark.slow
def test_more_windows_than_the_browser_has_connections_stay_live(server, open_console, camera, synthetic_frames):
    pages = [open_console(server.link, viewport={"width": 390, "height": 400})]
    pages += [open_console(server.link, context=pages[0].context) for _ in range(6)]
    camera.set_frames(synthetic_frames["board"][0])
    click(find_button(find_class_row(pages[-1], "gear"), "Delete"))
    confirm_dialog(pages[-1])
    for page in pages:
        expect(page.locator(".readout .label")).to_have_text("board")
        expect(page.locator("#classes strong")).to_have_text(["board"])


def test_a_restart_ends_open_dialogs_and_unconfirmed_writes(
    server, proxy, recognizer, start_monitor, open_console, camera, synthetic_frames
):
    page = open_console(proxy.url)
    camera.set_frames(synthetic_frames["mug"][0])
    proxy.lost_reply_pattern = "DELETE"
    click(find_class_row(page, "gear").locator(".shots button").first)
    confirm_dialog(page)
    wait_until(lambda: recognizer.classes()["gear"] == 4)
    click(find_button(page.locator("#review-items li").first, "Other…"))
    page.get_by_label("Name", exact=True).fill("mug")
    old_id = server.api.get("/api/review").json()[0]["id"]

    server.stop()
    server.server_stack.close()
    expect(page.locator("#connection")).to_have_text("Reconnecting")
    new_server = start_monitor(console={})
    proxy.server_port = new_server.api.base_url.port
    expect(page.locator("#dialog")).to_be_hidden()
    proxy.lost_reply_pattern = None
    expect(page.locator("#toast")).to_contain_text(
        "restarted before it replied. The change may or may not have been made"
    )
    expect(page.locator("#review-items li")).not_to_have_count(0)
    assert new_server.api.post(f"/api/review/{old_id}", json={"name": "mug"}).status_code == 404
    assert recognizer.classes() == {"board": 5, "gear": 4}


def test_a_revoked_token_hides_the_data_and_asks_for_the_new_one(
    enrolled_recognizer, start_monitor, stack, open_console, tmp_path
):
    server = start_monitor(console={"token_file": tmp_path / "token"})
    proxy = stack.enter_context(FaultyProxy(server.api.base_url.port).serve_connections())
    page = open_console(f"{proxy.url}?token={(tmp_path / 'token').read_text().strip()}")
    expect(page.locator("#classes")).to_contain_text("gear")
    assert "token" not in page.url

    server.stop()
    server.server_stack.close()
    (tmp_path / "token").unlink()
    proxy.server_port = start_monitor(console={"token_file": tmp_path / "token"}).api.base_url.port
    expect(page.locator("h1")).to_have_text("This console needs its token")
    assert "gear" not in page.content()
    expect(page.get_by_role("button")).to_have_css("height", "44px")
    page.get_by_label("Token").fill((tmp_path / "token").read_text().strip())
    page.keyboard.press("Enter")
    expect(page.locator("#classes")).to_contain_text("gear")
