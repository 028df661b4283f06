"""The console in Chromium under --detect, with the real detector."""

import re

import numpy as np
import pytest
from live.helpers import wait_until
from playwright.sync_api import expect
from server.browser import (
    PHONE,
    browser,
    click,
    confirm_dialog,
    drag_on_video,
    find_button,
    list_layout_faults,
    open_console,
    slow_machine_limits,
    undo_from_toast,
)

from edgefsl.detection.boxes import compute_ious
from edgefsl.imaging.sprites import SCENE_SIZE, draw_scene

__all__ = ["browser", "open_console", "slow_machine_limits"]


def measure_iou(first_box, second_box):
    return compute_ious(np.array([[*first_box]]), np.array([[*second_box]])).item()


def get_drawn_box(page, locator):
    """Return the box of `locator` in the frame's pixels."""
    video, bounds = page.locator("#viewport").bounding_box(), locator.bounding_box()
    box = bounds["x"] - video["x"], bounds["y"] - video["y"], bounds["width"], bounds["height"]
    return np.array(box) * SCENE_SIZE[0] / video["width"]


def test_objects_are_drawn_and_counted_and_a_frozen_frame_teaches_by_tap_and_by_drag(
    scene_recognizer, start_monitor, open_console, camera
):
    image, objects = draw_scene(["gear", "circuit board", "mug"], seed=5)
    boxes, gallery = dict(objects), scene_recognizer.gallery
    camera.set_frames(image)
    page = open_console(start_monitor(console={}, detect=True).link, **PHONE)
    for name, label in ("gear", "gear"), ("circuit board", "circuit board"), ("mug", "unknown"):
        assert measure_iou(get_drawn_box(page, page.locator("#object-boxes .box", has_text=label)), boxes[name]) > 0.6
        expect(page.locator(".counts li", has_text=label)).to_contain_text("1 in view")
    expect(page.locator(".readout .label")).to_have_text("3 in view")

    page.locator("#freeze").tap()
    expect(page.locator("#hint")).to_contain_text("Tap a box")
    camera.set_frames(draw_scene([], seed=5)[0])  # the still must keep the objects
    expect(page.locator(".counts")).to_contain_text(re.compile("gear 0 in view, [1-9] passed"))
    expect(page.locator("#events")).to_contain_text(re.compile(r"gear #\d+ left"))
    assert list_layout_faults(page) == []
    proposals = page.locator(".proposal").all()
    max(proposals, key=lambda proposal: measure_iou(get_drawn_box(page, proposal), boxes["mug"])).locator(
        "button"
    ).tap()
    confirm_dialog(page, "mug")
    expect(page.locator(".enrolled")).to_have_text("✓ mug")

    fractions = boxes["gear"].scale_axes(1 / SCENE_SIZE[0], 1 / SCENE_SIZE[1])
    drag_on_video(page, (fractions.x, fractions.y), (fractions.x + fractions.width, fractions.y + fractions.height))
    confirm_dialog(page, "cog")
    expect(page.locator("#toast")).to_contain_text("Added 1 shot to “cog”")
    (mug_shot,), (cog_shot,) = gallery.list_shots("mug"), gallery.list_shots("cog")
    assert measure_iou(mug_shot.box.scale_axes(*SCENE_SIZE), boxes["mug"]) > 0.6
    assert measure_iou(cog_shot.box, fractions) > 0.85
    assert mug_shot.scene == cog_shot.scene and not mug_shot.scene.is_complete
    undo_from_toast(page, "Added 1 shot to “cog”")
    expect(page.locator(".enrolled")).to_have_count(1)

    camera.set_frames(image)
    click(find_button(page, "Resume"))
    expect(page.locator("#object-boxes .box", has_text="mug")).to_be_visible()


@pytest.mark.slow
def test_one_tap_files_the_views_of_a_track(scene_recognizer, start_monitor, open_console, camera, monkeypatch):
    for constant in ("_STATIC_TRACK_SECONDS", "_MAX_TRACK_SECONDS"):
        monkeypatch.setattr(f"edgefsl.server.review_capture.{constant}", np.inf)
    image, ((_, box),) = draw_scene(["mug"], seed=5)
    camera.set_frames(image)
    server = start_monitor(console={}, detect=True)
    page = open_console(server.link)
    step = round(box.width / 8) * (1 if box.x < SCENE_SIZE[0] / 2 else -1)
    for shift in range(0, 9 * step, step):
        camera.set_frames(np.roll(image, shift, axis=1))
        wait_until(
            lambda x=box.center[0] + shift: any(
                abs(o.box.center[0] - x) < abs(step) / 2 for o in server.camera.counter.objects
            )
        )
        server.wait_frames(4)
    camera.set_frames(draw_scene([], seed=5)[0])

    item = page.locator("#review-items .track")
    expect(item.locator("img").nth(2)).not_to_have_js_property("naturalWidth", 0)
    view_count = item.locator("img").count()
    click(find_button(item, "gear"))
    expect(page.locator("#toast")).to_contain_text(f"Added {view_count} shots to “gear”")
    shots = scene_recognizer.gallery.list_shots("gear")[-view_count:]
    assert len({round(shot.box.x, 2) for shot in shots}) > 2
    assert all(shot.origin.startswith("bench, frame") and not shot.scene.is_complete for shot in shots)
    undo_from_toast(page, f"Added {view_count} shots to “gear”")

    click(find_button(item, "Background"))
    expect(page.locator("#toast")).to_contain_text("Added 1 shot to the background")
    assert scene_recognizer.classes() == {"circuit board": 6, "gear": 6}


@pytest.mark.slow
def test_an_item_of_the_real_conveyor_is_named_after_one_filing(launch_process, open_console, test_data):
    process = launch_process("serve", "--detect", "--source", test_data / "video" / "conveyor.mp4", "--port", 0)
    page = open_console(process.console_url)
    click(find_button(page.locator("#review-items .track").first, "Other…"))
    confirm_dialog(page, "first item")
    expect(page.locator(".counts")).to_contain_text("first item", timeout=300_000)
