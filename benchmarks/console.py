"""Time the console's routes and its page, on galleries of 5 and of 1,000 classes.

    python benchmarks/console.py

Requires Linux, chromium and playwright. It prints CPU time, of the server's process or of the page's main thread, so
that the load of the machine matters little. The galleries' embeddings are random, which saves embedding 5,000 shots.
"""

import itertools
import json
import os
import shutil
import tempfile
import time
from pathlib import Path

import cv2
import numpy as np
from playwright.sync_api import expect, sync_playwright
from serving import run_server_process

from edgefsl import Recognizer
from edgefsl.gallery.shots import NewShot, encode_shot
from edgefsl.imaging.sprites import draw_scene

CLASS_COUNTS, SHOTS_PER_CLASS = (5, 1000), 5

expect.set_options(timeout=600_000)


def create_gallery(path, class_count, images):
    rng, jpegs = np.random.default_rng(0), [encode_shot(image) for image in images]
    with Recognizer.open(path) as recognizer:
        template = recognizer.model.embed_augmentations(images[0])
        centers = template + rng.normal(0, template.std(), (class_count, 1, template.shape[1]))
        shots = (
            NewShot(
                f"class {index}",
                jpegs[number] + b"%d" % index,
                "a.jpg",
                center + rng.normal(0, template.std() / 2, center.shape),
            )
            for index, center in enumerate(centers)
            for number in range(SHOTS_PER_CLASS)
        )
        recognizer.gallery.add_shots(shots, recognizer.model.cache_key)


def time_routes(process, client, images):
    """Yield each job's description and the server's CPU seconds for it, which include the idle live loop."""
    keys = map(str, itertools.count())

    def measure_job(job, round_count=1):
        def read_cpu_seconds():
            fields = Path(f"/proc/{process.pid}/stat").read_text().rpartition(")")[2].split()
            return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")

        start_seconds = read_cpu_seconds()
        for _ in range(round_count):
            job()
        return (read_cpu_seconds() - start_seconds) / round_count

    def read_feed():
        return json.loads(client.get("/api/feed").raise_for_status().content.partition(b"\n")[0])

    def wait_for_refit():
        while (status := client.get("/api/status").json())["gallery_revision"] <= revisions[-1]:
            time.sleep(0.2)
        revisions.append(status["gallery_revision"])

    def apply_edit(method, path, **content):
        client.request(method, path, headers={"Idempotency-Key": (key := next(keys))}, **content).raise_for_status()
        wait_for_refit()
        return key

    def enroll_batch():
        path = f"/api/batches/{client.post('/api/batches').json()['id']}"
        for index, image in enumerate(images):
            jpeg = cv2.imencode(".jpg", image)[1].tobytes()
            client.put(f"{path}/photos", params={"index": index, "name": "new"}, content=jpeg).raise_for_status()
        apply_edit("POST", f"{path}/finish")

    def make_get_job(path):
        return lambda: client.get(path, timeout=None).raise_for_status()

    revisions = [-1]
    wait_for_refit()
    yield "the first check for warnings", measure_job(make_get_job("/api/warnings"))
    yield "poll the feed", measure_job(read_feed, 200)
    yield "list the classes", measure_job(make_get_job("/api/classes"), 30)
    yield "load a thumbnail", measure_job(make_get_job("/api/shots/1?view=thumbnail"), 50)
    yield "enroll a batch of 5 photos, and refit", measure_job(enroll_batch)
    yield "check for warnings again", measure_job(make_get_job("/api/warnings"))
    yield "delete a class, and refit", measure_job(lambda: apply_edit("DELETE", "/api/classes?name=new"))
    undo_body = {"key": client.get("/api/edits").json()[0]["key"]}
    yield "undo that, and refit", measure_job(lambda: apply_edit("POST", "/api/undo", json=undo_body))


def time_page(browser, client, class_count):
    """Yield each step's description and the CPU seconds of the page's main thread for it."""
    page = browser.new_page()
    session, rows, last_seconds = page.context.new_cdp_session(page), page.locator("#classes > li"), [0.0]
    session.send("Performance.enable", {"timeDomain": "threadTicks"})

    def measure_step(row_count):
        expect(rows).to_have_count(row_count)
        page.evaluate("new Promise((resolve) => requestAnimationFrame(() => setTimeout(resolve)))")
        metrics = {metric["name"]: metric["value"] for metric in session.send("Performance.getMetrics")["metrics"]}
        last_seconds.append(metrics["TaskDuration"])
        return last_seconds[-1] - last_seconds[-2]

    page.goto(str(client.base_url))
    yield "page: open", measure_step(class_count + 1)
    expect(page.locator(".covers img").first).to_be_attached()
    page.wait_for_timeout(5000)
    yield "page: show 5 s of video", measure_step(class_count + 1)
    client.delete("/api/classes?name=new").raise_for_status()
    yield "page: redraw after an edit", measure_step(class_count)
    page.locator("#class-filter").evaluate("(input) => { input.value = 'class 0004'; input.oninput(); }")
    yield "page: search", measure_step(0)
    page.locator("#class-filter").evaluate("(input) => { input.value = ''; input.oninput(); }")
    yield "page: clear the search", measure_step(class_count)
    page.close()


def main():
    images, rows = [draw_scene(["gear", "mug"], seed)[0] for seed in range(SHOTS_PER_CLASS)], {}
    with tempfile.TemporaryDirectory() as directory, sync_playwright() as playwright:
        browser = playwright.chromium.launch(
            executable_path=shutil.which("chromium"), args=["--disable-background-networking"]
        )
        writer = cv2.VideoWriter(video_path := f"{directory}/still.avi", cv2.VideoWriter.fourcc(*"MJPG"), 1, (64, 48))
        for _ in range(600):
            writer.write(np.full((48, 64, 3), 128, np.uint8))
        writer.release()
        for class_count in CLASS_COUNTS:
            create_gallery(gallery_path := Path(directory, f"{class_count}.db"), class_count, images)
            with run_server_process(gallery_path, video_path) as (process, client):
                timings = itertools.chain(time_routes(process, client, images), time_page(browser, client, class_count))
                for description, seconds in timings:
                    rows.setdefault(description, []).append(f"{1000 * seconds:,.0f} ms")
    print(f"| CPU time to | {' | '.join(f'{count:,} classes' for count in CLASS_COUNTS)} |")
    for description, cells in rows.items():
        print(f"| {description} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
