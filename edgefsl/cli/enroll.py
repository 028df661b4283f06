"""edgefsl enroll"""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from edgefsl.cli.options import (
    EngineOption,
    FpsOption,
    GalleryOption,
    JsonOption,
    MatcherOption,
    ModelOption,
    PixelFormatOption,
    ResolutionOption,
    ToleranceOption,
    WholeFrameOption,
    format_count,
    format_gallery_command,
    parse_zone,
    reject_urls,
)
from edgefsl.cli.output import open_progress_bars, print_json, print_warning, stderr, stdout
from edgefsl.errors import InputError

if TYPE_CHECKING:
    from edgefsl.imaging.geometry import Box
    from edgefsl.recognizer import EnrollReport

_SOURCE_PANEL = "From a camera or video"
_SCENE_PANEL = "From labeled scenes"
_MAX_PRINTED_WARNINGS = 10  # for each class


def enroll(
    name: Annotated[str | None, typer.Argument(help="The class name. An existing class gains the new shots.")] = None,
    paths: Annotated[
        list[Path] | None, typer.Argument(metavar="PATH", help="Images, directories of images, or one video.")
    ] = None,
    class_root: Annotated[
        Path | None, typer.Option("--folder", metavar="DIR", help="Enroll each subdirectory as a class.")
    ] = None,
    background: Annotated[
        bool, typer.Option("--background", help="Enroll shots of what must stay unknown. Takes no name.")
    ] = False,
    zone_spec: Annotated[
        str | None,
        typer.Option(
            "--zone",
            metavar="NAME[=x,y,w,h]",
            help="Crop to this box or stored zone. With a camera or video, it becomes a zone of that source.",
        ),
    ] = None,
    whole_frame: WholeFrameOption = False,
    box_specs: Annotated[
        list[str] | None,
        typer.Option(
            "--box",
            metavar="x,y,w,h",
            help="An object of class NAME in one photo, in pixels. Repeat it for several.",
            rich_help_panel=_SCENE_PANEL,
        ),
    ] = None,
    annotations_path: Annotated[
        Path | None,
        typer.Option(
            "--annotations",
            metavar="PATH",
            help="A YOLO data.yaml, a COCO .json or a Pascal VOC directory. Takes no name.",
            rich_help_panel=_SCENE_PANEL,
        ),
    ] = None,
    split: Annotated[
        Literal["train", "val", "test"] | None,
        typer.Option(help="The split of --annotations. Default: train.", rich_help_panel=_SCENE_PANEL),
    ] = None,
    camera_index: Annotated[
        int | None, typer.Option("--camera", min=0, metavar="N", help="A camera index.", rich_help_panel=_SOURCE_PANEL)
    ] = None,
    source: Annotated[
        str | None, typer.Option(help="A video, a URL, csi://0 or a GStreamer pipeline.", rich_help_panel=_SOURCE_PANEL)
    ] = None,
    shot_count: Annotated[
        int,
        typer.Option("--shots", min=1, max=200, help="The number of frames to keep.", rich_help_panel=_SOURCE_PANEL),
    ] = 12,
    start_time: Annotated[
        float | None,
        typer.Option(
            "--start", min=0, metavar="SECONDS", help="The start time in a video file.", rich_help_panel=_SOURCE_PANEL
        ),
    ] = None,
    seconds: Annotated[
        float | None,
        typer.Option(
            min=0.1, help="The duration to record. Default: 5, or a whole file.", rich_help_panel=_SOURCE_PANEL
        ),
    ] = None,
    no_background: Annotated[
        bool,
        typer.Option("--no-background", help="Skip the empty scene and the bare hand.", rich_help_panel=_SOURCE_PANEL),
    ] = False,
    preview_kind: Annotated[
        Literal["auto", "terminal", "window", "none"],
        typer.Option("--preview", help="Where to display the camera's frames.", rich_help_panel=_SOURCE_PANEL),
    ] = "auto",
    resolution: ResolutionOption = None,
    fps: FpsOption = None,
    pixel_format: PixelFormatOption = None,
    gallery_path: GalleryOption = None,
    model: ModelOption = None,
    matcher: MatcherOption = None,
    tolerance: ToleranceOption = None,
    engine: EngineOption = None,
    as_json: JsonOption = False,
) -> None:
    """Enroll a class from a camera, a video or images, or several from labeled scenes."""
    from edgefsl.api import Recognizer
    from edgefsl.cli.preview import open_preview
    from edgefsl.enrollment.annotations import read_annotations
    from edgefsl.enrollment.guided import enroll_from_source
    from edgefsl.gallery.following import check_editable
    from edgefsl.imaging.camera_mode import CameraMode
    from edgefsl.imaging.decoding import find_images_by_class
    from edgefsl.imaging.source_spec import get_source_id, validate_mode
    from edgefsl.imaging.video_source import VideoSource, is_network_source, is_video

    paths = paths or []
    if background and name is not None:  # the background has no name, so the first argument is a path too
        paths, name = [Path(name), *paths], None
    reject_urls(paths, "enroll NAME")
    if any(is_video(path) and path.is_file() for path in paths):
        if len(paths) > 1 or source is not None:
            raise typer.BadParameter("enroll one video at a time, and images in a separate command.")
        source, paths = str(paths[0]), []
    source_spec = source if camera_index is None else str(camera_index)
    if sum(value is not None for value in (paths or None, class_root, camera_index, source, annotations_path)) != 1:
        raise typer.BadParameter(
            "give one of: NAME and images, NAME --camera 0, NAME --source VIDEO, --folder DIR, --annotations PATH."
        )
    if annotations_path and (name is not None or background):
        raise typer.BadParameter("--annotations takes the class names from the data set. Remove NAME and --background.")
    if split and not annotations_path:
        raise typer.BadParameter("--split applies only to --annotations.")
    if zone_spec is not None and (box_specs or annotations_path):
        raise typer.BadParameter("boxes refer to the whole image. Remove --zone.")
    if box_specs and (name is None or len(paths) != 1 or paths[0].is_dir()):
        raise typer.BadParameter("--box takes a class and one photo: enroll NAME photo.jpg --box x,y,width,height.")
    boxes = list(map(_parse_box, box_specs or []))
    if class_root and (name is not None or background):
        raise typer.BadParameter("--folder takes the class names from the subdirectories. For one: enroll NAME DIR.")
    if start_time is not None and source is None:
        raise typer.BadParameter("--start applies only to a video file: give --source VIDEO, or remove it.")
    try:
        camera_mode = CameraMode.parse_options(resolution, fps, pixel_format)
        validate_mode(source_spec or "", camera_mode)
    except InputError as error:
        raise typer.BadParameter(str(error)) from None
    scenes = read_annotations(annotations_path, split=split) if annotations_path else None

    with Recognizer.open(
        gallery_path, model, matcher=matcher, tolerance=tolerance, engine=engine or "auto"
    ) as recognizer:
        check_editable(recognizer.get_current_snapshot().settings)  # before a camera is recorded
        source_id = None if source_spec is None else get_source_id(source_spec)
        zone = None if zone_spec is None else parse_zone(zone_spec, recognizer.get_current_snapshot(), source_id)
        if scenes is not None:
            if ignored_count := sum(len(scene.ignored_boxes) for scene in scenes):
                print_warning(f"Skipped {format_count(ignored_count, 'object')} marked as a crowd or as difficult.")
            with _show_progress() as progress:
                reports = recognizer.enroll_scenes(scenes, progress=progress)
        elif boxes and name is not None:
            reports = recognizer.enroll_scene(paths[0], [(name, box) for box in boxes], complete=False)
        elif source_spec is None:
            shots_by_class = find_images_by_class(class_root) if class_root else {name: paths}
            with _show_progress() as progress:
                reports = recognizer.enroll_many(shots_by_class, zone=zone, progress=progress)
        else:
            if name is None and not background:
                VideoSource(source_spec, camera_mode, start_time=start_time).close()  # fail before the prompt
                name = _ask_class_name()
            # A script that reads a network stream cannot clear the scene for the background steps.
            is_unattended = is_network_source(source_spec) and not _is_interactive()
            with (
                VideoSource(source_spec, camera_mode, start_time=start_time) as video_source,
                open_preview(preview_kind, video_source.is_live) as show_prompt,
            ):
                if is_unattended and video_source.is_live and not (background or no_background):
                    stderr.print("There is no terminal, so the background steps are skipped.", style="dim")
                reports = enroll_from_source(
                    recognizer,
                    name,
                    video_source,
                    shot_count=shot_count,
                    seconds=seconds,
                    zone=zone,
                    whole_frame=whole_frame,
                    background=not (no_background or is_unattended),
                    show_prompt=show_prompt,
                )
    for report in reports:
        print_report(report, gallery_path, as_json)


