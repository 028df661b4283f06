"""The recipe of the proposal network. It has `model = "detector"`."""

from typing import Annotated, Literal

from pydantic import Field

from edgefsl.training.options import DirectoryRecipe, PositiveInt, Seed
from edgefsl.training.recipe import StageOptions


class SceneOptions(StageOptions):
    batch: Annotated[int, Field(ge=2)] = 16


class DetectorRecipe(DirectoryRecipe):
    model: Literal["detector"]
    data: str  # a directory with cutouts/ and backgrounds/
    seed: Seed = 0
    size: int = Field(default=256, ge=96, le=640, multiple_of=32)  # of a scene, in pixels
    domains: PositiveInt = 1000  # each gives 8 scenes, whose backbone features stay in the device's memory
    validation_domains: PositiveInt = 16
    scenes: SceneOptions = SceneOptions()
    episodes: StageOptions = StageOptions()
