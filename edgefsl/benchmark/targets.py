"""A benchmark target: one model, in one precision, on one engine."""

from dataclasses import dataclass
from pathlib import Path

from edgefsl.api import Recognizer
from edgefsl.engines.registry import CPU_ENGINE

PYTORCH = "pytorch"


@dataclass(frozen=True)
class BenchmarkTarget:
    model: str  # as passed to --model
    engine: str
    precision: str
    device: str
    source: str  # the pretrained model or model directory to load

    def __str__(self) -> str:
        return f"{self.model}, {self.engine}, {self.precision}"

    def open_recognizer(self, gallery_path: Path) -> Recognizer:
        """A PyTorch target replaces only the engine, so all targets share their preprocessing and matching."""
        if self.engine != PYTORCH:
            return Recognizer.open(gallery_path, self.source, engine=self.engine)
        from edgefsl.export.from_torch.engine import load_torch_engine

        recognizer = Recognizer.open(gallery_path, self.source, engine=CPU_ENGINE)
        recognizer.model.engine = load_torch_engine(self.model, recognizer.model.manifest, self.device)
        return recognizer
