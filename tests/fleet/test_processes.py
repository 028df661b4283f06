"""Publishers and followers as real processes, on loopback."""

import getpass
import json
import signal
import subprocess
import sys

import cv2
import httpx
import pytest
from fleet.helpers import get_content_id
from gallery.helpers import make_shot, run_sql
from live.helpers import TIMEOUT_SECONDS, Daemon, find_free_port, require_executable, wait_until
from paho.mqtt.subscribe import simple as receive_message
from server.helpers import get_metric_samples

from edgefsl.gallery.archive import export_gallery
from edgefsl.gallery.store import Gallery

# Runs the command line, and kills it at the first call of one function.
KILLING_PROGRAM = """
import os, pkgutil, signal, sys
from edgefsl.cli.app import main
owner, name = sys.argv.pop(1).rsplit(".", 1)
setattr(pkgutil.resolve_name(owner), name, lambda *_: os.kill(os.getpid(), signal.SIGKILL))
main()
"""


def get_poll_count(client):
    return client.get("/api/status").json()["follow"]["polls"]


@pytest.mark.slow
def test_changes_reach_five_followers_within_two_polls_with_no_frame_unanswered(
    recognizer, synthetic_frames, camera, launch_process, stack, tmp_path
):
    # Six processes decode the camera's stream, which must leave a slow machine time for the updates.
    small_frames = {
        name: [cv2.resize(frame, (96, 72), interpolation=cv2.INTER_AREA) for frame in frames[::4]]
        for name, frames in synthetic_frames.items()
    }
    recognizer.enroll_many({name: small_frames[name] for name in ("gear", "board")})
    camera.set_frames(small_frames["gear"][0])
    broker_port, broker_config = find_free_port(), tmp_path / "mosquitto.conf"
    broker_config.write_text(f"user {getpass.getuser()}\nlistener {broker_port} 127.0.0.1\nallow_anonymous true\n")
    stack.callback(Daemon([require_executable("mosquitto"), "-c", broker_config], broker_port).start().kill)
    config_path = tmp_path / "settings.toml"
    config_path.write_text(
        f'[cameras.bench]\nsource = "{camera.url}"\nlost_after = {10 * TIMEOUT_SECONDS}\n'
        '[console]\nport = 0\ntoken_file = "token"\n'
    )

    def start_service(name, *options):
        mqtt_url = f"mqtt://127.0.0.1:{broker_port}"
        service = launch_process("serve", "--config", config_path, "--name", name, "--mqtt", mqtt_url, *options)
        base_url, token = service.console_url.split("?token=")
        headers = {"Authorization": f"Bearer {token}"}
        service.api = stack.enter_context(httpx.Client(base_url=base_url, headers=headers, timeout=TIMEOUT_SECONDS))
        service.name = name
        service.events.wait_for_event("label", label="gear")
        return service

    publisher = start_service("publisher")
    options = "--follow", publisher.console_url, "--follow-interval", 1
    followers = [start_service(f"device{index}", "--gallery", tmp_path / f"{index}.db", *options) for index in range(5)]
    first_event_indices = [len(follower.events) for follower in followers]

    for change_gallery in (
        lambda: recognizer.enroll("mug", small_frames["mug"]),
        lambda: publisher.api.patch("/api/classes?name=gear", json={"name": "cog"}).raise_for_status(),
        lambda: publisher.api.delete("/api/classes?name=board").raise_for_status(),
    ):
        change_gallery()
        content_id = get_content_id(recognizer.gallery)
        poll_counts = [get_poll_count(follower.api) for follower in followers]
        pending = dict(enumerate(poll_counts))

        def check_followers(pending=pending, content_id=content_id):
            for index, poll_count in list(pending.items()):
                elapsed_poll_count = get_poll_count(followers[index].api) - poll_count
                with Gallery(tmp_path / f"{index}.db") as gallery:
                    if get_content_id(gallery) == content_id:
                        del pending[index]
                    else:
                        assert elapsed_poll_count < 2
            return not pending

        wait_until(check_followers)
        for service in (publisher, *followers):
            topic = f"edgefsl/{service.name}/gallery"
            wait_until(
                lambda topic=topic, content_id=content_id: (
                    json.loads(receive_message(topic, hostname="127.0.0.1", port=broker_port).payload)["id"]
                    == content_id
                )
            )
            assert get_metric_samples(service.api, "edgefsl_gallery_info") == [({"id": content_id}, 1)]

    for follower, first_event_index in zip(followers, first_event_indices, strict=True):
        follower.events.wait_for_event("label", label="cog")
        events = follower.events[first_event_index:]
        assert [event["label"] for event in events if event["event"] == "label"] == ["cog"]  # never unknown
        assert not [event for event in events if event["event"] == "camera" or event.get("problem")]
        assert follower.stop() == 0 and publisher.console_url.split("=")[1] not in json.dumps(follower.events)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kill_point", "is_updated"),
    [
        ("edgefsl.models.embedding_model.EmbeddingModel.embed_augmentations", False),
        ("edgefsl.gallery.store._check_stored_counts", False),  # the last statement of the transaction
        ("edgefsl.recognizer.recognizer.BaseRecognizer.get_embeddings", True),  # between the commit and the refit
    ],
)
def test_a_follower_killed_during_an_update_starts_with_a_whole_gallery(
    publisher, model_directory, synthetic_clips, cli, tmp_path, kill_point, is_updated
):
    export_path, gallery_path = tmp_path / "export.zip", tmp_path / "gallery.db"
    arguments = [
        "run",
        "--source",
        synthetic_clips["mug"],
        "--follow",
        export_path,
        "--model",
        model_directory,
        "--json",
    ]
    export_gallery(publisher, export_path)
    assert cli(*arguments).exit_code == 0
    old_id = get_content_id(publisher)
    publisher.rename_class("mug", "cup")
    publisher.delete_class("cap")
    publisher.add_shots(make_shot("pen", seed) for seed in range(2, 300))  # more than SQLite's page cache holds
    export_gallery(publisher, export_path, overwrite=True)

    command = [sys.executable, "-c", KILLING_PROGRAM, kill_point, *map(str, arguments)]
    assert subprocess.run(command, capture_output=True, timeout=5 * TIMEOUT_SECONDS).returncode == -signal.SIGKILL
    assert gallery_path.with_name("gallery.db-journal").exists() == ("store" in kill_point.split("."))

    for is_source_available in (False, True):
        export_path.unlink(missing_ok=True)
        if is_source_available:
            export_gallery(publisher, export_path)
        result = cli(*arguments)
        expected_id = get_content_id(publisher) if is_updated or is_source_available else old_id
        assert [event["id"] for event in result.records if event["event"] == "gallery"] == [expected_id]
        assert run_sql(gallery_path, "PRAGMA integrity_check") == [("ok",)]
