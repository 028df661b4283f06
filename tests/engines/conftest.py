import json
import sys
from pathlib import Path

import pytest
from engines.fake_cuda import FakeBindings, FakeGpu, create_pycuda_driver
from engines.fake_tensorrt import create_fake_tensorrt

from edgefsl.engines.tensorrt import libraries

# The classes, signatures and enum values of each release's Python bindings, read from NVIDIA's x86-64 wheels.
SIGNATURE_DIRECTORY = Path(__file__).with_name("tensorrt_api")
RELEASES = sorted(path.stem for path in SIGNATURE_DIRECTORY.glob("*.json"))
JETPACK_6_RELEASE = "10.3.0"


@pytest.fixture(autouse=True)
def isolated_engine_cache(tmp_path, monkeypatch):
    monkeypatch.setattr("edgefsl.engines.tensorrt.cache.get_cache_directory", lambda: tmp_path / "cache")


@pytest.fixture
def gpu():
    return FakeGpu()


@pytest.fixture
def install(gpu, monkeypatch):
    """Return a function that installs a fake TensorRT `release`, and the fake CUDA library named by `memory`."""

    def install_fakes(release=JETPACK_6_RELEASE, memory="cuda-bindings"):
        trt = create_fake_tensorrt(json.loads((SIGNATURE_DIRECTORY / f"{release}.json").read_text()), gpu)
        modules = {"tensorrt": trt, "cuda.bindings.driver": None, "pycuda.driver": None}
        if memory == "cuda-bindings":
            driver = pytest.importorskip("cuda.bindings.driver")
            modules["cuda.bindings.driver"] = FakeBindings(gpu, vars(driver).get("_real", driver))
        elif memory == "pycuda":
            modules["pycuda.driver"] = create_pycuda_driver(gpu)
        for name, module in modules.items():
            monkeypatch.setitem(sys.modules, name, module)
        monkeypatch.setattr(libraries, "has_driver", lambda: True)
        return trt

    return install_fakes


@pytest.fixture
def trt(install):
    return install()


@pytest.fixture(params=RELEASES)
def release(request):
    return request.param


@pytest.fixture(params=["cuda-bindings", "pycuda"])
def memory(request):
    return request.param
