"""Mode negotiation against a simulated V4L2 driver."""

import time

import cv2
import numpy as np
import pytest
from live.helpers import RecordingSink

from edgefsl import InputError, SourceError
from edgefsl.imaging.camera_mode import CameraMode
from edgefsl.imaging.video_source import VideoSource
from edgefsl.live.monitor import Monitor
from edgefsl.live.settings import Settings
from edgefsl.server.status import build_status

WEBCAM_MODES = [("YUYV", 640, 480, 30), ("MJPG", 640, 480, 30), ("MJPG", 1280, 720, 30), ("MJPG", 1280, 720, 15)]
PROPERTIES = [cv2.CAP_PROP_FOURCC, cv2.CAP_PROP_FRAME_WIDTH, cv2.CAP_PROP_FRAME_HEIGHT, cv2.CAP_PROP_FPS]


@pytest.fixture
def install_driver(monkeypatch):
    """Replace VideoCapture with a driver that substitutes its nearest mode, and streams only `working_modes`."""

    def install_modes(modes=WEBCAM_MODES, working_modes=None):
        values = {mode: (cv2.VideoWriter.fourcc(*mode[0]), *mode[1:]) for mode in modes}

        class SimulatedCapture:
            def __init__(self, index, api):
                self.mode, self.request = modes[0], list(values[modes[0]])

            def set(self, key, value):
                if key in PROPERTIES:
                    self.request[PROPERTIES.index(key)] = value
                    self.mode = min(modes, key=lambda mode: np.abs(np.subtract(values[mode], self.request)).tolist())

            def get(self, key):
                return dict(zip(PROPERTIES, values[self.mode], strict=True)).get(key, -1)

            def grab(self):
                time.sleep(0.01)
                return working_modes is None or self.mode in working_modes

            def retrieve(self):
                return True, np.random.default_rng().integers(0, 255, (self.mode[2], self.mode[1], 3), np.uint8)

            def read(self):
                return self.retrieve() if self.grab() else (False, None)

            def isOpened(self):
                return True

            def release(self):
                pass

        monkeypatch.setattr(cv2, "VideoCapture", SimulatedCapture)

    return install_modes


@pytest.mark.parametrize(
    ("modes", "working_index"),
    [
        pytest.param(WEBCAM_MODES, 1, id="bus has bandwidth for MJPG only"),
        pytest.param(WEBCAM_MODES, 0, id="MJPG is broken"),
        pytest.param([("YUYV", 640, 480, 30), ("YUYV", 1920, 1080, 60)], 1, id="1080p capture board"),
        pytest.param([("YUYV", 640, 480, 30), ("YUYV", 1280, 720, 60), ("YUYV", 1920, 1080, 60)], 1, id="720p input"),
    ],
)
def test_defaults_find_the_mode_that_delivers_frames(install_driver, modes, working_index):
    install_driver(modes, [modes[working_index]])
    pixel_format, width, height, fps = modes[working_index]
    with VideoSource(0) as source:
        assert source.mode == CameraMode(width, height, fps, pixel_format)
        assert next(iter(source)).image.shape == (height, width, 3)


def test_mjpg_is_preferred_and_a_satisfied_request_is_no_warning(install_driver, caplog):
    install_driver()
    assert VideoSource(0).mode == CameraMode(640, 480, 30, "MJPG")
    assert VideoSource(0, CameraMode.parse_options("1280x720", 15, "mjpeg")).mode == CameraMode(1280, 720, 15, "MJPG")
    assert not [record for record in caplog.records if record.levelname == "WARNING"]


def test_a_requested_format_without_frames_is_an_error_that_names_the_mode(install_driver):
    install_driver(working_modes=WEBCAM_MODES[1:])
    with pytest.raises(SourceError, match=r"no frame in these modes: 640x480, 30 fps, YUYV\. "):
        VideoSource(0, CameraMode(pixel_format="YUYV"))


def test_a_substituted_mode_is_reported_in_the_log_the_event_and_the_status(install_driver, recognizer, caplog):
    install_driver()
    settings = Settings(cameras={"door": {"source": 0, "resolution": "1920x1080", "fps": 15, "lost_after": 60}})
    monitor = Monitor(recognizer, settings, [listener := RecordingSink()])
    monitor.observers.append(lambda camera: monitor.stop())
    monitor.run_loop()
    expected = {
        "mode": {"width": 1280, "height": 720, "fps": 15, "pixel_format": "MJPG"},
        "requested_mode": {"width": 1920, "height": 1080, "fps": 15, "pixel_format": None},
        "mode_differs": True,
    }
    assert listener.events.wait_for_event("camera", state="online").items() >= expected.items()
    assert build_status(monitor, 0).model_dump()["cameras"][0].items() >= expected.items()
    assert "requested mode (1920x1080, 15 fps) and uses 1280x720, 15 fps, MJPG" in caplog.text


@pytest.mark.parametrize("command", [["enroll", "gear"], ["run"]])
def test_options_reach_the_driver(install_driver, cli, enrolled_recognizer, command):
    install_driver(working_modes=[])
    result = cli(*command, "--camera", 0, "--resolution", "1280x720", "--fps", 15, "--pixel-format", "MJPG")
    assert result.exit_code == 1
    assert "modes: 1280x720, 15 fps, MJPG." in result.stderr


@pytest.mark.parametrize("command", [["enroll", "gear"], ["run"], ["serve"]])
@pytest.mark.parametrize(
    ("options", "expected"),
    [
        (["--source", "clip.mp4", "--fps", "10"], "only"),
        (["--source", "csi://0", "--pixel-format", "MJPG"], "NV12"),
        (["--camera", "0", "--resolution", "720p"], "WIDTHxHEIGHT"),
        (["--camera", "0", "--fps", "nan"], "between"),
        (["--camera", "0", "--pixel-format", "a ! b"], "FourCC"),
    ],
)
def test_an_invalid_or_inapplicable_mode_is_a_usage_error(cli, command, options, expected):
    result = cli(*command, *options)
    assert (result.exit_code, expected in result.stderr) == (2, True)


def test_the_settings_file_rejects_a_mode_for_a_file(tmp_path):
    (tmp_path / "settings.toml").write_text('[cameras.door]\nsource = "clip.mp4"\nresolution = "640x480"')
    with pytest.raises(InputError, match=r"door.*apply only to a camera number"):
        Settings.read_file(tmp_path / "settings.toml")
