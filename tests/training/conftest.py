import importlib.util

import pytest
from training.toy import write_classes

collect_ignore_glob = [] if importlib.util.find_spec("torch") else ["test_*.py"]  # these need the train extra


@pytest.fixture(autouse=True)
def isolated_cache(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("EDGEFSL_CACHE", str(tmp_path_factory.getbasetemp() / "decoded"))


@pytest.fixture(scope="session")
def image_directory(tmp_path_factory):
    return write_classes(tmp_path_factory.mktemp("photos"))
