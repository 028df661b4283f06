"""Measure the cost of live recognition: loop overhead, an open console, a static scene, and memory growth.

    python benchmarks/live_costs.py [loop] [console] [still] [memory]

Requires Linux, ffmpeg and EDGEFSL_TEST_DATA. Compared measurements are interleaved within one run, and their medians
are reported. Exits with status 1 if a result is outside its limit.
"""

import argparse
import json
import os
import re
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import contextmanager
from http.client import HTTPConnection
from pathlib import Path
from statistics import median

from serving import run_server_process

from edgefsl import Recognizer
from edgefsl.imaging.video_source import VideoSource
from edgefsl.live.service import create_monitor
from edgefsl.live.settings import Settings

ROUND_COUNT = 5
WINDOW_SECONDS = 2.0  # duration of one measurement of a server


def run_ffmpeg(*arguments):
    """Run ffmpeg, and return the output path, which is the last argument."""
    subprocess.run(["ffmpeg", "-v", "fatal", "-y", *map(str, arguments)], check=True)
    return Path(arguments[-1])


def encode_video(input_path, output_path, filters):
    """Apply ffmpeg `filters`, add simulated sensor noise, and encode at 30 frames per second."""
    filters = f"{filters},setpts=N/30/TB,noise=alls=4:allf=t"
    options = "-an", "-vf", filters, "-r", 30, "-preset", "veryfast", "-pix_fmt", "yuv420p"
    return run_ffmpeg("-i", input_path, *options, output_path)


def repeat_video(video_path, repeat_count):
    output_path = video_path.with_stem(f"{video_path.stem}-{repeat_count}")
    return run_ffmpeg("-stream_loop", repeat_count - 1, "-i", video_path, "-c", "copy", output_path)


def measure_throughput(process_frames):
    """Call `process_frames`, which returns a frame count. Return frames per second and CPU seconds per frame."""
    wall_start, cpu_start = time.perf_counter(), time.process_time()
    frame_count = process_frames()
    return frame_count / (time.perf_counter() - wall_start), (time.process_time() - cpu_start) / frame_count


def measure_monitor(gallery_path, video_path):
    """Return the live loop's frames per second, CPU seconds per frame and inferences per frame."""
    log_path = gallery_path.with_name("log.jsonl")
    with create_monitor(
        Settings(gallery=gallery_path, log=log_path, cameras={"a": {"source": str(video_path)}})
    ) as monitor:
        camera = monitor.cameras["a"]

        def process_frames():
            monitor.run_loop()
            return camera.frame_count

        return *measure_throughput(process_frames), camera.inference_count / camera.frame_count


def measure_interleaved(*measurements):
    """Call the `measurements` in turn for ROUND_COUNT rounds. Return the median of each value that each one returns."""
    rounds = [[measure() for measure in measurements] for _ in range(ROUND_COUNT)]
    return [[median(values) for values in zip(*results, strict=True)] for results in zip(*rounds, strict=True)]


class ServerProbe:
    """Reads the counters, CPU time and memory of a running `edgefsl serve`."""

    def __init__(self, process, client):
        self._process, self._client = process, client
        while self.read_counter("frames") < 30:
            time.sleep(0.1)

    def read_counter(self, name):
        return float(re.search(rf"^edgefsl_{name}_total\S* (\S+)", self._client.get("/metrics").text, re.M)[1])

    def read_cpu_seconds(self):
        return time.clock_gettime((~self._process.pid << 3) | 2)  # Linux's clock id for another process's CPU time

    def read_rss_megabytes(self):
        return int(re.search(r"VmRSS:\s*(\d+)", Path(f"/proc/{self._process.pid}/status").read_text())[1]) / 1024

    def measure_load(self):
        """Return frames per second and the fraction of one core used, over WINDOW_SECONDS."""
        start_frame_count, cpu_start, start = self.read_counter("frames"), self.read_cpu_seconds(), time.perf_counter()
        time.sleep(WINDOW_SECONDS)
        cpu_seconds, wall_seconds = self.read_cpu_seconds() - cpu_start, time.perf_counter() - start
        return (self.read_counter("frames") - start_frame_count) / wall_seconds, cpu_seconds / wall_seconds

    def measure_load_with_console(self):
        with self.poll_console_feed():
            return self.measure_load()

    @contextmanager
    def poll_console_feed(self):
        """Simulate a browser on another device: poll the console's feed, and discard the frames."""

        def poll_feed():
            connection, frame_serial, sequence = HTTPConnection("127.0.0.1", self._client.base_url.port), 0, 0
            while not stopped.is_set():
                connection.request("GET", f"/api/feed?frame={frame_serial}&event={sequence}")
                feed = json.loads(connection.getresponse().read().partition(b"\n")[0])
                frame_serial = feed["frame"]["serial"] if feed["frame"] else frame_serial
                sequence = feed["events"][-1]["sequence"] if feed["events"] else sequence

        stopped = threading.Event()
        (thread := threading.Thread(target=poll_feed, daemon=True)).start()
        yield
        stopped.set()
        thread.join()


@contextmanager
def start_server(gallery_path, video_path, *options):
    with run_server_process(gallery_path, video_path, *options) as (process, client):
        yield ServerProbe(process, client)


def check_limit(description, value, min_value, max_value):
    """Print `value` as a percentage, and return whether it is within the limits."""
    passed = min_value <= value <= max_value
    print(f"{description}: {value:.1%}" + ("" if passed else "  MISSED"), flush=True)
    return passed


