"""edgefsl doctor"""

from dataclasses import asdict
from typing import Annotated

import typer

from edgefsl.cli.options import JsonOption
from edgefsl.cli.output import print_json, stdout

_STYLE_BY_STATUS = {"ok": "green", "note": "yellow", "problem": "red"}


def doctor(
    model: Annotated[str, typer.Option(metavar="NAME|DIR", help="The model that the self-test runs.")] = "fast",
    # Not EngineOption, whose validation imports ONNX Runtime: this command must run where that import fails.
    engine: Annotated[str, typer.Option(metavar="NAME", help="The engine that the self-test runs.")] = "auto",
    as_json: JsonOption = False,
) -> None:
    """Check this machine: versions, GPU, power mode and cameras, and the engine's outputs."""
    from edgefsl.doctor import run_diagnostics

    has_problem = False
    for finding in run_diagnostics(model, engine):
        has_problem |= finding.status == "problem"
        if as_json:
            print_json(asdict(finding))
            continue
        stdout.print(f"{finding.status:9}{finding.check:13}{finding.found}", style=_STYLE_BY_STATUS[finding.status])
        if finding.fix:
            stdout.print(" " * 22 + finding.fix)
    if has_problem:
        raise typer.Exit(1)
