"""The console in Chromium: teaching, zones and the class list."""

import re
import shutil
import threading
from http.server import BaseHTTPRequestHandler

import numpy as np
import pytest
from live.helpers import TIMEOUT_SECONDS, NetworkCamera, run_http_server
from media import write_images
from playwright.sync_api import expect
from server.browser import (
    PHONE,
    browser,
    click,
    confirm_dialog,
    drag_on_video,
    drop_paths,
    find_button,
    find_class_row,
    hold_button,
    list_layout_faults,
    open_console,
    press_hold_button,
    slow_machine_limits,
    undo_from_toast,
)
from server.helpers import get_shot_ids, get_zone_boxes

from edgefsl.gallery.shots import NewShot, encode_shot

__all__ = ["browser", "open_console", "slow_machine_limits"]

HTML_NAME = "<img src=x onerror=document.title='executed'>"
LONG_NAMES = ["Arla-Ecological-Medium-Fat-Milk", "Arla-Ecological-Sour-Cream", "Red-Bell-Pepper", "W" * 200]


def draw_center_zone(page, name=None):
    drag_on_video(page, (0.75, 0.75), (0.25, 0.25))
    confirm_dialog(page, name)


def test_a_new_user_is_led_through_the_background_to_a_first_class(
    start_monitor, recognizer, open_console, camera, synthetic_frames
):
    camera.set_frames(*synthetic_frames["table"])
    server = start_monitor(console={})
    page = open_console(server.link)
    for button_text, instruction in ("empty scene", "Clear the scene"), ("bare hand", "bare hand"):
        expect(page.locator("#record-guide")).to_contain_text(button_text)
        expect(page.locator("#instruction")).to_contain_text(instruction)
        expect(page.locator("#record-class")).to_be_hidden()
        hold_button(page, "#record-guide", server)
    background_ids = get_shot_ids(server.api)[None]

    camera.set_frames(*synthetic_frames["gear"])
    server.wait_frames(10)
    page.fill("#class-name", HTML_NAME)
    click(page.locator("#record-class"))
    expect(page.locator("#instruction")).to_contain_text(re.compile("Nothing was taught|Type a name"))
    press_hold_button(page, "#record-class", server)
    expect(page.locator("#recording-box")).to_be_visible()
    page.mouse.up()
    for selector in (".readout .label", "#classes strong", "#zone-boxes span", "#events li:first-child strong"):
        expect(page.locator(selector)).to_have_text(HTML_NAME)
    expect(page.locator("#recording-box")).to_be_hidden()
    expect(page.locator(".score")).to_contain_text(re.compile(r"\d\.\d\d ≥ 0\.\d\d"))
    assert any(shot.box for shot in recognizer.gallery.list_shots(HTML_NAME))
    assert (page.title(), page.locator("img[src=x]").count()) == ("edgefsl", 0)

    hold_button(page, "#record-background", server)  # by mistake, with the object in view
    click(find_button(page.locator(".report"), "Undo"))
    expect(page.locator("#toast")).to_contain_text("Undone")
    assert get_shot_ids(server.api)[None] == background_ids
    expect(page.locator(".readout .label")).to_have_text(HTML_NAME)

    camera.mode = "off"
    expect(page.locator("#outage")).to_contain_text("Camera lost")
    assert "hunter2" not in page.content()


def test_each_batch_has_one_report_that_names_every_file(server, recognizer, open_console, synthetic_frames, tmp_path):
    page = open_console(server.link)
    image_paths = write_images(tmp_path / "mug", synthetic_frames["mug"][::4])
    (tmp_path / "damaged.jpg").write_text("text")
    page.fill("#class-name", "mug")
    page.set_input_files("#file-input", [*image_paths, tmp_path / "damaged.jpg"])
    first_report = page.locator(".report").last
    expect(first_report).to_contain_text("Added 3 of 4 photos to “mug”.")
    expected_rows = [
        re.compile(r"damaged\.jpg is damaged"),
        *(re.compile(f"{path.name} was added") for path in image_paths),
    ]
    expect(first_report.locator(".files li")).to_have_text(expected_rows)
    assert "Nothing" not in first_report.text_content()

    write_images(tmp_path / "classes" / "table", synthetic_frames["table"][:2])
    shutil.copytree(tmp_path / "mug", tmp_path / "classes" / "MUG")
    (tmp_path / "classes" / "MUG" / ".DS_Store").touch()
    drop_paths(page, tmp_path / "classes")
    expect(page.locator("#dialog-title")).to_have_text("Teach 2 classes from 5 photos?")
    confirm_dialog(page)
    expect(page.locator(".report").first).to_contain_text("Added 2 of 5 photos to “table”.")
    expect(page.locator(".report").first.get_by_text("is in the class already")).to_have_count(3)
    expect(first_report).to_contain_text("Added 3 of 4 photos")
    assert recognizer.classes() == {"board": 5, "gear": 5, "mug": 3, "table": 2}
    click(find_button(first_report, "Undo"))
    expect(page.locator("#classes strong")).to_have_text(["board", "gear", "table"])


