import logging
import os
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from email.utils import formatdate

import httpx
import pytest
from fleet.helpers import build_export, get_content_id, run_file_server, wait_for_polls
from gallery.helpers import count_shots, make_shot
from live.helpers import TIMEOUT_SECONDS, RecordingSink, find_free_port, wait_until
from server.helpers import get_metric_samples

from edgefsl import GalleryError, InputError, ModelError, Recognizer, Zone
from edgefsl.gallery.archive import export_gallery, import_gallery
from edgefsl.gallery.shots import decode_shot
from edgefsl.gallery.store import Gallery
from edgefsl.live.follower import GalleryFollower
from edgefsl.live.service import create_monitor
from edgefsl.live.settings import FollowSettings, Settings
from edgefsl.matchers.classifier import Classifier
from edgefsl.models.embedding_model import EmbeddingModel
from edgefsl.recognizer.detector.fitting import DetectorFitter
from edgefsl.server.runner import run_server

INTERVAL = 0.05
TOKEN = "token-" + 20 * "s"
MUG_IMAGE = decode_shot(make_shot("mug", 0).jpeg)


@pytest.fixture
def recognizer(tmp_path, model_directory):
    with Recognizer.open(tmp_path / "gallery.db", model_directory) as recognizer:
        recognizer.store_settings()
    with Recognizer.open(tmp_path / "gallery.db") as recognizer:
        yield recognizer


@pytest.fixture
def start_follower(recognizer):
    def start_polling(source, **settings):
        follower = GalleryFollower(recognizer, FollowSettings(source=str(source), interval=INTERVAL, **settings))
        exit_stack.enter_context(follower.run_in_background()).wait_for_first_poll()
        return follower

    with ExitStack() as exit_stack:
        start_polling.stop = exit_stack.close
        yield start_polling


@pytest.fixture
def file_server(publisher):
    with run_file_server() as server:
        server.response = 200, {}, build_export(publisher)
        yield server


@pytest.fixture
def start_service(camera, model_directory):
    """Run `serve` on a thread. Return its monitor, with `events`, the console `url` and a client `api`."""

    def start_loop(gallery_path, console=None, **fields):
        cameras = {"bench": {"source": camera.url, "lost_after": TIMEOUT_SECONDS}}
        console = {"port": 0} | (console or {})
        settings = Settings(gallery=gallery_path, model=model_directory, cameras=cameras, console=console, **fields)
        monitor = exit_stack.enter_context(create_monitor(settings, console=True))
        monitor.sinks.append(sink := RecordingSink())
        monitor.events, monitor.url = sink.events, exit_stack.enter_context(run_server(monitor, settings.console))[0]
        monitor.api = exit_stack.enter_context(
            httpx.Client(base_url=monitor.url.split("?")[0], timeout=TIMEOUT_SECONDS)
        )
        thread = threading.Thread(target=monitor.run_loop)
        thread.start()
        exit_stack.callback(thread.join)
        exit_stack.callback(monitor.stop)
        return monitor

    with ExitStack() as exit_stack:
        yield start_loop


def test_a_file_is_followed_through_changes_and_a_rollback(publisher, recognizer, start_follower, tmp_path):
    path, old_path = tmp_path / "gallery.zip", tmp_path / "old.zip"
    follower = start_follower(path)
    assert "No such file" in follower.problem and recognizer.match(MUG_IMAGE).nearest is None
    export_gallery(publisher, old_path)
    os.utime(old_path, (0, 0))
    for edit in (lambda: None, lambda: publisher.rename_class("mug", "cup"), lambda: publisher.delete_class("cap")):
        edit()
        export_gallery(publisher, path, overwrite=True)
        wait_for_polls(follower)
        assert get_content_id(recognizer.gallery) == get_content_id(publisher) and follower.problem is None
    assert recognizer.match(MUG_IMAGE).nearest == "cup"
    old_path.replace(path)
    wait_for_polls(follower)
    assert recognizer.classes() == {"cap": 1, "mug": 1}
    assert not list(tmp_path.glob("*before-follow*"))


