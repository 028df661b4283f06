"""Families of similar classes: rendering them from a recipe's sources, and embedding them."""

import hashlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import cv2
import numpy as np
import safetensors.numpy

from edgefsl.datasets.synthetic.scenes import load_assets
from edgefsl.datasets.synthetic.sprites import Assets, sample_sprites
from edgefsl.datasets.synthetic.textures import fill_photo_patch, sample_log_uniform, sample_texture
from edgefsl.errors import InputError
from edgefsl.filesystem import get_cache_directory, write_atomically
from edgefsl.imaging.decoding import find_images, find_images_by_class, read_image
from edgefsl.imaging.preprocessing import resize_to_square
from edgefsl.models.embedding_model import EmbeddingModel
from edgefsl.progress import ProgressTracker
from edgefsl.training.calibrator.recipe import Source
from edgefsl.training.calibrator.views import IMAGE_SIZE, Setup, deform_layer

_RENDERING_VERSION = 1  # part of the key of cached embeddings: increment it when rendering changes
_BACKGROUND_COUNT = 4

Images = list[np.ndarray]
RenderedFamily = tuple[list[tuple[Images, Images]], Images]  # each class's shots and queries; the background shots


@dataclass(frozen=True)
class Family:
    shots: np.ndarray  # (classes, shots, augmentations, D)
    queries: np.ndarray  # (classes, queries, D)
    backgrounds: np.ndarray  # (background shots, augmentations, D)


def render_classes(source: Source, directories: list[Path], rng: np.random.Generator) -> Iterator[RenderedFamily]:
    """A family is one of `directories`, and a class is a subdirectory of independent photos."""
    image_count = source.shots + source.queries
    for index in np.resize(rng.permutation(len(directories)), source.families):
        groups = list(find_images_by_class(directories[index]).values())[:: source.stride]
        groups = [paths for paths in groups if len(paths) >= image_count]
        if len(groups) < source.classes:
            raise InputError(
                f"expected {source.classes} classes of {image_count} images in {directories[index]}, got "
                f"{len(groups)}. Lower `classes`, `shots` or `queries`."
            )
        start = rng.integers(len(groups) - source.classes + 1)  # classes with adjacent names are often related
        classes = [_read_sample(paths, image_count, rng) for paths in groups[start : start + source.classes]]
        yield [(images[: source.shots], images[source.shots :]) for images in classes], []


def render_instances(source: Source, directories: list[Path], rng: np.random.Generator) -> Iterator[RenderedFamily]:
    """A family is a subdirectory of one of `directories`, and a class is one of its photos under changing views."""
    groups = [paths for path in directories for paths in list(find_images_by_class(path).values())[:: source.stride]]
    groups = [paths for paths in groups if len(paths) >= source.classes]
    if not groups:
        raise InputError(f"expected a subdirectory of {source.classes} images in {directories[0]}, and found none.")
    for index in np.resize(rng.permutation(len(groups)), source.families):
        photos = [resize_to_square(photo, IMAGE_SIZE) for photo in _read_sample(groups[index], source.classes, rng)]
        setup = Setup.sample(photos, rng.uniform(1, 1.6), rng)
        yield [setup.render_class(photo, source.shots, source.queries, rng) for photo in photos], []


def render_objects(source: Source, directories: list[Path], rng: np.random.Generator) -> Iterator[RenderedFamily]:
    """A class is a synthetic object, small in its scene or cropped. Most families are variants of a few objects."""
    assets = load_assets(directories[0])
    for _ in range(source.families):
        base_count = int(rng.choice([1, 2, 3, source.classes]))
        bases = sample_sprites(assets, base_count, rng, is_one_kind=rng.random() < 0.5)
        difference = sample_log_uniform(rng, 0.3, 1)
        sprites = [_vary_sprite(bases[index % base_count], assets, difference, rng) for index in range(source.classes)]
        setup = Setup.sample(assets.photos, rng.uniform(0.4, 1.15), rng)
        classes = [setup.render_class(sprite, source.shots, source.queries, rng) for sprite in sprites]
        yield classes, setup.render_backgrounds(_BACKGROUND_COUNT, rng)


