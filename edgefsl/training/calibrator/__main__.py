"""Train the calibrator of the open-set score.

For a model directory, store it in its model.json. For a pretrained model, replace the packaged calibrator.
"""

import argparse
import json
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TypeVar

from edgefsl.errors import EdgeFSLError
from edgefsl.filesystem import write_atomically
from edgefsl.matchers.calibrator import PACKAGED_PATH
from edgefsl.models.directory import MANIFEST_FILE
from edgefsl.models.embedding_model import EmbeddingModel
from edgefsl.models.manifest import FORMAT_VERSION
from edgefsl.models.pretrained import PRETRAINED_MODELS
from edgefsl.training.calibrator.pipeline import train_calibrator
from edgefsl.training.calibrator.recipe import read_recipe

_Item = TypeVar("_Item")


def train_and_store(recipe_path: Path, data_directory: Path, model_reference: str) -> Path:
    """Return the path of the file that was written."""
    recipe, model = read_recipe(recipe_path), EmbeddingModel.load(model_reference)
    record = train_calibrator(recipe, data_directory, model, _report_stage).model_dump()
    path = PACKAGED_PATH
    if model.reference not in PRETRAINED_MODELS:
        path = Path(model.reference) / MANIFEST_FILE
        manifest = json.loads(path.read_bytes())
        record = manifest | {
            "format_version": FORMAT_VERSION,
            "head": manifest.get("head", {}) | {"calibrator": record},
        }
    with write_atomically(path) as temporary_path:
        temporary_path.write_text(json.dumps(record) + "\n")
    return path


def _report_stage(items: Sequence[_Item], title: str) -> Iterable[_Item]:
    print(f"{title} ({len(items)})", file=sys.stderr)
    return items


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m edgefsl.training.calibrator", description=__doc__)
    parser.add_argument("recipe", type=Path)
    parser.add_argument("--data", type=Path, required=True, help="the directory that holds the recipe's sources")
    parser.add_argument("--model", required=True, help="a model directory, or a pretrained model's name")
    arguments = parser.parse_args()
    try:
        print(f"Wrote {train_and_store(arguments.recipe, arguments.data, arguments.model)}")
    except (EdgeFSLError, OSError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