@pytest.mark.parametrize("validator", ["ETag", "Last-Modified", None])
def test_any_http_server_is_followed(publisher, recognizer, start_follower, file_server, validator):
    def publish_gallery(version):
        headers = {"ETag": f'"{version}"', "Last-Modified": formatdate(1000 - version, usegmt=True)}  # goes backward
        file_server.response = 200, {validator: headers[validator]} if validator else {}, build_export(publisher)

    publish_gallery(1)
    follower = start_follower(file_server.url)
    revision = recognizer.gallery.get_revision()
    wait_for_polls(follower, 3)
    assert recognizer.gallery.get_revision() == revision and recognizer.classes() == {"cap": 1, "mug": 1}
    assert (file_server.download_count == 1) == bool(validator)
    publisher.rename_class("mug", "cup")
    publish_gallery(2)
    wait_for_polls(follower)
    assert recognizer.classes() == {"cap": 1, "cup": 1}


def test_a_second_change_within_the_resolution_of_the_modification_time_is_seen(
    publisher, recognizer, start_follower, file_server, monkeypatch
):
    monkeypatch.setattr("edgefsl.live.export_sources._TIMESTAMP_RESOLUTION_SECONDS", 10 * TIMEOUT_SECONDS)
    headers = {"ETag": '"time-size"', "Last-Modified": formatdate(usegmt=True)}
    file_server.response = 200, headers, build_export(publisher)
    follower = start_follower(file_server.url)
    publisher.rename_class("mug", "cup")
    file_server.response = 200, headers, build_export(publisher)
    wait_for_polls(follower)
    assert "cup" in recognizer.classes()


