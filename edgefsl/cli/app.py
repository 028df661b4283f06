"""The `edgefsl` program: command registration, logging and error reporting."""

import io
import logging
import sys
from importlib.metadata import version
from typing import Annotated

import typer

from edgefsl.cli import gallery
from edgefsl.cli.bench import bench
from edgefsl.cli.build import build
from edgefsl.cli.calibrate import calibrate
from edgefsl.cli.choices import CommandWithChoices
from edgefsl.cli.demo import demo
from edgefsl.cli.detect import detect
from edgefsl.cli.doctor import doctor
from edgefsl.cli.download import download
from edgefsl.cli.enroll import enroll
from edgefsl.cli.evaluate import evaluate
from edgefsl.cli.export import export
from edgefsl.cli.output import print_error, print_warning, stderr
from edgefsl.cli.recognize import recognize
from edgefsl.cli.run import run
from edgefsl.cli.serve import serve
from edgefsl.cli.train import train
from edgefsl.errors import EdgeFSLError
from edgefsl.imaging.opencv_logging import silence_opencv_logs

COMMANDS = (
    demo,
    enroll,
    recognize,
    detect,
    run,
    serve,
    download,
    train,
    evaluate,
    export,
    calibrate,
    build,
    bench,
    doctor,
)


def create_app() -> typer.Typer:
    app = typer.Typer(
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    app.callback()(_handle_global_options)
    for command in COMMANDS:
        app.command(cls=CommandWithChoices)(command)
    app.add_typer(gallery.app, name="gallery")
    return app


def _print_version(is_requested: bool) -> None:
    if is_requested:
        print(f"edgefsl {version('edgefsl')}")
        raise typer.Exit


def _handle_global_options(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """Few-shot recognition: enroll a class from a few images, then recognize it. Start with: edgefsl demo"""


class _StderrHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        if record.levelno >= logging.WARNING:
            print_warning(record.getMessage())
        else:
            stderr.print(record.getMessage(), style="dim")


_LOG_HANDLER = _StderrHandler()


def main() -> None:
    silence_opencv_logs()  # they duplicate edgefsl's errors
    if isinstance(sys.stdout, io.TextIOWrapper):  # escape characters that the locale cannot encode, as stderr does
        sys.stdout.reconfigure(errors="backslashreplace")
    logging.getLogger("edgefsl").addHandler(_LOG_HANDLER)
    logging.getLogger("edgefsl").setLevel(logging.INFO)
    try:
        create_app()()
    except EdgeFSLError as error:
        _exit_with_error(str(error))
    except OSError as error:
        _exit_with_error(f"{error.filename}: {error.strerror}." if error.filename else str(error))
    except MemoryError:
        _exit_with_error("there is not enough memory for this command. Use fewer or smaller images.")


def _exit_with_error(message: str) -> None:
    print_error(message)
    sys.exit(1)
