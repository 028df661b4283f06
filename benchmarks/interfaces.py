"""Time the public calls through Python, the CLI and HTTP, against baselines measured in the same run.

    python benchmarks/interfaces.py DATA [--large] [--only GROUP...]

DATA contains mini-imagenet/. --large adds the groups with a gallery of 1,000 classes, and uses 1,000 large JPEGs
instead of 100. Exits with status 1 if a result is outside its limit.
"""

import argparse
import functools
import itertools
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path

import cv2
import numpy as np
from serving import run_server_process

from edgefsl import Pipeline, Recognizer, draw_results
from edgefsl.imaging.sprites import PAINTERS, draw_scene

EDGEFSL_EXECUTABLE = Path(sys.executable).with_name("edgefsl")
IMPORT_BASELINE = "importing cv2, onnxruntime and typer"
MATCH_COUNT = 100  # per timed job

failed_rows = []
class_numbers = itertools.count()


def time_jobs(*jobs, round_count=7):
    """Call the `jobs` in turn for `round_count` rounds, and return each one's median duration in seconds."""
    durations_by_job = [[] for _ in jobs]
    for _ in range(round_count):
        for job, durations in zip(jobs, durations_by_job, strict=True):
            start = time.perf_counter()
            job()
            durations.append(time.perf_counter() - start)
    return [statistics.median(durations) for durations in durations_by_job]


def print_row(description, value, ratio="", limit="", passed=True):
    print(f"| {description} | {value} | {ratio} | {limit} |", flush=True)
    if not passed:
        failed_rows.append(description)


def report_duration(description, seconds, baseline="", baseline_seconds=None, limit=None):
    """Print a row. `limit` is a multiple of `baseline_seconds` if there is a baseline, and otherwise in seconds."""
    value = seconds / (baseline_seconds or 1)
    duration_text = f"{seconds:.2f} s" if seconds > 0.5 else f"{1000 * seconds:.3g} ms"
    ratio_text = f"{value:.3g} × {baseline}" if baseline else ""
    limit_text = f"{limit} {'×' if baseline else 's'}" if limit else ""
    print_row(description, duration_text, ratio_text, limit_text, limit is None or value <= limit)


def simulate_camera_frame(image_path, size):
    """Upscale an image to `size` and add sensor noise, so that it compresses like a camera frame."""
    return add_sensor_noise(cv2.resize(cv2.imread(str(image_path)), size, interpolation=cv2.INTER_CUBIC))


def add_sensor_noise(frame):
    return cv2.add(frame, np.random.default_rng(0).integers(0, 10, frame.shape, np.uint8))


