"""edgefsl serve"""

from typing import Annotated

import typer

from edgefsl.cli.live_options import LiveOptions, add_live_options, build_settings, run_until_signal
from edgefsl.cli.output import stderr


@add_live_options
def serve(
    options: LiveOptions,
    host: Annotated[
        str | None,
        typer.Option(
            metavar="ADDRESS", help="Default: 127.0.0.1. With 0.0.0.0, other devices can connect, with a token."
        ),
    ] = None,
    port: Annotated[int | None, typer.Option(min=0, max=65_535, help="Default: 8765. 0 selects a free port.")] = None,
) -> None:
    """Like run, with a web console for monitoring and enrollment, and an HTTP API. Default source: camera 0."""
    settings = build_settings(options, has_console=True, host=host, port=port)

    from edgefsl.server.runner import run_server

    with (
        run_until_signal(settings, options.as_json, has_console=True) as monitor,
        run_server(monitor, settings.console) as urls,
    ):
        for url in urls:
            stderr.print(f"Console: {url}", style="bold")
        monitor.run_loop()
