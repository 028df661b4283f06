"""The memory, stream and graph layer on a real GPU. It needs neither TensorRT nor pydantic:

python -m pytest --noconftest -c /dev/null tests/engines/test_real_cuda.py
"""

import importlib
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import numpy as np
import pytest

from edgefsl.engines.tensorrt.gpu import Buffer
from edgefsl.engines.tensorrt.libraries import GPU_BACKENDS, has_driver
from edgefsl.errors import ModelError

SIZE = 1 << 20


@pytest.fixture(params=GPU_BACKENDS)
def real_gpu(request):
    if not has_driver():
        pytest.skip("needs an NVIDIA GPU")
    try:
        driver = importlib.import_module(request.param)
    except ImportError:
        pytest.skip(f"needs {request.param}")
    with closing(GPU_BACKENDS[request.param](driver)) as gpu:
        yield gpu


@pytest.fixture
def buffers(real_gpu):
    """Two pinned buffers with the same memory on the GPU: what is uploaded from one is downloaded to the other."""
    with real_gpu.activate_context():
        source, target = real_gpu.allocate_buffer(SIZE), real_gpu.allocate_buffer(SIZE)
    yield source, Buffer(target.host, source.device)
    with real_gpu.activate_context():
        real_gpu.free_buffer(source)
        real_gpu.free_buffer(target)


def test_bytes_make_the_round_trip_from_another_thread(real_gpu, buffers):
    source, target = buffers
    source.host[:], target.host[:] = np.random.default_rng(0).integers(1, 256, SIZE), 0

    def copy_round_trip():
        with real_gpu.activate_context():
            real_gpu.copy_to_device(source, SIZE // 2)
            real_gpu.copy_to_host(target, SIZE // 2)
            real_gpu.synchronize_stream()

    with ThreadPoolExecutor(1) as pool:
        pool.submit(copy_round_trip).result()
    assert real_gpu.name and (target.host[: SIZE // 2] == source.host[: SIZE // 2]).all()
    assert not target.host[SIZE // 2 :].any()


def test_a_graph_replays_with_new_bytes_even_after_a_failed_capture(real_gpu, buffers):
    if not real_gpu.has_graphs:
        pytest.skip("this library has no CUDA graphs")
    source, target = buffers
    source.host[:], target.host[:] = 1, 0

    def enqueue_copies():
        real_gpu.copy_to_device(source, SIZE)
        real_gpu.copy_to_host(target, SIZE)

    with real_gpu.activate_context():
        with pytest.raises(ModelError, match="CAPTURE"):
            real_gpu.capture_graph(real_gpu.synchronize_stream)  # synchronization is not allowed during a capture
        graph = real_gpu.capture_graph(enqueue_copies)
        real_gpu.synchronize_stream()
        assert not target.host.any()
        for value in (7, 200):
            source.host[:] = value
            real_gpu.launch_graph(graph)
            real_gpu.synchronize_stream()
            assert (target.host == value).all()
        real_gpu.destroy_graph(graph)


def test_running_out_of_memory_is_a_clear_error(real_gpu):
    with pytest.raises(ModelError, match=r"(?i)out.of.memory"), real_gpu.activate_context():
        real_gpu.allocate_buffer(1 << 46)