def generate_fine_textures():
    """Yield 4K frames that are prone to aliasing: noise, thin stripes, a checkerboard and small text."""
    rows, columns = np.ogrid[:2160, :3840]
    text_image = np.full((2160, 3840), 255, np.uint8)
    for y in range(12, 2160, 14):
        cv2.putText(text_image, f"lot {y * 7919} " * 60, (y % 17, y), cv2.FONT_HERSHEY_PLAIN, 0.8, 0)
    noise = np.random.default_rng(0).integers(0, 256, text_image.shape)
    shading = 0.6 + 0.4 * np.sin(rows / 300) * np.cos(columns / 400)
    for texture in noise, (columns + rows // 3) % 5 * 60, (rows // 3 + columns // 3) % 2 * 255, text_image:
        yield cv2.cvtColor((texture * shading).astype(np.uint8), cv2.COLOR_GRAY2BGR)


def make_command_job(*arguments):
    return lambda: subprocess.run(arguments, check=True, capture_output=True)


def make_cli_job(gallery_path, *arguments):
    return make_command_job(EDGEFSL_EXECUTABLE, *arguments, "--gallery", gallery_path)


def make_import_job():
    return make_command_job(sys.executable, "-c", "import cv2, onnxruntime, typer")


def make_match_job(recognizer, images):
    return lambda: [recognizer.match(image) for image in itertools.islice(itertools.cycle(images), MATCH_COUNT)]


def time_enrollment(recognizer, shots):
    """Return the median seconds from enrolling a new class to the first match."""

    def enroll_and_match():
        recognizer.enroll(f"new {next(class_numbers)}", shots)
        recognizer.match(shots[0])

    return time_jobs(enroll_and_match, round_count=3)[0]


def time_http_enrollment(post_image, jpeg):
    """Return the median seconds from uploading one shot to the first match."""

    def enroll_and_match():
        post_image("/photos", jpeg, name="uploaded")
        post_image("/match", jpeg)

    return time_jobs(enroll_and_match, round_count=3)[0]


@contextmanager
def start_server(gallery_path):
    """Serve the gallery, and yield an HTTP client and a function that posts an image to an API route."""
    write_still_video(video_path := gallery_path.with_name("still.avi"))
    with run_server_process(gallery_path, video_path) as (_, client):

        def post_image(route, jpeg, **query):
            return client.post(f"/api{route}", content=jpeg, params=query).raise_for_status()

        yield client, post_image


class Inputs:
    """The images and galleries of the groups. Each is created at its first use, in `directory`."""

    def __init__(self, data_directory, directory, jpeg_count, stack):
        self.directory, self._jpeg_count, self._stack = directory, jpeg_count, stack
        paths = data_directory.glob("mini-imagenet/*/*/*.jpg")
        self.image_paths = sorted(paths, key=lambda path: path.parent.parent.name != "val")
        self.frames = [simulate_camera_frame(path, (640, 480)) for path in self.image_paths[:9000:60]]
        self.shot_paths = [self.write_image(f"shot{index}.jpg", self.frames[index]) for index in range(5)]

    def write_image(self, name, image):
        cv2.imwrite(str(self.directory / name), image)
        return self.directory / name

    def open_recognizer(self, name):
        return self._stack.enter_context(Recognizer.open(self.directory / name))

    @functools.cached_property
    def jpeg_directory(self):
        write_large_jpegs(self.directory / "jpegs", self.image_paths, self._jpeg_count)
        return self.directory / "jpegs"

    @functools.cached_property
    def recognizer(self):
        """20 classes of 5 shots."""
        recognizer = self.open_recognizer("small.db")
        recognizer.enroll_many({f"class {index}": self.frames[5 * index : 5 * index + 5] for index in range(20)})
        return recognizer

    @functools.cached_property
    def large_recognizer(self):
        """1,000 classes of 10 shots."""
        recognizer, paths = self.open_recognizer("large.db"), self.image_paths
        recognizer.enroll_many({f"class {index}": paths[10 * index : 10 * index + 10] for index in range(1000)})
        return recognizer

    @functools.cached_property
    def scene_recognizer(self):
        """3 classes, from 3 labeled scenes."""
        recognizer = self.open_recognizer("scenes.db")
        recognizer.enroll_scenes([draw_objects(6, seed) for seed in range(3)])
        recognizer.get_detector()
        return recognizer

    @functools.cached_property
    def scene_paths(self):
        """A JPEG of 3 objects, in a small and a large size."""
        image, _ = draw_objects(3, seed=10)
        large_image = add_sensor_noise(cv2.resize(image, (4000, 3000), interpolation=cv2.INTER_CUBIC))
        return {
            "640×480": self.write_image("scene.jpg", image),
            "12-megapixel": self.write_image("large.jpg", large_image),
        }


def draw_objects(object_count, seed):
    return draw_scene(list(itertools.islice(itertools.cycle(PAINTERS), object_count)), seed)


def benchmark_python(inputs):
    recognizer, image_paths, frames = inputs.recognizer, inputs.image_paths, inputs.frames
    frames_4k = [simulate_camera_frame(path, (3840, 2160)) for path in image_paths[:4]]
    durations = time_jobs(make_match_job(recognizer, frames), make_match_job(recognizer, frames_4k))
    match_seconds, match_4k_seconds = (seconds / MATCH_COUNT for seconds in durations)
    report_duration("Python: `match`, 640×480", match_seconds)
    report_duration("Python: `match`, 3840×2160", match_4k_seconds, "`match`", match_seconds)

    model, similarities = recognizer.model, []
    for image in [*generate_fine_textures(), *frames_4k]:
        reference = cv2.resize(image, (model.input_size, model.input_size), interpolation=cv2.INTER_AREA)
        actual, expected = model.embed_images([image, reference])
        similarities.append(np.dot(actual / np.linalg.norm(actual), expected / np.linalg.norm(expected)))
    description = "4K images and fine textures: minimum cosine to `INTER_AREA`'s"
    print_row(description, f"{min(similarities):.3f}", "", "0.97", min(similarities) >= 0.97)

    enroll_seconds = time_enrollment(recognizer, frames[-5:])
    report_duration("Python: enroll 5 shots, to the first match", enroll_seconds, "`match`", match_seconds, limit=150)


def write_large_jpegs(directory, image_paths, jpeg_count):
    """Write `jpeg_count` 12-megapixel JPEGs: ten distinct files, and hard links to them."""
    directory.mkdir()
    for index in range(jpeg_count):
        if index < 10:
            cv2.imwrite(str(directory / f"{index}.jpg"), simulate_camera_frame(image_paths[index], (4000, 3000)))
        else:
            os.link(directory / f"{index % 10}.jpg", directory / f"{index}.jpg")


def benchmark_cli(inputs):
    shot_paths, jpeg_directory = inputs.shot_paths, inputs.jpeg_directory
    make_job = functools.partial(make_cli_job, inputs.recognizer.gallery.path)
    recognize_seconds, import_seconds = time_jobs(
        make_job("recognize", shot_paths[0]),
        make_import_job(),
        round_count=11,
    )
    report_duration("CLI: `recognize` one image", recognize_seconds, IMPORT_BASELINE, import_seconds, limit=3.5)
    (enroll_seconds,) = time_jobs(make_job("enroll", "new", *shot_paths), round_count=3)
    report_duration("CLI: `enroll` 5 images", enroll_seconds, IMPORT_BASELINE, import_seconds)
    jpeg_paths = list(jpeg_directory.iterdir())
    directory_seconds, imread_seconds = time_jobs(
        make_job("recognize", jpeg_directory),
        lambda: [cv2.imread(str(path)).size for path in jpeg_paths],
        round_count=1,
    )
    description = f"CLI: `recognize` {len(jpeg_paths):,} 12-megapixel JPEGs"
    report_duration(description, directory_seconds, "`cv2.imread` on them", imread_seconds, limit=1)


def benchmark_http(inputs):
    recognizer, shot_paths, jpeg_directory = inputs.recognizer, inputs.shot_paths, inputs.jpeg_directory
    with start_server(recognizer.gallery.path) as (_, post_image):
        for size_text, path in ("640×480", shot_paths[0]), ("12-megapixel", jpeg_directory / "0.jpg"):
            http_seconds, local_seconds = time_jobs(
                functools.partial(post_image, "/match", path.read_bytes()),
                functools.partial(recognizer.match, path),
                round_count=21,
            )
            report_duration(f"HTTP: match a {size_text} JPEG", http_seconds, "`match` on the file", local_seconds)
        enroll_seconds = time_http_enrollment(post_image, shot_paths[1].read_bytes())
        report_duration("HTTP: enroll one image, to the first match", enroll_seconds)


def benchmark_large_gallery(inputs):
    recognizer, baseline_recognizer = inputs.large_recognizer, inputs.recognizer
    frames, shot_paths = inputs.frames, inputs.shot_paths
    enroll_seconds = time_enrollment(recognizer, frames[-5:])
    report_duration("1,000 classes: enroll 5 shots, to the first match", enroll_seconds, limit=3)
    seconds, baseline_seconds = time_jobs(
        make_match_job(recognizer, frames), make_match_job(baseline_recognizer, frames)
    )
    report_duration("1,000 classes: `match`", seconds / MATCH_COUNT, "`match`", baseline_seconds / MATCH_COUNT, limit=2)

    gallery_path = recognizer.gallery.path
    recognize_job = make_cli_job(gallery_path, "recognize", shot_paths[0])
    (recognize_seconds,) = time_jobs(recognize_job, round_count=3)
    report_duration("1,000 classes: `recognize` one image, whole process", recognize_seconds, limit=1.5)

    script = (
        "import edgefsl, sys; recognizer = edgefsl.Recognizer.open(sys.argv[1])\n"
        "recognizer.enroll('last', sys.argv[2:]); recognizer.match(sys.argv[2])\n"
        "print(open('/proc/self/status').read())"
    )
    process_status = make_command_job(sys.executable, "-c", script, gallery_path, *shot_paths)().stdout
    peak_megabytes = int(re.search(rb"VmHWM:\s*(\d+)", process_status)[1]) / 1024
    description = "1,000 classes: peak memory to open, enroll and match"
    print_row(description, f"{peak_megabytes:.0f} MB", "", "1,000 MB", peak_megabytes < 1000)

    with start_server(gallery_path) as (_, post_image):
        jpeg = shot_paths[0].read_bytes()
        (match_seconds,) = time_jobs(lambda: post_image("/match", jpeg), round_count=21)
        report_duration("1,000 classes, HTTP: match a 640×480 JPEG", match_seconds)
        enroll_seconds = time_http_enrollment(post_image, jpeg)
        report_duration("1,000 classes, HTTP: enroll one image, to the first match", enroll_seconds, limit=3)
    enroll_job = make_cli_job(gallery_path, "enroll", "cli", *shot_paths)
    report_duration("1,000 classes, CLI: `enroll` 5 images", *time_jobs(enroll_job, round_count=3), limit=3)


def benchmark_python_detection(inputs):
    recognizer, few_image = inputs.scene_recognizer, draw_objects(3, seed=10)[0]
    images = {
        "3 objects, 640×480": few_image,
        "3 objects, 3840×2880": cv2.resize(few_image, None, fx=6, fy=6),
        "30 objects, 640×480": draw_objects(30, seed=10)[0],
    }
    match_seconds, *durations = time_jobs(
        make_match_job(recognizer, [few_image]),
        *(functools.partial(recognizer.detect, image) for image in images.values()),
    )
    for (description, image), seconds in zip(images.items(), durations, strict=True):
        description = f"Python: `detect`, {description} ({len(recognizer.detect(image))} found)"
        report_duration(description, seconds, "`match`", match_seconds / MATCH_COUNT)
    report_duration(
        "Python: enroll a scene of 6 objects, to the first `detect`", time_scene_enrollment(recognizer), limit=2
    )


def time_scene_enrollment(recognizer):
    """Return the median seconds from enrolling a new labeled scene to the first detections."""
    scenes = [draw_objects(6, seed) for seed in range(20, 23)]

    def enroll_and_detect():
        image, objects = scenes.pop()
        recognizer.enroll_scene(image, objects)
        recognizer.detect(image)

    return time_jobs(enroll_and_detect, round_count=len(scenes))[0]


def benchmark_cli_detection(inputs):
    recognizer, (small_path, large_path) = inputs.scene_recognizer, inputs.scene_paths.values()
    make_job = functools.partial(make_cli_job, recognizer.gallery.path, "detect")
    seconds, import_seconds = time_jobs(make_job(small_path), make_import_job())
    report_duration("CLI: `detect` one image", seconds, IMPORT_BASELINE, import_seconds)
    paths = [large_path] * 30
    python_seconds, *durations = time_jobs(
        lambda: [recognizer.detect(path) for path in paths],
        make_job(*paths),
        make_job(*paths, "--save", inputs.directory / "copies"),
        round_count=1,
    )
    for command, seconds in zip(("detect", "detect --save"), durations, strict=True):
        description = f"CLI: `{command}` {len(paths)} 12-megapixel JPEGs"
        report_duration(description, seconds, "`detect` on the files", python_seconds)


def benchmark_http_detection(inputs):
    recognizer = inputs.scene_recognizer
    with start_server(recognizer.gallery.path) as (_, post_image):
        for size_text, path in inputs.scene_paths.items():
            http_seconds, local_seconds = time_jobs(
                functools.partial(post_image, "/detect", path.read_bytes()), functools.partial(recognizer.detect, path)
            )
            report_duration(f"HTTP: detect in a {size_text} JPEG", http_seconds, "`detect` on the file", local_seconds)


def benchmark_large_gallery_detection(inputs):
    recognizer, image = inputs.large_recognizer, draw_objects(30, seed=10)[0]
    detect_job = functools.partial(recognizer.detect, image)
    report_duration(
        "1,000 classes: the first `detect`, which locates every shot's object", *time_jobs(detect_job, round_count=1)
    )
    report_duration("1,000 classes: enroll a scene, to the first `detect`", time_scene_enrollment(recognizer))
    seconds, baseline_seconds = time_jobs(detect_job, functools.partial(inputs.scene_recognizer.detect, image))
    description = f"1,000 classes: `detect`, 30 objects ({len(detect_job())} found)"
    report_duration(description, seconds, "with 3 classes", baseline_seconds)
    cli_job = make_cli_job(recognizer.gallery.path, "detect", inputs.scene_paths["640×480"])
    report_duration("1,000 classes: `detect` one image, whole process", *time_jobs(cli_job, round_count=3))


def benchmark_pipeline(inputs):
    """Time `Pipeline` and `draw_results`, per frame of a moving scene."""
    recognizer, frame_count = inputs.scene_recognizer, 30
    for object_count, scale in (3, 1), (30, 1), (3, 3):
        image = cv2.resize(draw_objects(object_count, seed=10)[0], None, fx=scale, fy=scale)
        frames = [np.roll(image, scale * index, axis=1) for index in range(frame_count)]
        description = f"{object_count} objects, {image.shape[1]}×{image.shape[0]}"
        for detect, call in (False, recognizer.match), (True, recognizer.detect):
            pipeline = Pipeline(recognizer, detect=detect)
            seconds, call_seconds = time_jobs(
                lambda pipeline=pipeline, frames=frames: list(pipeline.iterate_events(frames)),
                functools.partial(call, image),
                round_count=3,
            )
            row = f"Python: `Pipeline(detect={detect})`, {description}, per frame"
            report_duration(row, seconds / frame_count, f"`{call.__name__}`", call_seconds)
        draw_job = functools.partial(draw_results, image, recognizer.detect(image))
        report_duration(f"Python: `draw_results`, {description}", *time_jobs(draw_job))


def benchmark_batch_calls(recognizer, prefix, inputs):
    """Time `top_k`, `match_many` and `embed`, per image."""
    frames, path = inputs.frames[:MATCH_COUNT], inputs.shot_paths[0]
    jobs = {
        "`match(top_k=5)`": lambda: [recognizer.match(frame, top_k=5) for frame in frames],
        f"`match_many`, per image of {MATCH_COUNT}": lambda: recognizer.match_many(frames),
        "`embed`, one image": lambda: [recognizer.embed([frame]) for frame in frames],
        f"`embed`, per image of {MATCH_COUNT}": lambda: recognizer.embed(frames),
    }
    match_seconds, *durations = time_jobs(make_match_job(recognizer, frames), *jobs.values(), round_count=3)
    for description, seconds in zip(jobs, durations, strict=True):
        report_duration(f"{prefix}Python: {description}", seconds / MATCH_COUNT, "`match`", match_seconds / MATCH_COUNT)
    make_job = functools.partial(make_cli_job, recognizer.gallery.path, "recognize", path)
    seconds, baseline_seconds = time_jobs(make_job("--top-k", "5"), make_job(), round_count=3)
    report_duration(f"{prefix}CLI: `recognize --top-k 5`", seconds, "without it", baseline_seconds)
    with start_server(recognizer.gallery.path) as (_, post_image):
        match_job = functools.partial(post_image, "/match", path.read_bytes())
        seconds, baseline_seconds = time_jobs(functools.partial(match_job, top_k=5), match_job, round_count=21)
    report_duration(f"{prefix}HTTP: match with `top_k=5`", seconds, "without it", baseline_seconds)


def benchmark_fleet(recognizer, prefix, inputs):
    """Time publishing the gallery, and replacing another gallery with its export."""
    gallery_path, export_path = recognizer.gallery.path, inputs.directory / "export.zip"
    follower_path = gallery_path.with_suffix(".follower.db")
    replace_job = make_cli_job(follower_path, "gallery", "import", export_path, "--replace", "--yes")
    with start_server(gallery_path) as (client, _):

        def download_export():
            response = client.get("/api/export").raise_for_status()
            export_path.write_bytes(response.content)
            return response.headers["ETag"]

        def poll_export():
            assert client.get("/api/export", headers={"If-None-Match": etag}).status_code == 304

        for description, round_count in ("for the first time", 1), ("again", 3):
            (seconds,) = time_jobs(download_export, round_count=round_count)
            megabytes = export_path.stat().st_size / 1e6
            report_duration(f"{prefix}HTTP: download the export ({megabytes:.0f} MB) {description}", seconds)
        etag = download_export()
        report_duration(f"{prefix}HTTP: poll an unchanged export", *time_jobs(poll_export, round_count=21))
        for description in "into an empty gallery", "with no change":
            report_duration(f"{prefix}CLI: `import --replace` {description}", *time_jobs(replace_job, round_count=1))
        recognizer.enroll(f"new {next(class_numbers)}", inputs.frames[-10:-5])
        download_export()
    report_duration(f"{prefix}CLI: `import --replace` with one new class", *time_jobs(replace_job, round_count=1))


def write_still_video(path):
    """Write a small, slow video of one frame, so that the server's live loop is nearly idle."""
    writer = cv2.VideoWriter(str(path), cv2.VideoWriter.fourcc(*"MJPG"), 2, (64, 48))
    for _ in range(600):
        writer.write(np.full((48, 64, 3), 128, np.uint8))
    writer.release()


GROUPS = {
    "python": benchmark_python,
    "cli": benchmark_cli,
    "http": benchmark_http,
    "detect-python": benchmark_python_detection,
    "detect-cli": benchmark_cli_detection,
    "detect-http": benchmark_http_detection,
    "pipeline": benchmark_pipeline,
    "batch": lambda inputs: benchmark_batch_calls(inputs.recognizer, "", inputs),
    "fleet": lambda inputs: benchmark_fleet(inputs.recognizer, "", inputs),
    "large-match": benchmark_large_gallery,
    "large-batch": lambda inputs: benchmark_batch_calls(inputs.large_recognizer, "1,000 classes, ", inputs),
    "large-fleet": lambda inputs: benchmark_fleet(inputs.large_recognizer, "1,000 classes, ", inputs),
    "large-detect": benchmark_large_gallery_detection,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--large", action="store_true")
    parser.add_argument("--only", nargs="+", choices=GROUPS, metavar="GROUP", help=f"of: {', '.join(GROUPS)}")
    arguments = parser.parse_args()
    names = arguments.only or [name for name in GROUPS if arguments.large or not name.startswith("large-")]
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    with ExitStack() as stack:
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        inputs = Inputs(arguments.data, directory, 1000 if arguments.large else 100, stack)
        for name in names:
            GROUPS[name](inputs)
    sys.exit(f"missed: {'; '.join(failed_rows)}" if failed_rows else 0)


if __name__ == "__main__":
    main()
