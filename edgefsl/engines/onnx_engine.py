"""The CPU engine, on ONNX Runtime."""

import os
from collections.abc import Mapping

import numpy as np

from edgefsl.errors import ModelError
from edgefsl.graph.ort import onnxruntime

_MAX_THREAD_COUNT = 4  # these networks are too small to benefit from more


class OnnxEngine:
    def __init__(self, graph: bytes) -> None:
        options = onnxruntime.SessionOptions()
        # By default, ONNX Runtime counts the machine's cores and ignores this process's CPU affinity.
        core_count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        options.intra_op_num_threads = min(core_count, _MAX_THREAD_COUNT)
        # Threads spin for 1 ms: long enough for a queued frame, too short to use CPU time between camera frames.
        options.add_session_config_entry("session.intra_op.spin_duration_us", "1000")
        if tuple(map(int, onnxruntime.__version__.split(".")[:2])) < (1, 27):  # no spin_duration_us before 1.27
            options.add_session_config_entry("session.force_spinning_stop", "1")
            options.enable_mem_pattern = (
                False  # with it, 1.18 returns wrong values for some graphs from the second run on
            )
        options.log_severity_level = 4  # failures are raised as exceptions
        try:
            self._session = onnxruntime.InferenceSession(graph, options, providers=["CPUExecutionProvider"])
        except Exception as error:  # its exceptions have no narrower base class
            raise ModelError(f"ONNX Runtime cannot load the model: {error}") from None
        self._output_names = [output.name for output in self._session.get_outputs()]

    def run(self, inputs: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        try:
            return dict(zip(self._output_names, self._session.run(self._output_names, inputs), strict=True))
        except Exception as error:
            raise ModelError(f"ONNX Runtime cannot run the model: {error}") from None
