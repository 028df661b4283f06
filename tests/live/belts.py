"""Conveyor videos with known contents, for the counting tests and benchmarks/conveyor.py."""

import sys
from collections import Counter
from contextlib import redirect_stdout
from dataclasses import dataclass
from pathlib import Path

import cv2
import numpy as np

from edgefsl import ObjectEvent, Pipeline
from edgefsl.cli.app import create_app
from edgefsl.imaging.video_source import VideoSource

FPS, WIDTH, HEIGHT = 30, 640, 360


@dataclass(frozen=True)
class Belt:
    """A video that shows each class once, and then the objects to count."""

    video: Path
    intervals: dict  # (start, end) in seconds, by class; None is the empty belt
    first_frame: int  # after the enrollment part
    labels: list  # of the objects that leave after `first_frame`


def load_conveyor(test_data):
    """Return the real conveyor. Its intervals and labels are model-labelled."""
    names = [None, *"artichoke pepper apple broccoli cauliflower orange lemon pomegranate pineapple".split()]
    starts = 0, 5.3, 6.5, 9.1, 10.5, 12.8, 14.3, 16.6, 18.0, 20.2
    ends = 4, 6.1, 7.3, 9.8, 11.2, 13.6, 15.1, 17.3, 18.8, 21.2
    labels = """artichoke pineapple broccoli orange pomegranate lemon pepper apple cauliflower pepper apple lemon orange
        pomegranate broccoli artichoke pineapple cauliflower""".split()
    intervals = dict(zip(names, zip(starts, ends, strict=True), strict=True))
    return Belt(test_data / "video" / "conveyor.mp4", intervals, 690, labels)


def enroll_belt(belt, gallery_path, omitted=()):
    """Enroll each class that is not `omitted` as a user would, with `enroll --source --start --seconds`."""
    for name, (start, end) in belt.intervals.items():
        if name not in omitted:
            options = "--source", belt.video, "--start", start, "--seconds", round(end - start, 3)
            arguments = ["enroll", name or "--background", *options, "--gallery", gallery_path]
            with redirect_stdout(sys.stderr):
                assert not create_app()([*map(str, arguments)], standalone_mode=False)


def count_objects(recognizer, belt, frame_step=1):
    """Return the `left` events of the counting part. Keeping every `frame_step`th frame speeds the belt up."""
    with VideoSource(belt.video) as source:
        images = (f.image for f in source if f.index >= belt.first_frame and f.index % frame_step == 0)
        events = Pipeline(recognizer, detect=True).iterate_events(images, fps=FPS)
        return [event for event in events if isinstance(event, ObjectEvent) and event.state == "left"]


def score_labels(labels, expected_labels):
    """Return the number of right labels, and of names that no expected object accounts for."""
    surplus = Counter(labels) - Counter(expected_labels)
    return len(labels) - surplus.total(), surplus.total() - surplus[None]


def draw_metal_part(kind):
    """Return a BGRA sprite, 128 pixels long, of a thin metal part."""
    mask = np.zeros((128, 128), np.uint8)
    if kind == "nail":
        cv2.fillPoly(mask, [np.array([(6, 61), (110, 61), (124, 64), (110, 67), (6, 67)])], 255)
        cv2.rectangle(mask, (4, 55), (7, 73), 255, -1)
    elif kind == "screw":
        cv2.fillPoly(mask, [np.array([(20, 51), (32, 60), (108, 61), (116, 64), (108, 67), (32, 68), (20, 77)])], 255)
        for x in range(40, 108, 7):
            cv2.line(mask, (x, 56), (x + 3, 72), 255, 2)
    elif kind == "wrench":
        cv2.rectangle(mask, (20, 58), (108, 70), 255, -1)
        for x, gap_x in ((18, 4), (110, 124)):
            cv2.circle(mask, (x, 64), 15, 255, -1)
            cv2.line(mask, (x, 64), (gap_x, 64), 0, 11)
    else:
        cv2.polylines(mask, [np.array([(10, 50), (112, 50), (112, 84)])], False, 255, 7)
    ridge = np.minimum(cv2.distanceTransform(mask, cv2.DIST_L2, 3), 4) / 4
    glints = 35 * np.sin(np.arange(128) / 9)
    return np.dstack([np.clip(85 + 130 * ridge + glints, 0, 255).astype(np.uint8)] * 3 + [mask])


def load_sprites(test_data, rng, is_metal):
    if is_metal:
        return {kind: draw_metal_part(kind) for kind in ("nail", "screw", "wrench", "key")}
    paths = rng.choice(sorted((test_data / "cutouts").glob("*.webp")), 4, replace=False)
    return {path.stem: cv2.imread(str(path), cv2.IMREAD_UNCHANGED) for path in paths}


