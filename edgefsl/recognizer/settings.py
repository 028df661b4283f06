"""The settings in force for a recognizer: its overrides, then the gallery's stored settings, then the defaults."""

import logging
import os
from collections.abc import Callable, Mapping
from typing import Any

from edgefsl.errors import EdgeFSLError
from edgefsl.matchers.classifier import check_matcher
from edgefsl.matchers.open_set import DEFAULT_TOLERANCE, convert_tolerance_to_threshold
from edgefsl.models.embedding_model import EmbeddingModel
from edgefsl.models.pretrained import DEFAULT_MODEL

log = logging.getLogger(__name__)

ModelLoader = Callable[[str | os.PathLike[str]], EmbeddingModel]
StoredSettings = Mapping[str, Any]


class SettingsResolver:
    """Holds a recognizer's overrides and its loaded model. `model`, `matcher` and `tolerance` override unless None."""

    def __init__(
        self,
        stored: StoredSettings,
        load_model: ModelLoader,
        model: str | os.PathLike[str] | None,
        matcher: str | None,
        tolerance: float | None,
    ) -> None:
        self._load_model, self._overrides_model = load_model, bool(model)
        self._matcher_override, self._tolerance_override = matcher, tolerance
        convert_tolerance_to_threshold(self.get_tolerance(stored))  # validates it before the slow load
        self._model_spec = model or stored.get("model", DEFAULT_MODEL)
        self._failed_revision: int | None = None
        self.model = load_model(self._model_spec)
        check_matcher(self.get_matcher(stored))
        self._warn_about_version(stored)

    def get_tolerance(self, stored: StoredSettings) -> float:
        if self._tolerance_override is not None:
            return self._tolerance_override
        return stored.get("tolerance", DEFAULT_TOLERANCE)

    def get_matcher(self, stored: StoredSettings) -> str:
        """Return the matcher's name. The stored matcher belongs to the stored model; another model uses its default."""
        if self._matcher_override is not None:
            return self._matcher_override
        default = self.model.manifest.matcher
        return stored.get("matcher", default) if self.uses_stored_model(stored) else default

    def uses_stored_model(self, stored: StoredSettings) -> bool:
        return stored.get("model") in (None, self.model.reference, self._model_spec)

    def uses_stored_classifier(self, stored: StoredSettings) -> bool:
        return self.uses_stored_model(stored) and stored.get("matcher") in (None, self.get_matcher(stored))

    def follow_stored_model(self, stored: StoredSettings, revision: int) -> None:
        """Load the stored model if it changed. On failure, keep the current one, and try again at the next revision."""
        if self._overrides_model or self.uses_stored_model(stored) or revision == self._failed_revision:
            return
        try:
            self.model, self._model_spec = self._load_model(stored["model"]), stored["model"]
        except EdgeFSLError as error:
            self._failed_revision = revision
            log.warning("Cannot load the gallery's new model, so %s stays in use: %s", self.model.reference, error)
        else:
            log.info("Switched to the gallery's new model, %s.", self.model.reference)
            self._warn_about_version(stored)

    def compute_changes(self, stored: StoredSettings) -> dict[str, object]:
        """Return the settings in force that differ from `stored`. A value of None deletes its key."""
        settings: dict[str, object] = {"tolerance": float(self.get_tolerance(stored))}
        if self._overrides_model or self.uses_stored_model(stored):  # a model that failed to load stays stored
            settings |= {"model": self.model.reference, "matcher": self.get_matcher(stored)}
            settings["model_version"] = self.model.version
        elif self._matcher_override is not None:
            settings["matcher"] = self._matcher_override
        return {key: value for key, value in settings.items() if stored.get(key) != value}

    def _warn_about_version(self, stored: StoredSettings) -> None:
        recorded_version, version = stored.get("model_version"), self.model.version
        if self.uses_stored_model(stored) and recorded_version not in (None, version):
            log.warning(
                "The gallery was enrolled with version %s of the model %s, and this edgefsl has version %s. Scores may "
                "differ: run `edgefsl gallery check`, then `edgefsl gallery set --model %s` to record the version.",
                recorded_version,
                self.model.reference,
                version,
                self.model.reference,
            )
