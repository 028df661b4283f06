import pytest
from gallery.helpers import make_shot
from live.fixtures import camera, launch_process, stack
from toy_model import write_toy_model

from edgefsl.gallery.store import Gallery

__all__ = ["camera", "launch_process", "stack"]


@pytest.fixture
def model_directory(tmp_path):
    return str(write_toy_model(tmp_path / "toy"))


@pytest.fixture
def publisher(tmp_path, model_directory):
    with Gallery(tmp_path / "publisher.db") as gallery:
        gallery.add_shots([make_shot("mug", 0), make_shot("cap", 1)], settings={"model": model_directory})
        yield gallery
