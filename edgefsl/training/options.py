"""The base class and field types of a recipe's sections."""

from pathlib import Path
from typing import Annotated, Literal, TypeVar

from pydantic import BaseModel, ConfigDict, Field

PositiveInt = Annotated[int, Field(ge=1)]
NonNegativeInt = Annotated[int, Field(ge=0)]
PositiveFloat = Annotated[float, Field(gt=0)]
NonNegativeFloat = Annotated[float, Field(ge=0)]
Fraction = Annotated[float, Field(ge=0, le=1)]
ImageSize = Annotated[int, Field(ge=16, le=1024)]
Seed = Annotated[int, Field(ge=0, lt=2**32)]
TrainingPrecision = Literal["auto", "float32", "bfloat16"]
_RecipeT = TypeVar("_RecipeT", bound="DirectoryRecipe")


class RecipeSection(BaseModel):
    """A TOML table. Where a field has an alias, the alias is the key in recipes and checkpoints."""

    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)

    @classmethod
    def list_keys(cls) -> list[str]:
        return [field.alias or name for name, field in cls.model_fields.items()]


class DirectoryRecipe(RecipeSection):
    """A recipe whose only path is the directory `data`."""

    data: str

    def strip_directories(self: _RecipeT) -> _RecipeT:
        """Return a copy whose `data` is a base name, so that stored files do not disclose local directories."""
        return self.model_copy(update={"data": Path(self.data).absolute().name})