def test_the_last_good_gallery_stays_through_every_failure(publisher, recognizer, start_follower, file_server):
    follower = start_follower(file_server.url, max_megabytes=1)
    content_id = get_content_id(publisher)
    publisher.add_shots([make_shot("pen", 2)])
    export = build_export(publisher)
    failures = [
        ("answered 503", (503, {}, b"")),
        ("EDGEFSL_FOLLOW_TOKEN", (401, {}, b"")),
        ("answered 304", (304, {}, b"")),
        ("more than 5 times", (302, {"Location": file_server.url}, b"")),
        ("no complete answer", (200, {"Content-Length": len(export)}, export[:-9])),
        ("damaged", (200, {}, export[: len(export) // 2])),
        ("damaged", (200, {}, export[:500] + bytes(50) + export[550:])),
        ("damaged", (200, {}, b"<html>Sign in</html>")),
        ("damaged", (200, {}, b"")),
        ("Upgrade edgefsl", (200, {}, build_export(publisher, format_version=99))),
        ("Upgrade edgefsl", (200, {}, build_export(publisher, settings={"model": "future"}))),
        ("damaged", (200, {}, build_export(publisher, settings={"model_version": 10**30}))),
        ("model directory", (200, {}, build_export(publisher, settings={"model": "/models/other"}))),
        ("nothing was ever enrolled", (200, {}, build_export(publisher, settings={}, shots=[]))),
        ("limit of 1 MB", (200, {"Content-Length": 10**12}, export)),
        ("limit of 1 MB", (200, {"Content-Length": None}, bytes(2_000_000))),
    ]
    for expected_problem, file_server.response in failures:
        wait_for_polls(follower)
        assert expected_problem in follower.problem
        assert get_content_id(recognizer.gallery) == content_id and recognizer.match(MUG_IMAGE).nearest == "mug"
    file_server.response = 200, {}, export
    wait_for_polls(follower)
    assert follower.problem is None and "pen" in recognizer.classes()


def test_a_model_that_fails_to_load_is_tried_again_with_backoff(
    publisher, recognizer, start_follower, file_server, fast_model, monkeypatch
):
    def load_offline(*arguments):
        attempts.append(arguments)
        raise ModelError("there is no network.")

    attempts, follower = [], start_follower(file_server.url)
    with monkeypatch.context() as patch:
        patch.setattr(EmbeddingModel, "load", load_offline)
        publisher.update_settings({"model": "fast"})
        file_server.response = 200, {"ETag": '"2"'}, build_export(publisher)
        wait_for_polls(follower, 10)
        assert follower.problem == "there is no network." and recognizer.match(MUG_IMAGE).nearest == "mug"
        assert 2 <= len(attempts) < follower.failure_count / 2 + 1
    wait_until(lambda: follower.problem is None)
    assert recognizer.match(MUG_IMAGE).nearest == "mug" and recognizer.model.reference == "fast"


def test_the_first_update_backs_up_local_shots(recognizer, start_follower, file_server, tmp_path, caplog):
    recognizer.gallery.add_shots([make_shot("local", 9)])
    start_follower(file_server.url)
    (backup_path,) = tmp_path.glob("gallery-before-follow-*.zip")
    assert str(backup_path) in caplog.text and "local" not in recognizer.classes()
    with Gallery(tmp_path / "restored.db") as restored:
        import_gallery(restored, backup_path, ())
        assert count_shots(restored) == {"local": 1}


def test_local_shots_stay_if_the_backup_fails(recognizer, start_follower, file_server, tmp_path):
    recognizer.gallery.add_shots([make_shot("local", 9)])
    (tmp_path / f"gallery-before-follow-{get_content_id(recognizer.gallery)}.zip").mkdir()
    assert start_follower(file_server.url).problem and recognizer.classes() == {"local": 1}


def test_a_follower_refuses_edits_until_it_is_unfollowed(
    publisher, recognizer, start_follower, file_server, cli, tmp_path
):
    follower = start_follower(file_server.url)
    export_gallery(publisher, export_path := tmp_path / "export.zip")
    for edit in (
        lambda: recognizer.enroll("pen", MUG_IMAGE),
        lambda: recognizer.enroll_scene(MUG_IMAGE, []),
        lambda: recognizer.rename("mug", "cup"),
        lambda: recognizer.delete("mug"),
        lambda: recognizer.store_settings(),
        lambda: recognizer.gallery.store_zone(Zone("a", 0, 0, 1, 1, (2, 2))),
    ):
        with pytest.raises(GalleryError, match="gallery unfollow"):
            edit()
    for arguments in (
        ("enroll", "pen", "--source", tmp_path / "never-opened.mp4"),
        ("gallery", "set", "--tolerance", 0.3),
        ("gallery", "delete", "mug"),
        ("gallery", "import", export_path),
        ("gallery", "import", export_path, "--replace"),
    ):
        result = cli(*arguments)
        assert result.exit_code == 1 and "gallery unfollow" in result.stderr
    assert get_content_id(recognizer.gallery) == get_content_id(publisher)

    assert cli("gallery", "unfollow").exit_code == 0
    recognizer.enroll("pen", MUG_IMAGE[::-1])
    publisher.delete_class("cap")
    file_server.response = 200, {}, build_export(publisher)
    wait_for_polls(follower)
    assert "no longer follows" in follower.problem and list(recognizer.classes()) == ["cap", "mug", "pen"]


def test_the_mark_outlasts_the_process_only_after_an_update(recognizer, start_follower, file_server):
    assert "no complete answer" in start_follower(f"http://127.0.0.1:{find_free_port()}").problem
    with pytest.raises(GalleryError, match="follows"):
        recognizer.enroll("pen", MUG_IMAGE)
    start_follower.stop()
    recognizer.enroll("pen", MUG_IMAGE)
    start_follower(file_server.url)
    start_follower.stop()
    with pytest.raises(GalleryError, match="follows"):
        recognizer.enroll("pen", MUG_IMAGE)


@pytest.mark.parametrize("method", ["variable", "file", "query", "password"])
def test_a_credential_reaches_only_the_followed_origin(
    recognizer, start_follower, file_server, method, tmp_path, monkeypatch, caplog
):
    caplog.set_level(logging.DEBUG, "edgefsl")
    (token_path := tmp_path / "token").write_text(f"{TOKEN}\n")
    if method == "variable":
        monkeypatch.setenv("EDGEFSL_FOLLOW_TOKEN", TOKEN)
    with run_file_server() as redirector:
        urls = {
            "query": redirector.url.replace("gallery.zip", f"?token={TOKEN}"),
            "password": redirector.url.replace("//", f"//user:{TOKEN}@"),
        }
        follower = start_follower(urls.get(method, redirector.url), token_file=token_path if method == "file" else None)
        assert "404" in follower.problem
        redirector.response = 302, {"Location": file_server.url}, b""
        wait_until(recognizer.classes)
    assert "Authorization" in redirector.requests[0] and TOKEN not in redirector.requests[0].splitlines()[0]
    assert "Authorization" not in "".join(file_server.requests)
    assert TOKEN not in "".join([*file_server.requests, caplog.text, str(recognizer.gallery.get_settings())])


@pytest.mark.parametrize("source", ["ftp://user:secret@host/a.zip", "host:8765/?token=secret", "http://u:secret/@h"])
def test_an_invalid_url_is_refused_without_being_printed(source):
    with pytest.raises(InputError, match=r"follow\.source") as error:
        Settings().apply_overrides({"follow": {"source": source}})
    assert "secret" not in str(error.value)


def test_the_settings_file_resolves_paths_against_its_directory(tmp_path):
    (path := tmp_path / "settings.toml").write_text('[follow]\nsource = "a.zip"\ninterval = 30\ntoken_file = "token"')
    follow = Settings.read_file(path).apply_overrides({"follow": {"source": None, "interval": 2}}).follow
    assert (follow.source, follow.interval, follow.token_file) == (str(tmp_path / "a.zip"), 2, tmp_path / "token")


def test_serve_publishes_its_export_behind_the_token_and_builds_it_once(
    publisher, start_service, tmp_path, monkeypatch
):
    from edgefsl.server import export_routes

    builds, write_export = [], export_routes.write_export
    monkeypatch.setattr(export_routes, "write_export", lambda *arguments: builds.append(1) or write_export(*arguments))
    (tmp_path / "token").write_text(TOKEN)
    api = start_service(publisher.path, {"token_file": tmp_path / "token"}).api
    assert api.get("/api/export").status_code == 401
    api.headers["Authorization"] = f"Bearer {TOKEN}"
    response = api.get("/api/export")
    etag = response.headers["etag"]
    assert etag == f'W/"{get_content_id(publisher)}"' and response.content[:2] == b"PK"
    publisher.rename_class("mug", "cup")
    publisher.rename_class("cup", "mug")
    assert api.get("/api/export", headers={"If-None-Match": f'"other", {etag}'}).status_code == 304
    assert api.get("/api/export").content == response.content and len(builds) == 1
    publisher.delete_class("cap")
    assert api.get("/api/export", headers={"If-None-Match": etag}).status_code == 200 and len(builds) == 2


def test_serve_sends_a_follower_only_deltas_after_its_first_download(
    publisher, start_service, start_follower, recognizer, monkeypatch
):
    statuses, send = [], httpx.Client.send

    def record_status(*arguments, **options):
        response = send(*arguments, **options)
        if response.url.path == "/api/export" and response.status_code != 304:
            statuses.append(response.status_code)
        return response

    monkeypatch.setattr(httpx.Client, "send", record_status)
    url = start_service(publisher.path).url
    for change_gallery in (
        lambda: publisher.add_shots([make_shot("pen", 2)]),
        lambda: publisher.rename_class("mug", "cup"),
    ):
        follower = start_follower(url)
        change_gallery()
        wait_until(lambda: get_content_id(recognizer.gallery) == get_content_id(publisher))
        start_follower.stop()
        assert follower.failure_count == 0
    assert statuses[0] == 200 and set(statuses[1:]) == {226}  # the second follower is a restart


def test_a_service_reports_its_gallery_and_refuses_teaching_over_http(publisher, start_service, tmp_path):
    url = start_service(publisher.path, {"token_file": tmp_path / "token"}).url
    service = start_service(tmp_path / "follower.db", follow={"source": url, "interval": INTERVAL})
    api, content_id = service.api, get_content_id(publisher)
    service.events.wait_for_event("gallery", id=content_id, classes=2)
    wait_until(lambda: [event for event in service.events if event["event"] == "follow" and not event["problem"]])
    status = api.get("/api/status").json()
    assert status["gallery_id"] == content_id and status["follow"]["problem"] is None
    assert get_metric_samples(api, "edgefsl_gallery_info") == [({"id": content_id}, 1)]
    assert get_metric_samples(api, "edgefsl_follow_polls_total")[0][1] >= 1
    assert url.split("=")[1] not in f"{status} {service.events}"
    wait_until(lambda: service.cameras["bench"].frame)
    for response in (
        api.post("/api/photos?name=pen", content=make_shot("pen").jpeg),
        api.post("/api/recordings", json={"name": "pen"}),
        api.patch("/api/classes?name=mug", json={"name": "cup"}),
        api.delete("/api/classes?name=mug"),
        api.put("/api/zones", json={"name": "a", "box": [0, 0, 50, 50]}),
    ):
        assert response.status_code == 409 and "gallery unfollow" in response.json()["detail"]


@pytest.mark.parametrize(("owner", "step"), [(EmbeddingModel, "embed_augmentations"), (Classifier, "fit")])
def test_frames_are_answered_from_the_old_gallery_during_an_update(
    publisher, start_service, file_server, tmp_path, monkeypatch, owner, step
):
    service = start_service(tmp_path / "follower.db", follow={"source": file_server.url, "interval": INTERVAL})
    old_id, pipeline = get_content_id(publisher), service.cameras["bench"]
    service.events.wait_for_event("gallery", id=old_id)
    entered, released, run_step = threading.Event(), threading.Event(), getattr(owner, step)

    def run_step_after_release(*arguments):
        entered.set()
        released.wait(2 * TIMEOUT_SECONDS)
        return run_step(*arguments)

    monkeypatch.setattr(owner, step, run_step_after_release)
    publisher.add_shots([make_shot("pen", 2)])
    publisher.rename_class("mug", "cup")
    file_server.response = 200, {}, build_export(publisher)
    try:
        wait_until(entered.is_set)
        frame_count = pipeline.frame_count
        wait_until(lambda: pipeline.frame_count >= frame_count + 3)
        assert service.api.post("/api/match", content=make_shot("mug").jpeg).json()["nearest"] == "mug"
        assert service.gallery_id == old_id
    finally:
        released.set()
    service.events.wait_for_event("gallery", id=get_content_id(publisher))
    assert service.api.post("/api/match", content=make_shot("mug").jpeg).json()["nearest"] == "cup"


def test_run_updates_a_new_gallery_before_it_reads_a_video_file(
    publisher, model_directory, synthetic_clips, cli, tmp_path
):
    export_gallery(publisher, path := tmp_path / "export.zip")
    result = cli("run", "--source", synthetic_clips["mug"], "--follow", path, "--model", model_directory, "--json")
    assert result.exit_code == 0, result.stderr
    assert [event["id"] for event in result.records if event["event"] == "gallery"] == [get_content_id(publisher)]


def test_the_previous_detector_stays_in_use_while_the_follower_fits_the_next(
    publisher, recognizer, start_follower, file_server, monkeypatch
):
    follower = start_follower(file_server.url)
    previous_detector, fit_detector, observations = recognizer.get_detector(), DetectorFitter.fit_detector, []

    def observe_fit(*arguments):
        detector = pool.submit(recognizer.get_detector).result(TIMEOUT_SECONDS)
        observations.append((threading.current_thread().name, detector is previous_detector))
        return fit_detector(*arguments)

    monkeypatch.setattr(DetectorFitter, "fit_detector", observe_fit)
    with ThreadPoolExecutor(1) as pool:
        publisher.add_shots([make_shot("pen", 2)])
        file_server.response = 200, {}, build_export(publisher)
        wait_for_polls(follower)
        assert "pen" in recognizer.get_detector().names
    assert observations == [("follower", True)]
