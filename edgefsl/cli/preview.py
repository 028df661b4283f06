"""Enrollment previews: in the terminal, which works over SSH, in a window, or as text."""

import math
import os
import re
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import cv2
import numpy as np
from rich.console import Group
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.style import Style
from rich.text import Text

from edgefsl.cli.output import open_progress_bars, stderr
from edgefsl.enrollment.guided import EnrollmentPrompt
from edgefsl.errors import InputError
from edgefsl.imaging.drawing import AMBER, GREEN, RED, draw_boxes, draw_caption
from edgefsl.imaging.geometry import Box
from edgefsl.imaging.preprocessing import resize_to_fit

PromptCallback = Callable[[EnrollmentPrompt], None]

_WINDOW_TITLE = "edgefsl"
_MIN_REFRESH_SECONDS = 0.1
_MAX_COLUMN_COUNT = 72
_MAX_BUSY_FRACTION = 0.25  # of the time, for rendering or for locating the object; the capture needs the rest
_QUIT_KEY_CODES = 27, ord("q")  # 27 is Escape


def has_gui() -> bool:
    """Return whether there is a display, and OpenCV was built with a GUI backend."""
    has_display = sys.platform != "linux" or os.environ.get("DISPLAY") or os.environ.get("WAYLAND_DISPLAY")
    return bool(has_display) and not re.search(r"GUI:\s+NONE", cv2.getBuildInformation())


def poll_quit_key() -> bool:
    """Process pending window events, and return whether Escape or q was pressed."""
    return cv2.waitKey(1) & 0xFF in _QUIT_KEY_CODES


@contextmanager
def open_preview(kind: str, is_live: bool) -> Iterator[PromptCallback]:
    """Yield a callback that displays each prompt. `kind` is a value of --preview."""
    previews = {
        "progress": _open_progress_preview,
        "window": _open_window_preview,
        "terminal": _open_terminal_preview,
        "none": _open_text_preview,
    }
    with previews[_select_preview_kind(is_live) if kind == "auto" else kind]() as show_prompt:
        yield show_prompt


def _select_preview_kind(is_live: bool) -> str:
    if not is_live:
        return "progress"
    if has_gui():
        return "window"
    return "terminal" if stderr.console.is_terminal else "none"


def render_as_text(image: np.ndarray, column_count: int, row_count: int) -> Text:
    """Render a BGR `image` with two pixels per character: colored half blocks, or ASCII shades without color."""
    pixels = resize_to_fit(image, column_count, 2 * row_count)[..., ::-1].tolist()
    text = Text(no_wrap=True, overflow="crop")
    for upper_row, lower_row in zip(pixels[::2], pixels[1::2], strict=False):
        for upper_rgb, lower_rgb in zip(upper_row, lower_row, strict=True):
            if stderr.console.no_color or stderr.console.color_system is None:
                text.append(" .:-=+*#%@"[sum(upper_rgb + lower_rgb) * 10 // (6 * 256)])
            else:
                text.append("▀", Style(color=f"#{bytes(upper_rgb).hex()}", bgcolor=f"#{bytes(lower_rgb).hex()}"))
        text.append("\n")
    text.rstrip()
    return text


def _format_prompt(prompt: EnrollmentPrompt) -> str:
    if prompt.remaining_seconds is None:
        return prompt.instruction
    phase = "Recording:" if prompt.recording else "Starting in"
    return f"{prompt.instruction} {phase} {math.ceil(prompt.remaining_seconds)}"


def _schedule_refresh(start_time: float) -> float:
    """Return when to repeat the work that began at `start_time`, so that a slow CPU or connection drops no frames."""
    return start_time + max(_MIN_REFRESH_SECONDS, (time.monotonic() - start_time) / _MAX_BUSY_FRACTION)


def render_window(prompt: EnrollmentPrompt, box: Box | None) -> np.ndarray:
    """Return the window's image. `box` is a result of `prompt.locate_object`."""
    image, zone = prompt.image, prompt.zone
    if box:
        left, top, width, height = (zone.x, zone.y, zone.width, zone.height) if zone else (0, 0, *image.shape[1::-1])
        box = box.scale_axes(width, height)
        image = draw_boxes(image, [(Box(left + box.x, top + box.y, box.width, box.height), "", GREEN)])
    if zone:
        image = draw_caption(image, zone.name, AMBER, zone)
    return draw_caption(resize_to_fit(image, 800, 500), _format_prompt(prompt), RED if prompt.recording else AMBER)


@contextmanager
def _open_terminal_preview() -> Iterator[PromptCallback]:
    next_refresh_time = 0.0

    def show_prompt(prompt: EnrollmentPrompt) -> None:
        nonlocal next_refresh_time
        if (start_time := time.monotonic()) < next_refresh_time:
            return
        column_count, row_count = min(stderr.console.width, _MAX_COLUMN_COUNT), max(4, stderr.console.height - 5)
        color = "red" if prompt.recording else "yellow"
        image = prompt.zone.crop_image(prompt.image) if prompt.zone else prompt.image
        if prompt.locate_object and (box := prompt.locate_object()):
            image = resize_to_fit(image, 2 * column_count, 4 * row_count)  # a 2-pixel outline is then 1 character wide
            image = draw_boxes(image, [(box.scale_axes(image.shape[1], image.shape[0]), "", GREEN)])
        caption = Text(_format_prompt(prompt), f"bold {color}")
        progress_bar = ProgressBar(1, prompt.completed_fraction or 0, column_count, complete_style=color)
        display.update(Group(render_as_text(image, column_count, row_count), caption, progress_bar), refresh=True)
        next_refresh_time = _schedule_refresh(start_time)

    with Live(console=stderr.console, auto_refresh=False, transient=True, redirect_stdout=False) as display:
        yield show_prompt


@contextmanager
def _open_window_preview() -> Iterator[PromptCallback]:
    if not has_gui():
        raise InputError("there is no display, or this OpenCV has no GUI support. Use --preview terminal.")
    box: Box | None = None
    next_refresh_time = 0.0

    def show_prompt(prompt: EnrollmentPrompt) -> None:
        nonlocal box, next_refresh_time
        print_prompt(prompt)
        if (start_time := time.monotonic()) >= next_refresh_time:
            box = prompt.locate_object() if prompt.locate_object else None
            next_refresh_time = _schedule_refresh(start_time)
        cv2.imshow(_WINDOW_TITLE, render_window(prompt, box))
        if poll_quit_key():
            raise KeyboardInterrupt

    cv2.namedWindow(_WINDOW_TITLE, cv2.WINDOW_AUTOSIZE | cv2.WINDOW_GUI_NORMAL)
    try:
        with _open_text_preview() as print_prompt:
            yield show_prompt
    finally:
        cv2.destroyAllWindows()


@contextmanager
def _open_text_preview() -> Iterator[PromptCallback]:
    last_instruction = ""

    def show_prompt(prompt: EnrollmentPrompt) -> None:
        nonlocal last_instruction
        if prompt.instruction != last_instruction:
            stderr.print(_format_prompt(prompt))
            last_instruction = prompt.instruction

    yield show_prompt


@contextmanager
def _open_progress_preview() -> Iterator[PromptCallback]:
    with open_progress_bars() as progress_bars:
        task_id = progress_bars.add_task("", total=1)
        yield lambda prompt: progress_bars.update(
            task_id, description=prompt.instruction, completed=prompt.completed_fraction or 0
        )
