"""One image file gets one score through every interface. tests/runtime/test_runner.py covers the C++ runner."""

import cv2
import pillow_heif
import pytest
from imaging.noisy_images import write_noisy_image
from PIL import Image

from edgefsl import Zone


@pytest.mark.parametrize("with_zone", [False, True])
@pytest.mark.parametrize(
    ("suffix", "size"),
    [
        (".jpg", (640, 480)),
        (".jpg", (4032, 3024)),
        pytest.param(".jpg", (8064, 6048), marks=pytest.mark.slow),
        (".png", (2049, 1537)),
        (".heic", (1280, 960)),
    ],
)
def test_every_interface_returns_the_same_score(
    cli, enrolled_recognizer, start_monitor, synthetic_frames, tmp_path, suffix, size, with_zone
):
    path = write_noisy_image(tmp_path / f"query{suffix}", synthetic_frames["gear"][1], size)
    if with_zone:
        shot = cv2.resize(synthetic_frames["gear"][3], size)
        enrolled_recognizer.enroll("gear", shot, zone=Zone("middle", 31, 17, size[0] - 80, size[1] - 50))
    zone_name = "middle" if with_zone else None
    zone_options, zone_query = (["--zone", zone_name], {"zone": zone_name}) if with_zone else ([], {})
    expected = enrolled_recognizer.match(path, zone=zone_name)
    assert 0.01 < expected.score < 0.9999 and bool(expected.zone) == with_zone  # a saturated score would hide errors

    command, api = ["recognize", path, "--json", *zone_options], start_monitor(console={}).api
    scores = {
        "recognize": cli(*command).records[0]["score"],
        "recognize --save": cli(*command, "--save", tmp_path / "annotated").records[0]["score"],
        "HTTP": api.post("/api/match", params=zone_query, content=path.read_bytes()).json()["score"],
    }
    if suffix == ".heic":
        scores["PIL"] = enrolled_recognizer.match(pillow_heif.open_heif(path).to_pillow(), zone=zone_name).score
    else:
        with Image.open(path) as image:
            scores["PIL"] = enrolled_recognizer.match(image, zone=zone_name).score
        scores["cv2.imread"] = enrolled_recognizer.match(cv2.imread(str(path)), zone=zone_name).score
    assert scores == pytest.approx(dict.fromkeys(scores, expected.score), abs=1e-6)
    assert len(list((tmp_path / "annotated").iterdir())) == 1
