"""Calibration of a pretrained embedding model for the INT8 CPU quantizer (`graph.int8_cpu`).

python -m edgefsl.quantization.activation_ranges fast IMAGES     # measure the ranges and write the package asset
"""

import argparse
from pathlib import Path

import cv2
import numpy as np

from edgefsl.datasets.compositing import composite_object, randomize_lighting
from edgefsl.imaging.decoding import find_images, read_image
from edgefsl.imaging.preprocessing import resize_to_square
from edgefsl.models.channel_ranges import measure_channel_ranges, serialize_ranges
from edgefsl.models.pretrained import PRETRAINED_MODELS, RANGES_SUFFIX

_IMAGE_COUNT = 256


def build_calibration_images(image_paths: list[Path], size: int, image_count: int = _IMAGE_COUNT) -> np.ndarray:
    """Return mosaics (image_count, size, size, 3) of 1, 4 or 9 images, since one upscaled image lacks fine detail.

    Every fourth mosaic is composited on a plain background, under random lighting.
    """
    rng, mosaics = np.random.default_rng(0), []

    def sample_image() -> np.ndarray:
        return resize_to_square(read_image(image_paths[rng.integers(len(image_paths))], size), size)

    for index in range(image_count):
        grid_size = 1 + index % 3
        rows = [np.hstack([sample_image() for _ in range(grid_size)]) for _ in range(grid_size)]
        mosaic = resize_to_square(np.vstack(rows), size)
        if index % 4 == 3:
            background = cv2.resize(sample_image(), (2, 2))
            mosaic = randomize_lighting(composite_object(mosaic, background, size, rng), rng)
        mosaics.append(mosaic)
    return np.array(mosaics)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", choices=PRETRAINED_MODELS)
    parser.add_argument("image_directory", type=Path)
    args = parser.parse_args()

    pretrained_model = PRETRAINED_MODELS[args.model]
    graph, metadata = pretrained_model.build_graph()
    images = build_calibration_images(find_images(args.image_directory), metadata.input_size)
    pretrained_model.get_asset_path(RANGES_SUFFIX).write_bytes(serialize_ranges(measure_channel_ranges(graph, images)))


if __name__ == "__main__":
    main()
