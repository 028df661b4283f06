"""Drawing results on frames: for saved videos, previews, the console and programs."""

from collections import Counter
from collections.abc import Iterable

import numpy as np

from edgefsl.errors import InputError
from edgefsl.imaging.conversion import ImageLike, convert_to_bgr
from edgefsl.imaging.drawing import AMBER, draw_boxes
from edgefsl.imaging.geometry import Box, Zone
from edgefsl.live.frame_processor import FrameState
from edgefsl.recognizer import Detection, Match
from edgefsl.recognizer.annotation_writer import annotate_image
from edgefsl.recognizer.arguments import check_type
from edgefsl.recognizer.result_drawing import draw_detections


def draw_results(
    image: ImageLike,
    results: Match | Detection | FrameState | Iterable[Match | Detection],
    *,
    zones: Zone | Iterable[Zone] = (),
) -> np.ndarray:
    """Return a BGR copy of `image` with `results`: a match, a detection, a list of those, or a pipeline's frame state.

    `zones` are outlined. A match is drawn at the zone of its name, or else at the top left corner.
    """
    canvas = convert_to_bgr(image)
    size = canvas.shape[1], canvas.shape[0]
    zones_by_name = {zone.name: zone.scale_to_frame(size) for zone in _list_items("zones", zones, Zone)}
    counts: Counter[str | None] = Counter()
    if isinstance(results, FrameState):
        if canvas.shape != results.image.shape:
            raise InputError(f"expected `image` to have the frame's shape, {results.image.shape}, got {canvas.shape}.")
        zones_by_name |= {zone.name: zone for zone in results.zones}
        for zone_counts in results.counts.values():
            counts += Counter(zone_counts.current) + Counter(zone_counts.total)
        results = [*results.matches, *results.objects]
    items = _list_items("results", results, Match, Detection)
    matches = [(zones_by_name.get(item.zone or ""), item) for item in items if isinstance(item, Match)]
    unmatched_zones = [zone for zone in zones_by_name.values() if all(zone is not other for other, _ in matches)]
    canvas = draw_boxes(canvas, [(Box(z.x, z.y, z.width, z.height), z.name, AMBER) for z in unmatched_zones])
    detections = [item for item in items if isinstance(item, Detection)]
    return annotate_image(draw_detections(canvas, detections, counts) if detections or counts else canvas, matches)


def _list_items(parameter: str, value: object, *item_types: type) -> list:
    """Return `value`, which is one instance of `item_types` or an iterable of them, as a list."""
    items = list(value) if isinstance(value, Iterable) and not isinstance(value, str | bytes | np.ndarray) else [value]
    names = " or ".join(item_type.__name__ for item_type in item_types)
    for item in items:
        check_type(parameter, item, item_types, f"a {names}, or a list of them")
    return items
