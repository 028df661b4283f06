"""Output to a pipe is verbatim; output to a terminal is styled."""

import io

from rich.console import Console

from edgefsl.cli import output

LONG_NAME = "[red]基板 :mug: " * 200 + "end"


def test_piped_lines_are_neither_wrapped_nor_styled(capsys):
    output.stdout.print(LONG_NAME, style="green")
    assert capsys.readouterr() == (f"{LONG_NAME}\n", "")


def test_a_piped_table_has_one_aligned_line_per_row(capsys):
    output.print_table(
        [{"name": "基板", "note": LONG_NAME}, *({"name": index, "note": "-"} for index in range(100_000))]
    )
    lines = capsys.readouterr().out.splitlines()
    assert (len(lines), lines[:3]) == (100_002, ["name   note", f"基板   {LONG_NAME}", "0      -"])


def test_a_terminal_gets_styles_and_wrapped_cells(monkeypatch):
    console = Console(file=io.StringIO(), force_terminal=True, color_system="standard", no_color=False, width=40)
    monkeypatch.setattr(output.stdout, "console", console)
    output.stdout.print("gear", style="green")
    output.print_table([{"name": "x" * 100}])
    assert "\x1b[32mgear" in console.file.getvalue()
    assert console.file.getvalue().count("x" * 40) == 2
