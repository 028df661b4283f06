"""Drawing captions, boxes and legends. recognizer/result_drawing.py applies them to matches and detections."""

import colorsys
import functools
import zlib
from collections.abc import Iterable, Sequence

import cv2
import numpy as np
from PIL import Image, ImageDraw, ImageFont

from edgefsl.imaging.geometry import Box, Zone

Color = tuple[int, int, int]  # blue, green, red
GREEN, AMBER, RED, GRAY = (70, 140, 30), (0, 120, 200), (50, 50, 200), (70, 70, 70)

_MAX_CAPTION_LENGTH = 40  # characters of a box's caption or a legend's row


@functools.lru_cache(maxsize=16)
def load_font(size: int) -> ImageFont.FreeTypeFont | ImageFont.ImageFont:
    try:
        return ImageFont.truetype("DejaVuSans.ttf", size)  # Pillow's default font covers little beyond ASCII
    except OSError:
        return ImageFont.load_default(size)


def draw_caption(image: np.ndarray, text: str, color: Color, zone: Zone | None = None) -> np.ndarray:
    """Return a copy of `image` with `text` on a `color` label, at the top left of the image or of `zone`'s outline."""
    height, width = image.shape[:2]
    font_size = max(12, min(width, height) // 22)
    canvas = Image.fromarray(image)  # the channels stay in BGR order throughout
    draw, x, y = ImageDraw.Draw(canvas), 0, 0
    while font_size > 10 and draw.textlength(text, load_font(font_size)) + font_size > width:
        font_size = font_size * 9 // 10
    if zone:
        box = zone.scale_to_frame((width, height))
        x, y = box.x, max(0, box.y - font_size * 3 // 2)
        corners = box.x, box.y, box.x + box.width - 1, box.y + box.height - 1
        draw.rectangle(corners, outline=color, width=font_size // 6)
    label_width = draw.textlength(text, load_font(font_size)) + font_size
    x = max(0, min(x, width - round(label_width)))
    draw.rectangle((x, y, x + label_width, y + font_size * 3 // 2), fill=color)
    draw.text((x + font_size // 2, y + font_size // 6), text, "white", load_font(font_size))
    return np.array(canvas)


def get_label_color(label: str | None) -> Color:
    """Return a color for white text that depends only on `label`, so that it is the same in every process."""
    if label is None:
        return GRAY
    checksum = zlib.crc32(label.encode(errors="replace"))
    hue, lightness = checksum % 360 / 360, (0.3, 0.42)[checksum // 360 % 2]
    red, green, blue = (round(255 * value) for value in colorsys.hls_to_rgb(hue, lightness, 0.8))
    return blue, green, red


def draw_boxes(image: np.ndarray, boxes: Sequence[tuple[Box, str, Color]]) -> np.ndarray:
    """Return a copy of `image` with each (box, caption, color). Earlier captions cover later ones."""
    canvas, font_size = image.copy(), _get_font_size(image)
    limit = 2 * max(image.shape)  # OpenCV rejects coordinates beyond 32 bits
    exact_corners = [(box.x, box.y, box.x + box.width - 1, box.y + box.height - 1) for box, _, _ in boxes]
    corners = np.clip(exact_corners, -limit, limit).round().astype(int).tolist()
    visible = [
        (left, top, right, bottom, caption, color)
        for (left, top, right, bottom), (_, caption, color) in zip(corners, boxes, strict=True)
        if left < image.shape[1] and top < image.shape[0] and min(right, bottom) >= 0
    ]
    for left, top, right, bottom, _, color in reversed(visible):
        cv2.rectangle(canvas, (left, top), (right, bottom), color, max(2, font_size // 7))
    for left, top, _, _, caption, color in reversed(visible):
        if caption:
            patch = _render_text(caption, color, font_size)
            _paste_patch(canvas, patch, left, top - len(patch))
    return canvas


def draw_legend(image: np.ndarray, rows: Iterable[tuple[str, Color]]) -> np.ndarray:
    """Return a copy of `image` with as many (text, color) `rows` as fit, from its top right corner down."""
    canvas, top = image.copy(), 0
    for text, color in rows:
        patch = _render_text(text, color, _get_font_size(image))
        if top and top + len(patch) > len(canvas):
            break
        _paste_patch(canvas, patch, canvas.shape[1], top)
        top += len(patch)
    return canvas


def _get_font_size(image: np.ndarray) -> int:
    return max(11, min(image.shape[:2]) // 32)


@functools.lru_cache(maxsize=512)
def _render_text(text: str, color: Color, font_size: int) -> np.ndarray:
    """Return a read-only image of `text` in white on `color`. Long text loses its middle: its end may be a number."""
    text = " ".join(text.split())
    if len(text) > _MAX_CAPTION_LENGTH:
        text = f"{text[: _MAX_CAPTION_LENGTH - 15]}...{text[-12:]}"
    font = load_font(font_size)
    patch = Image.new("RGB", (round(font.getlength(text)) + font_size * 2 // 3, font_size * 3 // 2), color)
    ImageDraw.Draw(patch).text((font_size // 3, font_size // 6), text, "white", font)
    return np.asarray(patch)


def _paste_patch(canvas: np.ndarray, patch: np.ndarray, left: int, top: int) -> None:
    """Copy `patch` to the position nearest to (`left`, `top`) at which it is inside `canvas`."""
    patch = patch[: canvas.shape[0], : canvas.shape[1]]
    height, width = patch.shape[:2]
    left, top = max(0, min(left, canvas.shape[1] - width)), max(0, min(top, canvas.shape[0] - height))
    canvas[top : top + height, left : left + width] = patch
