"""edgefsl calibrate"""

from contextlib import ExitStack
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Annotated, Literal

import typer

from edgefsl.cli import output
from edgefsl.cli.options import JsonOption


def calibrate(
    model: Annotated[str, typer.Argument(metavar="MODEL", help="A pretrained model, or an fp32 model directory.")],
    output_directory: Annotated[Path, typer.Option("--out", metavar="DIR", help="The new model directory.")],
    image_directory: Annotated[
        Path | None,
        typer.Option("--images", metavar="DIR", help="Representative images, ideally in one subdirectory per class."),
    ] = None,
    gallery_path: Annotated[
        Path | None, typer.Option("--gallery", metavar="FILE", help="Use this gallery's shots instead.")
    ] = None,
    recipe_path: Annotated[
        Path | None,
        typer.Option("--recipe", metavar="FILE", help="Such as calibration/entropy.toml. Options override its values."),
    ] = None,
    method: Annotated[
        Literal["min-max", "percentile", "entropy"] | None,
        typer.Option(help="How activation ranges are chosen. Default: percentile."),
    ] = None,
    max_loss: Annotated[
        float | None,
        typer.Option(min=0, max=100, help="The maximum loss of few-shot accuracy, in points. Default: 1.5."),
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Quantize a model to INT8. Sensitive layers stay in float, and too large an accuracy loss is an error."""
    if (image_directory is None) == (gallery_path is None):
        raise typer.BadParameter("give either --images or --gallery.")
    from edgefsl.config_files import read_config
    from edgefsl.gallery.store import Gallery
    from edgefsl.quantization import samples
    from edgefsl.quantization.calibration import calibrate_model
    from edgefsl.quantization.config import CalibrationConfig

    config = read_config(recipe_path, CalibrationConfig, method=method, max_loss=max_loss)
    with ExitStack() as stack:
        if image_directory:
            load_samples = partial(samples.load_directory_samples, image_directory, seed=config.seed)
        else:
            gallery = stack.enter_context(Gallery(gallery_path, create=False))
            load_samples = partial(samples.load_gallery_samples, gallery, seed=config.seed)
        track_progress = stack.enter_context(output.open_progress_tracker())
        report = calibrate_model(model, load_samples, output_directory, config, track_progress)
    if as_json:
        output.print_json({"folder": str(output_directory), "method": config.method, **asdict(report)})
        return
    task = "classes" if report.labelled else "images, each against its own augmentations"
    output.stdout.print(
        f"{output_directory}: {report.int8_layers} layers in INT8 and {len(report.float_layers)} in float, "
        f"by {config.method}.\n"
        f"One-shot accuracy among {report.ways} {task}, over {report.episodes} episodes: "
        f"{report.before:.2f}% before, {report.after:.2f}% after."
    )
