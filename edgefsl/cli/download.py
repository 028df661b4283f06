"""edgefsl download"""

from pathlib import Path
from typing import Annotated

import typer

from edgefsl.cli.output import print_warning, stderr, stdout
from edgefsl.errors import ModelError


def download(
    name: Annotated[str, typer.Argument(help="A pretrained model, or detector: the proposal network.")] = "fast",
    output_directory: Annotated[
        Path | None, typer.Option("--out", metavar="DIR", help="Also write the model directory here.")
    ] = None,
) -> None:
    """Download a pretrained model and the detector to the cache, or write one's directory for an offline device."""
    from edgefsl.models.directory import require_empty_directory
    from edgefsl.models.pretrained import DETECTOR, PRETRAINED_MODELS

    models = PRETRAINED_MODELS | {DETECTOR.name: DETECTOR}
    if name not in models:
        raise typer.BadParameter(f"expected one of {', '.join(models)}; got {name!r}.", param_hint="NAME")
    if output_directory:
        require_empty_directory(output_directory)
    model = models[name]
    graph, manifest = model.load_graph()
    if output_directory:
        model.write_directory(output_directory, graph, manifest)
    stdout.print(str(output_directory or model.cache_directory))
    if model is DETECTOR:
        return
    if output_directory:
        stderr.print(f"Detection also needs: edgefsl download {DETECTOR.name} --out DIR", style="dim")
        return
    try:
        DETECTOR.load_graph()  # from the same published weights
    except ModelError as error:
        print_warning(f"detection is not available: {error}")
