"""The output of `edgefsl evaluate --annotations`."""

from dataclasses import asdict
from typing import TYPE_CHECKING

import typer

from edgefsl.cli import output
from edgefsl.cli.options import format_class_counts, format_class_name, format_count

if TYPE_CHECKING:
    from edgefsl.evaluation.scene_report import SceneReport

_MAX_PRINTED_MISCOUNTS = 10


def print_scene_report(report: "SceneReport", as_json: bool) -> None:
    """Print `report`, and exit with 1 if an image was unreadable."""
    for message in report.unreadable:
        output.print_error(message)
    if as_json:
        fields = asdict(report)
        output.print_json(fields.pop("metrics") | fields)
    else:
        _print_text(report)
    if report.unreadable:
        raise typer.Exit(1)


def _print_text(report: "SceneReport") -> None:
    from edgefsl.gallery.shots import sanitize_text

    metrics = report.metrics
    output.print_table(
        {
            "class": format_class_name(row.name) + ("" if row.enrolled else " (not enrolled)"),
            "boxes": row.boxes,
            "AP50": _format_rate(row.ap50),
            "precision": _format_rate(row.precision),
            "recall": _format_rate(row.recall),
            "exact counts": _format_rate(row.exact_counts),
            "missed": row.missed,
            "unknown": row.unknown,
            "mislabeled as": format_class_counts(row.confused_with),
        }
        for row in metrics.classes
    )
    output.stdout.print(
        f"\nOn {format_count(metrics.scenes, 'scene')} with {format_count(metrics.boxes, 'object')} of enrolled "
        f"classes, AP50 is {_format_rate(metrics.ap50)}.\nAt tolerance {report.tolerance:g}, precision is "
        f"{_format_rate(metrics.precision)} and recall {_format_rate(metrics.recall)}. "
        f"Every count is exact in {_format_rate(metrics.exact_counts)} of the scenes."
    )
    for miscount in report.miscounts[:_MAX_PRINTED_MISCOUNTS]:
        differences = ", ".join(
            f"{format_class_name(name)} {miscount.found[name]} instead of {count}"
            for name, count in miscount.expected.items()
        )
        output.stdout.print(f"  {sanitize_text(miscount.source)}: {differences}", style="dim")
    if (omitted_count := len(report.miscounts) - _MAX_PRINTED_MISCOUNTS) > 0:
        output.stdout.print(f"  ... and {omitted_count} more, which --json lists.", style="dim")


def _format_rate(percentage: float | None) -> str:
    return "-" if percentage is None else f"{percentage:.1f}%"
