"""edgefsl build"""

from pathlib import Path
from typing import Annotated

import typer

from edgefsl.cli import output
from edgefsl.cli.options import JsonOption


def build(
    model: Annotated[
        str,
        typer.Argument(
            metavar="MODEL", help="A pretrained model, a model directory, a frozen recognizer, or detector."
        ),
    ] = "fast",
    output_path: Annotated[
        Path | None, typer.Option("--out", metavar="FILE", help="Also write the engine to this new file.")
    ] = None,
    image_directory: Annotated[
        Path | None,
        typer.Option("--images", metavar="DIR", help="Also verify on these images, ideally of the enrolled classes."),
    ] = None,
    verify: Annotated[bool, typer.Option(help="Run the engine, and compare it with ONNX Runtime.")] = True,
    rebuild: Annotated[bool, typer.Option("--rebuild", help="Build it again, even if it is in the cache.")] = False,
    json: JsonOption = False,
) -> None:
    """Build a model's TensorRT engine now. Otherwise its first use does."""
    from edgefsl.export.tensorrt_plan import build_engine

    with output.open_progress_bars() as bars:
        tasks = {}

        def report_progress(phase: str, completed_steps: int, step_count: int) -> None:
            if phase not in tasks:
                tasks[phase] = bars.add_task(phase, total=step_count)
            bars.update(tasks[phase], completed=completed_steps)
            if completed_steps >= step_count:
                bars.remove_task(tasks.pop(phase))

        result = build_engine(model, output_path, verify, rebuild, report_progress, image_directory)
    if json:
        record = {"engine": str(result.engine_path), "target": result.target, "verified": verify}
        output.print_json(record | {"images": result.image_count, "labeled": result.labeled_count})
        return
    if not verify:
        status = "It has not been run."
    elif result.image_count:
        status = f"It agrees with ONNX Runtime on synthetic probes and on {result.image_count} of your images."
    else:
        status = "It agrees with ONNX Runtime on synthetic probes."
    output.stdout.print(f"{result.engine_path}\nBuilt for {result.target}. {status}")
    if result.labeled_count == 0:
        output.stdout.print(
            "No probe got a label, so only the result for an unknown class is verified. "
            "To verify labels too, pass --images DIR with images of the enrolled classes."
        )
