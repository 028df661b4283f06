"""edgefsl detect"""

from collections import Counter
from collections.abc import Iterable
from typing import TYPE_CHECKING, Annotated

import typer
from rich.cells import cell_len

from edgefsl.cli.file_results import PathsArgument, SaveOption, format_source, get_source_fields, open_file_results
from edgefsl.cli.options import (
    EngineOption,
    GalleryOption,
    JsonOption,
    MatcherOption,
    ModelOption,
    ToleranceOption,
    WholeFrameOption,
    format_class_name,
    format_count,
)
from edgefsl.cli.output import format_row, print_json, stdout

if TYPE_CHECKING:
    from edgefsl.recognizer.file_inference import FrameResult
    from edgefsl.recognizer.results import Detection


def detect(
    paths: PathsArgument,
    output_directory: SaveOption = None,
    zone_specs: Annotated[
        list[str] | None,
        typer.Option(
            "--zone",
            metavar="NAME[=x,y,w,h]",
            help="Keep only the objects whose center is in this box or stored zone. May be repeated.",
        ),
    ] = None,
    whole_frame: WholeFrameOption = False,
    gallery_path: GalleryOption = None,
    model: ModelOption = None,
    matcher: MatcherOption = None,
    tolerance: ToleranceOption = None,
    engine: EngineOption = None,
    as_json: JsonOption = False,
) -> None:
    """Find, label and count the objects in each image, and in each frame of a video."""
    from edgefsl.recognizer.file_inference import detect_files

    with open_file_results(
        detect_files,
        paths,
        output_directory=output_directory,
        zone_specs=zone_specs,
        whole_frame=whole_frame,
        gallery_path=gallery_path,
        model=model,
        matcher=matcher,
        tolerance=tolerance,
        engine=engine,
    ) as (_, results):
        if as_json:
            for result in results:
                records = [_build_record(detection, result) for detection in result.detections]
                print_json(get_source_fields(result) | {"detections": records})
        else:
            _print_results(results)


def format_label_counts(counts: Counter[str | None]) -> str:
    """Format `counts` as "3 objects: nut (2), unknown (1)", with the classes by name and None last."""
    if not counts:
        return "no objects"
    labels = sorted(counts, key=lambda label: (label is None, label))
    entries = ", ".join(f"{format_class_name(label)} ({counts[label]})" for label in labels)
    return f"{format_count(counts.total(), 'object')}: {entries}"


def _build_record(detection: "Detection", result: "FrameResult") -> dict[str, object]:
    record = vars(detection) | {"box": list(detection.box)}
    if result.zones:
        record["zones"] = [zone.name for zone in result.zones if zone.contains_center(detection.box)]
    return record


def _print_results(results: Iterable["FrameResult"]) -> None:
    """Print the counts of each result, and an image's boxes. The total omits videos, whose frames repeat objects."""
    total_counts: Counter[str | None] = Counter()
    image_count = 0
    for result in results:
        for zone in result.zones or (None,):
            detections = [found for found in result.detections if zone is None or zone.contains_center(found.box)]
            counts = format_label_counts(Counter(detection.label for detection in detections))
            source = format_source(result, zone.name if zone else None)
            stdout.print(f"{source}: {counts}", style="bold" if result.frame is None else None)
            if detections and result.frame is None:
                _print_boxes(detections)
        if result.frame is None:
            total_counts.update(detection.label for detection in result.detections)
            image_count += 1
    if image_count > 1:
        stdout.print(f"\nTotal of {image_count} images: {format_label_counts(total_counts)}", style="bold")


def _print_boxes(detections: list["Detection"]) -> None:
    header = "label", "nearest", "score", "x,y,width,height"
    rows = [
        (
            format_class_name(detection.label),
            format_class_name(detection.nearest) if detection.nearest else "",
            f"{detection.score:.2f}",
            ",".join(f"{value:.0f}" for value in detection.box),
        )
        for detection in detections
    ]
    column_widths = [max(map(cell_len, column)) for column in zip(header, *rows, strict=True)][:-1]
    stdout.print("  " + format_row(header, column_widths))
    for detection, cells in zip(detections, rows, strict=True):
        stdout.print("  " + format_row(cells, column_widths), style="green" if detection.label else "dim")
