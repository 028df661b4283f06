"""The recipe of a calibrator."""

from pathlib import Path
from typing import Literal

from pydantic import Field, ValidationError

from edgefsl.config_files import read_toml
from edgefsl.errors import InputError, format_validation_error
from edgefsl.training.options import NonNegativeFloat, PositiveFloat, PositiveInt, RecipeSection, Seed


class Source(RecipeSection):
    """Families of similar classes. The keys of `families.FAMILY_RENDERERS` are the kinds."""

    kind: Literal["classes", "instances", "objects", "textures"]
    directories: str  # a glob pattern, relative to the data directory
    stride: PositiveInt = 1  # use every `stride`-th class directory, in sorted order
    families: PositiveInt = 1
    classes: int = Field(default=10, ge=2)  # per family
    shots: PositiveInt = 5  # per class, each embedded in all test-time augmentations
    queries: PositiveInt = 8  # per class
    weight: PositiveFloat = 1.0  # proportional to the source's episode count


class CalibratorRecipe(RecipeSection):
    sources: list[Source] = Field(min_length=1)
    seed: Seed = 0
    episodes: PositiveInt = 5000
    steps: PositiveInt = 1500
    lr: PositiveFloat = 0.01
    width: PositiveInt = 16  # hidden units
    penalty: NonNegativeFloat = 10.0  # weight of an episode's squared excess over the tolerance
    rate_fraction: float = Field(default=1.0, gt=0, le=1)  # the episodes' mean false accept rate, over the tolerance


def read_recipe(path: Path) -> CalibratorRecipe:
    try:
        return CalibratorRecipe.model_validate(read_toml(path))
    except ValidationError as error:
        raise InputError(f"{path}: {format_validation_error(error)}.") from None