def test_two_classes_of_one_object_can_be_merged_and_case_variants_are_caught(
    server, recognizer, open_console, synthetic_frames, tmp_path
):
    page, image_paths = open_console(server.link), write_images(tmp_path / "images", synthetic_frames["gear"][1::2])
    expect(page.locator("#classes strong")).to_have_count(2)
    page.fill("#class-name", "GEAR")
    expect(page.locator("#class-hints")).to_contain_text("This will use the class “gear”")
    page.set_input_files("#file-input", image_paths[:1])
    expect(page.locator(".report")).to_contain_text("Added 1 photo to “gear”.")
    page.locator("#class-hints input").check()
    page.set_input_files("#file-input", image_paths[1:])
    expect(find_button(page.locator(".report").first, "Merge into “gear”")).to_be_visible()
    row = find_class_row(page, "GEAR")
    expect(row).to_contain_text(re.compile("differs only in case from “gear”.*Confused with “gear”"))
    click(find_button(row, "Merge into “gear”"))
    expect(page.locator("#dialog")).to_contain_text("one class of 9 shots")
    confirm_dialog(page)
    expect(page.locator("#classes strong")).to_have_text(["board", "gear"])
    undo_from_toast(page, "Merged “GEAR” into “gear”")
    assert recognizer.classes() == {"GEAR": 3, "board": 5, "gear": 6}


def test_fifty_classes_on_a_phone(enrolled_recognizer, start_monitor, open_console, camera, synthetic_frames):
    recognizer, names = enrolled_recognizer, [*LONG_NAMES, *(f"part {number}" for number in range(44))]
    embeddings, rng = recognizer.get_embeddings(), np.random.default_rng(0)
    vectors, jpeg = next(iter(embeddings.vectors.values())), encode_shot(synthetic_frames["table"][0])
    shots = [NewShot(name, jpeg, "a.jpg", rng.permuted(vectors, axis=1)) for name in names]
    recognizer.gallery.add_shots(shots, recognizer.model.cache_key)
    recognizer.rename("gear", "Arla-Ecological-Standard-Milk")
    camera.set_frames(synthetic_frames["mug"][0])
    server = start_monitor(console={})
    page = open_console(server.link, **PHONE)
    expect(page.locator("#classes strong")).to_have_count(50)

    nearest_names = [name for name, _ in recognizer.match(synthetic_frames["mug"][0], top_k=2).candidates]
    candidates = page.locator("#review-items li").first.locator(".candidates button")
    expect(candidates).to_have_count(3)
    assert set(candidates.all_text_contents()[:2]) == set(nearest_names) == {"board", "Arla-Ecological-Standard-Milk"}
    expect(page.locator("#review-items strong").first).to_have_text("Unknown")
    expect(page.locator(".likely")).to_have_count(0)

    page.fill("#class-filter", "red bell")
    expect(page.locator("#classes strong")).to_have_text(["Red-Bell-Pepper"])
    page.fill("#class-filter", "")
    row = find_class_row(page, "part 43")
    row.locator("summary").tap()
    (rename_button := find_button(row, "Rename")).focus()
    expect(row.locator(".shots img")).to_have_js_property("naturalWidth", 160)
    expect(row).to_contain_text("Few distinct views")
    assert list_layout_faults(page) == []
    position = rename_button.bounding_box()["y"]
    recognizer.enroll_many({"aaa": synthetic_frames["table"][3], "part 43": synthetic_frames["table"][4]})
    expect(row).to_contain_text("2 shots")
    expect(rename_button).to_be_focused()
    assert rename_button.bounding_box()["y"] == pytest.approx(position, abs=2)
    click(rename_button)
    page.get_by_label("Name", exact=True).fill("eco sour")
    expect(page.locator("#dialog .suggestions button")).to_have_text(["Arla-Ecological-Sour-Cream"])
    assert list_layout_faults(page) == []


@pytest.mark.slow
def test_a_dropped_directory_of_fifty_real_classes(server, recognizer, open_console, test_data):
    page = open_console(server.link)
    drop_paths(page, test_data / "field" / "grocery" / "teach")
    confirm_dialog(page)
    expect(page.locator(".report")).to_contain_text("Added 400 photos to 50 classes.", timeout=900_000)
    expect(page.locator("#classes strong")).to_have_count(52)
    click(find_button(page.locator(".report"), "Undo"))
    expect(page.locator("#classes strong")).to_have_count(2)


