"""Time candidates, embeddings, exports, replacement and following, on a small and a large gallery.

    python benchmarks/fleet.py

The galleries have 20 and 1,000 classes of 5 synthetic shots. Their cached embeddings are random, which saves minutes
of set-up and does not affect a duration. The shots that an update adds are really embedded.
"""

import itertools
import re
import shutil
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

import cv2
import numpy as np
from interfaces import time_jobs
from serving import run_server_process

from edgefsl import Recognizer, demo
from edgefsl.gallery.archive import export_gallery
from edgefsl.gallery.shots import SHOT_SIZE, NewShot, encode_shot
from edgefsl.imaging.synthetic import generate_synthetic_image

SHOT_COUNT = 5  # per class
FOLLOWER_COUNT_BY_CLASS_COUNT = {20: 5, 1000: 1}
POLL_INTERVAL_SECONDS = 1
SAMPLING_INTERVAL_SECONDS = 0.05

image_seeds = itertools.count(1000)


def print_row(description, *durations):
    texts = [f"{seconds:.2f} s" if seconds > 0.5 else f"{1000 * seconds:.3g} ms" for seconds in durations]
    print(f"| {description} | {'; '.join(texts)} |", flush=True)


def run_command(*arguments):
    subprocess.run([sys.executable, "-m", "edgefsl", *map(str, arguments)], check=True, capture_output=True)


def generate_shots():
    return [generate_synthetic_image(next(image_seeds), SHOT_SIZE) for _ in range(SHOT_COUNT)]


def fill_gallery(recognizer, class_count):
    model, rng, images = recognizer.model, np.random.default_rng(0), generate_shots()
    jpegs, shape = [encode_shot(image) for image in images], model.embed_augmentations(images[0]).shape
    shots = (  # a decoder ignores the bytes that make each JPEG distinct
        NewShot(f"part {index}", jpeg + str(index).encode(), "synthetic", rng.normal(model.center, 0.03, shape))
        for index in range(class_count)
        for jpeg in jpegs
    )
    recognizer.gallery.add_shots(shots, model.cache_key)
    recognizer.store_settings()


def time_python_calls(recognizer):
    for size in ((640, 480), (3840, 2160)):
        frame = cv2.resize(generate_synthetic_image(0), size)
        durations = time_jobs(
            lambda frame=frame: recognizer.match(frame),
            lambda frame=frame: recognizer.match(frame, top_k=5),
            lambda frame=frame: recognizer.embed([frame]),
            round_count=25,
        )
        print_row(f"Python, {size[0]}×{size[1]}: `match`; with `top_k=5`; `embed`", *durations)
    frames = [cv2.resize(generate_synthetic_image(0), (640, 480))] * 200
    durations = time_jobs(
        lambda: recognizer.match_many(frames, top_k=5), lambda: recognizer.embed(frames), round_count=1
    )
    print_row("Python, 200 frames: `match_many` with `top_k=5`; `embed`", *durations)


def time_commands(recognizer, copy_path, image_path):
    gallery_option, export_path = f"--gallery={recognizer.gallery.path}", copy_path.with_suffix(".zip")
    durations = time_jobs(
        lambda: run_command("recognize", image_path, gallery_option),
        lambda: run_command("recognize", image_path, gallery_option, "--top-k=5"),
        lambda: run_command("gallery", "export", export_path, gallery_option, "--force"),
        round_count=1,
    )
    print_row("CLI: `recognize`; with `--top-k 5`", *durations[:2])
    print_row(f"CLI: `gallery export`, {export_path.stat().st_size / 1e6:.0f} MB", durations[2])
    arguments = "gallery", "import", export_path, "--replace", "--yes", f"--gallery={copy_path}"
    durations = time_jobs(lambda: run_command(*arguments), round_count=1)
    recognizer.delete("part 0")
    recognizer.enroll("part 0", generate_shots())
    export_gallery(recognizer.gallery, export_path, overwrite=True)
    durations += time_jobs(lambda: run_command(*arguments), round_count=1)
    print_row("CLI: `import --replace` with no change; with one class changed", *durations)


