"""What `recognize` and `detect` share: opening the gallery, parsing zones, reporting bad files and saving copies."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from edgefsl.cli.options import is_stored_zone, parse_zone, reject_urls
from edgefsl.cli.output import print_error
from edgefsl.errors import GalleryError

if TYPE_CHECKING:
    from edgefsl.recognizer.file_inference import FileFailure, FrameResult

PathsArgument = Annotated[list[Path], typer.Argument(metavar="PATH...", help="Images, videos, or directories of them.")]
SaveOption = Annotated[
    Path | None, typer.Option("--save", metavar="DIR", help="Write annotated copies into this directory.")
]


@contextmanager
def open_file_results(
    infer_files: Callable[..., Iterator["FrameResult | FileFailure"]],
    paths: Sequence[Path],
    *,
    output_directory: Path | None,
    zone_specs: Sequence[str] | None,
    whole_frame: bool,
    gallery_path: Path | None,
    model: str | None,
    matcher: str | None,
    tolerance: float | None,
    engine: str | None,
) -> Iterator[tuple[list[str], Iterator["FrameResult"]]]:
    """Yield the gallery's class names, and the results of `infer_files` (`recognize_files` or `detect_files`).

    An unreadable file is reported and skipped, and makes the command exit with 1 at the end of the block.
    """
    from edgefsl.api import Recognizer
    from edgefsl.gallery.shots import sanitize_text
    from edgefsl.recognizer.annotation_writer import AnnotationWriter
    from edgefsl.recognizer.file_inference import FileFailure, expand_paths

    reject_urls(paths, "run")
    has_failure = False
    with ExitStack() as stack:
        recognizer = Recognizer.open(
            gallery_path, model, matcher=matcher, tolerance=tolerance, engine=engine or "auto", create=False
        )
        stack.enter_context(recognizer)
        if not (class_names := list(recognizer.classes())):
            raise GalleryError.create_empty_error(recognizer.gallery.path)
        snapshot = recognizer.get_current_snapshot()
        # A stored name stays a string, so that each video gets its own zone of that name.
        given_zones = [
            spec if is_stored_zone(spec, snapshot) else parse_zone(spec, snapshot) for spec in zone_specs or ()
        ]
        zones = given_zones if given_zones or whole_frame else None
        writer = stack.enter_context(closing(AnnotationWriter(output_directory))) if output_directory else None

        def iterate_results() -> Iterator["FrameResult"]:
            nonlocal has_failure
            for result in infer_files(recognizer, expand_paths(paths), zones, keep_images=writer is not None):
                if isinstance(result, FileFailure):
                    print_error(sanitize_text(result.message))
                    has_failure = True
                    continue
                yield result
                if writer:
                    writer.write_result(result)

        yield class_names, iterate_results()
    if has_failure:
        raise typer.Exit(1)


def get_source_fields(result: "FrameResult") -> dict[str, object]:
    """Return the JSON fields that identify the image or video frame of `result`."""
    return {"source": str(result.source)} | ({} if result.frame is None else {"frame": result.frame})


def format_source(result: "FrameResult", zone_name: str | None = None) -> str:
    from edgefsl.gallery.shots import sanitize_text

    source = str(result.source) if result.frame is None else f"{result.source}, frame {result.frame}"
    return sanitize_text(f"{source}, zone {zone_name}" if zone_name else source)
