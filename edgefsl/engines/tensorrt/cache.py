"""The cache of built engines. An engine is used only after its outputs have agreed with ONNX Runtime's."""

import hashlib
import json
import logging
from contextlib import closing, suppress
from pathlib import Path

import numpy as np

from edgefsl.engines.limits import EngineLimits
from edgefsl.engines.tensorrt.builder import ProgressCallback, build_plan
from edgefsl.engines.tensorrt.engine import TensorRTEngine, UnloadablePlanError
from edgefsl.engines.tensorrt.libraries import import_tensorrt, open_gpu
from edgefsl.engines.verification import verify_engine
from edgefsl.errors import ModelError
from edgefsl.filesystem import CACHE_ADVICE, get_cache_directory, write_atomically

MAX_CACHED_ENGINES = 24  # MAML needs a new one after every change to its gallery

log = logging.getLogger(__name__)


class CachedEngine:
    """The cache entry for one graph, set of limits, TensorRT release and GPU: a plan file and a JSON metadata file."""

    def __init__(self, graph: bytes, limits: EngineLimits, progress: ProgressCallback | None = None) -> None:
        self._graph, self._limits, self._progress = graph, limits, progress
        self._trt = import_tensorrt()
        try:
            with closing(open_gpu()) as gpu:
                gpu_name = gpu.name
        except ModelError:  # TensorRT for RTX builds without a GPU
            gpu_name = "no GPU"
        self.target = f"{self._trt.__name__} {self._trt.__version__}, {gpu_name}"
        directory = get_cache_directory() / "engines"
        self.path = directory / f"{_compute_digest(graph + f'{self.target} {limits}'.encode())}.engine"
        self._metadata_path = self.path.with_suffix(".json")
        self._timing_cache_path = directory / f"{_compute_digest(self.target.encode())}.timings"

    def get_plan(self, rebuild: bool = False) -> bytes:
        """Return the serialized engine, which may be unverified. Build it if the cache has no intact copy."""
        if not rebuild and (cached := self._read_plan()):
            return cached[0]
        log.info("Building an engine for %s. This happens once, and can take minutes.", self.target)
        plan = build_plan(self._trt, self._graph, self._limits, self._timing_cache_path, self._progress)
        self._write_plan(plan, is_verified=False)
        return plan

    def open_engine(self, rebuild: bool = False, images: np.ndarray | None = None) -> TensorRTEngine:
        """Return the verified engine. `images` are extra probes for `verify_engine`, and force it to run again."""
        if not rebuild and (cached := self._read_plan()):
            try:
                return self._load_and_verify(*cached, images)
            except UnloadablePlanError:
                log.warning("%s does not load on this machine, so it will be built again.", self.path)
        return self._load_and_verify(self.get_plan(rebuild=True), False, images)

    def _load_and_verify(self, plan: bytes, is_verified: bool, images: np.ndarray | None) -> TensorRTEngine:
        engine = TensorRTEngine(plan)
        if is_verified and images is None:
            return engine
        try:
            verify_engine(engine, self._graph, self._limits, images)
        except ModelError as error:
            engine.close()
            # The timing cache goes too, because it would select the same kernels again.
            for path in (self.path, self._metadata_path, self._timing_cache_path):
                path.unlink(missing_ok=True)
            raise ModelError(f"{error} It was discarded. Try an fp32 model, or --engine onnxruntime.") from None
        if not is_verified:
            self._write_plan(plan, is_verified=True)
        return engine

    def _read_plan(self) -> tuple[bytes, bool] | None:
        """Return the cached plan and whether it is verified, or None if it is missing or damaged."""
        if not self.path.exists():
            return None
        with suppress(OSError, ValueError, KeyError, TypeError):
            plan, metadata = self.path.read_bytes(), json.loads(self._metadata_path.read_bytes())
            if metadata["digest"] == _compute_digest(plan):
                with suppress(OSError):
                    self.path.touch()  # eviction is by modification time
                return plan, metadata["verified"] is True
        log.warning("%s is damaged, so it will be built again.", self.path)
        return None

    def _write_plan(self, plan: bytes, is_verified: bool) -> None:
        metadata = json.dumps({"target": self.target, "digest": _compute_digest(plan), "verified": is_verified})
        try:
            for path, content in ((self.path, plan), (self._metadata_path, metadata.encode())):
                with write_atomically(path) as temporary_path:
                    temporary_path.write_bytes(content)
        except OSError as error:
            raise ModelError(
                f"cannot write the engine to {self.path.parent}: {error.strerror}. {CACHE_ADVICE}"
            ) from None
        with suppress(OSError):  # another process may be evicting the same files
            engine_paths = sorted(self.path.parent.glob("[!.]*.engine"), key=_get_last_use_time)
            for evicted_path in engine_paths[:-MAX_CACHED_ENGINES]:
                evicted_path.unlink()
                evicted_path.with_suffix(".json").unlink()


def _compute_digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:32]


def _get_last_use_time(path: Path) -> float:
    return path.stat().st_mtime
