"""Terminal output: results go to stdout; progress, warnings and errors go to stderr."""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from rich.cells import cell_len
from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn
from rich.table import Column, Table
from rich.text import Text

from edgefsl.progress import ProgressTracker


class OutputStream:
    """The rich console of stdout or stderr."""

    def __init__(self, is_stderr: bool) -> None:
        # Markup and emoji codes are disabled, so that a class named "[red]" or ":mug:" prints verbatim.
        self.console = Console(markup=False, emoji=False, highlight=False, soft_wrap=True, stderr=is_stderr)

    def print(self, text: str, style: str | None = None) -> None:
        """Print `text`: in `style` on a terminal, and otherwise verbatim, which is far faster than rendering it."""
        if self.console.is_terminal:
            self.console.print(text, style=style)
        else:
            print(text, file=self.console.file, flush=True)


stdout, stderr = OutputStream(is_stderr=False), OutputStream(is_stderr=True)


def print_warning(message: str) -> None:
    stderr.print(f"warning: {message}", style="yellow")


def print_error(message: str) -> None:
    stderr.print(f"error: {message}", style="red")


def print_json(record: Mapping[str, object]) -> None:
    print(json.dumps(record, allow_nan=False), flush=True)


def format_row(cells: Sequence[str], column_widths: Sequence[int]) -> str:
    """Join `cells`, padding all but the last to `column_widths`, in terminal cells."""
    padded_cells = [
        cell + " " * (width - cell_len(cell)) for cell, width in zip(cells[:-1], column_widths, strict=True)
    ]
    return "  ".join([*padded_cells, cells[-1]])


def print_table(rows: Iterable[Mapping[str, object]]) -> None:
    """Print `rows`, if any, under the keys of the first. Only a terminal wraps cells; a pipe gets one line per row."""
    if not (records := list(rows)):
        return
    header, body = list(records[0]), [[str(value) for value in record.values()] for record in records]
    if stdout.console.is_terminal:
        table = Table(*(Column(key, overflow="fold") for key in header), box=None, pad_edge=False)
        for cells in body:
            table.add_row(*map(Text, cells))
        stdout.console.print(table)
    else:
        column_widths = [max(map(cell_len, column)) for column in zip(header, *body, strict=True)][:-1]
        stdout.print("\n".join(format_row(cells, column_widths) for cells in [header, *body]))


@contextmanager
def open_progress_bars() -> Iterator[Progress]:
    """Yield transient progress bars on stderr. They are disabled unless it is a terminal."""
    columns = TextColumn("{task.description}", markup=False), BarColumn(), TaskProgressColumn(), TimeRemainingColumn()
    console = stderr.console
    with Progress(
        *columns, console=console, transient=True, redirect_stdout=False, disable=not console.is_terminal
    ) as progress_bars:
        yield progress_bars


@contextmanager
def open_progress_tracker() -> Iterator[ProgressTracker]:
    """Yield a `ProgressTracker` that shows one progress bar per loop."""
    with open_progress_bars() as progress_bars:

        def track_items(items: Sequence[Any], title: str) -> Iterable[Any]:
            task_id = progress_bars.add_task(title, total=len(items))
            for item in items:
                yield item
                progress_bars.advance(task_id)
            progress_bars.remove_task(task_id)

        yield track_items
