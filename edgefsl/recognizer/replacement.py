"""Making a gallery equal to an export. Shots are embedded before the transaction, so running services only refit."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from datetime import datetime, timezone

import numpy as np

from edgefsl.errors import InputError, ModelError
from edgefsl.gallery.export_reader import ExportReader
from edgefsl.gallery.following import UPDATE_TIME_KEY, check_editable
from edgefsl.gallery.replacement_plan import ReplacementPlan, plan_replacement
from edgefsl.gallery.shots import Shot
from edgefsl.gallery.snapshot import get_portable_name
from edgefsl.gallery.store import Gallery, check_limits
from edgefsl.matchers.classifier import MATCHERS
from edgefsl.models.embedding_model import EmbeddingModel
from edgefsl.models.pretrained import DEFAULT_MODEL, PRETRAINED_MODELS
from edgefsl.recognizer.embedding_cache import embed_shots

_BATCH_SIZE = 200  # JPEG images in memory at once


def replace_gallery(
    gallery: Gallery,
    export: ExportReader,
    load_model: Callable[[str], EmbeddingModel | None],
    confirm_deletion: Callable[[Sequence[Shot]], None],
    *,
    model_directory: str | None = None,
    followed_source: str | None = None,
    progress: Callable[[int, int], None] = lambda done, total: None,
) -> ReplacementPlan:
    """Make `gallery` equal to `export` in one transaction, and return what that took. On any exception, change nothing.

    `load_model` is called only if a shot needs embedding, and returns None to skip that. `confirm_deletion` gets the
    shots whose images the export lacks, and raises to cancel. `model_directory` may stand for the export's directory
    of the same name. `followed_source` is the source that the gallery follows, if any.
    """
    names = [shot.name for shot in export.shots]
    check_limits(len(set(names) - {None}), names.count(None), len(names))
    confirmed_digests: set[str] = set()
    while True:  # repeats if another writer changes the gallery between the plan and the transaction
        snapshot = gallery.read_snapshot()
        check_editable(snapshot.settings, followed_source)
        stored_model = snapshot.settings.get("model")
        settings = _resolve_settings(export, [model_directory, stored_model])
        plan = plan_replacement(snapshot, export.shots, export.stored_zones, settings)
        if not plan.has_changes and (followed_source is None or UPDATE_TIME_KEY in snapshot.settings):
            return plan
        export.validate_images(plan.new_shots)
        model_spec = str(settings["model"] or DEFAULT_MODEL)
        changes_model = model_spec != (stored_model or DEFAULT_MODEL)
        model = load_model(model_spec) if plan.new_shots or changes_model else None
        if model:
            model.check_adaptable()
        if not confirmed_digests.issuperset(shot.digest for shot in plan.lost_shots):
            confirm_deletion(plan.lost_shots)
            confirmed_digests.update(shot.digest for shot in plan.lost_shots)
        shots_to_embed = export.shots if changes_model else plan.new_shots
        embeddings = _embed_export_shots(model, export, shots_to_embed, progress) if model else {}
        now = datetime.now(timezone.utc).isoformat(timespec="seconds")
        stamped_plan = replace(plan, settings={**plan.settings, UPDATE_TIME_KEY: now}) if followed_source else plan
        new_shots, key = map(export.load_new_shot, plan.new_shots), model.cache_key if model else ""
        if gallery.apply_replacement(stamped_plan, new_shots, key, embeddings, followed_source):
            return plan


def _resolve_settings(export: ExportReader, local_models: Iterable[str | None]) -> Mapping[str, object]:
    """Return the export's settings, with None for those that it lacks.

    An export cannot select a local directory, so one of `local_models`, which the user chose, must have its name.
    """
    settings = export.settings
    if settings.matcher not in (None, *MATCHERS):
        raise InputError(f"{export.name} uses the matcher {settings.matcher!r}, which is unknown. Upgrade edgefsl.")
    if settings.model in (None, *PRETRAINED_MODELS):
        return settings.model_dump()
    name = get_portable_name(settings.model)
    for local_model in local_models:
        if get_portable_name(local_model) == name:
            return settings.model_dump() | {"model": local_model}
    if "/" not in str(name):
        raise ModelError(f"{export.name} uses the pretrained model {name!r}, which is unknown. Upgrade edgefsl.")
    raise ModelError(
        f"{export.name} uses the model directory {name!r}, and an export cannot select a directory. Copy it to this "
        "machine under that name. Then run `edgefsl gallery set --model DIR`, or pass --model DIR with --follow."
    )


def _embed_export_shots(
    model: EmbeddingModel, export: ExportReader, shots: Sequence[Shot], progress: Callable[[int, int], None]
) -> dict[str, np.ndarray]:
    """Return the embeddings (augmentations, D) of `shots` by digest."""
    distinct_shots = list({shot.digest: shot for shot in shots}.values())
    embeddings = {}
    for start in range(0, len(distinct_shots), _BATCH_SIZE):
        batch = distinct_shots[start : start + _BATCH_SIZE]
        with closing(embed_shots(model, map(export.read_shot_image, batch))) as results:
            for shot, vectors in zip(batch, results, strict=True):
                embeddings[shot.digest] = vectors
                progress(len(embeddings), len(distinct_shots))
    return embeddings
