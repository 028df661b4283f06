"""The TensorRT engine class, on the fake of each recorded release."""

import gc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from engines.networks import build_inputs, build_network

from edgefsl.engines.limits import EngineLimits
from edgefsl.engines.onnx_engine import OnnxEngine
from edgefsl.engines.tensorrt.cache import CachedEngine
from edgefsl.engines.tensorrt.engine import TensorRTEngine
from edgefsl.errors import ModelError
from edgefsl.imaging.synthetic import generate_synthetic_image
from edgefsl.models.pretrained import DETECTOR
from edgefsl.models.proposal_network import ProposalNetwork

GRAPH = build_network(attending=True).SerializeToString()
REFERENCE = OnnxEngine(GRAPH)
LIMITS = EngineLimits(batch=4, classes=20)


def create_engine():
    return TensorRTEngine(CachedEngine(GRAPH, LIMITS).get_plan())


def assert_matches_reference(engine, inputs):
    actual, expected = engine.run(inputs), REFERENCE.run(inputs)
    assert actual.keys() == expected.keys()
    for name in expected:
        np.testing.assert_allclose(actual[name], expected[name], atol=1e-5)


def test_batches_and_classes_grow_with_no_new_engine_or_memory(install, release, memory, gpu):
    trt = install(release, memory)
    engine = create_engine()
    allocation_count = gpu.calls["cuMemAlloc"]
    for image_count, class_count in [(1, 1), (1, 2), (3, 2), (4, 20), (11, 7), (1, 1)]:
        for seed in range(3):
            assert_matches_reference(engine, build_inputs(image_count, class_count, seed))
    assert (len(trt.seen.builds), allocation_count, gpu.calls["cuMemAlloc"]) == (1, 4, 4)
    assert len(gpu.streams) == 1


def test_outputs_do_not_change_with_the_next_run(trt):
    engine = create_engine()
    first = engine.run(build_inputs(1, 2))["embedding"]
    engine.run(build_inputs(1, 2, seed=1))
    np.testing.assert_allclose(first, REFERENCE.run(build_inputs(1, 2))["embedding"], atol=1e-5)


def test_repeated_shapes_replay_one_cuda_graph(install, release, gpu):
    install(release)
    engine = create_engine()
    for seed in range(10):
        assert_matches_reference(engine, build_inputs(1, 3, seed))
    assert (gpu.calls["execute_async_v3"], gpu.calls["cuGraphInstantiate"], gpu.calls["cuGraphLaunch"]) == (2, 1, 9)


@pytest.mark.parametrize(
    "call", ["cuStreamBeginCapture", "execute_async_v3", "cuStreamEndCapture", "cuGraphInstantiate"]
)
def test_failed_capture_warns_once_and_continues_without_a_graph(trt, gpu, call, caplog):
    engine = create_engine()
    assert_matches_reference(engine, build_inputs(1, 3))
    gpu.pending_failures[call] = 0
    for seed in range(4):
        assert_matches_reference(engine, build_inputs(1, 3, seed))
    assert caplog.text.count("without a CUDA graph") == 1
    assert not gpu.graphs


@pytest.mark.parametrize("call", ["set_input_shape", "execute_async_v3"])
def test_failed_call_is_an_error_with_tensorrts_reason_and_the_engine_recovers(install, release, memory, gpu, call):
    install(release, memory)
    engine = create_engine()
    assert_matches_reference(engine, build_inputs(2, 3))
    gpu.pending_failures[call] = 0
    with pytest.raises(ModelError, match=f"{call} failed by injection"):
        engine.run(build_inputs(1, 4))
    assert gpu.context_depth == 0
    assert_matches_reference(engine, build_inputs(1, 4))
    assert_matches_reference(engine, build_inputs(2, 3))


@pytest.mark.parametrize("call", ["cuMemcpyHtoDAsync", "cuMemcpyDtoHAsync", "cuCtxPushCurrent"])
def test_failed_cuda_call_is_an_error_that_names_it(trt, gpu, call):
    engine = create_engine()
    gpu.pending_failures[call] = 0
    with pytest.raises(ModelError, match=f"{call} failed with CUDA_ERROR_OUT_OF_MEMORY"):
        engine.run(build_inputs(1, 2))
    assert_matches_reference(engine, build_inputs(1, 2))


@pytest.mark.parametrize(
    ("call", "success_count"),
    [("deserialize_cuda_engine", 0), ("create_execution_context", 0), ("set_tensor_address", 2), ("cuMemAlloc", 2)],
)
def test_failure_while_loading_frees_everything(install, release, memory, gpu, call, success_count):
    install(release, memory)
    gpu.pending_failures[call] = success_count
    with pytest.raises(ModelError, match=call):
        create_engine()
    gc.collect()
    assert gpu.live_resources == {}


def test_threads_share_one_engine(install, release, memory, gpu):
    install(release, memory)
    engine = create_engine()
    with ThreadPoolExecutor(4) as pool:
        list(
            pool.map(
                lambda seed: assert_matches_reference(engine, build_inputs(1 + seed // 8, 2 + seed // 16, seed)),
                range(48),
            )
        )
        pool.submit(engine.close).result()
    assert gpu.live_resources == {}


def test_closing_frees_everything_once(install, release, memory, gpu):
    install(release, memory)
    engine = create_engine()
    for _ in range(3):
        engine.run(build_inputs(1, 2))
    assert gpu.live_resources["memory"] == gpu.live_resources["pinned"] == 4
    engine.close()
    engine.close()
    assert gpu.live_resources == {}
    with pytest.raises(ModelError, match="closed"):
        engine.run(build_inputs(1, 2))


def test_dropping_the_last_reference_frees_everything(install, memory, gpu):
    install(memory=memory)
    engine = create_engine()
    engine.run(build_inputs(1, 2))
    del engine
    assert gpu.live_resources == {}


@pytest.mark.parametrize(
    "invalid_inputs",
    [
        build_inputs(1, 21),
        build_inputs(1),
        build_inputs(0, 2),
        build_inputs(1, 2) | {"image": np.zeros((1, 16, 16, 3), np.uint8)},
        build_inputs(1, 2) | {"image": np.zeros((1, 32, 32, 3), np.float32)},
    ],
)
def test_inputs_that_do_not_fit_are_rejected_before_any_copy(trt, gpu, invalid_inputs):
    with pytest.raises(ModelError, match="the engine"):
        create_engine().run(invalid_inputs)
    assert gpu.calls["cuMemcpyHtoDAsync"] == 0


def test_the_fake_rejects_what_the_release_does_not_have(install):
    trt = install("11.4.0.106")
    builder = trt.Builder(type("Logger", (trt.ILogger,), {})())
    config = builder.create_builder_config()
    assert not hasattr(trt.BuilderFlag, "FP16") and not hasattr(builder, "build_engine")
    for call in (lambda: config.set_flag(0), lambda: config.set_timing_cache(b""), lambda: builder.create_network(f=0)):
        with pytest.raises(TypeError, match="incompatible"):
            call()


def test_the_proposal_network_is_verified_and_runs_at_changing_sizes(trt):
    network = ProposalNetwork.load("tensorrt")
    reference = ProposalNetwork(*DETECTOR.load_graph("fp16"), "onnxruntime")
    for height, width in (90, 160), (90, 160), (640, 32), (90, 160):
        image = generate_synthetic_image(0, 640)[:height, :width]
        np.testing.assert_allclose(
            network.compute_output(image).predictions, reference.compute_output(image).predictions
        )
