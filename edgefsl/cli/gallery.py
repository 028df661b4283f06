"""edgefsl gallery list | set | rename | delete | check | export | import | unfollow"""

import functools
import sys
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from edgefsl.cli.choices import CommandWithChoices
from edgefsl.cli.options import (
    EngineOption,
    GalleryOption,
    JsonOption,
    MatcherOption,
    ModelOption,
    ToleranceOption,
    format_class_counts,
    format_class_name,
    format_count,
    format_gallery_command,
)
from edgefsl.cli.output import open_progress_bars, print_json, print_table, stderr, stdout
from edgefsl.errors import GalleryError, InputError
from edgefsl.filesystem import get_default_gallery_path, write_atomically

if TYPE_CHECKING:
    from edgefsl.gallery.shots import Shot

_MAX_LISTED_CLASSES = 10

app = typer.Typer(help="Manage a gallery's classes, shots, zones and settings.", no_args_is_help=True)


@app.command("list")
def list_contents(
    name: Annotated[str | None, typer.Argument(help="List this class's shots.")] = None,
    background: Annotated[bool, typer.Option("--background", help="List the background shots.")] = False,
    gallery_path: GalleryOption = None,
    as_json: JsonOption = False,
) -> None:
    """List the classes, zones and settings, or the shots of one class."""
    from edgefsl.gallery.store import Gallery

    path = gallery_path or get_default_gallery_path()
    if name is None and not path.expanduser().exists():
        stderr.print(str(GalleryError.create_empty_error(path)))
        return
    with Gallery(path, create=False) as gallery:
        snapshot = gallery.read_snapshot()
        if name is not None or background:
            shots = snapshot.background if name is None else gallery.list_shots(name)
            _print_records([{"shot": shot.id, "origin": shot.origin, "added": shot.added} for shot in shots], as_json)
            return
    class_records = [
        {"name": class_name if as_json else format_class_name(class_name), "shots": len(shots)}
        for class_name, shots in snapshot.classes.items()
    ]
    _print_records(class_records, as_json)
    if not snapshot.classes:
        stderr.print(str(GalleryError.create_empty_error(path)))
    if not as_json:
        if class_records:
            stdout.print("")
        fields = [("background", format_count(len(snapshot.background), "shot"))]
        fields += [("zone", str(stored_zone)) for stored_zone in snapshot.stored_zones]
        _print_fields(
            [*fields, *sorted(snapshot.settings.items()), ("id", snapshot.content_id), ("file", path)], style="dim"
        )


@app.command("set", cls=CommandWithChoices)
def set_settings(
    gallery_path: GalleryOption = None,
    model: ModelOption = None,
    matcher: MatcherOption = None,
    tolerance: ToleranceOption = None,
    engine: EngineOption = None,
    as_json: JsonOption = False,
) -> None:
    """Store the model, matcher or tolerance, and print the settings. Running services follow the change."""
    from edgefsl.api import Recognizer

    has_changes = (model, matcher, tolerance) != (None, None, None)
    with Recognizer.open(
        gallery_path, model, matcher=matcher, tolerance=tolerance, engine=engine or "auto", create=has_changes
    ) as recognizer:
        if has_changes:
            recognizer.store_settings()
        settings = {
            "model": recognizer.model.reference,
            "matcher": recognizer.matcher,
            "tolerance": recognizer.tolerance,
        }
    if as_json:
        print_json(settings)
    else:
        _print_fields(settings.items())


@app.command("rename")
def rename_class(
    old_name: Annotated[str, typer.Argument(metavar="OLD")],
    new_name: Annotated[str, typer.Argument(metavar="NEW")],
    merge: Annotated[bool, typer.Option("--merge", help="If NEW exists, merge the two classes.")] = False,
    gallery_path: GalleryOption = None,
) -> None:
    """Rename a class."""
    from edgefsl.gallery.store import Gallery

    with Gallery(gallery_path, create=False) as gallery:
        gallery.rename_class(old_name, new_name, merge)
    stdout.print(f"'{old_name}' is now '{new_name}'.")


