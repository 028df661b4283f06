"""edgefsl train"""

import importlib.util
import shlex
from collections.abc import Callable
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from edgefsl.cli import output
from edgefsl.cli.options import JsonOption
from edgefsl.errors import EdgeFSLError

if TYPE_CHECKING:
    from edgefsl.export.from_torch.tuned import TuningReport
    from edgefsl.training.pretrained_recipe import PretrainedRecipe
    from edgefsl.training.recipe import Recipe


def train(
    recipe_path: Annotated[
        Path | None, typer.Argument(metavar="RECIPE", help="A TOML recipe. Options override its values.")
    ] = None,
    start_model: Annotated[
        str | None,
        typer.Option("--from", metavar="MODEL", help="Fine-tune fast or accurate, and write a model directory."),
    ] = None,
    method: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="A few-shot method, such as protonet. An unknown name prints the list."),
    ] = None,
    data_directory: Annotated[
        Path | None,
        typer.Option(
            "--data", metavar="DIR", help="A directory of class directories, one with train/ val/ test/, or Omniglot."
        ),
    ] = None,
    backbone: Annotated[
        str | None,
        typer.Option(help="conv4, resnet12, fast, accurate or a timm model. Default: a pretrained MobileNetV4."),
    ] = None,
    settings: Annotated[
        list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="Any recipe key, as episodes.steps=500.")
    ] = None,
    output_path: Annotated[
        Path | None,
        typer.Option("--out", help="The checkpoint or model directory to write. Default: named after the recipe."),
    ] = None,
    restart: Annotated[bool, typer.Option("--restart", help="Start from step 0, replacing an earlier run.")] = False,
    device: Annotated[str, typer.Option(help="auto, cpu, cuda or cuda:N.")] = "auto",
    as_json: JsonOption = False,
) -> None:
    """Fine-tune a pretrained model, or meta-train a few-shot method. Run the same command again to resume it."""
    if recipe_path is None and not settings and ((method or start_model) is None or data_directory is None):
        raise typer.BadParameter("Give a recipe, or --data with --from or --method.")
    require_train_extra()
    from edgefsl.config_files import read_toml
    from edgefsl.training.pretrained_recipe import parse_pretrained_recipe
    from edgefsl.training.recipe import parse_recipe, parse_setting

    table, overrides = read_toml(recipe_path) if recipe_path else {}, dict(map(parse_setting, settings or []))
    if start_model is not None:
        overrides["from"] = start_model
    if {"model", "from"} & {*table, *overrides}:
        if method or backbone:
            raise typer.BadParameter("--from, like a recipe with `from` or `model`, takes no --method or --backbone.")
        if data_directory:
            overrides["data"] = str(data_directory)
        pretrained_recipe = parse_pretrained_recipe(table, recipe_path, overrides)
        default_directory = Path(f"{recipe_path.stem}-model" if recipe_path else f"{pretrained_recipe.model}-tuned")
        _train_pretrained_model(pretrained_recipe, output_path or default_directory, device, restart, as_json)
        return
    options = {"method.name": method, "data.path": data_directory, "backbone.name": backbone}
    method_recipe = parse_recipe(
        table, recipe_path, overrides | {key: str(value) for key, value in options.items() if value}
    )
    default_path = Path(f"{recipe_path.stem if recipe_path else method_recipe.method.name}.safetensors")
    _train_method(method_recipe, output_path or default_path, device, restart, as_json)


def _train_method(recipe: "Recipe", output_path: Path, device: str, restart: bool, as_json: bool) -> None:
    from edgefsl.training.pipeline import train_method
    from edgefsl.training.trainer import create_training_context

    with (
        output.open_progress_tracker() as track_progress,
        create_training_context(device, track_progress, output.stderr.print) as context,
    ):
        metadata = train_method(recipe, output_path, context, restart).metadata
    if context.distributed.rank:
        return
    score = metadata.scores[0]
    if as_json:
        output.print_json({"checkpoint": str(output_path), "seconds": metadata.training.seconds, **score.model_dump()})
    else:
        output.stdout.print(
            f"{output_path}: {score}\nTest it with: edgefsl evaluate {output_path} --data {recipe.data.path}"
        )


def _train_pretrained_model(
    recipe: "PretrainedRecipe", output_directory: Path, device: str, restart: bool, as_json: bool
) -> None:
    from edgefsl.export.from_torch.detector import write_detector_directory
    from edgefsl.export.from_torch.pretrained import write_trained_model
    from edgefsl.export.from_torch.tuned import write_tuned_model
    from edgefsl.models.directory import require_empty_directory
    from edgefsl.models.pretrained import DETECTOR, PRETRAINED_MODELS
    from edgefsl.training.detector.pipeline import train_detector
    from edgefsl.training.projection.pipeline import train_projection
    from edgefsl.training.trainer import create_training_context
    from edgefsl.training.tuning.pipeline import tune_network
    from edgefsl.training.tuning.recipe import TuningRecipe

    require_empty_directory(output_directory)
    resume_path = Path(f"{output_directory.resolve()}.resume")
    with (
        output.open_progress_tracker() as track_progress,
        create_training_context(device, track_progress, output.stderr.print) as context,
    ):
        write_directory: Callable[[], TuningReport | None]
        if isinstance(recipe, TuningRecipe):
            tuning_result = tune_network(recipe, resume_path, context, restart)
            write_directory = partial(write_tuned_model, output_directory, recipe, tuning_result)
        elif recipe.model == "detector":
            network = train_detector(recipe, resume_path, context, restart)
            write_directory = partial(write_detector_directory, output_directory, network, Path(recipe.data))
        else:
            result = train_projection(recipe, resume_path, context, restart)
            write_directory = partial(write_trained_model, output_directory, recipe, result)
    if context.distributed.rank:
        return
    report = write_directory()
    resume_path.unlink()
    if as_json:
        output.print_json({"model": str(output_directory), **(asdict(report) if report else {})})
        return
    if report:
        output.stdout.print(_format_tuning_report(report, recipe.model))
    usage = PRETRAINED_MODELS.get(recipe.model, DETECTOR).directory_syntax.format(shlex.quote(str(output_directory)))
    output.stdout.print(f"{output_directory} is a model directory. Use it with {usage}")


def _format_tuning_report(report: "TuningReport", start_model: str) -> str:
    scores = (
        f"{report.ways}-way {report.shots}-shot error on {report.held_out_classes} held-out classes: "
        f"{start_model} {report.start_error:.1f}%, fine-tuned {report.tuned_error:.1f}%."
    )
    if report.is_tuned:
        return scores
    return f"{scores}\nFine-tuning gave no measurable gain, so the result is {start_model}, unchanged."


def require_train_extra() -> None:
    if missing_packages := [name for name in ("torch", "timm", "matplotlib") if importlib.util.find_spec(name) is None]:
        raise EdgeFSLError(
            f"This command needs {', '.join(missing_packages)}. In the edgefsl repository, run: pip install '.[train]'"
        )
