"""A scatter plot of error against latency, as SVG."""

import importlib.util
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import cycle
from pathlib import Path

from edgefsl.errors import EdgeFSLError
from edgefsl.filesystem import write_atomically
from edgefsl.gallery.shots import sanitize_text

_MARKERS = "os^Dv<>P"


@dataclass(frozen=True)
class PlotPoint:
    label: str
    group: str  # points of one group share a color
    p50: float  # milliseconds
    p95: float
    error: float  # percent


def require_matplotlib() -> None:
    if importlib.util.find_spec("matplotlib") is None:
        raise EdgeFSLError("--plot needs matplotlib. In the edgefsl repository, run: pip install '.[plot]'")


def draw_plot(points: Sequence[PlotPoint], caption: str, output_path: Path) -> None:
    """Draw each point at its p50 latency, with a line to its p95, and list the points in a legend below the axes."""
    require_matplotlib()
    import matplotlib
    from matplotlib.figure import Figure
    from matplotlib.ticker import LogFormatter

    # Labels contain user-supplied names, so `$` is literal. SVG text elements keep them searchable.
    with matplotlib.rc_context({"text.parse_math": False, "svg.fonttype": "none"}):
        figure = Figure(figsize=(8, 4.5 + 0.25 * len(points)), layout="constrained")
        figure.suptitle("Error against latency: lower left is better")
        axes = figure.subplots()
        axes.set_title(sanitize_text(caption), fontsize="small", wrap=True)
        groups = list(dict.fromkeys(point.group for point in points))
        handles, labels = [], []
        for point, marker in zip(points, cycle(_MARKERS)):
            color = f"C{groups.index(point.group)}"
            axes.plot([point.p50, point.p95], [point.error, point.error], color=color)
            handles += axes.plot(point.p50, point.error, marker, color=color, clip_on=False)
            labels.append(sanitize_text(f"{point.label}: {point.p50:.2f} ms, {point.error:.1f}%"))
        axes.set(xscale="log", xlabel="latency (ms): p50, with a line to p95", ylabel="error (%)")
        axes.set_ylim(0, max(1, 1.1 * max(point.error for point in points)))
        axes.xaxis.set_major_formatter("{x:g}")
        axes.xaxis.set_minor_formatter(LogFormatter(minor_thresholds=(2, 0.5)))
        axes.grid(which="both", alpha=0.3)
        figure.legend(handles, labels, loc="outside lower left", frameon=False)
        with write_atomically(output_path) as temporary_path:
            figure.savefig(temporary_path, format="svg")
