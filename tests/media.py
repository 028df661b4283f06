"""Reading, writing and inpainting the videos and images that tests use."""

import json
import struct
import zlib

import cv2
import numpy as np

from edgefsl import Box


def read_frames(path):
    capture, frames = cv2.VideoCapture(str(path)), []
    while (frame := capture.read()[1]) is not None:
        frames.append(frame)
    return frames


def write_video(path, frames, fps=30):
    writer = cv2.VideoWriter(str(path), cv2.VideoWriter.fourcc(*"MJPG"), fps, frames[0].shape[1::-1])
    for frame in frames:
        writer.write(frame)
    writer.release()
    return path


def write_images(directory, images):
    directory.mkdir(parents=True, exist_ok=True)
    paths = [directory / f"{index}.jpg" for index in range(len(images))]
    for path, image in zip(paths, images, strict=True):
        path.write_bytes(cv2.imencode(".jpg", image)[1].tobytes())
    return paths


def write_png_header(path, side):
    """Write a 1x1 PNG whose header declares `side` x `side` pixels."""
    png = cv2.imencode(".png", np.zeros((1, 1), np.uint8))[1].tobytes()
    header = b"IHDR" + struct.pack(">II", side, side) + png[24:29]
    path.write_bytes(png[:12] + header + struct.pack(">I", zlib.crc32(header)) + png[33:])
    return path


def find_field_images(test_data, name, split):
    directories = sorted((test_data / "field" / name / split).iterdir())
    return {directory.name: sorted(directory.glob("*.jpg")) for directory in directories}


def read_annotations(directory):
    """Return the (name, box) pairs of each image path, from the boxes.json in `directory`."""
    annotations = json.loads((directory / "boxes.json").read_text())
    return {
        directory / file_name: [(item["name"], Box(*item["box"])) for item in items]
        for file_name, items in annotations.items()
    }


def read_scenes(directory, max_count=None):
    """Return the first `max_count` images that `read_annotations` lists, each with its objects."""
    return [(cv2.imread(str(path)), objects) for path, objects in [*read_annotations(directory).items()][:max_count]]


def _inpaint_region(frame, mask):
    mask = cv2.dilate(mask.astype(np.uint8), np.ones((21, 21)))
    inpainted = cv2.inpaint(cv2.resize(frame, (160, 120)), cv2.resize(mask, (160, 120)), 5, cv2.INPAINT_TELEA)
    return np.where(mask[..., None] > 0, cv2.resize(inpainted, frame.shape[1::-1]), frame)


def make_hand_frame(cup_frame):
    """Return a frame of cup.mp4 with the black cup inpainted."""
    return _inpaint_region(cup_frame, cup_frame.max(axis=2) < 45)


def make_background_frame(cup_frame):
    """Return a frame of cup.mp4 with the cup and the arm inpainted."""
    skin_mask = cup_frame[..., 2].astype(int) - cup_frame[..., 0] > 35
    return _inpaint_region(cup_frame, (cup_frame.max(axis=2) < 110) | skin_mask)
