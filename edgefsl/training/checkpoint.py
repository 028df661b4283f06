"""A checkpoint: one safetensors file with a method's weights, and a JSON record in its metadata.

Every released version of the format must stay readable. A change that an older edgefsl would misread increments
VERSION, and `read_tensor_file` then migrates older records. The recipe is stored with its defaults filled in, so
changing a default does not affect existing files.
"""

import hashlib
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Generic, TypeVar

import torch
from pydantic import BaseModel, Field, ValidationError
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor, nn

from edgefsl.errors import InputError
from edgefsl.evaluation.protocol import Score
from edgefsl.filesystem import write_atomically
from edgefsl.training.methods import build_method
from edgefsl.training.methods.base import Method
from edgefsl.training.recipe import Recipe

VERSION = 1
RecordT = TypeVar("RecordT", bound=BaseModel)
RecipeT = TypeVar("RecipeT", bound=BaseModel)


class ValidationRecord(BaseModel):
    """One validation during training."""

    stage: str
    step: int
    loss: float | None  # the mean since the previous validation
    accuracy: float


class TrainingHistory(BaseModel, Generic[RecipeT]):
    """The inputs and the progress of a training run."""

    recipe: RecipeT
    data: str  # the fingerprint of the training and validation images
    hardware: str
    processes: int
    seconds: float = 0.0
    validations: list[ValidationRecord] = Field(default=[], alias="history")

    def get_best_validation(self, stage: str) -> ValidationRecord:
        return max((record for record in self.validations if record.stage == stage), key=lambda record: record.accuracy)


class CheckpointMetadata(BaseModel):
    training: TrainingHistory[Recipe]
    trained_on: list[str]  # class names, including those of backbone.checkpoint
    validated_on: list[str]
    scores: list[Score]
    matcher: str | None = None  # for export, if one validated better than the method's own


@dataclass
class Checkpoint:
    method: Method
    metadata: CheckpointMetadata

    @property
    def recipe(self) -> Recipe:
        return self.metadata.training.recipe

    @classmethod
    def load(cls, path: Path) -> "Checkpoint":
        """Load the method on the CPU, in evaluation mode, without any download."""
        weights, metadata = read_tensor_file(path, "checkpoint", CheckpointMetadata)
        method = build_method(metadata.training.recipe, download=False)
        load_weights(method, weights, f"{path} is damaged: its weights do not match its recipe")
        return cls(method.eval(), metadata)

    def save(self, path: Path) -> None:
        write_tensor_file(path, "checkpoint", self.method.state_dict(), self.metadata)

    def record_score(self, score: Score) -> None:
        """Add `score`, replacing any earlier score for the same episodes."""
        result_fields = {"accuracy", "ci95"}
        other_scores = [
            other
            for other in self.metadata.scores
            if other.model_dump(exclude=result_fields) != score.model_dump(exclude=result_fields)
        ]
        self.metadata.scores = [*other_scores, score]


def load_weights(module: nn.Module, weights: dict[str, Tensor], error_message: str) -> None:
    try:
        module.load_state_dict(weights)
    except RuntimeError as error:
        raise InputError(f"{error_message} ({str(error).splitlines()[1].strip()[:200]})") from None


def write_tensor_file(path: Path, kind: str, tensors: dict[str, Tensor], record: BaseModel) -> None:
    tensors = {
        name: tensor.detach().to("cpu").clone(memory_format=torch.contiguous_format) for name, tensor in tensors.items()
    }
    record_json = record.model_dump_json(by_alias=True)
    metadata = {
        "format": f"edgefsl-{kind}",
        "version": str(VERSION),
        "record": record_json,
        "sha256": _compute_checksum(tensors, record_json),
    }
    with write_atomically(path) as temporary_path:
        temporary_path.write_bytes(save(tensors, metadata))


def read_tensor_file(path: Path, kind: str, record_class: type[RecordT]) -> tuple[dict[str, Tensor], RecordT]:
    if not path.is_file():
        raise InputError(f"{path} is not a file. Give a {kind} that `edgefsl train` wrote.")
    try:
        with safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
            if metadata.get("format") != f"edgefsl-{kind}":
                raise InputError(f"{path} holds tensors, but is not a {kind} that `edgefsl train` wrote.")
            if metadata.get("version") != str(VERSION):
                raise InputError(
                    f"{path} has format version {metadata.get('version')}; this edgefsl reads up to {VERSION}. "
                    "Upgrade edgefsl."
                )
            tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
    except (SafetensorError, OSError) as error:
        raise InputError(
            f"{path} is damaged, or is not a safetensors file ({error}). Pickles are never loaded."
        ) from None
    record_json = metadata.get("record", "")
    if metadata.get("sha256") != _compute_checksum(tensors, record_json):
        raise InputError(f"{path} is damaged: its contents do not match their checksum. Copy it again.")
    try:
        return tensors, record_class.model_validate(json.loads(record_json))
    except ValidationError as error:
        key = ".".join(map(str, error.errors()[0]["loc"]))
        raise InputError(f"{path} has a value of {key} that this edgefsl does not support. Upgrade edgefsl.") from None


def _compute_checksum(tensors: dict[str, Tensor], record_json: str) -> str:
    digest = hashlib.sha256(record_json.encode())
    for name in sorted(tensors):
        digest.update(name.encode() + tensors[name].reshape(-1).view(torch.uint8).numpy().tobytes())
    return digest.hexdigest()