@app.command("delete")
def delete_contents(
    name: Annotated[str | None, typer.Argument(help="The class name.")] = None,
    shot_ids: Annotated[
        list[int] | None, typer.Option("--shot", metavar="ID", help="Only this shot. May be repeated.")
    ] = None,
    background: Annotated[bool, typer.Option("--background", help="Every background shot.")] = False,
    zone_name: Annotated[str | None, typer.Option("--zone", metavar="NAME", help="A stored zone.")] = None,
    camera_index: Annotated[
        int | None, typer.Option("--camera", min=0, metavar="N", help="With --zone: the zone of this camera.")
    ] = None,
    source: Annotated[
        str | None, typer.Option(help="With --zone: the zone of this source, as given to enroll or as listed.")
    ] = None,
    gallery_path: GalleryOption = None,
) -> None:
    """Delete a class, individual shots, the background or a zone."""
    from edgefsl.gallery.store import Gallery
    from edgefsl.imaging.source_spec import get_source_id

    if sum((name is not None or bool(shot_ids), background, zone_name is not None)) != 1:
        raise typer.BadParameter("give one of: NAME, --shot ID, --background, --zone NAME.")
    source_specs = [spec for spec in (camera_index, source) if spec is not None]
    if source_specs and (zone_name is None or len(source_specs) > 1):
        raise typer.BadParameter("--camera and --source select the source of --zone NAME: give it and one of them.")
    with Gallery(gallery_path, create=False) as gallery:
        if shot_ids:
            gallery.delete_shots(shot_ids, name)
            description = format_count(len(set(shot_ids)), "shot")
        elif name is not None:
            gallery.delete_class(name)
            description = f"'{name}'"
        elif zone_name is not None:
            previous_zones = set(gallery.read_snapshot().stored_zones)
            gallery.delete_zone(zone_name, get_source_id(source_specs[0]) if source_specs else None)
            deleted_zones = previous_zones.difference(gallery.read_snapshot().stored_zones)
            description = f"the zone {', '.join(map(str, deleted_zones))}"
        else:
            gallery.delete_background()
            description = "the background shots"
    stdout.print(f"Deleted {description}.")


@app.command("check", cls=CommandWithChoices)
def check_classes(
    contact_sheet_path: Annotated[
        Path | None,
        typer.Option("--picture", metavar="FILE.png", help="The contact sheet to write. Default: beside the gallery."),
    ] = None,
    gallery_path: GalleryOption = None,
    model: ModelOption = None,
    matcher: MatcherOption = None,
    engine: EngineOption = None,
    as_json: JsonOption = False,
) -> None:
    """Cross-validate the gallery, to find confused classes and defective shots."""
    from edgefsl.api import Recognizer
    from edgefsl.enrollment.contact_sheet import render_contact_sheet
    from edgefsl.enrollment.gallery_check import check_gallery

    if contact_sheet_path and contact_sheet_path.suffix.lower() != ".png":
        message = f"expected a name that ends in .png, got {contact_sheet_path}."
        raise typer.BadParameter(message, param_hint="--picture")
    with Recognizer.open(gallery_path, model, matcher=matcher, engine=engine or "auto", create=False) as recognizer:
        gallery = recognizer.gallery
        if not (checks := check_gallery(recognizer)):
            raise GalleryError.create_empty_error(gallery.path)
        contact_sheet = render_contact_sheet(gallery, checks)
    if as_json:
        for check in checks:
            print_json(asdict(check) | {"shots": len(check.shots), "few_views": check.few_views})
    else:
        print_table(
            {
                "class": format_class_name(check.name),
                "shots": len(check.shots),
                "distinct views": f"{check.distinct_views} (too few)" if check.few_views else check.distinct_views,
                "correct when held out": f"{check.named} of {check.tested}" if check.tested else "-",
                "confused with": format_class_counts(check.confused_with),
            }
            for check in checks
        )
        for check in checks:
            for warning in check.doubts:
                message = f"Shot {warning.shot} of '{check.name}' ({warning.origin}) {warning.reason}."
                stdout.print(message, style="yellow")
    contact_sheet_path = contact_sheet_path or gallery.path.with_name(f"{gallery.path.stem}-check.png")
    with write_atomically(contact_sheet_path) as temporary_path:
        temporary_path.touch(0o600)
        contact_sheet.save(temporary_path, "PNG")
    stderr.print(f"Contact sheet: {contact_sheet_path}")


@app.command("export")
def export_archive(
    archive_path: Annotated[Path, typer.Argument(metavar="FILE", help="The zip file to write.")],
    overwrite: Annotated[bool, typer.Option("--force", help="Replace the file if it exists.")] = False,
    gallery_path: GalleryOption = None,
) -> None:
    """Write the shots, zones and settings to a model-independent zip file."""
    from edgefsl.gallery.archive import export_gallery
    from edgefsl.gallery.store import Gallery

    with Gallery(gallery_path, create=False) as gallery:
        shot_count = export_gallery(gallery, archive_path, overwrite)
    stdout.print(f"Wrote {format_count(shot_count, 'shot')} to {archive_path}.")


