"""Parsing the recipe of a pretrained model. Its `model` or `from` key distinguishes it from a method's recipe."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from edgefsl.errors import InputError, format_validation_error
from edgefsl.training.detector.recipe import DetectorRecipe
from edgefsl.training.projection.recipe import ProjectionRecipe
from edgefsl.training.recipe import apply_overrides
from edgefsl.training.tuning.recipe import TuningRecipe

PretrainedRecipe = ProjectionRecipe | DetectorRecipe | TuningRecipe


def parse_pretrained_recipe(
    table: dict[str, Any], path: Path | None, overrides: Mapping[str, object]
) -> PretrainedRecipe:
    """Validate `table`, which was read from `path`, after applying the dotted keys in `overrides`."""
    if path and isinstance(table.get("data"), str):
        table["data"] = str(path.parent / Path(table["data"]).expanduser())
    apply_overrides(table, overrides)
    recipe_class: type[PretrainedRecipe] = ProjectionRecipe
    if "from" in table:
        recipe_class = TuningRecipe
    elif table.get("model") == "detector":
        recipe_class = DetectorRecipe
    try:
        return recipe_class.model_validate(table)
    except ValidationError as error:
        keys = ", ".join(recipe_class.list_keys())
        raise InputError(f"{path or 'Recipe'}: {format_validation_error(error)}. The keys are: {keys}.") from None
