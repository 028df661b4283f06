"""edgefsl bench"""

import math
import re
import tempfile
from collections.abc import Mapping
from dataclasses import asdict
from enum import Enum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from edgefsl.cli import output
from edgefsl.cli.choices import create_choice_validator, list_engines
from edgefsl.cli.options import JsonOption, format_count, format_gallery_command
from edgefsl.errors import EdgeFSLError

if TYPE_CHECKING:
    from edgefsl.benchmark.budget import Recommendation
    from edgefsl.benchmark.detection_timing import DetectionTimings
    from edgefsl.benchmark.runner import BenchmarkResult
    from edgefsl.benchmark.timing import Percentiles

_TARGET_PANEL, _WORKLOAD_PANEL, _ACCURACY_PANEL = "Targets (each option may be repeated)", "Workload", "Accuracy"
_MAX_FRAME_SIDE = 8192  # pixels


class PrecisionName(str, Enum):
    fp32 = "fp32"
    fp16 = "fp16"
    int8 = "int8"


def bench(
    models: Annotated[
        list[str] | None,
        typer.Option(
            "--model",
            metavar="NAME|PATH",
            help="A pretrained model, a model directory, a checkpoint or timm:NAME. Default: the cached pretrained "
            "models.",
            rich_help_panel=_TARGET_PANEL,
        ),
    ] = None,
    engines: Annotated[
        list[str] | None,
        typer.Option(
            "--engine",
            metavar="NAME",
            callback=create_choice_validator(list_engines, "auto", "pytorch"),
            help="auto, {engines} or pytorch. Default: all that are available.",
            rich_help_panel=_TARGET_PANEL,
        ),
    ] = None,
    precisions: Annotated[
        list[PrecisionName] | None,
        typer.Option("--precision", help="Default: those that suit the engine.", rich_help_panel=_TARGET_PANEL),
    ] = None,
    frame_count: Annotated[
        int, typer.Option("--frames", min=1, help="The number of timed frames.", rich_help_panel=_WORKLOAD_PANEL)
    ] = 500,
    frame_size: Annotated[str, typer.Option(metavar="WxH", rich_help_panel=_WORKLOAD_PANEL)] = "640x480",
    camera_count: Annotated[
        int,
        typer.Option(
            "--cameras",
            min=1,
            max=16,
            help="Latency covers one frame of each camera.",
            rich_help_panel=_WORKLOAD_PANEL,
        ),
    ] = 1,
    zone_count: Annotated[
        int,
        typer.Option(
            "--zones", min=0, max=64, help="Zones per camera; 0 is the whole frame.", rich_help_panel=_WORKLOAD_PANEL
        ),
    ] = 0,
    class_count: Annotated[
        int, typer.Option("--classes", min=2, max=4000, help="Classes in the gallery.", rich_help_panel=_WORKLOAD_PANEL)
    ] = 20,
    shot_count: Annotated[
        int, typer.Option("--shots", min=1, max=20, help="Shots per class.", rich_help_panel=_WORKLOAD_PANEL)
    ] = 5,
    with_detection: Annotated[
        bool | None,
        typer.Option(
            "--detect/--no-detect",
            help="Time detection too, and apply --budget to it. Default: without a budget, for each --model or else "
            "for the default model.",
            rich_help_panel=_WORKLOAD_PANEL,
        ),
    ] = None,
    data_directory: Annotated[
        Path | None,
        typer.Option(
            "--data",
            metavar="DIR",
            help="A directory of class directories, one with teach/ and test/, or a directory of such data sets.",
            rich_help_panel=_ACCURACY_PANEL,
        ),
    ] = None,
    episode_count: Annotated[
        int, typer.Option("--episodes", min=1, help="Episodes per data set.", rich_help_panel=_ACCURACY_PANEL)
    ] = 5,
    seed: Annotated[int, typer.Option(min=0, help="The first episode's seed.", rich_help_panel=_ACCURACY_PANEL)] = 0,
    plot_path: Annotated[
        Path | None,
        typer.Option("--plot", metavar="FILE.svg", help="Plot error against latency.", rich_help_panel=_ACCURACY_PANEL),
    ] = None,
    budget_ms: Annotated[
        float | None,
        typer.Option(
            "--budget",
            metavar="MS",
            help="Report which models meet this p95 latency as `edgefsl run` runs them, and recommend one. "
            "Exit with 1 if a --model, or by default the default model, does not.",
        ),
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Measure latency, throughput, memory and accuracy, for each model, engine and precision on this machine."""
    width, height = _parse_frame_size(frame_size)
    if budget_ms is not None and not 0 < budget_ms < math.inf:
        message = f"expected a positive number of milliseconds per frame, such as 33; got {budget_ms:g}."
        raise typer.BadParameter(message, param_hint="--budget")
    if plot_path and (data_directory is None or plot_path.suffix.lower() != ".svg"):
        raise typer.BadParameter(
            "it needs --data for the error rate, and a name that ends in .svg.", param_hint="--plot"
        )
    from edgefsl.benchmark.budget import recommend_result
    from edgefsl.benchmark.machine import describe_machine
    from edgefsl.benchmark.plot import PlotPoint, draw_plot, require_matplotlib
    from edgefsl.benchmark.runner import measure_targets
    from edgefsl.benchmark.target_selection import list_targets, select_detection_targets
    from edgefsl.benchmark.timing import Workload
    from edgefsl.datasets.open_set import read_image_sets
    from edgefsl.evaluation.open_set import OpenSetConfig
    from edgefsl.models.pretrained import DEFAULT_MODEL

    if plot_path:
        require_matplotlib()  # before minutes of measuring
    accuracy_config = OpenSetConfig(read_image_sets(data_directory), episode_count, seed) if data_directory else None
    workload = Workload(width, height, frame_count, class_count, shot_count, camera_count, zone_count)
    machine = describe_machine()
    episode_fields = {"episodes": episode_count, "seed": seed} if accuracy_config else {}
    shared_fields = {"budget_ms": budget_ms, "workload": asdict(workload) | episode_fields, "machine": asdict(machine)}
    requested_models = models or [DEFAULT_MODEL]
    results, error_messages = [], []
    with (
        tempfile.TemporaryDirectory(prefix="edgefsl-bench-") as temporary_directory,
        output.open_progress_tracker() as track_progress,
    ):
        precision_names = [precision.value for precision in precisions or ()]
        targets = list_targets(
            Path(temporary_directory), models or (), engines or (), precision_names, compare=budget_ms is None
        )
        detection_targets = []
        if with_detection:
            detection_targets = select_detection_targets(targets, is_required=True)
        elif with_detection is None and budget_ms is None:  # a large model would add minutes, so it must be requested
            requested_targets = [target for target in targets if target.model in requested_models]
            detection_targets = select_detection_targets(requested_targets, is_required=False)
        for result in measure_targets(targets, workload, accuracy_config, track_progress, detection_targets):
            if isinstance(result, str):
                error_messages.append(result)
            else:
                results.append(result)
    passing_results = [result for result in results if budget_ms is None or result.required_ms <= budget_ms]
    recommendation = None if budget_ms is None else recommend_result(passing_results)
    # A model that was not requested is only a candidate, so the exit status does not depend on the cache's contents.
    error_messages += [
        f"{result.target} takes {result.required_ms:.2f} ms at p95; the budget is {budget_ms:g}."
        for result in results
        if result not in passing_results and result.target.model in requested_models
    ]
    workload_text = f"{width}×{height} frames, {class_count} classes of {shot_count}"
    if camera_count > 1 or zone_count:
        zone_text = f" with {format_count(zone_count, 'zone')} each" if zone_count else ""
        workload_text += f", {format_count(camera_count, 'camera')}{zone_text}"
    if as_json:
        for result in results:
            is_recommended = recommendation is not None and result is recommendation.result
            budget_fields = {"over_budget": result not in passing_results, "recommended": is_recommended}
            output.print_json(result.to_record() | budget_fields | shared_fields)
    elif results:
        output.stdout.print(f"{machine}\n{frame_count} {workload_text}")
        _print_tables(results)
        if budget_ms is not None:
            subject = "detection with few objects" if with_detection else "matching"
            output.stdout.print(f"\nBudget: {budget_ms:g} ms at p95, for {subject}")
            _print_budget_results(results, passing_results, recommendation)
    if results and plot_path:
        points = [
            PlotPoint(
                str(result.target),
                result.target.model,
                result.latency.p50,
                result.latency.p95,
                result.accuracy.error or 0,
            )
            for result in results
            if result.accuracy
        ]
        draw_plot(points, f"{machine}; {workload_text}", plot_path)
        output.stderr.print(f"Plot: {plot_path}")
    if error_messages:
        raise EdgeFSLError("\n".join(error_messages))


def _parse_frame_size(text: str) -> tuple[int, int]:
    match = re.fullmatch(r"(\d{1,4})[x×](\d{1,4})", text.strip().lower())
    if not match or not all(1 <= int(side) <= _MAX_FRAME_SIDE for side in match.groups()):
        message = f"expected a width and a height of up to {_MAX_FRAME_SIDE} pixels, such as 1920x1080; got {text!r}."
        raise typer.BadParameter(message, param_hint="--frame-size")
    return int(match[1]), int(match[2])


def _print_tables(results: list["BenchmarkResult"]) -> None:
    """Print `results` as several tables, each narrow enough for a terminal."""
    summary_rows = [
        {key: getattr(result.target, key) for key in ("model", "engine", "precision")}
        | {"p50": f"{result.latency.p50:.2f} ms"}
        | {
            metric: "-" if percent is None else f"{percent:.1f}%"
            for metric, percent in (asdict(result.accuracy) if result.accuracy else {}).items()
        }
        for result in results
    ]
    latency_rows = [_format_percentiles(result.timings.latency_ms) for result in results]
    decoding_rows = [_format_percentiles(result.timings.decoding_ms) for result in results]
    cost_rows = [
        {f"batch {batch_size}": f"{fps:.0f}/s" for batch_size, fps in result.timings.frames_per_second.items()}
        | {
            "enroll": f"{result.timings.enroll_ms:.0f} ms",
            "cold start": f"{result.cold_start_ms:.0f} ms",
            "memory": f"{result.timings.peak_memory_mb:.0f} MB",
        }
        for result in results
    ]
    detection_rows = [_format_detection(result.detection) if result.detection else {} for result in results]
    tables = {
        "": summary_rows,
        "\nMilliseconds for one frame of every camera: p50 p95 p99": latency_rows,
        "\nThe same, with MJPEG decoding": decoding_rows,
        "\nDetection, in milliseconds for one frame of every camera: p50 p95 p99": detection_rows,
        "\nOther costs": cost_rows,
    }
    for title, rows in tables.items():
        if any(rows):
            output.stdout.print(title)
            output.print_table({"row": row_number} | cells for row_number, cells in enumerate(rows, 1) if cells)


def _format_detection(timings: "DetectionTimings") -> dict[str, str]:
    from edgefsl.benchmark.detection_timing import OBJECT_COUNTS

    columns = {"proposals": "proposals"} | {key: f"{count} objects" for key, count in OBJECT_COUNTS.items()}
    return _format_percentiles({column: timings.latency_ms[key] for key, column in columns.items()}) | {
        "found": ", ".join(f"{count:.1f}" for count in timings.detections.values()),
        "enroll": f"{timings.enroll_ms:.0f} ms",
    }


def _format_percentiles(percentiles_by_column: Mapping[str, "Percentiles"]) -> dict[str, str]:
    return {
        column: " ".join(f"{milliseconds:.2f}" for milliseconds in asdict(percentiles).values())
        for column, percentiles in percentiles_by_column.items()
    }


def _print_budget_results(
    results: list["BenchmarkResult"], passing_results: list["BenchmarkResult"], recommendation: "Recommendation | None"
) -> None:
    output.print_table(
        {
            "row": row_number,
            "target": result.target,
            "p95": f"{result.required_ms:.2f} ms",
            "result": "passes" if result in passing_results else "fails",
        }
        for row_number, result in enumerate(results, 1)
    )
    if recommendation is None:
        output.stdout.print("No model passes as `edgefsl run` runs it. Use fewer cameras or zones, or smaller frames.")
        return
    target = recommendation.result.target
    output.stdout.print(f"Recommended: {target} ({recommendation.reason}).", style="green")
    if target.source == target.model:
        output.stdout.print(f"To use it, run: {format_gallery_command('set', {'model': target.model}, None)}")
    else:
        output.stdout.print(f"To use it, write its {target.precision} model directory with `edgefsl export`.")