def draw_belt_surface(test_data, rng, is_dark):
    """Return one period of a belt: the grain of a photo, fine noise and a seam."""
    photo = cv2.resize(cv2.imread(str(rng.choice(sorted((test_data / "backgrounds").iterdir())))), (160, 90))
    grain = cv2.cvtColor(photo, cv2.COLOR_BGR2GRAY).astype(np.float32)
    grain = np.tile(grain - cv2.GaussianBlur(grain, (0, 0), 2), (4, 6))
    texture = 8 * grain / grain.std() + rng.normal(0, 3, grain.shape)
    surface = texture[..., None] + (rng.uniform(35, 55, 3) if is_dark else rng.uniform(90, 190, 3))
    surface[:, 400:404] += 45
    surface[:, 404:407] -= 25
    return surface.astype(np.float32)


def paste_sprite(image, sprite, x, y):
    """Blend the BGRA `sprite` and its shadow into the float `image`, centered on (`x`, `y`)."""
    left, top = round(x) - len(sprite) // 2, round(y) - len(sprite) // 2
    x0, y0, x1, y1 = max(left, 0), max(top, 0), min(left + len(sprite), WIDTH), min(top + len(sprite), HEIGHT)
    if x0 < x1 and y0 < y1:
        window, alpha = np.s_[y0 - top : y1 - top, x0 - left : x1 - left], sprite[..., 3] / np.float32(255)
        shadow = cv2.blur(np.roll(alpha, (6, 5), (0, 1)), (7, 7))[window][..., None]
        alpha, region = alpha[window][..., None], image[y0:y1, x0:x1]
        region[:] = region * (1 - 0.4 * shadow) * (1 - alpha) + sprite[window][..., :3] * alpha


def render_belt(path, test_data, seed, *, is_metal=False, speed=12, lane_count=1, bar_width=0, is_vertical=False):
    """Write a belt that moves `speed` pixels per frame, with 12 objects of 4 classes to count, and return it.

    The counting part has passing shadows and steps in brightness, and a static bar of `bar_width` hides the objects.
    """
    rng = np.random.default_rng(seed)
    sprites, surface = load_sprites(test_data, rng, is_metal), draw_belt_surface(test_data, rng, is_metal)
    side, max_angle = (110, 180) if is_metal else (80, 25)

    def pose_sprite(name):
        matrix = cv2.getRotationMatrix2D((len(sprites[name]) / 2,) * 2, rng.uniform(-1, 1) * max_angle, 1)
        padded = cv2.copyMakeBorder(sprites[name], *[len(sprites[name]) // 4] * 4, cv2.BORDER_CONSTANT)
        matrix[:, 2] += (np.eye(2) - matrix[:, :2]) @ np.full(2, len(sprites[name]) // 4)
        rotated = cv2.warpAffine(padded, matrix, padded.shape[:2])
        return cv2.resize(rotated, (side * 3 // 2,) * 2, interpolation=cv2.INTER_AREA)

    # An object is (sprite, the distance that the belt has moved when its center enters the frame, y).
    objects = [(pose_sprite(name), FPS * speed + side + 500 * index, HEIGHT / 2) for index, name in enumerate(sprites)]
    intervals = {None: (0, 1)} | {
        name: ((entry + 170) / speed / FPS, (entry + 470) / speed / FPS)
        for name, (_, entry, _) in zip(sprites, objects, strict=True)
    }
    first_frame, labels = (objects[-1][1] + WIDTH + side) // speed + 1, rng.permutation([*sprites] * 3).tolist()
    entries = first_frame * speed + 2 * side + np.cumsum(side * rng.uniform(1.05, 2.2, len(labels)) / lane_count)
    for index, (name, entry) in enumerate(zip(labels, entries, strict=True)):
        objects.append((pose_sprite(name), entry, HEIGHT * (index % lane_count + 0.5) / lane_count))

    size = (HEIGHT, WIDTH) if is_vertical else (WIDTH, HEIGHT)
    writer = cv2.VideoWriter(str(path), cv2.VideoWriter.fourcc(*"MJPG"), FPS, size)
    for index in range(int(entries[-1] + WIDTH + side) // speed + 20):
        image = surface[:, (np.arange(WIDTH) - index * speed) % surface.shape[1]]
        for sprite, entry, y in objects:
            paste_sprite(image, sprite, index * speed - entry, y)
        if index >= first_frame:
            image[:, 300 : 300 + bar_width] = 110
            shadow = np.zeros((HEIGHT // 8, WIDTH // 8), np.float32)
            cv2.ellipse(shadow, (110 - index % 140, 25), (12, 9), 30, 0, 360, 0.4, -1)
            light = (1 - cv2.resize(cv2.blur(shadow, (3, 3)), (WIDTH, HEIGHT))) * (1, 0.75, 1.15)[index // 45 % 3]
            image *= light[..., None]
        image = np.clip(image, 0, 255).astype(np.uint8)
        writer.write(np.ascontiguousarray(image.transpose(1, 0, 2) if is_vertical else image))
    writer.release()
    return Belt(path, intervals, first_frame, labels)