def benchmark_loop(gallery_path, moving_video, _options):
    with Recognizer.open(gallery_path) as recognizer:

        def match_frames():
            with VideoSource(moving_video) as source:
                return sum(1 for frame in source if recognizer.match(frame.image))

        (baseline_fps, baseline_cpu), (fps, cpu, inference_rate) = measure_interleaved(
            lambda: measure_throughput(match_frames), lambda: measure_monitor(gallery_path, moving_video)
        )
    print(f"decoding and match: {baseline_fps:.0f} frames/s, {1000 * baseline_cpu:.2f} ms of CPU per frame")
    print(f"run: {fps:.0f} frames/s, {1000 * cpu:.2f} ms of CPU per frame, inference on {inference_rate:.0%} of frames")
    return check_limit("run's speed, relative to that (at least 80%)", fps / baseline_fps, 0.8, float("inf"))


def benchmark_console(gallery_path, moving_video, _options):
    with start_server(gallery_path, repeat_video(moving_video, 200), "--no-replay") as server:
        (closed_fps, _), (open_fps, _) = measure_interleaved(server.measure_load, server.measure_load_with_console)
    print(f"unthrottled: {closed_fps:.0f} frames/s with the console closed, {open_fps:.0f} with it open")
    speed_passed = check_limit("speed lost to the console (under 15%)", 1 - open_fps / closed_fps, -1, 0.15)
    with start_server(gallery_path, moving_video) as server:
        (_, closed_cpu), (_, open_cpu) = measure_interleaved(server.measure_load, server.measure_load_with_console)
    print(f"at 30 frames/s: {closed_cpu:.1%} of a core with the console closed, {open_cpu:.1%} with it open")
    return check_limit("CPU added by the console (under 15%)", open_cpu / closed_cpu - 1, -1, 0.15) and speed_passed


def benchmark_still_scene(gallery_path, moving_video, _options):
    still_video = encode_video(moving_video, moving_video.with_stem("still"), "trim=end_frame=1,loop=299:1")
    description = "still CPU, relative to moving (under 20%)"
    (_, moving_cpu, _), (_, still_cpu, _) = measure_interleaved(
        lambda: measure_monitor(gallery_path, moving_video), lambda: measure_monitor(gallery_path, still_video)
    )
    print(f"from a file: {1000 * moving_cpu:.2f} ms of CPU for a moving frame, {1000 * still_cpu:.2f} for a still one")
    file_passed = check_limit(description, still_cpu / moving_cpu, 0, 0.2)
    with start_server(gallery_path, moving_video) as moving, start_server(gallery_path, still_video) as still:
        (_, moving_cpu), (_, still_cpu) = measure_interleaved(moving.measure_load, still.measure_load)
    print(f"at 30 frames/s: {moving_cpu:.1%} of a core moving, {still_cpu:.1%} still")
    return check_limit(description, still_cpu / moving_cpu, 0, 0.2) and file_passed


def benchmark_memory(gallery_path, moving_video, options):
    """Cycle through motion, a still scene and an unknown (negated) one, to generate events and review items."""
    still_filter = "" if options.always_moving else "trim=end_frame=10,loop=140:1:9,"
    filters = f"{still_filter}scale=320:240,split[a][b];[b]negate[c];[a][c]concat"
    video_path = repeat_video(encode_video(moving_video, moving_video.with_stem("scenes"), filters), 500)
    with start_server(gallery_path, video_path, "--no-replay") as server, server.poll_console_feed():
        rss_samples = []
        for frame_count in range(10_000, 110_001, 20_000):
            while server.read_counter("frames") < frame_count:
                time.sleep(0.2)
            rss_samples.append(server.read_rss_megabytes())
        inference_count = server.read_counter("inferences")
    megabytes = " ".join(f"{rss:.1f}" for rss in rss_samples)
    print(f"MB from frame 10,000 to 110,000 ({inference_count:,.0f} inferences): {megabytes}")
    return check_limit("growth (under 2%)", rss_samples[-1] / rss_samples[0] - 1, -1, 0.02)


BENCHMARKS = {
    "loop": benchmark_loop,
    "console": benchmark_console,
    "still": benchmark_still_scene,
    "memory": benchmark_memory,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("benchmarks", nargs="*", help="default: all")
    parser.add_argument("--always-moving", action="store_true", help="memory: run inference on every frame (minutes)")
    options = parser.parse_args()
    if set(options.benchmarks) - BENCHMARKS.keys() or "EDGEFSL_TEST_DATA" not in os.environ:
        parser.error(f"set EDGEFSL_TEST_DATA, and choose among: {', '.join(BENCHMARKS)}")
    video_directory = Path(os.environ["EDGEFSL_TEST_DATA"], "video")
    with tempfile.TemporaryDirectory() as work_directory:
        gallery_path = Path(work_directory, "gallery.db")
        with Recognizer.open(gallery_path) as recognizer:
            for name in ("cup", "box"):
                with VideoSource(video_directory / f"{name}.mp4") as source:
                    recognizer.enroll(name, [frame.image for frame in source if frame.index % 30 == 0])
        moving_video = encode_video(
            video_directory / "box.mp4", Path(work_directory, "moving.mp4"), "trim=end_frame=300"
        )
        results = [BENCHMARKS[name](gallery_path, moving_video, options) for name in options.benchmarks or BENCHMARKS]
    sys.exit(not all(results))


if __name__ == "__main__":
    main()
