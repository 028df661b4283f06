"""edgefsl evaluate"""

from collections.abc import Collection
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from edgefsl.cli import output
from edgefsl.cli.options import (
    GALLERY_PANEL,
    EngineOption,
    GalleryOption,
    JsonOption,
    MatcherOption,
    ModelOption,
    ToleranceOption,
    format_class_counts,
    format_class_name,
    format_count,
    format_gallery_command,
    parse_zone,
)
from edgefsl.cli.scene_report import print_scene_report
from edgefsl.cli.train import require_train_extra
from edgefsl.errors import InputError
from edgefsl.progress import ProgressTracker

if TYPE_CHECKING:
    from edgefsl.evaluation.gallery_report import GalleryReport, OperatingPoint
    from edgefsl.evaluation.protocol import Evaluation, EvaluationConfig

_MODEL_PANEL, _CHECKPOINT_PANEL = "For a model", "For a checkpoint"
_DEFAULT_FALSE_ACCEPT_RATE = 0.05


def evaluate(
    context: typer.Context,
    data_directory: Annotated[
        Path | None,
        typer.Option(
            "--data",
            metavar="DIR",
            help="A directory of class directories; for a model, also one with train/ val/ test/, or Omniglot.",
        ),
    ] = None,
    model: Annotated[
        str | None,
        typer.Argument(
            metavar="MODEL", help="A checkpoint, a model directory or a pretrained model. Default: a gallery."
        ),
    ] = None,
    way_count: Annotated[
        int | None,
        typer.Option("--ways", min=2, help="Classes per episode. Default: 5, or all.", rich_help_panel=_MODEL_PANEL),
    ] = None,
    shot_count: Annotated[
        int, typer.Option("--shots", min=1, help="Support images per class.", rich_help_panel=_MODEL_PANEL)
    ] = 1,
    query_count: Annotated[
        int | None,
        typer.Option("--queries", min=1, help="Queries per class. Default: 15, or all.", rich_help_panel=_MODEL_PANEL),
    ] = None,
    episode_count: Annotated[int, typer.Option("--episodes", min=2, rich_help_panel=_MODEL_PANEL)] = 600,
    seed: Annotated[int, typer.Option(min=0, rich_help_panel=_MODEL_PANEL)] = 0,
    split: Annotated[
        Literal["train", "val", "test"] | None,
        typer.Option(help="Choose settings on val; report test. Default: test for a model, and val for --annotations."),
    ] = None,
    baseline: Annotated[
        str | None,
        typer.Option(
            "--against",
            metavar="MODEL",
            help="A second model, to compare on the same episodes.",
            rich_help_panel=_MODEL_PANEL,
        ),
    ] = None,
    device: Annotated[str, typer.Option(help="auto, cpu, cuda or cuda:N.", rich_help_panel=_CHECKPOINT_PANEL)] = "auto",
    bfloat16: Annotated[
        bool, typer.Option("--bfloat16", help="Faster on hardware that supports it.", rich_help_panel=_CHECKPOINT_PANEL)
    ] = False,
    save_score: Annotated[
        bool, typer.Option("--save", help="Store the score in the checkpoint.", rich_help_panel=_CHECKPOINT_PANEL)
    ] = False,
    gallery_path: GalleryOption = None,
    annotations_path: Annotated[
        Path | None,
        typer.Option(
            "--annotations",
            metavar="PATH",
            help="Evaluate detection on labeled scenes: a YOLO data.yaml, a COCO .json or a Pascal VOC directory.",
            rich_help_panel=GALLERY_PANEL,
        ),
    ] = None,
    gallery_model: ModelOption = None,
    matcher: MatcherOption = None,
    tolerance: ToleranceOption = None,
    false_accept_rate: Annotated[
        float,
        typer.Option(
            "--false-accept",
            min=0,
            max=1,
            metavar="FRACTION",
            help="Find the tolerance at which at most this fraction of the images of unknown classes gets a label.",
            rich_help_panel=GALLERY_PANEL,
        ),
    ] = _DEFAULT_FALSE_ACCEPT_RATE,
    false_reject_rate: Annotated[
        float | None,
        typer.Option(
            "--false-reject",
            min=0,
            max=1,
            metavar="FRACTION",
            help="Lower that tolerance until this fraction of the correct matches gets no label. "
            "Default: 0.05 without images of unknown classes, and otherwise off.",
            rich_help_panel=GALLERY_PANEL,
        ),
    ] = None,
    store_advice: Annotated[
        bool,
        typer.Option(
            "--store",
            help="Store the advised tolerance, with the model and matcher that were evaluated.",
            rich_help_panel=GALLERY_PANEL,
        ),
    ] = False,
    zone_spec: Annotated[
        str | None,
        typer.Option(
            "--zone",
            metavar="NAME[=x,y,w,h]",
            help="Evaluate only this box or stored zone.",
            rich_help_panel=GALLERY_PANEL,
        ),
    ] = None,
    whole_frame: Annotated[
        bool,
        typer.Option("--whole-frame", help="Classify whole images: the default.", rich_help_panel=GALLERY_PANEL),
    ] = False,
    engine: EngineOption = None,
    as_json: JsonOption = False,
) -> None:
    """Evaluate a gallery on your own labeled images or scenes, or a model on classes that it was not trained on."""
    engine = engine or "auto"
    if (data_directory is None) == (annotations_path is None):
        raise typer.BadParameter("give one of: --data DIR, --annotations PATH.")
    if model is None:
        _reject_options(
            context,
            (_MODEL_PANEL, _CHECKPOINT_PANEL),
            "is for a model. Name one first: edgefsl evaluate MODEL --data DIR",
        )
        if split and not annotations_path:
            raise typer.BadParameter("--split is for a model, or for --annotations.")
        has_targets = (false_accept_rate, false_reject_rate) != (_DEFAULT_FALSE_ACCEPT_RATE, None)
        if annotations_path and (has_targets or store_advice):
            raise typer.BadParameter(
                "--false-accept is for --data, as are --false-reject and --store. "
                "With --annotations, try values of --tolerance."
            )
        from edgefsl.api import Recognizer
        from edgefsl.enrollment.annotations import read_annotations
        from edgefsl.evaluation.gallery_report import evaluate_gallery
        from edgefsl.evaluation.scene_report import evaluate_scenes

        with (
            Recognizer.open(
                gallery_path, gallery_model, matcher=matcher, tolerance=tolerance, engine=engine, create=False
            ) as recognizer,
            output.open_progress_tracker() as track_progress,
        ):
            zone = parse_zone(zone_spec, recognizer.get_current_snapshot()) if zone_spec else None
            if data_directory:
                report = evaluate_gallery(
                    recognizer, data_directory, false_accept_rate, zone, track_progress, false_reject_rate
                )
            elif annotations_path:
                scenes = read_annotations(annotations_path, split=split, for_evaluation=True)
                scene_report = evaluate_scenes(recognizer, scenes, zone, track_progress)
        if annotations_path:
            print_scene_report(scene_report, as_json)
            return
        # The advised tolerance is valid only with the model and the matcher that were evaluated.
        settings = {
            "model": gallery_model,
            "matcher": matcher,
            "tolerance": report.advised and report.advised.tolerance,
        }
        if store_advice and report.advised:
            with Recognizer.open(
                gallery_path,
                gallery_model,
                matcher=matcher,
                tolerance=report.advised.tolerance,
                engine=engine,
                create=False,
            ) as recognizer:
                recognizer.store_settings()
        _print_report(report, None if store_advice else format_gallery_command("set", settings, gallery_path), as_json)
        if store_advice and not report.advised:
            raise InputError("there is no tolerance to advise, so nothing was stored.")
        return
    _reject_options(context, (GALLERY_PANEL,), "is for a gallery. Remove it, or remove the argument MODEL.")
    assert data_directory
    if split == "train":
        raise typer.BadParameter("expected val or test for a model, got train.", param_hint="--split")
    from edgefsl.evaluation.protocol import EvaluationConfig

    models = [model, baseline] if baseline else [model]
    checkpoints = list(filter(_is_checkpoint, models))
    if not checkpoints:
        _reject_options(context, (_CHECKPOINT_PANEL,), f"is for a checkpoint, and {model} is not one.")
    if save_score and model not in checkpoints:
        raise typer.BadParameter(f"--save is for a checkpoint, and {model} is not one.")
    config = EvaluationConfig(split or "test", way_count, shot_count, query_count, episode_count, seed, bfloat16)
    with output.open_progress_tracker() as track_progress:
        evaluation, *baseline_evaluations = (
            _evaluate_model(reference, data_directory, config, device, engine, track_progress) for reference in models
        )
    record, text = evaluation.score.model_dump(), str(evaluation.score)
    for baseline_evaluation in baseline_evaluations:
        difference, ci95 = evaluation.compute_paired_difference(baseline_evaluation)
        record |= {"lead": difference, "lead_ci95": ci95}
        text += f"\n{difference:+.2f} ± {ci95:.2f} points against {baseline}, on the same episodes"
    if as_json:
        output.print_json(record)
    else:
        output.stdout.print(text)
    if save_score:
        from edgefsl.training.checkpoint import Checkpoint

        checkpoint = Checkpoint.load(Path(model))
        checkpoint.record_score(evaluation.score)
        checkpoint.save(Path(model))


