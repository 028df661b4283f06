"""The recipe of a fine-tuning run. Its defaults are those of `edgefsl train --from`."""

from typing import Annotated, Literal

from pydantic import Field, model_validator

from edgefsl.training.options import (
    DirectoryRecipe,
    Fraction,
    ImageSize,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    RecipeSection,
    Seed,
    TrainingPrecision,
)
from edgefsl.training.recipe import AugmentOptions

_TRANSFORMER_LR = 2e-5


class LossWeights(RecipeSection):
    classification: NonNegativeFloat = 1.0
    episodes: NonNegativeFloat = 0.0
    distillation: NonNegativeFloat = 0.0


class TuningRecipe(DirectoryRecipe):
    model: Literal["fast", "accurate"] = Field(alias="from")
    seed: Seed = 0
    precision: TrainingPrecision = "auto"
    cuda_graph: bool = True
    steps: PositiveInt = 1500
    max_epochs: PositiveFloat = 30.0  # shortens the run on a small data set
    lr: PositiveFloat = 1e-4
    head_lr: PositiveFloat = 1e-3
    train_projection: bool = False
    weight_decay: NonNegativeFloat = 0.05
    frozen_layers: NonNegativeInt = 3
    scale: PositiveFloat = 16.0
    label_smoothing: Fraction = 0.1
    ways: Annotated[int, Field(ge=2)] = 16
    shots: PositiveInt = 1
    queries: PositiveInt = 1
    instances_per_class: NonNegativeInt = 0  # above 0, each way is one image, not a class
    loss: LossWeights = LossWeights()
    teachers: list[str] = Field(default=["accurate"], min_length=1)
    augment: AugmentOptions = AugmentOptions(crop=0.7, flip=False)
    crop_size: ImageSize = 160
    scene_fraction: Fraction = 0.0  # of the images, which get another view, lighting and background
    quantized_fraction: Fraction = 0.0  # of the steps: the last ones, which simulate INT8 activations
    blends: list[Fraction] = Field(default=[1.0, 0.7, 0.45], min_length=1)
    whitenings: list[NonNegativeFloat] = Field(default=[0.0, 0.2], min_length=1)
    require_gain: bool = True  # on the held-out classes; otherwise the starting network is written

    @model_validator(mode="after")
    def _resolve_defaults(self) -> "TuningRecipe":
        if self.model == "accurate" and "lr" not in self.model_fields_set:
            self.lr = _TRANSFORMER_LR
        if not any(self.loss.model_dump().values()):
            raise ValueError("expected a weight above 0 for loss.classification, loss.episodes or loss.distillation")
        return self