def time_requests(client, image_path):
    def send_request(method, url, expected_status=200, **options):
        response = client.request(method, url, **options)
        assert response.status_code == expected_status, response.text
        return response

    jpeg = image_path.read_bytes()
    durations = time_jobs(
        lambda: send_request("POST", "/api/match", content=jpeg),
        lambda: send_request("POST", "/api/match?top_k=5", content=jpeg),
    )
    print_row("HTTP: match; with `top_k=5`", *durations)
    durations = time_jobs(*[lambda: send_request("GET", "/api/export")] * 2, round_count=1)
    headers = {"If-None-Match": send_request("GET", "/api/export").headers["etag"]}
    durations += time_jobs(lambda: send_request("GET", "/api/export", 304, headers=headers), round_count=25)
    print_row("HTTP: the export after a change; again; 304", *durations)


def wait_for_followers(clients, gallery):
    """Return the seconds until every follower runs `gallery`, and the longest time without a frame on any."""
    start_time = time.perf_counter()
    content_id, longest_gap = gallery.read_snapshot().content_id, 0
    last_frames = dict.fromkeys(clients, (None, start_time))  # the frame count, and when it last changed
    while last_frames:
        time.sleep(SAMPLING_INTERVAL_SECONDS)
        for client, (previous_count, change_time) in list(last_frames.items()):
            metrics, now = client.get("/metrics").text, time.perf_counter()
            frame_count = re.search(r"^edgefsl_frames_total\S* (\S+)", metrics, re.M)[1]
            longest_gap = max(longest_gap, now - change_time)
            if content_id in metrics:
                del last_frames[client]
            elif frame_count != previous_count:
                last_frames[client] = frame_count, now
        assert time.perf_counter() - start_time < 120, "a follower did not update"
    return time.perf_counter() - start_time, longest_gap


def time_propagation(recognizer, publisher_url, copy_path, clip_path, follower_count):
    with ExitStack() as stack:
        clients = []
        for index in range(follower_count):
            path = shutil.copy(copy_path, copy_path.with_name(f"follower{index}.db"))
            options = f"--follow={publisher_url}", f"--follow-interval={POLL_INTERVAL_SECONDS}"
            clients.append(stack.enter_context(run_server_process(path, clip_path, *options))[1])
        while not all(client.get("/api/status").json()["follow"]["polls"] for client in clients):
            time.sleep(SAMPLING_INTERVAL_SECONDS)
        wait_for_followers(clients, recognizer.gallery)
        results = []
        for change_gallery in (
            lambda: recognizer.enroll("new part", generate_shots()),
            lambda: recognizer.rename("part 1", "renamed part"),
            lambda: recognizer.delete("part 2"),
        ):
            change_gallery()
            results.append(wait_for_followers(clients, recognizer.gallery))
    durations, gaps = zip(*results, strict=True)
    print_row(f"Followers: {follower_count}. Until all have a new class; a rename; a deletion", *durations)
    print_row("The longest time between a follower's frames, during those", max(gaps))


def run_benchmark(directory, class_count, follower_count):
    print(f"\n| {class_count:,} classes | Time |\n|---|---|")
    image_path, copy_path = directory / "frame.jpg", directory / "copy.db"
    cv2.imwrite(str(image_path), cv2.resize(generate_synthetic_image(0), (640, 480)))
    clip_path = demo.draw_clip(directory / "clip.avi", next(iter(demo.KNOWN_OBJECTS.values())), 3, seed=0)
    with Recognizer.open(directory / "publisher.db") as recognizer:
        fill_gallery(recognizer, class_count)
        time_python_calls(recognizer)
        shutil.copy(recognizer.gallery.path, copy_path)
        time_commands(recognizer, copy_path, image_path)
        with run_server_process(recognizer.gallery.path, clip_path) as (_, client):
            time_requests(client, image_path)
            time_propagation(recognizer, client.base_url, copy_path, clip_path, follower_count)


if __name__ == "__main__":
    for class_count, follower_count in FOLLOWER_COUNT_BY_CLASS_COUNT.items():
        with tempfile.TemporaryDirectory() as directory:
            run_benchmark(Path(directory), class_count, follower_count)