def _reject_options(context: typer.Context, panels: Collection[str], reason: str) -> None:
    """Raise a usage error, ending in `reason`, if an option in one of the help `panels` differs from its default."""
    for option in context.command.params:
        if getattr(option, "rich_help_panel", None) in panels and context.params[option.name or ""] != option.default:
            raise typer.BadParameter(f"{option.opts[0]} {reason}")


def _is_checkpoint(model: str) -> bool:
    from edgefsl.models.pretrained import PRETRAINED_MODELS

    if model in PRETRAINED_MODELS or Path(model).is_dir():
        return False
    if not Path(model).exists():
        raise InputError(f"{model} does not exist. Give a checkpoint, a model directory or a pretrained model.")
    require_train_extra()
    return True


def _evaluate_model(
    model: str,
    data_directory: Path,
    config: "EvaluationConfig",
    device: str,
    engine: str,
    track_progress: ProgressTracker,
) -> "Evaluation":
    if not _is_checkpoint(model):
        from edgefsl.api import load_model
        from edgefsl.evaluation.model_directory import evaluate_model

        return evaluate_model(load_model(model, engine), data_directory, config, track_progress)
    from edgefsl.training.checkpoint import Checkpoint
    from edgefsl.training.evaluation import evaluate_checkpoint

    return evaluate_checkpoint(Checkpoint.load(Path(model)), data_directory, config, device, track_progress)


