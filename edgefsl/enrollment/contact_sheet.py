"""Rendering a gallery check as a contact sheet: one row of shots for each class, with suspect shots marked."""

from collections.abc import Sequence

import cv2
from PIL import Image, ImageDraw

from edgefsl.enrollment.gallery_check import ClassCheck
from edgefsl.gallery.shots import Shot, decode_shot
from edgefsl.gallery.store import Gallery
from edgefsl.imaging.drawing import load_font
from edgefsl.imaging.preprocessing import resize_to_fit

_TILE_SIZE, _MARGIN, _TITLE_HEIGHT = 96, 6, 28  # pixels
_MAX_COLUMN_COUNT, _MAX_ROW_COUNT = 12, 60
_RED, _GREEN, _GRAY = "#c62828", "#00c853", "#444"


def render_contact_sheet(gallery: Gallery, checks: Sequence[ClassCheck]) -> Image.Image:
    """Classes and shots with warnings come first, so that the row and column limits omit those without."""
    rows = sorted(checks, key=lambda check: (-len(check.doubts), not check.few_views))[:_MAX_ROW_COUNT]
    column_width, row_height = _TILE_SIZE + _MARGIN, _TITLE_HEIGHT + _TILE_SIZE + 2 * _MARGIN
    sheet_size = _MAX_COLUMN_COUNT * column_width + _MARGIN, len(rows) * row_height + _TITLE_HEIGHT
    sheet = Image.new("RGB", sheet_size, "white")
    draw = ImageDraw.Draw(sheet)
    for row_index, check in enumerate(rows):
        top, suspect_ids = row_index * row_height + _MARGIN, {warning.shot for warning in check.doubts}
        title_color = _RED if suspect_ids or check.few_views else "black"
        draw.text((_MARGIN, top + 4), _format_title(check), title_color, load_font(16))
        shots = sorted(check.shots, key=lambda shot: shot.id not in suspect_ids)[:_MAX_COLUMN_COUNT]
        for column_index, shot in enumerate(shots):
            position = _MARGIN + column_index * column_width, top + _TITLE_HEIGHT
            sheet.paste(_render_tile(gallery, shot, shot.id in suspect_ids), position)
    footer = f"{len(rows)} of {len(checks)} classes. Red shots look wrong: edgefsl gallery delete --shot NUMBER"
    draw.text((_MARGIN, sheet.height - _TITLE_HEIGHT + 6), footer, _GRAY, load_font(13))
    return sheet


def _format_title(check: ClassCheck) -> str:
    title = f"{check.name}: {len(check.shots)} shots"
    if check.few_views:
        title += ", too few distinct views"
    if check.confused_with:
        title += ", confused with " + ", ".join(f"{name} ({count})" for name, count in check.confused_with.items())
    return title


def _render_tile(gallery: Gallery, shot: Shot, is_suspect: bool) -> Image.Image:
    """Return a thumbnail of the whole shot, with its box and id. It is blank if the shot was deleted concurrently."""
    tile = Image.new("RGB", (_TILE_SIZE, _TILE_SIZE), "white")
    if jpeg := gallery.read_shot_image(shot.id):
        image = Image.fromarray(cv2.cvtColor(resize_to_fit(decode_shot(jpeg), *tile.size), cv2.COLOR_BGR2RGB))
        if shot.box and not shot.scene:  # a scene's shot is the crop of its box
            x, y, width, height = shot.box.scale_axes(image.width - 1, image.height - 1)
            ImageDraw.Draw(image).rectangle((x, y, x + width, y + height), outline=_GREEN)
        tile.paste(image, ((tile.width - image.width) // 2, (tile.height - image.height) // 2))
    draw, font = ImageDraw.Draw(tile), load_font(12)
    if is_suspect:
        draw.rectangle((0, 0, _TILE_SIZE - 1, _TILE_SIZE - 1), outline=_RED, width=4)
    draw.rectangle((0, 0, draw.textlength(str(shot.id), font) + 8, 16), _RED if is_suspect else _GRAY)
    draw.text((4, 1), str(shot.id), "white", font)
    return tile
