"""Entry points that connect models to the inner loop of MAML and CAVIA, which is defined in a higher layer."""

import functools
import importlib.util
import os
from contextlib import ExitStack
from pathlib import Path

from edgefsl.errors import ModelError
from edgefsl.gallery.store import Gallery
from edgefsl.matchers.classifier import check_matcher
from edgefsl.matchers.open_set import convert_tolerance_to_threshold
from edgefsl.models.adapters import Adapter, InnerLoop
from edgefsl.models.directory import CHECKPOINT_FILE, read_checkpoint
from edgefsl.models.embedding_model import EmbeddingModel
from edgefsl.recognizer import BaseRecognizer
from edgefsl.recognizer.arguments import check_flag, check_path, check_type


@functools.lru_cache(maxsize=2)
def open_inner_loop(directory: Path, adapter: Adapter) -> InnerLoop:
    """Load the inner loop of the MAML or CAVIA model in `directory`. It is the only device code that needs torch."""
    if importlib.util.find_spec("torch") is None:
        raise ModelError(
            f"{directory} learns classes by gradient steps, which need torch. Run `pip install '.[train]'` "
            "in the edgefsl repository, or enroll on a machine that has it and copy the gallery here."
        )
    from edgefsl.export.from_torch.inner_loop import load_inner_loop

    read_checkpoint(directory, adapter)
    return load_inner_loop(directory / CHECKPOINT_FILE)


def load_model(model: str | os.PathLike[str], engine: str = "auto") -> EmbeddingModel:
    """Load a pretrained model by name, or a model directory, with support for every kind of adapter."""
    return EmbeddingModel.load(model, engine, open_inner_loop)


class Recognizer(BaseRecognizer):
    """Enrolls classes in a gallery and matches images against them. Thread-safe; sees other processes' changes."""

    @classmethod
    def open(
        cls,
        gallery: str | os.PathLike[str] | None = None,
        model: str | os.PathLike[str] | None = None,
        *,
        matcher: str | None = None,
        tolerance: float | None = None,
        engine: str = "auto",
        create: bool = True,
    ) -> "Recognizer":
        """Open the gallery file `gallery`, by default the user's own. With `create`, a missing one is created.

        `model`, `matcher` and `tolerance` override the stored settings for this recognizer; `enroll` and
        `store_settings` store them. `tolerance` is the target false accept rate on similar unknown classes.
        `engine` is auto, tensorrt or onnxruntime. It depends on the machine, so it is never stored.
        """
        for parameter, path in (("gallery", gallery), ("model", model)):
            if path is not None:
                check_path(parameter, path)
        if matcher is not None:
            check_matcher(matcher)
        if tolerance is not None:
            convert_tolerance_to_threshold(tolerance)
        check_type("engine", engine, str, "the name of an engine")
        check_flag("create", create)
        with ExitStack() as on_failure:
            store = on_failure.enter_context(Gallery(gallery, create))
            recognizer = cls(store, functools.partial(load_model, engine=engine), model, matcher, tolerance)
            on_failure.pop_all()
        return recognizer
