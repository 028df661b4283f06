"""A recipe: the configuration of a method's training run, read from TOML and stored in the checkpoint."""

import difflib
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field, SerializeAsAny, ValidationError, field_validator, model_validator

from edgefsl.config_files import tomllib
from edgefsl.datasets.splits import Protocol
from edgefsl.errors import InputError
from edgefsl.training.methods import METHODS
from edgefsl.training.methods.base import MethodOptions
from edgefsl.training.options import (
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

FROM_SCRATCH_BACKBONES = ("conv4", "resnet12")
PATH_KEYS = (("data", "path"), ("backbone", "checkpoint"))


class DataOptions(RecipeSection):
    path: str
    size: ImageSize = 84
    protocol: Protocol = "standard"


class BackboneOptions(RecipeSection):
    name: str = "mobilenetv4_conv_small.e2400_r224_in1k"
    width: PositiveInt = 64
    pooling: Literal["flatten", "smooth", "blend", "mean"] = "flatten"
    pretrained: bool = False
    checkpoint: str | None = None
    frozen_layers: NonNegativeInt = 0


class AugmentOptions(RecipeSection):
    crop: Annotated[float, Field(gt=0, le=1)] = 0.6
    stretch: Annotated[float, Field(ge=0, lt=1)] = 0.1
    shift: Fraction = 0.0
    rotation_degrees: float = Field(default=0.0, ge=0, le=180, alias="turn")
    shear: Fraction = 0.0
    flip: bool = True
    color_jitter: Fraction = Field(default=0.2, alias="colour")
    grayscale_fraction: Fraction = Field(default=0.0, alias="grey")


class StageOptions(RecipeSection):
    steps: NonNegativeInt = 200
    validate_every: PositiveInt = 50
    validate_start: bool = True
    optimizer: Literal["adam", "sgd", "muon"] = "adam"
    lr: PositiveFloat = 1e-5
    head_lr: PositiveFloat = 1e-3
    weight_decay: NonNegativeFloat = 5e-4
    clip: PositiveFloat = 10.0


class PretrainOptions(StageOptions):
    batch: Annotated[int, Field(ge=2)] = 32
    small_steps: NonNegativeInt = 0
    small_size: ImageSize = 48
    scale: PositiveFloat = 10.0
    label_smoothing: Fraction = 0.0
    rotated_fraction: Fraction = Field(default=0.0, alias="turned")
    cache_frozen: bool = False
    teachers: list[str] = Field(default=[])  # paths of checkpoints


class EpisodeShape(RecipeSection):
    ways: Annotated[int, Field(ge=2)] | None = None
    shots: PositiveInt = 1
    queries: PositiveInt | None = None


class EpisodeOptions(StageOptions, EpisodeShape):
    tasks: PositiveInt = 1
    train_norm: bool = False


class ValidationOptions(EpisodeShape):
    episodes: Annotated[int, Field(ge=2)] = 100


class Recipe(RecipeSection):
    seed: Seed = 0
    precision: TrainingPrecision = "auto"
    cuda_graph: bool = True
    data: DataOptions
    backbone: BackboneOptions = BackboneOptions()
    method: SerializeAsAny[MethodOptions] = Field(default={}, validate_default=True)
    augment: AugmentOptions = AugmentOptions()
    pretrain: PretrainOptions = PretrainOptions()
    episodes: EpisodeOptions = EpisodeOptions()
    validation: ValidationOptions = ValidationOptions()

    @field_validator("method", mode="before")
    @classmethod
    def _parse_method_options(cls, section: object) -> object:
        """Validate `[method]` with the options class of the registered method that it names."""
        if not isinstance(section, dict):
            return section
        name = section.get("name")
        if not isinstance(name, str) or name not in METHODS:
            problem = "method.name is missing" if name is None else f"unknown method {name!r}"
            raise ValueError(f"{problem}. Give --method one of {', '.join(METHODS)}")
        return METHODS[name].options_class.model_validate(section)

    @model_validator(mode="after")
    def _resolve_defaults(self) -> "Recipe":
        """Fill in the defaults that depend on other keys, and reject contradictory keys."""
        backbone, method_class = self.backbone, METHODS[self.method.name]
        is_from_scratch = backbone.name in FROM_SCRATCH_BACKBONES
        _set_defaults(backbone, pretrained=not is_from_scratch and backbone.checkpoint is None)
        _set_defaults(self.data, size=84 if is_from_scratch else 160)
        if backbone.pretrained or backbone.checkpoint is not None:  # a small data set degrades pretrained weights
            _set_defaults(self.pretrain, steps=0 if method_class.supports_episodic_training else 200)
        else:
            _set_defaults(self.pretrain, steps=1000, validate_every=200, lr=1e-3)
            _set_defaults(self.episodes, lr=1e-4 if self.pretrain.steps else 1e-3)
        if not method_class.supports_episodic_training:
            _set_defaults(self.episodes, steps=0)
            if self.episodes.steps:
                raise ValueError(f"episodes.steps must be 0: {self.method.name} is only pretrained")
        if is_from_scratch and backbone.pretrained:
            raise ValueError(f"backbone.pretrained is for timm models. For {backbone.name}, set backbone.checkpoint")
        for key in "width", "pooling":
            if (
                not is_from_scratch
                and key in backbone.model_fields_set
                and getattr(backbone, key) != getattr(BackboneOptions(), key)
            ):
                raise ValueError(f"backbone.{key} is for conv4 and resnet12, not for {backbone.name}")
        if self.pretrain.cache_frozen and not (is_from_scratch and backbone.frozen_layers):
            raise ValueError("pretrain.cache_frozen needs conv4 or resnet12, with backbone.frozen_layers above 0")
        if self.pretrain.cache_frozen and self.pretrain.rotated_fraction:
            raise ValueError("pretrain.turned must be 0 with pretrain.cache_frozen, which caches no rotated images")
        if self.pretrain.teachers and not self.pretrain.cache_frozen:
            raise ValueError("pretrain.teachers needs pretrain.cache_frozen = true")
        if self.episodes.train_norm and not method_class.supports_train_norm:
            raise ValueError(f"episodes.train_norm must be false for {self.method.name}, which adapts to each task")
        return self

    def strip_directories(self) -> "Recipe":
        """Return a copy whose paths are base names, so that a checkpoint does not disclose local directories."""
        copy = self.model_copy(deep=True)
        for section, key in PATH_KEYS:
            if path := getattr(getattr(copy, section), key):
                setattr(getattr(copy, section), key, Path(path).absolute().name)
        copy.pretrain.teachers = [Path(path).name for path in copy.pretrain.teachers]
        return copy


def parse_recipe(table: dict[str, Any], path: Path | None, overrides: Mapping[str, object]) -> Recipe:
    """Validate `table`, which was read from `path`, after applying `overrides`. Its paths are relative to `path`."""
    for section, key in PATH_KEYS:
        if path and isinstance(table.get(section), dict) and isinstance(table[section].get(key), str):
            table[section][key] = str(path.parent / Path(table[section][key]).expanduser())
    pretrain = table.get("pretrain")
    if path and isinstance(pretrain, dict) and isinstance(pretrain.get("teachers"), list):
        pretrain["teachers"] = [str(path.parent / Path(str(name)).expanduser()) for name in pretrain["teachers"]]
    apply_overrides(table, overrides)
    try:
        return Recipe.model_validate(table)
    except ValidationError as error:
        messages = (_format_error(details, table) for details in error.errors())
        raise InputError(f"{path or 'Recipe'}: {' '.join(messages)}") from None


def apply_overrides(table: dict[str, Any], overrides: Mapping[str, object]) -> None:
    """Set the dotted keys of `overrides`, such as `method.name`, in `table`."""
    for dotted_key, value in overrides.items():
        *sections, key = dotted_key.split(".")
        parent = table
        for section in sections:
            parent = parent.setdefault(section, {})
            if not isinstance(parent, dict):
                raise InputError(f"{dotted_key} cannot be set: {section} is not a section of the recipe.")
        parent[key] = value


def parse_setting(setting: str) -> tuple[str, object]:
    """Split `KEY=VALUE`. The value is TOML, or else an unquoted string."""
    key, equals, text = (part.strip() for part in setting.partition("="))
    if not equals:
        raise InputError(f"{setting!r} has no value. Write KEY=VALUE, as in episodes.steps=500.")
    try:
        return key, tomllib.loads(f"value = {text}")["value"]
    except tomllib.TOMLDecodeError:
        return key, text


def _set_defaults(section: RecipeSection, **values: object) -> None:
    for key in values.keys() - section.model_fields_set:
        setattr(section, key, values[key])


def _format_error(error: Mapping[str, Any], table: dict[str, Any]) -> str:
    key_path = [str(part) for part in error["loc"]]
    key = ".".join(key_path)
    if error["type"] == "extra_forbidden":
        section: Any = Recipe if len(key_path) == 1 else Recipe.model_fields[key_path[0]].annotation
        if key_path[0] == "method":
            section = METHODS[table["method"]["name"]].options_class
        known_keys = section.list_keys()
        suggestions = difflib.get_close_matches(key_path[-1], known_keys, n=1)
        advice = f"Did you mean {suggestions[0]}?" if suggestions else f"Known: {', '.join(known_keys)}."
        return f"unknown key {key}. {advice}"
    if error["type"] == "missing":
        return "data.path is missing. Give --data DIRECTORY."
    if error["type"] == "value_error":
        return f"{error['ctx']['error']}."
    if error["type"].startswith("model_"):
        return f"{key} must be a section: write [{key}], with its keys below."
    return f"{key} is {error['input']!r}, but {error['msg'].replace('Input', 'it')}."
