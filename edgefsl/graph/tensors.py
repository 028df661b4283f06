"""The input and output names and the precisions of model graphs. Importing this does not import onnx."""

from typing import Literal

INPUT_NAME, OUTPUT_NAME = "image", "embedding"  # uint8 (batch, size, size, 3) in BGR order; float32 (batch, D)

# A fully convolutional graph takes any height and width that are multiples of SIDE_ALIGNMENT. These name those axes.
ALIGNED_AXES = ("aligned_height", "aligned_width")
SIDE_ALIGNMENT, MAX_DYNAMIC_SIDE = 32, 640

Precision = Literal["fp32", "fp16", "int8"]
