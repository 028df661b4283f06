"""A loaded model, which maps images to embeddings."""

import copy
import os
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path

import numpy as np

from edgefsl.engines.base import Engine
from edgefsl.engines.limits import EngineLimits
from edgefsl.engines.registry import CPU_ENGINE, ENGINES, choose_engine
from edgefsl.errors import ModelError
from edgefsl.graph.tensors import INPUT_NAME, OUTPUT_NAME
from edgefsl.imaging.augmentations import AUGMENTATIONS_VERSION, render_augmentations
from edgefsl.imaging.preprocessing import resize_to_square
from edgefsl.imaging.synthetic import generate_synthetic_images
from edgefsl.matchers.support import SupportSet, l2_normalize
from edgefsl.models.adapters import Adaptation, InnerLoop, InnerLoopLoader
from edgefsl.models.directory import MANIFEST_FILE, read_model_directory
from edgefsl.models.manifest import Manifest
from edgefsl.models.pretrained import PRETRAINED_MODELS

_MAX_BATCH_SIZE = 16  # bounds the memory that a long list of images takes
_CENTER_PROBE_COUNT = 32


def resolve_model(model: str | os.PathLike[str], engine: str | None = None) -> tuple[str, bytes, Manifest]:
    """Return the reference of `model` (a pretrained model's name, or an absolute directory), its graph and manifest.

    The graph is the variant that `engine` prefers or, for None, the original, which every engine and tool reads.
    """
    variant = ENGINES[engine].graph_variant if engine else "original"
    if isinstance(model, str) and model in PRETRAINED_MODELS:
        return model, *PRETRAINED_MODELS[model].load_graph(variant)
    path = Path(model).expanduser()
    if path.is_dir():
        return str(path.resolve()), *read_model_directory(path, cpu=variant == "cpu_int8")
    advice = "Convert the file with `edgefsl export`." if path.is_file() else "Choose one with --model."
    raise ModelError(
        f"'{model}' is neither a pretrained model ({', '.join(PRETRAINED_MODELS)}) nor a model directory. {advice}"
    )