def test_zones_are_drawn_named_and_removed_on_the_selected_camera(
    camera, stack, serve_sources, open_console, synthetic_frames
):
    right_camera = stack.enter_context(NetworkCamera().serve_stream())
    right_camera.set_frames(synthetic_frames["board"][0])
    api, (height, width) = serve_sources(left=camera.url, right=right_camera.url), synthetic_frames["gear"][0].shape[:2]
    page = open_console(str(api.base_url))
    for camera_name in ("left", "right"):
        click(find_button(page, camera_name))
        expect(page.locator(".readout .zone")).to_have_text("whole frame")
        expect(page.locator("#outage")).to_be_hidden()
        draw_center_zone(page)
        expect(page.locator("#zone-boxes span")).to_have_text("zone-1 · unknown")
    click(page.get_by_label("Remove zone zone-1"))
    confirm_dialog(page)
    expect(page.locator(".readout .zone")).to_have_text("whole frame")
    expected_zones = {"zone-1": pytest.approx([width / 4, height / 4, width / 2, height / 2], abs=2)}
    assert get_zone_boxes(api) == {"left": expected_zones, "right": {None: None}}
    undo_from_toast(page, "Removed the zone “zone-1”")
    expect(page.locator(".readout .zone")).to_have_text("zone-1")
    click(find_button(page, "Skip the background"))
    expect(page.locator("#record-class")).to_be_visible()


def test_reserved_class_names_and_a_stall_differ_from_no_label(
    server, recognizer, open_console, camera, synthetic_frames, monkeypatch
):
    page, old_name = open_console(server.link), "gear"
    label_locators = [page.locator(selector).first for selector in (".readout .label", ".zone span", "#events strong")]
    for name in ("None", "Background", '"unknown"', "unknown"):
        recognizer.rename(old_name, name)
        old_name = name
        for locator in label_locators:
            expect(locator).to_have_text(f'"{name}"')
    expect(page.locator("#classes strong")).to_have_text(["board", '"unknown"'])
    camera.set_frames(synthetic_frames["mug"][0])
    for locator in label_locators:
        expect(locator).to_have_text("unknown")
    expect(page.locator("#review-items button", has_text='"unknown"').first).to_be_visible()

    monkeypatch.setattr("edgefsl.live.monitor._STALL_TIMEOUT_SECONDS", 1.0)
    resumed = threading.Event()
    server.monitor.observers.append(lambda _camera: resumed.wait(TIMEOUT_SECONDS))
    try:
        expect(page.locator("#connection")).to_have_text("Stalled")
        expect(page.locator(".readout .label")).to_have_text("–")
    finally:
        resumed.set()
    expect(page.locator(".readout .label")).to_have_text("unknown")


def test_other_origin_cannot_read_frames_or_enroll(server, recognizer, browser, stack):
    class EmptyPageHandler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.send_header("Content-Type", "text/html")
            self.end_headers()

    page = stack.enter_context(browser.new_page())
    script = """async (url) => {
        const body = await new Promise((resolve) => document.createElement("canvas").toBlob(resolve));
        await fetch(url + "api/photos?name=uploaded", { method: "POST", mode: "no-cors", body }).catch(() => {});
        return Object.assign(new Image(), { src: url + "api/picture" }).decode().then(() => true, () => false);
    }"""
    other_origin = f"http://127.0.0.1:{stack.enter_context(run_http_server(EmptyPageHandler))}/"
    for page_url, is_allowed in ((other_origin, False), (server.link, True)):
        page.goto(page_url, wait_until="domcontentloaded")
        assert page.evaluate(script, server.link) is is_allowed
        assert ("uploaded" in recognizer.classes()) is is_allowed


def test_a_follower_shows_its_source_and_problem_and_offers_no_teaching(launch_process, open_console, camera, tmp_path):
    source = tmp_path / f"{HTML_NAME}.zip"
    process = launch_process("serve", "--source", camera.url, "--port", 0, "--follow", source)
    page = open_console(process.console_url)
    expect(page.locator("#alerts")).to_contain_text(f"This device follows {source}")
    expect(page.locator("#alerts")).to_contain_text("may be out of date: No such file")
    for selector in ("#enrollment", "#review", "#add-zone"):
        expect(page.locator(selector)).to_be_hidden()
    assert process.stop() == 0
    assert "Traceback" not in process.output
    expect(page.locator("#connection")).to_have_text("Reconnecting")
