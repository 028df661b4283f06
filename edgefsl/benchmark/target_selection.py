"""Select the models, engines and precisions that a benchmark compares on this machine."""

import functools
import logging
import tempfile
from collections.abc import Sequence
from pathlib import Path

from edgefsl.benchmark.targets import PYTORCH, BenchmarkTarget
from edgefsl.engines.registry import CPU_ENGINE, ENGINES, choose_engine
from edgefsl.errors import InputError, ModelError
from edgefsl.export.model_directory import export_model_directory, has_torch
from edgefsl.export.profile import Profile
from edgefsl.models.directory import MANIFEST_FILE
from edgefsl.models.embedding_model import EmbeddingModel, resolve_model
from edgefsl.models.pretrained import DEFAULT_MODEL, PRETRAINED_MODELS
from edgefsl.models.proposal_network import ProposalNetwork

log = logging.getLogger(__name__)


def list_targets(
    temporary_directory: Path,
    models: Sequence[str] = (),
    engines: Sequence[str] = (),
    precisions: Sequence[str] = (),
    compare: bool = True,
) -> list[BenchmarkTarget]:
    """List the combinations that can run. An empty sequence selects all available.

    Without `compare`, empty `engines` and `precisions` select only those that `edgefsl run` uses.
    Converted models are written to `temporary_directory`. Each is loaded once, so no download or build is timed.
    """
    engines = list(dict.fromkeys(map(_resolve_engine, engines))) or _list_default_engines(compare)
    targets: list[BenchmarkTarget] = []
    for name in dict.fromkeys(models or _list_cached_models()):
        variants = _ModelVariants(name, temporary_directory)
        model_targets = [target for engine in engines for target in variants.list_targets(engine, precisions, compare)]
        if not model_targets:
            raise InputError(
                f"{name} does not run on {' or '.join(engines)} in {' or '.join(precisions) or 'fp32'}. "
                "PyTorch runs a pretrained model, timm:NAME or any checkpoint but MAML's, in fp32. Only an fp32 model "
                "can be converted, to fp16; for int8, see `edgefsl calibrate`."
            )
        targets += model_targets
    return targets


def select_detection_targets(targets: Sequence[BenchmarkTarget], is_required: bool) -> list[BenchmarkTarget]:
    """Return the `targets` that can detect. The proposal network is loaded once, so no download or build is timed.

    If that fails, as on a device with no network, raise ModelError if `is_required`, and else warn and return none.
    """
    targets = [target for target in targets if target.engine != PYTORCH]
    try:
        for engine in dict.fromkeys(target.engine for target in targets):
            ProposalNetwork.load(engine)
    except ModelError as error:
        if is_required:
            raise
        log.warning("Detection is not measured: %s", error)
        return []
    return targets


def _resolve_engine(name: str) -> str:
    """Raise before any download if the engine is not registered or cannot run."""
    if name not in ("auto", *ENGINES, PYTORCH):
        raise InputError(f"there is no engine named {name!r}. Choose one of: {', '.join([*ENGINES, PYTORCH])}.")
    if name != PYTORCH:
        return choose_engine(name)
    if not has_torch():
        raise ModelError(
            "--engine pytorch needs torch and timm. In the edgefsl repository, run: pip install '.[train]'"
        )
    return name


def _list_default_engines(compare: bool) -> list[str]:
    default_engine = choose_engine("auto")
    if not compare:
        return [default_engine]
    engines = list(filter(_is_engine_available, ENGINES))
    return [*engines, PYTORCH] if has_torch() else engines


def _is_engine_available(name: str) -> bool:
    try:
        ENGINES[name].probe_runtime()
    except ModelError:
        return False
    return True


def _list_cached_models() -> list[str]:
    names = []
    for name, model in PRETRAINED_MODELS.items():
        if name == DEFAULT_MODEL or (model.cache_directory / MANIFEST_FILE).exists():
            names.append(name)
        else:
            log.info("The model '%s' is not on this machine. To download and measure it, pass --model %s.", name, name)
    return names


class _ModelVariants:
    """One model, and its conversions to other precisions."""

    def __init__(self, name: str, temporary_directory: Path) -> None:
        self._name, self._temporary_directory = name, temporary_directory
        is_directory = name not in PRETRAINED_MODELS and Path(name).expanduser().is_dir()
        self._source = name if is_directory or name in PRETRAINED_MODELS else self._export_model(name, "fp32")
        self._manifest = resolve_model(self._source)[2]
        is_onnx_only = is_directory or name.lower().endswith(".onnx")
        self._has_torch_network = not (is_onnx_only or self._manifest.has_adapted_weights)
        self._convert_model = functools.cache(functools.partial(self._export_model, self._source))

    def list_targets(self, engine: str, precisions: Sequence[str], compare: bool) -> list[BenchmarkTarget]:
        """Without `precisions`: the model's default on `engine`, and with `compare` also FP32, and FP16 on a GPU."""
        if engine == PYTORCH and not (self._has_torch_network and "fp32" in (precisions or ["fp32"])):
            return []
        loading_engine, device = CPU_ENGINE if engine == PYTORCH else engine, _get_device_name(engine)
        default_precision = EmbeddingModel.load(self._source, loading_engine).manifest.precision
        if engine == PYTORCH:
            precisions = ["fp32"]
        elif not precisions:
            alternatives = ["fp32"] if device == "cpu" else ["fp16", "fp32"]  # CPU kernels gain nothing from FP16
            precisions = [default_precision, *alternatives] if compare else [default_precision]
        targets = []
        for precision in dict.fromkeys(precisions):
            if precision == default_precision:
                source = self._source
            elif self._manifest.precision == "fp32" and precision != "int8":
                source = EmbeddingModel.load(self._convert_model(precision), loading_engine).reference
            else:
                continue
            targets.append(BenchmarkTarget(self._name, engine, precision, device, source))
        return targets

    def _export_model(self, source: str, precision: str) -> str:
        directory = tempfile.mkdtemp(dir=self._temporary_directory)
        export_model_directory(source, Path(directory), Profile.model_validate({"precision": precision}))
        return directory


def _get_device_name(engine: str) -> str:
    if engine != PYTORCH:
        return "cuda" if ENGINES[engine].graph_variant == "fp16" else "cpu"  # only GPU engines prefer FP16
    from edgefsl.training.devices import choose_device

    return choose_device().type