@app.command("import", cls=CommandWithChoices)
def import_archive(
    archive_path: Annotated[Path, typer.Argument(metavar="FILE", help="An exported gallery.")],
    replace: Annotated[
        bool, typer.Option("--replace", help="Make the gallery equal to the export, deletions and settings included.")
    ] = False,
    is_confirmed: Annotated[
        bool, typer.Option("--yes", "-y", help="With --replace: delete shots that the export lacks, without asking.")
    ] = False,
    gallery_path: GalleryOption = None,
    engine: EngineOption = None,
) -> None:
    """Add the shots of an export, skipping those that the gallery already has."""
    from edgefsl.gallery.archive import import_gallery
    from edgefsl.gallery.shots import sanitize_text
    from edgefsl.gallery.store import Gallery
    from edgefsl.models.pretrained import PRETRAINED_MODELS

    if replace:
        _replace_gallery(archive_path, gallery_path, engine or "auto", is_confirmed)
        return
    with Gallery(gallery_path) as gallery:
        result = import_gallery(gallery, archive_path, PRETRAINED_MODELS)
    stdout.print(f"Added {format_count(result.added_count, 'shot')}.")
    if result.ignored_settings:
        command = format_gallery_command("set", result.ignored_settings, gallery_path)
        stderr.print(sanitize_text(f"The export's settings differ from the gallery's. To apply them: {command}"))


@app.command("unfollow")
def stop_following(gallery_path: GalleryOption = None) -> None:
    """Make a gallery that follows a published export editable again. Its contents stay."""
    from edgefsl.gallery.following import SOURCE_KEY
    from edgefsl.gallery.store import Gallery

    with Gallery(gallery_path, create=False) as gallery:
        if source := gallery.get_settings().get(SOURCE_KEY):
            gallery.set_follow_state({})
    stdout.print(f"The gallery no longer follows {source}." if source else "The gallery follows no export.")


def _replace_gallery(archive_path: Path, gallery_path: Path | None, engine: str, is_confirmed: bool) -> None:
    from edgefsl.api import load_model
    from edgefsl.gallery.export_reader import ExportReader
    from edgefsl.gallery.store import Gallery
    from edgefsl.recognizer.replacement import replace_gallery

    def confirm_deletion(shots: Sequence["Shot"]) -> None:
        if not is_confirmed:
            _confirm_deletion(shots)

    with (
        closing(ExportReader(archive_path, str(archive_path))) as export,
        Gallery(gallery_path) as gallery,
        ExitStack() as stack,
    ):

        @functools.cache
        def start_progress_bar() -> Callable[..., None]:  # after the question, which a live display would overwrite
            progress_bars = stack.enter_context(open_progress_bars())
            return functools.partial(progress_bars.update, progress_bars.add_task("Embedding"))

        plan = replace_gallery(
            gallery,
            export,
            functools.partial(load_model, engine=engine),
            confirm_deletion,
            progress=lambda done, total: start_progress_bar()(completed=done, total=total),
        )
        content_id = gallery.read_snapshot().content_id
    stdout.print(f"The gallery equals the export, with id {content_id}: {plan.describe_changes()}.")


def _confirm_deletion(shots: Sequence["Shot"]) -> None:
    """Ask whether to delete `shots`. Raise InputError unless the user agrees."""
    from edgefsl.gallery.shots import describe_class

    counts = [f"{count} of {describe_class(name)}" for name, count in Counter(shot.name for shot in shots).items()]
    if len(counts) > _MAX_LISTED_CLASSES:
        counts[_MAX_LISTED_CLASSES:] = ["and others"]
    summary = f"would delete {format_count(len(shots), 'shot')} that the export lacks: {', '.join(counts)}."
    if not sys.stdin.isatty():
        raise InputError(
            f"--replace {summary} Nothing was changed. Add --yes to delete them; "
            "`edgefsl gallery export FILE` saves a copy first."
        )
    if not typer.confirm(f"This {summary} Continue?", err=True):
        raise InputError("the deletion was declined. Nothing was changed.")


def _print_fields(fields: Iterable[tuple[str, object]], style: str | None = None) -> None:
    for key, value in fields:
        stdout.print(f"{key}: {value}", style=style)


def _print_records(records: Iterable[Mapping[str, object]], as_json: bool) -> None:
    if as_json:
        for record in records:
            print_json(record)
    else:
        print_table(records)