def _print_report(report: "GalleryReport", set_command: str | None, as_json: bool) -> None:
    """`set_command` stores the advice; it is None if the advice is stored already."""
    for message in report.unreadable:
        output.print_error(message)
    if as_json:
        output.print_json(asdict(report))
    else:
        output.print_table(
            {
                "directory": format_class_name(result.name) + ("" if result.taught else " (not enrolled)"),
                "images": result.photos,
                "correct": result.named if result.taught else "-",
                "unknown": result.unknown,
                "mislabeled as": format_class_counts(result.confused_with),
            }
            for result in report.folders
        )
        output.stdout.print("\n" + "\n".join(_format_summary(report, set_command)))
    if report.unreadable:
        raise typer.Exit(1)


def _format_summary(report: "GalleryReport", set_command: str | None) -> list[str]:
    lines = [f"The nearest class is wrong for {report.error:.1f}% of the images."] if report.taught_photos else []
    lines += [f"At tolerance {report.now.tolerance:g}:", *_format_rates(report, report.now)]
    targets, advised = [], report.advised
    if report.stranger_photos or report.now.held_out_accepted is not None:
        images = "unknown classes' images" if report.stranger_photos else "held-out classes' images"
        targets.append(f"at most {100 * report.false_accept:g}% of the {images}")
    if advised is None:
        remedy = "Enroll those that get a label as classes, or with --background."
        if not report.stranger_photos:
            remedy = "Run `edgefsl gallery check` to find the classes that are confused."
        return [*lines, f"No tolerance labels {targets[0] if targets else 'an image correctly'}. {remedy}"]
    if report.false_reject is not None:
        targets.append(f"only the best {100 - 100 * report.false_reject:g}% of the correct matches")
    action = f"run: {set_command}" if set_command else f"the tolerance {advised.tolerance:g} is now stored."
    lines += [f"To label {' and '.join(targets)}, {action}", f"  The threshold is then {advised.threshold:.15g}."]
    lines += _format_rates(report, advised)
    if report.stranger_photos:
        return [*lines, f"  With this sample size, the true rate may be up to {advised.accepted_at_most:.1f}%."]
    return [
        *lines,
        f"  With this sample size, up to {advised.unknown_at_most:.1f}% of new images may be unknown.",
        "To measure false accepts, add a directory of unknown classes' images, under any other name.",
    ]


def _format_rates(report: "GalleryReport", point: "OperatingPoint") -> list[str]:
    lines = []
    if report.taught_photos:
        lines.append(
            f"  Of {format_count(report.taught_photos, 'image')} of enrolled classes, "
            f"{point.named:.1f}% are correct, {point.unknown:.1f}% unknown and {point.misnamed:.1f}% mislabeled."
        )
    if point.held_out_accepted is not None:
        lines.append(f"  With their own class held out of the gallery, {point.held_out_accepted:.1f}% get a label.")
    if report.stranger_photos:
        unknown_images = format_count(report.stranger_photos, "image")
        lines.append(f"  Of {unknown_images} of unknown classes, {point.accepted:.1f}% get a label.")
    return lines
