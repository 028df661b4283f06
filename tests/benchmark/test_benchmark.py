"""`edgefsl bench`. No test asserts a speed: the clock is either a fake, or compared only with itself."""

import json
import re
import shutil
import sys
from dataclasses import replace
from types import SimpleNamespace
from xml.etree import ElementTree

import numpy as np
import pytest
from engines.networks import write_model

from edgefsl import EdgeFSLError, InputError, ModelError, Recognizer
from edgefsl.benchmark import isolation, runner, target_selection, timing
from edgefsl.benchmark.budget import recommend_result
from edgefsl.benchmark.detection_timing import DetectionTimings
from edgefsl.benchmark.plot import PlotPoint, draw_plot
from edgefsl.benchmark.target_selection import list_targets
from edgefsl.benchmark.targets import BenchmarkTarget
from edgefsl.datasets.open_set import read_image_sets
from edgefsl.engines.onnx_engine import OnnxEngine
from edgefsl.engines.registry import ENGINES, EngineSpec
from edgefsl.engines.tensorrt import libraries
from edgefsl.evaluation.open_set import OpenSetConfig, OpenSetMetrics, measure_accuracy
from edgefsl.models.pretrained import DEFAULT_MODEL, PRETRAINED_MODELS
from export import tiny

SMALL_WORKLOAD = ["--frames", 6, "--frame-size", "64x48", "--classes", 4, "--shots", 2, "--no-detect"]


@pytest.fixture(autouse=True)
def disable_gpu_and_repeats(monkeypatch):
    monkeypatch.setattr(libraries, "has_driver", lambda: False)
    monkeypatch.setattr(timing, "REPEAT_COUNT", 1)


@pytest.fixture
def in_process_timing(monkeypatch):
    monkeypatch.setattr(isolation, "_run_job", lambda job, *arguments: job(*arguments))


def read_svg_texts(path):
    return [element.text for element in ElementTree.parse(path).findall(".//{*}text")]


def test_all_figures_are_measured_without_torch(run_without_torch, small_model, tmp_path):
    options = ["--data", tiny.get_image_directory(), "--episodes", 2, "--json"]
    process = run_without_torch("bench", "--model", small_model, "--engine", "onnxruntime", *SMALL_WORKLOAD, *options)
    assert process.returncode == 0, process.stderr
    row = json.loads(process.stdout)
    assert (row["model"], row["engine"], row["precision"]) == (str(small_model), "onnxruntime", "fp32")
    assert list(row["latency_ms"]) == ["total", "preprocess", "inference", "match"]
    assert all(0 < stage["p50"] <= stage["p95"] <= stage["p99"] for stage in row["latency_ms"].values())
    assert 0 < row["decoding_ms"]["decode"]["p50"] < row["decoding_ms"]["total"]["p50"]
    assert list(row["frames_per_second"]) == ["1", "4", "16"] and min(row["frames_per_second"].values()) > 0
    assert min(row["enroll_ms"], row["cold_start_ms"]) > 0 and 20 < row["peak_memory_mb"] < 2000
    assert row["accuracy"]["error"] == 0 and row["accuracy"]["far"] is None and row["machine"]["cores"] >= 1
    assert not (tmp_path / "gallery.db").exists()  # the default gallery


def test_the_plot_option_writes_an_svg_file(cli, small_model, tmp_path, in_process_timing):
    pytest.importorskip("matplotlib", reason="needs the plot extra")
    options = ["--data", tiny.get_image_directory(), "--episodes", 1, "--plot", tmp_path / "plot.svg"]
    assert cli("bench", "--model", small_model, *SMALL_WORKLOAD, *options).exit_code == 0
    assert any(f"{small_model}, onnxruntime, fp32" in text for text in read_svg_texts(tmp_path / "plot.svg") if text)