class EmbeddingModel:
    """A graph on an engine. If it has an adapter, `apply_adaptation` returns a copy for one set of classes."""

    def __init__(
        self,
        reference: str,
        graph: bytes,
        manifest: Manifest,
        engine: str = CPU_ENGINE,
        inner_loop_loader: InnerLoopLoader | None = None,
    ) -> None:
        """`inner_loop_loader` is required only to adapt a MAML or CAVIA model; `edgefsl.api.load_model` passes it."""
        self._inner_loop_loader = inner_loop_loader
        self._output_names = manifest.output_names
        self.reference, self.graph, self.manifest = reference, graph, manifest
        self.engine_name = engine
        self.engine = self._open_engine(manifest.limits)
        self.input_size = manifest.input_size
        self.center = np.array(manifest.centre, np.float32)
        # Everything that a shot's embeddings depend on.
        self.cache_key = f"{manifest.sha256}/{self.input_size}/{AUGMENTATIONS_VERSION}"
        self.adaptation: Adaptation | None = None
        self.inputs: Mapping[str, np.ndarray] = manifest.adapter.build_neutral_inputs() if manifest.adapter else {}

    @classmethod
    def load(
        cls, model: str | os.PathLike[str], engine: str = "auto", inner_loop_loader: InnerLoopLoader | None = None
    ) -> "EmbeddingModel":
        """Load a pretrained model or a model directory, and check the graph's outputs against the manifest."""
        engine = choose_engine(engine)
        loaded_model = cls(*resolve_model(model, engine), engine, inner_loop_loader)
        size = loaded_model.input_size
        loaded_model.compute_outputs(np.zeros((1, size, size, 3), np.uint8), loaded_model.inputs)
        return loaded_model

    @property
    def version(self) -> int | None:
        """The version of a pretrained model; None for a model directory."""
        return PRETRAINED_MODELS[self.reference].version if self.reference in PRETRAINED_MODELS else None

    def compute_outputs(self, images: np.ndarray, inputs: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        """Return the manifest's outputs for `images` (N, size, size, 3). `inputs` holds the adapter's inputs."""
        if len(images) > _MAX_BATCH_SIZE:
            starts = range(0, len(images), _MAX_BATCH_SIZE)
            batches = [self.compute_outputs(images[start : start + _MAX_BATCH_SIZE], inputs) for start in starts]
            return {name: np.concatenate([outputs[name] for outputs in batches]) for name in self._output_names}
        outputs = self.engine.run({INPUT_NAME: images, **inputs})
        self._validate_outputs(outputs, len(images))
        return {name: outputs[name] for name in self._output_names}

    def embed_images(self, images: Sequence[np.ndarray] | np.ndarray) -> np.ndarray:
        """Return the embeddings (N, D) of BGR images of any size."""
        return self.embed_batch(np.array([resize_to_square(image, self.input_size) for image in images]))

    def embed_batch(self, images: np.ndarray) -> np.ndarray:
        """Return the embeddings (N, D) of `images` (N, size, size, 3), which already have the input size."""
        embeddings = self.compute_outputs(images, self.inputs)[OUTPUT_NAME]
        if not np.isfinite(embeddings).all():
            raise ModelError(f"{self.reference}: the output '{OUTPUT_NAME}' is not finite. Check the model's weights.")
        return embeddings.astype(np.float32, copy=False)

    def embed_augmentations(self, image: np.ndarray) -> np.ndarray:
        """Return the embeddings (augmentations, D) of a shot's test-time augmentations."""
        return self.embed_batch(render_augmentations(image, self.input_size))

    def normalize_embeddings(self, embeddings: np.ndarray) -> np.ndarray:
        """Subtract `center` and scale to unit length, so that a dot product is a cosine similarity."""
        return l2_normalize(embeddings - self.center)

    def build_support_set(self, embeddings: np.ndarray, shot_counts: np.ndarray, class_count: int) -> SupportSet:
        last_layer = self.adaptation.last_layer if self.adaptation else None
        return SupportSet(embeddings, shot_counts, class_count, self.center, self.manifest.head, last_layer)

    def check_adaptable(self) -> None:
        """Raise ModelError if the adapter requires an inner loop that cannot be loaded on this machine."""
        if self.manifest.adapter and self.manifest.adapter.requires_inner_loop:
            self.load_inner_loop()

    def load_inner_loop(self) -> InnerLoop:
        if self._inner_loop_loader is None or self.manifest.adapter is None:
            raise ModelError(
                f"{self.reference} has no inner loop: it requires an adapter and an inner_loop_loader. "
                "Load a MAML or CAVIA model with edgefsl.api.load_model."
            )
        return self._inner_loop_loader(Path(self.reference), self.manifest.adapter)

    def compute_adaptation(self, images: np.ndarray, shot_counts: np.ndarray) -> Adaptation:
        """Run the adapter on `images` (N, size, size, 3), which are in class order with `shot_counts` per class."""
        adapter = self.manifest.adapter
        return adapter.compute_adaptation(self, images, shot_counts) if adapter else Adaptation()

    def apply_adaptation(self, adaptation: Adaptation, recenter: bool = True) -> "EmbeddingModel":
        """Return a copy that embeds under `adaptation`. With `recenter`, its `center` follows the adapted network.

        The copy shares this engine, unless the weights change or the class count exceeds the engine's limit.
        """
        model, limits = copy.copy(self), self.manifest.limits
        model.adaptation, model.inputs = adaptation, adaptation.inputs
        class_count = max(map(len, adaptation.inputs.values()), default=0)
        if adaptation.weights:
            from edgefsl.graph.editing import replace_weights

            model.graph = replace_weights(self.graph, adaptation.weights)
            model.engine = model._open_engine(limits)
        elif class_count > limits.classes:
            model.engine = model._open_engine(limits.model_copy(update={"classes": 1 << class_count.bit_length()}))
        if recenter:  # the images behind `center` are unavailable, so the shift is estimated on synthetic ones
            probes, baseline_mean = self._synthetic_baseline
            model.center = self.center + model.embed_batch(probes).mean(axis=0) - baseline_mean
        return model

    @cached_property
    def _synthetic_baseline(self) -> tuple[np.ndarray, np.ndarray]:
        images = generate_synthetic_images(_CENTER_PROBE_COUNT, self.input_size)
        return images, self.embed_batch(images).mean(axis=0)

    def _open_engine(self, limits: EngineLimits) -> Engine:
        return ENGINES[self.engine_name].open_engine(self.graph, limits)

    def _validate_outputs(self, outputs: Mapping[str, np.ndarray], image_count: int) -> None:
        advice = f"Its {MANIFEST_FILE} does not match its graph: export the model again."
        for name in self._output_names:
            if name not in outputs:
                raise ModelError(f"{self.reference}: expected an output '{name}', got {list(outputs)}. {advice}")
        expected_shape, shape = (image_count, len(self.center)), outputs[OUTPUT_NAME].shape
        if shape != expected_shape:
            raise ModelError(
                f"{self.reference}: expected output '{OUTPUT_NAME}' of shape {expected_shape}, got {shape}. {advice}"
            )