def print_report(report: "EnrollReport", gallery_path: Path | None, as_json: bool = False) -> None:
    """Print `report`. `gallery_path`, unless None, becomes the --gallery option of the suggested commands."""
    for warning in report.doubts[:_MAX_PRINTED_WARNINGS]:
        command = format_gallery_command("delete", {"shot": warning.shot}, gallery_path)
        print_warning(f"{warning.origin} {warning.reason}. It was kept; to delete it: {command}")
    if (omitted_count := len(report.doubts) - _MAX_PRINTED_WARNINGS) > 0:
        command = format_gallery_command("check", {}, gallery_path)
        print_warning(f"'{report.name}' has {format_count(omitted_count, 'more warning')}. To list them: {command}")
    if as_json:
        print_json(asdict(report) | {"advice": report.advice})
        return
    summary = f"{format_count(report.added, 'shot')} added"
    if report.shots != report.added:
        summary += f", {report.shots} in total"
    if report.name is None:  # class names are always quoted, so a class named Background differs from this
        summary = f"Background: {summary}"
    else:
        summary = f"'{report.name}': {summary} ({format_count(report.distinct_views, 'distinct view')})"
    stdout.print(f"{summary}. Verdict: {report.advice}", style="green" if report.verdict == "good" else "yellow")


def _parse_box(text: str) -> "Box":
    from edgefsl.imaging.geometry import Box

    try:
        x, y, width, height = map(float, text.split(","))
        return Box(x, y, width, height)
    except ValueError:
        raise typer.BadParameter(
            f"expected x,y,width,height in pixels with a positive width and height, as in 20,90,150,240, got '{text}'.",
            param_hint="--box",
        ) from None


@contextmanager
def _show_progress() -> Iterator[Callable[[int, int], None]]:
    with open_progress_bars() as progress_bars:
        task_id = progress_bars.add_task("Enrolling", total=None)
        yield lambda completed, total: progress_bars.update(task_id, completed=completed, total=total)


def _is_interactive() -> bool:
    return stderr.console.is_terminal or bool(sys.stdin and sys.stdin.isatty())


def _ask_class_name() -> str:
    try:
        return stderr.console.input("Class name: ")
    except EOFError:
        raise typer.BadParameter("no name was given. Put one after `enroll`.", param_hint="NAME") from None
