"""Options that several commands share."""

import os
import re
import shlex
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from edgefsl.cli.choices import create_choice_validator, list_engines, list_matchers
from edgefsl.errors import InputError

if TYPE_CHECKING:
    from edgefsl.gallery.snapshot import GallerySnapshot
    from edgefsl.imaging.geometry import Zone

GALLERY_PANEL = "Gallery (only `enroll`, `gallery set` and `evaluate --store` store the model, matcher and tolerance)"
_CAMERA_MODE_PANEL = "Camera mode (USB and CSI cameras)"

GalleryOption = Annotated[
    Path | None,
    typer.Option(
        "--gallery",
        metavar="FILE",
        help="The gallery file. Default: EDGEFSL_GALLERY, or gallery.db in the user data directory.",
        rich_help_panel=GALLERY_PANEL,
    ),
]
ModelOption = Annotated[
    str | None,
    typer.Option(
        "--model",
        metavar="NAME|DIR",
        help="A pretrained model or a model directory. Default: the stored one, or fast.",
        rich_help_panel=GALLERY_PANEL,
    ),
]
MatcherOption = Annotated[
    str | None,
    typer.Option(
        metavar="NAME",
        callback=create_choice_validator(list_matchers),
        help="How embeddings are compared with classes: {matchers}. Default: the stored one, or the model's.",
        rich_help_panel=GALLERY_PANEL,
    ),
]
ToleranceOption = Annotated[
    float | None,
    typer.Option(
        min=1e-12,
        max=0.5,
        metavar="FRACTION",
        help="The target false accept rate for similar unknown classes. Lower means more unknowns. "
        "Default: the stored one, or 0.15.",
        rich_help_panel=GALLERY_PANEL,
    ),
]
EngineOption = Annotated[
    str | None,
    typer.Option(
        metavar="NAME",
        callback=create_choice_validator(list_engines, "auto"),
        help="The inference engine: auto, {engines}. Default: auto, which prefers the GPU to the CPU.",
    ),
]
ResolutionOption = Annotated[
    str | None,
    typer.Option(metavar="WxH", help="Default: 640x480, or 1280x720 for csi://.", rich_help_panel=_CAMERA_MODE_PANEL),
]
FpsOption = Annotated[
    float | None,
    typer.Option("--fps", metavar="N", help="Frames per second. Default: 30.", rich_help_panel=_CAMERA_MODE_PANEL),
]
PixelFormatOption = Annotated[
    str | None,
    typer.Option(
        metavar="FOURCC", help="Such as MJPG or YUYV. Default: MJPG if available.", rich_help_panel=_CAMERA_MODE_PANEL
    ),
]
WholeFrameOption = Annotated[bool, typer.Option("--whole-frame", help="Ignore the zones stored for the source.")]
JsonOption = Annotated[bool, typer.Option("--json", help="Print JSON Lines, and nothing else, on stdout.")]


def parse_zone(text: str, snapshot: "GallerySnapshot", source_id: str | None = None) -> "Zone":
    """Parse a --zone value: NAME=x,y,w,h, or the name of a stored zone, preferably one of `source_id`."""
    from edgefsl.imaging.geometry import Zone

    try:
        if "," in text and not is_stored_zone(text, snapshot):
            return Zone.parse_spec(text)
        return snapshot.get_zone(text, source_id)
    except InputError as error:
        raise typer.BadParameter(str(error), param_hint="--zone") from None


def is_stored_zone(name: str, snapshot: "GallerySnapshot") -> bool:
    return any(zone.name == name for zone in snapshot.zones)


def format_gallery_command(subcommand: str, options: Mapping[str, object], gallery_path: Path | None) -> str:
    """Format a shell command that applies `edgefsl gallery SUBCOMMAND` to `gallery_path`. None values are omitted."""
    arguments = ["edgefsl", "gallery", subcommand]
    for name, value in {**options, "gallery": gallery_path}.items():
        if value is not None:
            arguments += [f"--{name}", str(value)]
    return shlex.join(arguments)


def format_class_name(label: str | None) -> str:
    """Format `label` as `format_label` does, and also quote a name that could be read as the background."""
    from edgefsl.recognizer.labels import format_label

    return f'"{label}"' if label and label.strip('"').casefold() == "background" else format_label(label)


def format_class_counts(counts: Mapping[str, int]) -> str:
    return ", ".join(f"{format_class_name(name)} ({count})" for name, count in counts.items())


def format_count(count: int, noun: str) -> str:
    """Format `count` with `noun` in the singular or plural: "1 class", "2 classes"."""
    if count == 1:
        return f"1 {noun}"
    return f"{count} {noun}es" if noun.endswith("s") else f"{count} {noun}s"


def reject_urls(paths: Iterable[Path], command: str) -> None:
    """Raise a usage error if one of `paths` is a URL, which a "no such file" error would print with its credentials."""
    for path in paths:
        if re.match(r"[A-Za-z][\w+.-]+:/", path.as_posix()) and not os.path.lexists(path):
            raise typer.BadParameter(f"expected a file or directory, got a URL. Use `edgefsl {command} --source URL`.")
