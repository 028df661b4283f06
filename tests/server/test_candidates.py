import cv2
import pytest


def test_top_k_gives_the_same_candidates_in_python_the_cli_and_http(
    server, recognizer, synthetic_frames, cli, tmp_path
):
    cv2.imwrite(str(path := tmp_path / "gear.png"), synthetic_frames["gear"][1])
    expected = [
        [name, pytest.approx(similarity, abs=1e-4)] for name, similarity in recognizer.match(path, top_k=2).candidates
    ]
    assert [name for name, _ in expected] == ["gear", "board"]
    assert server.api.post("/api/match?top_k=2", content=path.read_bytes()).json()["candidates"] == expected
    assert server.api.post("/api/match?top_k=0", content=path.read_bytes()).status_code == 422
    assert cli("recognize", path, "--top-k", 2, "--json").records[0]["candidates"] == expected
    assert "candidates" not in cli("recognize", path, "--json").records[0]
    assert cli("recognize", path, "--top-k", 2).stdout.count("similarity") == 2
