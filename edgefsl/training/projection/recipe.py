"""The recipe of a pretrained model's projection."""

from typing import Annotated, Literal, get_args

from pydantic import Field

from edgefsl.matchers.config import MatcherConfig
from edgefsl.training.options import DirectoryRecipe, PositiveFloat, PositiveInt, Seed, TrainingPrecision

LearnedParameter = Literal["blocks", "prior", "shrinkage", "unknowns"]


class ProjectionRecipe(DirectoryRecipe):
    model: Literal["fast", "accurate"]
    seed: Seed = 0
    precision: TrainingPrecision = "auto"
    instance_count: int = Field(default=6, ge=4, alias="things")  # images per class that are composited into scenes
    shots: PositiveInt = 2  # support scenes per instance, each with all augmentations
    queries: PositiveInt = 4  # query scenes per instance
    image_count: int = Field(default=40, ge=2, alias="photos")  # unmodified images per class, for within-class scatter
    steps: PositiveInt = 60
    lr: PositiveFloat = 0.1
    width: PositiveInt = 768  # the embedding dimension
    use: list[LearnedParameter] = Field(default=list(get_args(LearnedParameter)))  # `prior` and `head` set the others
    prior: Annotated[list[PositiveFloat], Field(min_length=2, max_length=2)] = Field(default=[0.3, 0.3])
    head: MatcherConfig = MatcherConfig()  # the shrinkage and the open-set calibration
