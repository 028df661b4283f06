"""A recognizer's detector, which follows the gallery. Nothing is loaded or fitted until detection is first used."""

import threading
from contextlib import suppress
from dataclasses import replace

from edgefsl.errors import GalleryError
from edgefsl.gallery.database import GalleryBusyError, retry_while_busy
from edgefsl.gallery.store import Gallery, GallerySnapshot
from edgefsl.matchers.open_set import convert_tolerance_to_threshold
from edgefsl.models.embedding_model import EmbeddingModel
from edgefsl.models.proposal_network import ProposalNetwork
from edgefsl.recognizer.detector.fitted import DetectorFit, FittedDetector
from edgefsl.recognizer.detector.fitting import DETECTOR_FIT_VERSION, DetectorFitter
from edgefsl.recognizer.detector.objects import OBJECTS_VERSION, ObjectCache, ShotDeletedError
from edgefsl.recognizer.gallery_state import GalleryState
from edgefsl.recognizer.settings import SettingsResolver


class DetectorState:
    """Thread-safe. As in GalleryState, only the fit of the stored settings is cached in the gallery."""

    def __init__(self, gallery: Gallery, gallery_state: GalleryState, settings: SettingsResolver) -> None:
        self._gallery, self._gallery_state, self._settings = gallery.create_nonblocking_view(), gallery_state, settings
        self._lock = threading.RLock()
        self._network: ProposalNetwork | None = None
        self._fitter: DetectorFitter | None = None
        self._objects: ObjectCache | None = None
        self._detector: FittedDetector | None = None
        self._fit_key = ""

    def get_network(self) -> ProposalNetwork:
        with self._lock:
            self._network = self._network or ProposalNetwork.load(self._settings.model.engine_name)
            return self._network

    def get_detector(self) -> FittedDetector:
        """Return the current detector, or the last one if the gallery is locked. Wait only if there is none."""
        try:
            return self._refresh_detector()
        except GalleryBusyError:
            return self._detector or retry_while_busy(self._refresh_detector)

    def _refresh_detector(self) -> FittedDetector:
        detector = self._detector
        if detector and detector.snapshot is self._gallery_state.poll_snapshot():
            return detector
        with self._lock:
            while True:
                snapshot, model = self._gallery_state.poll_model()
                try:
                    return self._update_detector(snapshot, model)
                except ShotDeletedError:
                    if self._gallery.get_revision() == snapshot.revision:
                        message = f"{self._gallery.path} is damaged: a shot has no image. Restore it from a copy."
                        raise GalleryError(message) from None

    def _update_detector(self, snapshot: GallerySnapshot, model: EmbeddingModel) -> FittedDetector:
        network = self.get_network()
        versions = f"{network.manifest.sha256}/{OBJECTS_VERSION}/{DETECTOR_FIT_VERSION}"
        key = f"detector/{self._gallery_state.compute_fit_key(snapshot)}/{versions}"
        threshold = convert_tolerance_to_threshold(self._settings.get_tolerance(snapshot.settings))
        if self._detector and self._fit_key == key and snapshot.has_same_shots(self._detector.snapshot):
            detector = replace(self._detector, snapshot=snapshot, threshold=threshold)
        else:
            cached_fit = self._gallery.read_cached_fit(key, snapshot.revision)
            fit = DetectorFit.from_bytes(cached_fit) if cached_fit else self._fit_detector(snapshot, model, key)
            detector = FittedDetector(snapshot, network, model, fit, threshold)
        self._detector, self._fit_key = detector, key
        return detector

    def _fit_detector(self, snapshot: GallerySnapshot, model: EmbeddingModel, key: str) -> DetectorFit:
        network, embeddings = self.get_network(), self._gallery_state.get_embeddings(snapshot)
        if embeddings is None:
            raise ShotDeletedError
        if self._objects is None or self._objects.model is not model:
            self._objects = ObjectCache(self._gallery, network, model)
        self._fitter = self._fitter or DetectorFitter(self._gallery, network)
        objects = self._objects.get_objects(embeddings, self._settings.uses_stored_model(snapshot.settings))
        fit = self._fitter.fit_detector(snapshot, objects, model, self._settings.get_matcher(snapshot.settings))
        if snapshot.shots and self._settings.uses_stored_classifier(snapshot.settings):
            with suppress(GalleryError):  # detection continues on a locked, full or read-only gallery
                self._gallery.store_fit(key, snapshot.revision, fit.to_bytes())
        return fit
