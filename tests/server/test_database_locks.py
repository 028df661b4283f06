"""The server while another connection locks the gallery, and while the recognition loop is blocked."""

import sqlite3
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import httpx
import pytest
from live.helpers import TIMEOUT_SECONDS, encode_jpeg, wait_until
from server.helpers import get_shot_ids

THREAD_POOL_SIZE = 40  # of anyio, in which FastAPI runs synchronous routes


def count_worker_threads():
    return sum(thread.name == "AnyIO worker thread" for thread in threading.enumerate())


@pytest.mark.parametrize("lock_statement", ["BEGIN", "BEGIN EXCLUSIVE"])
def test_read_routes_respond_while_writes_wait_for_a_lock(server, recognizer, camera, synthetic_frames, lock_statement):
    api, jpeg = server.api, encode_jpeg(synthetic_frames["mug"][0])
    with (
        httpx.Client(base_url=api.base_url, timeout=TIMEOUT_SECONDS, trust_env=False) as write_client,
        ThreadPoolExecutor(THREAD_POOL_SIZE + 1) as executor,
        closing(sqlite3.connect(recognizer.gallery.path, isolation_level=None)) as connection,
    ):
        connection.execute(lock_statement)
        connection.execute("SELECT * FROM shots").fetchone()
        writes = [executor.submit(write_client.post, "/api/photos?name=mug", content=jpeg)]
        writes += [executor.submit(write_client.delete, "/api/background") for _ in range(THREAD_POOL_SIZE)]
        wait_until(lambda: count_worker_threads() > THREAD_POOL_SIZE)

        camera.set_frames(synthetic_frames["board"][0])
        server.events.wait_for_event("label", label="board")
        for path in ("/healthz", "/metrics", "/api/status", "/api/picture"):
            assert api.get(path).status_code == 200, path
        assert api.post("/api/match", content=encode_jpeg(synthetic_frames["gear"][0])).json()["label"] == "gear"
        for path, expected_text in [("/api/events?status=true", '"label":"board"'), ("/api/video", "image/jpeg")]:
            with api.stream("GET", path) as stream:
                assert any(expected_text in chunk for chunk in stream.iter_text())
        assert not any(write.done() for write in writes)

        connection.execute("ROLLBACK")
        assert all(write.result().is_success for write in writes)
    assert len(get_shot_ids(api)["mug"]) == 1


@pytest.mark.usefixtures("short_stall_timeout")
def test_health_check_fails_while_the_loop_is_stalled(server):
    resumed = threading.Event()
    server.monitor.observers.append(lambda _camera: resumed.wait(TIMEOUT_SECONDS))
    try:
        wait_until(lambda: server.api.get("/healthz").status_code == 503)
        status = server.api.get("/api/status").json()
        assert (status["stalled"], status["cameras"][0]["state"]) == (True, "online")
    finally:
        resumed.set()
    wait_until(lambda: server.api.get("/healthz").status_code == 200)
