"""edgefsl export"""

import shlex
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from edgefsl.cli import output
from edgefsl.cli.options import JsonOption, format_count

if TYPE_CHECKING:
    from edgefsl.export.agreement import AnswerDifference
    from edgefsl.export.from_onnx import OnnxInputSpec
    from edgefsl.export.profile import Profile
    from edgefsl.recognizer import BaseRecognizer

_ONNX_PANEL = "For an ONNX file of your own"
_ChannelValues = tuple[float, float, float] | None
_Result = tuple[dict[str, object], list[str]]  # the JSON record, and the lines of text


def export(
    output_path: Annotated[
        Path, typer.Option("--out", metavar="DIR|FILE", help="A new model directory; with --gallery, a new file.")
    ],
    source: Annotated[
        str | None,
        typer.Argument(metavar="SOURCE", help="A checkpoint, timm:NAME, an ONNX file, or a model directory or name."),
    ] = None,
    gallery: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Freeze this gallery and its model into one ONNX file.")
    ] = None,
    precision: Annotated[Literal["fp32", "fp16"] | None, typer.Option(help="Default: the profile's, or fp32.")] = None,
    profile_path: Annotated[
        Path | None,
        typer.Option("--profile", metavar="FILE", help="A target profile, such as export/jetpack-6.2.toml."),
    ] = None,
    cpu: Annotated[
        bool, typer.Option("--cpu", help="With --gallery: the graph that `recognize` runs on a CPU; not for TensorRT.")
    ] = False,
    deepstream: Annotated[
        bool,
        typer.Option("--deepstream", help="With --gallery: write a directory with a model and config for nvinfer."),
    ] = False,
    images: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Varied images, on which the open-set score is centered.")
    ] = None,
    matcher: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="Default: the source's; for a checkpoint, the best in validation."),
    ] = None,
    size: Annotated[
        int | None,
        typer.Option(
            min=8, max=2048, help="The input size in pixels. Also for timm:NAME.", rich_help_panel=_ONNX_PANEL
        ),
    ] = None,
    mean: Annotated[
        _ChannelValues, typer.Option(help="For pixels from 0 to 1. Default: ImageNet's.", rich_help_panel=_ONNX_PANEL)
    ] = None,
    std: Annotated[
        _ChannelValues, typer.Option(help="For pixels from 0 to 1. Default: ImageNet's.", rich_help_panel=_ONNX_PANEL)
    ] = None,
    bgr: Annotated[bool, typer.Option("--bgr", help="The input is BGR, not RGB.", rich_help_panel=_ONNX_PANEL)] = False,
    output_name: Annotated[
        str | None,
        typer.Option("--output", metavar="NAME", help="The embedding's output tensor.", rich_help_panel=_ONNX_PANEL),
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Write a model directory for a device, or freeze a gallery into one ONNX file."""
    onnx_options = {"size": size, "mean": mean, "std": std, "bgr": bgr, "output": output_name}
    onnx_options = {key: value for key, value in onnx_options.items() if value}
    if (source is None) == (gallery is None):
        raise typer.BadParameter("expected either a SOURCE or --gallery. A gallery is frozen with its stored model.")
    if gallery and (onnx_options or images or matcher):
        raise typer.BadParameter("--gallery takes only --out, --precision, --profile, --cpu and --deepstream.")
    if deepstream and source:
        raise typer.BadParameter("--deepstream needs --gallery, and takes no SOURCE.")
    if cpu and (source or precision or profile_path or deepstream):
        raise typer.BadParameter("--cpu takes only --gallery and --out.")
    from edgefsl.config_files import read_config
    from edgefsl.export.from_onnx import OnnxInputSpec
    from edgefsl.export.profile import Profile

    profile = read_config(profile_path, Profile, precision=precision)
    if source is None:
        record, lines = _export_gallery(gallery, output_path, profile, cpu, deepstream)
    else:
        input_spec = OnnxInputSpec(**onnx_options)  # type: ignore[arg-type]
        record, lines = _export_model(source, output_path, profile, images, input_spec, matcher)
    if as_json:
        output.print_json(record)
    else:
        output.stdout.print("\n".join(lines))


def _export_model(
    source: str,
    output_directory: Path,
    profile: "Profile",
    image_directory: Path | None,
    input_spec: "OnnxInputSpec",
    matcher: str | None,
) -> _Result:
    from edgefsl.export.model_directory import export_model_directory

    result = export_model_directory(source, output_directory, profile, image_directory, input_spec, matcher)
    precision, matcher = result.manifest.precision, result.manifest.matcher
    return {"folder": str(output_directory), "precision": precision, "matcher": matcher, "error": result.error}, [
        f"{output_directory}: {precision}, matcher {matcher}. It differs by {result.error:.3%} from "
        f"{result.reference_name}.",
        f"Use it with: edgefsl enroll NAME IMAGES --model {shlex.quote(str(output_directory))}",
    ]


def _export_gallery(
    gallery_path: Path | None, output_path: Path, profile: "Profile", cpu: bool, deepstream: bool
) -> _Result:
    from edgefsl.api import Recognizer
    from edgefsl.engines.registry import CPU_ENGINE
    from edgefsl.export.agreement import measure_difference
    from edgefsl.export.deepstream import CONFIG_FILE, write_deepstream_directory
    from edgefsl.export.freeze import freeze_gallery, require_new_file
    from edgefsl.models.directory import require_empty_directory

    if deepstream:
        require_empty_directory(output_path)
    else:
        require_new_file(output_path)
    with Recognizer.open(gallery_path, engine=CPU_ENGINE, create=False) as recognizer:
        frozen = freeze_gallery(recognizer, None if cpu else profile)
        difference = measure_difference(frozen, recognizer)
        class_count = len(frozen.metadata["names"])
        record: dict[str, object] = {
            "file": str(output_path),
            "precision": frozen.precision,
            "classes": class_count,
            "difference": asdict(difference),
        }
        lines = [
            f"{output_path}: {format_count(class_count, 'class')}, {frozen.precision}.",
            _format_difference(difference),
        ]
        if frozen.precision != difference.reference_precision:
            lines += _format_identical_answer_steps(recognizer, frozen.precision, deepstream)
    if not deepstream:
        frozen.write_file(output_path)
        return record, [*lines, f"Run it with: edgefsl-runner {shlex.quote(str(output_path))} IMAGE"]
    write_deepstream_directory(output_path, frozen, profile.opset)
    record["config"] = config_path = str(output_path / CONFIG_FILE)
    lines.append(f"Use it with: nvinfer config-file-path={shlex.quote(config_path)}")
    for zone in frozen.metadata["zones"]:
        crop = "{x}:{y}:{width}:{height}".format_map(zone)
        name = f"{zone['name']} of {zone['source']}" if zone.get("source") else zone["name"]
        lines.append(f"nvinfer classifies full frames. For zone {name}, crop first: nvvideoconvert src-crop={crop}")
    return record, lines


def _format_difference(difference: "AnswerDifference") -> str:
    return (
        f"Difference from `recognize` on a CPU ({difference.reference_precision}), measured on "
        f"{difference.image_count} perturbed shots: {difference.label_mismatch_percent:.1f}% of labels disagree; "
        f"scores differ by {difference.mean_score_difference:.3f} on average and "
        f"{difference.max_score_difference:.3f} at most."
    )


def _format_identical_answer_steps(recognizer: "BaseRecognizer", precision: str, deepstream: bool) -> list[str]:
    export_command = ["edgefsl", "export", recognizer.model.reference, "--precision", precision, "--out", "DIR"]
    set_command = ["edgefsl", "gallery", "set", "--gallery", str(recognizer.gallery.path), "--model", "DIR"]
    lines = [
        f"For identical answers, run the gallery in {precision} too:",
        f"  {shlex.join(export_command)}",
        f"  {shlex.join([*set_command, '--matcher', recognizer.matcher])}",
    ]
    return lines if deepstream else [*lines, "Or freeze it with --cpu, which only ONNX Runtime can run."]