def render_textures(source: Source, directories: list[Path], rng: np.random.Generator) -> Iterator[RenderedFamily]:
    """A class is a texture, and its images are patches of it. Half of the families are gray."""
    photos = [read_image(path, IMAGE_SIZE) for path in find_images(directories[0])]
    if not photos:
        raise InputError(f"expected images in {directories[0]}, and found none.")
    for _ in range(source.families):
        is_gray, classes = rng.random() < 0.5, []
        base, difference = sample_texture(photos, 3 * IMAGE_SIZE, rng), rng.uniform(0.3, 1)
        for _ in range(source.classes):
            texture = cv2.addWeighted(base, 1 - difference, sample_texture(photos, len(base), rng), difference, 0)
            texture = (
                cv2.cvtColor(cv2.cvtColor(texture, cv2.COLOR_BGR2GRAY), cv2.COLOR_GRAY2BGR) if is_gray else texture
            )
            patches = [
                cv2.convertScaleAbs(
                    fill_photo_patch([texture], IMAGE_SIZE, rng, 0.25, 0.6), alpha=rng.uniform(0.6, 1.2)
                )
                for _ in range(source.shots + source.queries)
            ]
            classes.append((patches[: source.shots], patches[source.shots :]))
        yield classes, []


FAMILY_RENDERERS: dict[str, Callable[[Source, list[Path], np.random.Generator], Iterator[RenderedFamily]]] = {
    "classes": render_classes,
    "instances": render_instances,
    "objects": render_objects,
    "textures": render_textures,
}


def load_families(
    source: Source, data_directory: Path, model: EmbeddingModel, seed: int, track: ProgressTracker
) -> list[Family]:
    """Return the embedded families of `source`. They are cached by the model, the source, its file names and `seed`."""
    directories = sorted(path for path in data_directory.glob(f"{source.directories}/") if path.is_dir())
    if not directories:
        raise InputError(f"expected a directory that matches '{source.directories}' in {data_directory}, found none.")
    description = f"{source.model_dump_json(exclude={'weight'})}/{seed}"
    file_names = [str(path.relative_to(data_directory)) for directory in directories for path in find_images(directory)]
    key = _compute_digest(f"{description}/{model.cache_key}/{_RENDERING_VERSION}/{file_names}")
    cache_path = get_cache_directory() / "calibrator" / f"{key}.safetensors"
    if not cache_path.exists():
        rng = np.random.default_rng(int(_compute_digest(description), 16))
        rendered = FAMILY_RENDERERS[source.kind](source, directories, rng)
        title = f"Embedding {source.kind} from {source.directories}"
        families = [_embed_family(next(rendered), model) for _ in track(range(source.families), title)]
        arrays = {name: np.stack([vars(family)[name] for family in families]) for name in vars(families[0])}
        cache_path.parent.mkdir(parents=True, exist_ok=True)
        with write_atomically(cache_path) as temporary_path:
            temporary_path.write_bytes(safetensors.numpy.save(arrays))
    arrays = safetensors.numpy.load_file(cache_path)
    return [Family(**{name: array[index] for name, array in arrays.items()}) for index in range(source.families)]


def _embed_family(rendered: RenderedFamily, model: EmbeddingModel) -> Family:
    classes, backgrounds = rendered
    shots = np.array([[model.embed_augmentations(image) for image in images] for images, _ in classes], np.float16)
    return Family(
        shots,
        np.array([model.embed_images(images) for _, images in classes], np.float16),
        np.array([model.embed_augmentations(image) for image in backgrounds], np.float16).reshape(-1, *shots.shape[2:]),
    )


def _vary_sprite(sprite: np.ndarray, assets: Assets, difference: float, rng: np.random.Generator) -> np.ndarray:
    """Return `sprite` with another shape, color or surface pattern. `difference` is from 0 to 1."""
    shape_change, color_change, pattern_change = difference * rng.random(3)
    sprite = deform_layer(sprite, 3 * shape_change, rng)
    colors = cv2.transform(sprite[..., :3], np.eye(3) + rng.normal(0, 0.15 * color_change, (3, 3)))
    pattern = sample_texture(assets.photos, IMAGE_SIZE, rng, for_object=True)
    return np.dstack([cv2.addWeighted(colors, 1, pattern, pattern_change, -128 * pattern_change), sprite[..., 3]])


def _read_sample(paths: Sequence[Path], count: int, rng: np.random.Generator) -> Images:
    return [read_image(paths[index], IMAGE_SIZE) for index in rng.choice(len(paths), count, replace=False).tolist()]


def _compute_digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="surrogateescape")).hexdigest()[:16]
