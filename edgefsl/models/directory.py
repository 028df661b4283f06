"""Reading and writing a model directory: model.onnx and its manifest, model.json."""

import hashlib
import json
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from edgefsl.errors import InputError, ModelError, format_validation_error
from edgefsl.filesystem import write_atomically
from edgefsl.models.adapters import Adapter
from edgefsl.models.manifest import FORMAT_VERSION, Manifest, ModelMetadata, build_manifest

GRAPH_FILE = "model.onnx"
CPU_GRAPH_FILE = "model.cpu.onnx"  # the same network in INT8, in operators that only ONNX Runtime has
MANIFEST_FILE = "model.json"
CHECKPOINT_FILE = "checkpoint.safetensors"


def require_empty_directory(directory: Path) -> None:
    if directory.exists() and (not directory.is_dir() or any(directory.iterdir())):
        problem = "is not empty" if directory.is_dir() else "is a file"
        raise InputError(f"{directory} {problem}. Name a new directory.")


def write_model_directory(
    directory: Path,
    graph: bytes,
    metadata: ModelMetadata,
    checkpoint: bytes | None = None,
    cpu_graph: bytes | None = None,
) -> None:
    """Write each file atomically and the manifest last, so that a directory with a manifest is complete."""
    manifest_json = build_manifest(graph, metadata, cpu_graph).model_dump_json(indent=1).encode()
    files = {GRAPH_FILE: graph, CPU_GRAPH_FILE: cpu_graph, CHECKPOINT_FILE: checkpoint, MANIFEST_FILE: manifest_json}
    for file_name, content in files.items():
        if content is not None:
            with write_atomically(directory / file_name) as temporary_path:
                temporary_path.write_bytes(content)


def read_model_directory(directory: Path, cpu: bool = False) -> tuple[bytes, Manifest]:
    """Return the verified graph and its manifest. With `cpu`, that is CPU_GRAPH_FILE if the directory has one."""
    manifest, graph_path = _read_manifest(directory / MANIFEST_FILE), directory / GRAPH_FILE
    if cpu and manifest.cpu_sha256:
        manifest, graph_path = manifest.describe_cpu_graph(), directory / CPU_GRAPH_FILE
    graph = _read_verified_file(graph_path, manifest.sha256)
    _reject_external_data(graph_path, graph)
    return graph, manifest


def read_checkpoint(directory: Path, adapter: Adapter | None) -> bytes | None:
    """Return the verified checkpoint that the inner loop of `adapter` starts from, or None if it has no inner loop."""
    if adapter is None or not adapter.requires_inner_loop:
        return None
    return _read_verified_file(directory / CHECKPOINT_FILE, adapter.checkpoint_sha256)


def _read_manifest(path: Path) -> Manifest:
    try:
        fields = json.loads(_read_file(path))
        version = fields.get("format_version") if isinstance(fields, dict) else None
        if isinstance(version, int) and version > FORMAT_VERSION:
            raise ModelError(f"{path} has format version {version}; this edgefsl reads {FORMAT_VERSION}. Upgrade it.")
        return Manifest.model_validate(fields)
    except ValidationError as error:
        raise ModelError(f"{path} is not a valid manifest ({format_validation_error(error)}).") from None
    except (ValueError, RecursionError) as error:
        raise ModelError(f"{path} is not valid JSON ({error}).") from None


def _read_file(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise ModelError(f"{path.parent} is not a complete model directory ({path.name}: {error.strerror}).") from None


def _read_verified_file(path: Path, expected_sha256: str | None) -> bytes:
    content = _read_file(path)
    if hashlib.sha256(content).hexdigest() != expected_sha256:
        raise ModelError(f"{path} is damaged: its SHA-256 differs from the one in {MANIFEST_FILE}. Copy it again.")
    return content


def _reject_external_data(path: Path, graph: bytes) -> None:
    """Raise if a tensor has external data: an engine would read that file from any path, and no checksum covers it."""
    if b"location" not in graph:  # the key that external data requires; parsing holds a second copy of the weights
        return
    import onnx
    from google.protobuf.message import DecodeError, Message

    try:
        messages: list[Any] = [onnx.load_from_string(graph)]
    except DecodeError:
        raise ModelError(f"{path} is not an ONNX file.") from None
    while messages:  # tensors also occur in attributes, subgraphs and functions
        message = messages.pop()
        if not isinstance(message, onnx.TensorProto):
            for field, value in message.ListFields():
                if field.message_type:
                    messages += [value] if isinstance(value, Message) else value
        elif message.data_location == onnx.TensorProto.EXTERNAL:
            raise ModelError(
                f"{path} takes weights from another file, but a model directory's graph must be self-contained. "
                "Create the directory with `edgefsl export`, which embeds the weights."
            )
