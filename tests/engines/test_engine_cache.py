"""Building, caching and verifying engines, on the fake TensorRT."""

import json

import numpy as np
import pytest
from engines.networks import build_inputs, build_network

from edgefsl.engines.limits import EngineLimits
from edgefsl.engines.tensorrt import cache
from edgefsl.engines.tensorrt.cache import CachedEngine
from edgefsl.errors import ModelError
from edgefsl.graph.fp16 import convert_to_fp16
from edgefsl.quantization.qdq import insert_qdq_nodes

GRAPH = build_network().SerializeToString()


def create_cache_entry(graph=GRAPH, **limits):
    return CachedEngine(graph, EngineLimits(**limits))


@pytest.mark.parametrize("precision", ["fp32", "fp16", "int8"])
def test_precision_flags_are_set_only_on_weakly_typed_releases(install, release, precision):
    trt = install(release)
    graphs = {
        "fp32": build_network(),
        "fp16": convert_to_fp16(build_network()),
        "int8": insert_qdq_nodes(build_network(), {"first": 128, "second": 4}),
    }
    create_cache_entry(graphs[precision].SerializeToString()).open_engine()
    (build,) = trt.seen.builds
    if release.startswith("8."):
        assert (build.network, build.flags) == ({"EXPLICIT_BATCH"}, [precision.upper()] * (precision != "fp32"))
    else:
        assert (build.network, build.flags) == ({"STRONGLY_TYPED"}, [])


def test_an_engine_is_built_and_verified_once(trt, gpu):
    create_cache_entry().open_engine()
    run_count = gpu.calls["cuStreamSynchronize"]
    engine = create_cache_entry().open_engine()
    assert (len(trt.seen.builds), gpu.calls["cuStreamSynchronize"]) == (1, run_count)
    assert run_count > 0 and engine.run(build_inputs(2))["embedding"].shape == (2, 24)


def test_another_graph_release_gpu_or_limit_gets_its_own_engine(install, gpu):
    install()
    paths = [
        create_cache_entry().path,
        create_cache_entry(build_network(seed=1).SerializeToString()).path,
        create_cache_entry(batch=2).path,
    ]
    gpu.name = "Thor"
    paths.append(create_cache_entry().path)
    install("10.13.3.9")
    assert len({*paths, create_cache_entry().path}) == 5


@pytest.mark.parametrize("corruption", ["truncated", "empty", "no metadata", "corrupt metadata", "foreign"])
def test_a_corrupt_engine_file_is_rebuilt_with_a_warning(trt, caplog, corruption):
    path = create_cache_entry().path
    create_cache_entry().open_engine()
    intact_plan, metadata_path = path.read_bytes(), path.with_suffix(".json")
    if corruption == "foreign":  # intact and marked as verified, but from another TensorRT release
        path.write_bytes(intact_plan.replace(b"10.3.0", b"10.4.0", 1))
        metadata_path.write_text(json.dumps({"digest": cache._compute_digest(path.read_bytes()), "verified": True}))
    elif corruption == "no metadata":
        metadata_path.unlink()
    elif corruption == "corrupt metadata":
        metadata_path.write_text("[]")
    else:
        path.write_bytes(intact_plan[: len(intact_plan) // 2 if corruption == "truncated" else 0])
    create_cache_entry().open_engine()
    assert (len(trt.seen.builds), path.read_bytes()) == (2, intact_plan)
    assert "built again" in caplog.text


@pytest.mark.parametrize(
    "distort",
    [lambda x: x * 1.1, lambda x: x * np.nan, lambda x: x * 0 + x.mean(axis=0), lambda x: x * (len(x) > 1)],
    ids=["scaled", "nan", "constant", "only single frames"],
)
def test_an_engine_that_disagrees_with_onnx_runtime_is_discarded(trt, gpu, distort):
    trt.seen.distort = distort
    with pytest.raises(ModelError, match=r"disagrees with ONNX Runtime.*--engine onnxruntime"):
        create_cache_entry().open_engine()
    assert not create_cache_entry().path.exists() and gpu.live_resources == {}


def test_an_engine_built_without_running_is_verified_at_first_use(trt, gpu):
    create_cache_entry().get_plan()
    assert gpu.calls["deserialize_cuda_engine"] == 0
    trt.seen.distort = lambda x: -x
    with pytest.raises(ModelError, match="disagrees"):
        create_cache_entry().open_engine()
    assert len(trt.seen.builds) == 1


def test_the_next_build_reuses_the_timing_cache_unless_it_is_corrupt(install, release):
    trt = install(release)
    create_cache_entry().get_plan()
    create_cache_entry(batch=2).get_plan()
    next(create_cache_entry().path.parent.glob("*.timings")).write_bytes(b"corrupt")
    create_cache_entry(batch=3).get_plan()
    assert [build.timings for build in trt.seen.builds] == [b"", b"timings", b""]


def test_progress_is_reported_where_the_release_supports_it(install, release):
    install(release)
    steps = []
    CachedEngine(GRAPH, EngineLimits(), lambda *step: steps.append(step)).get_plan()
    assert steps == ([] if release.startswith("8.") else [("Building engine", step, 2) for step in (0, 1, 2, 2)])


def test_parser_errors_name_the_node(install, release):
    install(release)
    model = build_network()
    model.graph.node[4].op_type = "Mystery"
    with pytest.raises(ModelError, match="Mystery 'active': this TensorRT has no such operator"):
        create_cache_entry(model.SerializeToString()).get_plan()


def test_a_failed_build_gives_tensorrts_reason_and_leaves_no_file(trt, gpu):
    gpu.pending_failures["build_serialized_network"] = 0
    with pytest.raises(ModelError, match=r"(?s)could not build.*failed by injection"):
        create_cache_entry().get_plan()
    assert not create_cache_entry().path.exists()


def test_only_the_most_recently_used_engines_are_kept(trt, monkeypatch):
    monkeypatch.setattr(cache, "MAX_CACHED_ENGINES", 2)
    for batch in range(1, 5):
        create_cache_entry(batch=batch).get_plan()
    suffixes = sorted(path.suffix for path in create_cache_entry().path.parent.iterdir())
    assert suffixes == [".engine", ".engine", ".json", ".json", ".timings"]