def test_a_plot_without_matplotlib_names_the_extra(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    with pytest.raises(EdgeFSLError, match=r"pip install '\.\[plot\]'"):
        draw_plot([PlotPoint("a", "a", 1, 2, 0)], "", tmp_path / "plot.svg")


def test_plot_labels_are_literal_text(tmp_path):
    pytest.importorskip("matplotlib", reason="needs the plot extra")
    points = [PlotPoint("_<b>&\x01 $a_$", "a", 1.5, 2, 0), PlotPoint("slow", "b", 40, 50, 100)]
    draw_plot(points, r"$\machine$", tmp_path / "plot.svg")
    expected = {"_<b>&\ufffd $a_$: 1.50 ms, 0.0%", "slow: 40.00 ms, 100.0%", r"$\machine$"}
    assert expected <= set(read_svg_texts(tmp_path / "plot.svg"))


@pytest.mark.parametrize(("budget", "exit_code"), [(1e-6, 1), (1e9, 0)])
def test_a_budget_sets_the_exit_status_after_the_table(cli, small_model, in_process_timing, budget, exit_code):
    result = cli("bench", "--model", small_model, *SMALL_WORKLOAD, "--budget", budget)
    assert (result.exit_code, "the budget is" in result.stderr) == (exit_code, bool(exit_code))
    assert "onnxruntime" in result.stdout and "cold start" in result.stdout


def test_detection_is_timed_by_default(cli, small_model, in_process_timing):
    result = cli("bench", "--model", small_model, *SMALL_WORKLOAD[:-1])
    assert result.exit_code == 0 and re.search(r"proposals +3 objects +30 objects +found +enroll", result.stdout)


@pytest.mark.slow
def test_the_detection_workloads_have_few_and_many_objects(run_without_torch):
    options = "--model fast --engine onnxruntime --frames 6 --classes 2 --shots 1 --detect --budget 1e9 --json"
    detection = json.loads(run_without_torch("bench", *options.split()).stdout)["detection"]
    assert list(detection["latency_ms"]) == ["proposals", "few", "many"]
    assert detection["detections"] == pytest.approx({"few": 3, "many": 30}, rel=0.2)


@pytest.mark.parametrize(("options", "exit_code", "row_count"), [([], 0, 1), (["--detect"], 1, 0)])
def test_a_missing_proposal_network_fails_only_with_detect(
    cli, small_model, in_process_timing, monkeypatch, options, exit_code, row_count
):
    def raise_model_error(engine):
        raise ModelError("the model is not on this machine.")

    monkeypatch.setattr(target_selection.ProposalNetwork, "load", raise_model_error)
    result = cli("bench", "--model", small_model, *SMALL_WORKLOAD[:-1], *options, "--json")
    assert (result.exit_code, [record["detection"] for record in result.records]) == (exit_code, [None] * row_count)
    assert "not on this machine" in result.stderr


def test_a_budget_applies_to_detection_with_detect(cli, monkeypatch):
    latency = {key: timing.Percentiles(p95, p95, p95) for key, p95 in {"proposals": 8, "few": 30, "many": 90}.items()}
    measured = replace(create_result("fast", 5), detection=DetectionTimings(latency, {}, 1))
    monkeypatch.setattr(target_selection, "list_targets", lambda *_, **__: [])
    monkeypatch.setattr(runner, "measure_targets", lambda *_: [measured])
    assert [cli("bench", "--detect", "--budget", budget).exit_code for budget in (20, 40)] == [1, 0]


def test_every_zone_of_every_camera_is_matched_in_one_call(cli, small_model, in_process_timing, monkeypatch):
    match_many, region_counts = Recognizer.match_many, []

    def count_regions(recognizer, regions, **options):
        region_counts.append(len(regions))
        return match_many(recognizer, regions, **options)

    monkeypatch.setattr(Recognizer, "match_many", count_regions)
    result = cli("bench", "--model", small_model, *SMALL_WORKLOAD, "--cameras", 3, "--zones", 5, "--json")
    assert {"cameras": 3, "zones": 5}.items() <= result.records[0]["workload"].items()
    assert region_counts.count(15) == 20 + 6 + 2  # warm-up, timed, and with decoding


@pytest.mark.parametrize("size", [(1, 1), (7, 5), (640, 480)])
def test_the_zones_of_a_workload_are_inside_the_frame(size):
    for zone_count in range(1, 65):
        zones = timing.Workload(*size, zones=zone_count).create_zones()
        assert len({zone.scale_to_frame(size) for zone in zones}) == zone_count


def create_result(model, p95, error=None, engine="onnxruntime"):
    percentiles = timing.Percentiles(p95, p95, p95)
    timings = timing.Timings({"total": percentiles}, {"total": percentiles}, {}, 1, 1, 0)
    accuracy = None if error is None else OpenSetMetrics(error, None, None, None, None)
    return runner.BenchmarkResult(BenchmarkTarget(model, engine, "fp32", "cpu", model), timings, 1, accuracy, {})


@pytest.mark.parametrize(
    ("results", "expected_index"),
    [
        ([("fast", 5), ("accurate", 50)], 1),
        ([("fast", 5, 3.0), ("accurate", 50, 4.0)], 0),
        ([("accurate", 50, 0.0), ("custom", 9, 0.0), ("fast", 5, 1.0)], 1),
        ([("accurate", 50), ("custom", 9)], 1),
        ([("fast", 2, None, "pytorch"), ("fast", 5)], 1),
    ],
)
def test_the_most_accurate_result_is_recommended_and_the_fastest_among_equals(results, expected_index):
    results = [create_result(*arguments) for arguments in results]
    assert recommend_result(results).result is results[expected_index]


@pytest.mark.parametrize(
    ("arguments", "exit_code", "over_budget", "recommended"),
    [
        ("--budget 50", 0, [False, False], ["accurate"]),
        ("--budget 20", 0, [False, True], ["fast"]),
        ("--budget 20 --model fast --model accurate", 1, [False, True], ["fast"]),
        ("--budget 1", 1, [True, True], []),
    ],
)
def test_a_budget_reports_each_model_and_fails_only_for_a_requested_one(
    cli, monkeypatch, arguments, exit_code, over_budget, recommended
):
    monkeypatch.setattr(target_selection, "list_targets", lambda *_, **__: [])
    monkeypatch.setattr(runner, "measure_targets", lambda *_: [create_result("fast", 5), create_result("accurate", 50)])
    result = cli("bench", *arguments.split(), "--json")
    assert (result.exit_code, [record["over_budget"] for record in result.records]) == (exit_code, over_budget)
    assert [record["model"] for record in result.records if record["recommended"]] == recommended
    text = cli("bench", *arguments.split()).stdout
    assert (text.count("fails\n"), re.findall(r"gallery set --model (\w+)", text)) == (sum(over_budget), recommended)


def test_a_budget_tries_every_cached_model_as_run_uses_it(small_model, tmp_path, monkeypatch):
    models = {
        DEFAULT_MODEL: PRETRAINED_MODELS[DEFAULT_MODEL],
        str(small_model): SimpleNamespace(cache_directory=small_model),
    }
    monkeypatch.setattr(target_selection, "PRETRAINED_MODELS", models)
    targets = [str(target) for target in list_targets(tmp_path, compare=False)]
    assert targets == [f"{DEFAULT_MODEL}, onnxruntime, int8", f"{small_model}, onnxruntime, fp32"]


def test_a_failed_target_does_not_stop_the_others(cli, small_model, tmp_path, monkeypatch):
    valid = BenchmarkTarget("valid", "onnxruntime", "fp32", "cpu", str(small_model))
    missing = replace(valid, model="missing", source=str(tmp_path / "deleted"))
    monkeypatch.setattr(target_selection, "list_targets", lambda *_, **__: [missing, valid])
    result = cli("bench", *SMALL_WORKLOAD, "--json")
    assert (result.exit_code, [record["model"] for record in result.records]) == (1, ["valid"])
    assert "missing, onnxruntime, fp32 was not measured" in result.stderr and missing.source in result.stderr


@pytest.mark.parametrize("waited", [0.01, 0.4])
def test_a_busy_machine_is_reported(cli, small_model, monkeypatch, in_process_timing, waited):
    monkeypatch.setattr(
        isolation, "measure_in_subprocess", lambda *job: replace(timing.measure_timings(*job), waited=waited)
    )
    assert ("busy: 40%" in cli("bench", "--model", small_model, *SMALL_WORKLOAD).stderr) == (waited > 0.05)


def test_a_killed_process_is_reported(tmp_path, monkeypatch):
    monkeypatch.setattr(isolation, "_PROGRAM", "import signal; signal.raise_signal(signal.SIGKILL)")
    with pytest.raises(EdgeFSLError, match="signal 9"):
        isolation.measure_in_subprocess(
            BenchmarkTarget("m", "onnxruntime", "fp32", "cpu", "m"), tmp_path / "g.db", timing.Workload()
        )


def test_time_is_attributed_to_the_correct_stage(small_model, tmp_path, monkeypatch):
    clock = SimpleNamespace(now=0)
    monkeypatch.setattr(timing, "time", SimpleNamespace(perf_counter=lambda: clock.now))

    def add_delay(seconds, owner, method_name):
        method = getattr(owner, method_name)

        def call_with_delay(*arguments):
            clock.now += seconds
            return method(*arguments)

        monkeypatch.setattr(owner, method_name, call_with_delay)

    frames = tiny.generate_class_images(0, 2)
    with Recognizer.open(tmp_path / "g.db", small_model) as recognizer:
        recognizer.enroll("thing", frames)
        fitted = recognizer.get_classifier()
        add_delay(1, fitted.model, "embed_batch")
        add_delay(10, fitted.model.engine, "run")
        add_delay(100, type(fitted.classifier), "classify_embeddings")
        assert (
            timing.measure_stage_seconds(recognizer, frames, 3, timing.Workload()).tolist() == [[111, 1, 10, 100]] * 3
        )
        two_batches = timing.Workload(*frames[0].shape[1::-1], cameras=3, zones=6)
        assert timing.measure_stage_seconds(recognizer, frames, 1, two_batches).tolist() == [[121, 1, 20, 100]]


@pytest.mark.parametrize("has_adapter", [False, True])
def test_accuracy_is_the_mean_over_sets_and_detects_wrong_labels(tmp_path, has_adapter):
    for set_name, first_index, label_offset in ("correct", 0, 0), ("shifted", 3, 1):
        for index in range(3):
            class_name, set_directory = f"thing{first_index + index}", tmp_path / "sets" / set_name
            shutil.copytree(tiny.get_image_directory() / class_name, set_directory / f"teach/{index}")
            test_label = (index + label_offset) % 3
            shutil.copytree(tiny.get_image_directory(4) / class_name, set_directory / f"test/{test_label}")
    with Recognizer.open(tmp_path / "g.db", write_model(tmp_path / "small", has_adapter)) as recognizer:
        mean, sets = measure_accuracy(recognizer, OpenSetConfig(read_image_sets(tmp_path / "sets"), 3), 20, 3)
    correct, shifted = sets["correct"], sets["shifted"]
    assert (correct.error, correct.named, correct.auroc, shifted.named) == (0, 100, 100, 0)
    assert shifted.error >= 50 and shifted.near == 100 and mean.error == pytest.approx(shifted.error / 2, abs=0.001)
    assert mean.far is not None


def test_a_registered_engine_is_measured(cli, small_model, monkeypatch, in_process_timing):
    opened_graphs = []

    def open_engine(graph, limits):
        opened_graphs.append(graph)
        return OnnxEngine(graph)

    monkeypatch.setitem(ENGINES, "custom", EngineSpec("Custom", open_engine))
    result = cli("bench", "--model", small_model, "--engine", "custom", *SMALL_WORKLOAD, "--json")
    assert result.exit_code == 0, result.stderr
    assert [record["engine"] for record in result.records] == ["custom"] and opened_graphs


def test_every_registered_engine_that_can_run_is_compared_by_default(small_model, tmp_path, monkeypatch):
    def raise_model_error():
        raise ModelError("no device.")

    spec = EngineSpec("Custom", lambda graph, _: OnnxEngine(graph))
    monkeypatch.setitem(ENGINES, "custom", spec)
    monkeypatch.setitem(ENGINES, "unavailable", replace(spec, probe_runtime=raise_model_error))
    assert [target.engine for target in list_targets(tmp_path, [str(small_model)])] == ["onnxruntime", "custom"]


def test_an_uncached_pretrained_model_is_not_downloaded_by_default(tmp_path, monkeypatch):
    uncached = SimpleNamespace(cache_directory=tmp_path / "absent")
    monkeypatch.setattr(
        target_selection, "PRETRAINED_MODELS", {DEFAULT_MODEL: PRETRAINED_MODELS[DEFAULT_MODEL], "large": uncached}
    )
    assert {target.model for target in list_targets(tmp_path, engines=["onnxruntime"])} == {DEFAULT_MODEL}


def test_an_fp32_model_is_converted_to_fp16_but_not_to_int8(small_model, tmp_path):
    targets = list_targets(tmp_path, [str(small_model)], precisions=["fp16", "int8", "fp32"])
    assert [str(target) for target in targets] == [f"{small_model}, onnxruntime, {name}" for name in ("fp16", "fp32")]
    with targets[0].open_recognizer(tmp_path / "g.db") as recognizer:
        assert recognizer.model.manifest.precision == "fp16"
    with pytest.raises(InputError, match="edgefsl calibrate"):
        list_targets(tmp_path, [str(small_model)], precisions=["int8"])


@tiny.needs_torch
@pytest.mark.parametrize("source", [DEFAULT_MODEL, "siamese-triplet", "proto-graph", "cavia"])
def test_the_pytorch_target_runs_the_same_network_in_torch(source, tmp_path):
    model = source if source in PRETRAINED_MODELS else str(tiny.get_checkpoint_path(source))
    embeddings = {}
    for target in list_targets(tmp_path, [model], ["onnxruntime", "pytorch"], ["fp32"]):
        with target.open_recognizer(tmp_path / f"{target.engine}.db") as recognizer:
            recognizer.enroll_many({f"thing{index}": tiny.generate_class_images(index, 1) for index in range(2)})
            adapted = recognizer.get_classifier().model
            embeddings[type(adapted.engine).__name__] = adapted.embed_images(tiny.generate_class_images(2, 2))
    np.testing.assert_allclose(embeddings["TorchEngine"], embeddings["OnnxEngine"], atol=5e-3)


@tiny.needs_torch
def test_pytorch_is_compared_by_default_except_with_a_budget_or_maml(tmp_path):
    def list_engines(method, **options):
        return [target.engine for target in list_targets(tmp_path, [str(tiny.get_checkpoint_path(method))], **options)]

    assert list_engines("protonet") == ["onnxruntime", "pytorch"]
    assert list_engines("protonet", compare=False) == list_engines("maml") == ["onnxruntime"]


@pytest.mark.parametrize(
    ("arguments", "exit_code", "message"),
    [
        ("--frame-size 640", 2, "--frame-size"),
        ("--budget nan", 2, "--budget"),
        ("--plot plot.svg", 2, "--data"),
        ("--data absent", 1, "absent is not a"),
        ("--model absent", 1, "absent does not exist"),
        ("--engine tensorrt", 1, "TensorRT cannot run"),
    ],
)
def test_invalid_arguments_fail_before_measuring(cli, arguments, exit_code, message):
    result = cli("bench", *arguments.split())
    assert (result.exit_code, result.stdout) == (exit_code, "") and message in result.stderr
