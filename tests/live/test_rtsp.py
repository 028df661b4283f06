"""An RTSP source, against a real server to which ffmpeg publishes."""

from live.helpers import Daemon, find_free_port, require_executable


def test_a_killed_stream_clears_the_label_and_is_reconnected(
    enrolled_recognizer, synthetic_clips, launch_process, stack, tmp_path
):
    port, config = find_free_port(), tmp_path / "mediamtx.yml"
    disabled_protocols = "".join(f"{protocol}: false\n" for protocol in ("rtmp", "hls", "webrtc", "srt"))
    user = "[{user: me, pass: hunter2, permissions: [{action: publish}, {action: read}]}]"
    config.write_text(
        f"rtspAddress: 127.0.0.1:{port}\nrtspTransports: [tcp]\n{disabled_protocols}"
        f"authInternalUsers: {user}\npaths: {{cam: }}\n"
    )
    url = f"rtsp://me:hunter2@127.0.0.1:{port}/cam"
    server = Daemon([require_executable("mediamtx"), config], port).start()
    stack.callback(server.kill)

    def publish_clip(name):
        options = "-c:v libx264 -preset ultrafast -tune zerolatency -g 10 -pix_fmt yuv420p -f rtsp -rtsp_transport tcp"
        command = [
            require_executable("ffmpeg"),
            "-v",
            "error",
            "-re",
            "-stream_loop",
            "-1",
            "-i",
            synthetic_clips[name],
            *options.split(),
            url,
        ]
        stack.callback((publisher := Daemon(command).start()).kill)
        return publisher

    publisher, run = publish_clip("gear"), launch_process("run", "--source", url)
    run.events.wait_for_event("label", label="gear")
    server.kill()
    publisher.kill()
    run.events.wait_for_event("camera", state="lost")
    run.events.wait_for_event("label", label=None, previous="gear", reason="camera")
    server.start()
    publish_clip("board")
    run.events.wait_for_event("camera", state="online")
    run.events.wait_for_event("label", label="board")
    assert run.stop() == 0
    assert "hunter2" not in run.output
