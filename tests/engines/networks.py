"""Small networks, written without torch."""

import numpy as np
import onnx
from onnx import numpy_helper

from edgefsl.engines.onnx_engine import OnnxEngine
from edgefsl.imaging.synthetic import generate_synthetic_images
from edgefsl.models.adapters import PrototypeAdapter
from edgefsl.models.directory import write_model_directory
from edgefsl.models.manifest import ModelMetadata

SIZE, WIDTH = 32, 24

_TRUNK = """
    pixels = Cast <to = 1> (image)
    planes = Transpose <perm = [0, 3, 1, 2]> (pixels)
    centered = Sub(planes, gray)
    first = Conv <strides = [2, 2]> (centered, first_weight)
    active = Relu(first)
    second = Conv <strides = [2, 2]> (active, second_weight)
    features = Relu(second)
    pooled = GlobalAveragePool(features)
"""
_PLAIN = f"""plain (uint8[batch, {SIZE}, {SIZE}, 3] image) => (float[batch, {WIDTH}] embedding) {{ {_TRUNK}
    embedding = Flatten(pooled)
}}"""
_ATTENDING = f"""attending (uint8[batch, {SIZE}, {SIZE}, 3] image, float[classes, {WIDTH}] prototypes_1)
    => (float[batch, {WIDTH}] embedding, float[batch, {WIDTH}] means_1) {{ {_TRUNK}
    means_1 = Flatten(pooled)
    keys = Transpose(prototypes_1)
    affinities = MatMul(means_1, keys)
    attention = Softmax(affinities)
    message = MatMul(attention, prototypes_1)
    embedding = Add(means_1, message)
}}"""


def build_network(attending=False, seed=0):
    """Build an embedding network. With `attending`, it also takes any number of prototypes as an input."""
    text = '<ir_version: 8, opset_import: ["" : 17]>' + (_ATTENDING if attending else _PLAIN)
    model, rng = onnx.parser.parse_model(text), np.random.default_rng(seed)
    weights = {
        "gray": np.array(128),
        "first_weight": rng.normal(0, 0.004, (16, 3, 3, 3)),
        "second_weight": rng.normal(0, 0.15, (WIDTH, 16, 3, 3)),
    }
    model.graph.initializer.extend(
        numpy_helper.from_array(values.astype(np.float32), name) for name, values in weights.items()
    )
    return model


def build_inputs(image_count, class_count=None, seed=0):
    rng = np.random.default_rng([seed, image_count])
    inputs = {"image": rng.integers(256, size=(image_count, SIZE, SIZE, 3), dtype=np.uint8)}
    return inputs | ({"prototypes_1": rng.random((class_count, WIDTH), np.float32)} if class_count else {})


def write_model(directory, attending=False, **fields):
    """Write `build_network` as a model directory. `fields` are keys of its manifest."""
    graph = build_network(attending).SerializeToString()
    probes = {"image": generate_synthetic_images(64, SIZE)} | (
        {"prototypes_1": np.zeros((1, WIDTH), "f4")} if attending else {}
    )
    center = OnnxEngine(graph).run(probes)["embedding"].mean(axis=0).tolist()
    adapter = PrototypeAdapter(inputs=(("prototypes_1", WIDTH),)) if attending else None
    write_model_directory(
        directory, graph, ModelMetadata(name="small", input_size=SIZE, centre=center, adapter=adapter, **fields)
    )
    return directory
