import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from edgefsl.imaging.redaction import redact_credentials


@pytest.mark.parametrize(
    ("spec", "expected"),
    [
        ("rtsp://admin:hunter2@cam:554/live", "rtsp://cam:554"),
        ("rtsp://admin:my hunter2@cam/live", "rtsp://cam"),
        ("rtsp://admin:p@hunter2@[::1]:554/live", "rtsp://[::1]:554"),
        ("rtsp://admin:p@hunter2/#@cam/live", "rtsp://***"),
        ("rtsp://admin:123/hunter2@cam/live", "rtsp://***"),
        ("http://10.0.0.2:81/user=me@hunter2", "http://10.0.0.2:81"),
        ("http://cam?pwd=hunter2", "http://cam"),
        ("http://cam/hunter2/video.mjpg", "http://cam"),
        ("rtspsrc location=rtsp://cam/hunter2 ! decodebin", "rtspsrc location=rtsp://cam ! decodebin"),
        ('rtspsrc location="rtsp://me:a ! hunter2@cam/a b" ! queue', "rtspsrc location=rtsp://cam ! queue"),
        ('rtspsrc user-pw = "my hunter2" latency=0 ! queue', "rtspsrc user-pw = *** latency=0 ! queue"),
        ("videotestsrc ! video/x-raw,width=320", "videotestsrc ! video/x-raw,width=320"),
        ("csi://0", "csi://0"),
        ("clips/user=1.mp4", "clips/user=1.mp4"),
    ],
)
def test_only_scheme_host_and_port_remain(spec, expected):
    assert redact_credentials(spec) == expected


@settings(derandomize=True, max_examples=200)
@given(st.lists(st.sampled_from(["hunter2", *"@/?#: !=&%1"])).map("".join))
def test_no_password_or_path_is_shown(secret):
    assert "hunter2" not in redact_credentials(f"rtsp://admin:{secret}@cam/{secret}")
