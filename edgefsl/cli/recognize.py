"""edgefsl recognize"""

import functools
from dataclasses import asdict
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
)
from edgefsl.cli.output import format_row, print_json, stdout

if TYPE_CHECKING:
    from edgefsl.recognizer.file_inference import FrameResult


def recognize(
    paths: PathsArgument,
    output_directory: SaveOption = None,
    zone_specs: Annotated[
        list[str] | None,
        typer.Option(
            "--zone", metavar="NAME[=x,y,w,h]", help="Classify only this box or stored zone. May be repeated."
        ),
    ] = None,
    whole_frame: WholeFrameOption = False,
    top_k: Annotated[
        int | None, typer.Option(min=1, metavar="K", help="Also list the K nearest classes, with their similarities.")
    ] = None,
    gallery_path: GalleryOption = None,
    model: ModelOption = None,
    matcher: MatcherOption = None,
    tolerance: ToleranceOption = None,
    engine: EngineOption = None,
    as_json: JsonOption = False,
) -> None:
    """Classify each image, and each frame of a video, as an enrolled class or as unknown."""
    from edgefsl.recognizer.file_inference import recognize_files

    with open_file_results(
        functools.partial(recognize_files, top_k=top_k),
        paths,
        output_directory=output_directory,
        zone_specs=zone_specs,
        whole_frame=whole_frame,
        gallery_path=gallery_path,
        model=model,
        matcher=matcher,
        tolerance=tolerance,
        engine=engine,
    ) as (class_names, results):
        label_width = max(cell_len(format_class_name(label)) for label in [*class_names, None])
        column_widths = label_width, label_width, len("score")
        if not as_json:
            stdout.print(format_row(("label", "nearest", "score", "source"), column_widths), style="bold")
        for result in results:
            if as_json:
                _print_records(result)
            else:
                _print_rows(result, column_widths)


def _print_records(result: "FrameResult") -> None:
    for _, match in result.matches:
        fields = {key: value for key, value in asdict(match).items() if key != "candidates" or value}
        print_json(get_source_fields(result) | fields)


def _print_rows(result: "FrameResult", column_widths: tuple[int, ...]) -> None:
    from edgefsl.recognizer.labels import format_score

    for _, match in result.matches:
        nearest = format_class_name(match.nearest) if match.nearest else ""
        score = format_score(match.score, match.threshold)
        cells = format_class_name(match.label), nearest, score, format_source(result, match.zone)
        stdout.print(format_row(cells, column_widths), style="green" if match.label else "dim")
        for name, similarity in match.candidates:
            cells = "", format_class_name(name), "", f"similarity {similarity:.2f}"
            stdout.print(format_row(cells, column_widths), style="dim")
