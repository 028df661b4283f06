"""`edgefsl download` and the proposal network."""

from dataclasses import replace

import pytest

from edgefsl import ModelError
from edgefsl.models import pretrained
from edgefsl.models.proposal_network import ProposalNetwork


def test_downloading_a_model_caches_the_proposal_network_too(cli, tmp_path, monkeypatch):
    uncached = replace(pretrained.DETECTOR, cache_key=str(tmp_path / "detector"))
    monkeypatch.setattr(pretrained, "DETECTOR", uncached)
    result = cli("download")
    assert (result.exit_code, result.stdout) == (0, f"{pretrained.PRETRAINED_MODELS['fast'].cache_directory}\n")
    assert (tmp_path / "detector/model.json").is_file()


def test_a_missing_proposal_network_fails_only_its_own_download(cli, fast_model, tmp_path, monkeypatch):
    def raise_model_error(_model):
        raise ModelError("the model 'detector' is not on this machine.")

    monkeypatch.setattr(pretrained, "DETECTOR", replace(pretrained.DETECTOR, cache_key=str(tmp_path / "detector")))
    monkeypatch.setattr(pretrained.PretrainedModel, "build_graph", raise_model_error)
    for name, exit_code in ("fast", 0), ("detector", 1):
        result = cli("download", name)
        assert result.exit_code == exit_code and "not on this machine" in result.stderr


@pytest.mark.slow
def test_the_written_directory_holds_the_packaged_proposal_network(cli, tmp_path, monkeypatch):
    expected_digest = ProposalNetwork.load("onnxruntime").manifest.sha256
    assert cli("download", "detector", "--out", tmp_path / "detector-model").exit_code == 0
    monkeypatch.setenv("EDGEFSL_DETECTOR", str(tmp_path / "detector-model"))
    monkeypatch.setenv("EDGEFSL_CACHE", str(tmp_path / "cache"))
    assert ProposalNetwork.load("onnxruntime").manifest.sha256 == expected_digest
    assert not (tmp_path / "cache/models").exists()
