import numpy as np
import pytest

from edgefsl import InputError, Zone


def test_a_zone_is_parsed_with_or_without_a_name():
    assert Zone.parse_spec("left = 20, 90,150,240") == Zone("left", 20, 90, 150, 240)
    assert Zone.parse_spec("1,2,3,4") == Zone("zone", 1, 2, 3, 4)


@pytest.mark.parametrize("text", ["left", "a=1,2,3", "a=-1,2,3,4", "a=0.1,0.1,0.5,0.5", "a=1,2,0,4"])
def test_a_malformed_zone_is_rejected(text):
    with pytest.raises(InputError, match="zone"):
        Zone.parse_spec(text)


def test_a_zone_outside_the_image_reports_the_image_size():
    with pytest.raises(InputError, match="640x480"):
        Zone("a", 600, 0, 100, 100).crop_image(np.zeros((480, 640, 3), np.uint8))


def test_a_zone_scales_to_another_resolution_but_not_to_another_aspect_ratio():
    zone = Zone("a", 10, 20, 100, 200, frame=(640, 480))
    assert zone.scale_to_frame((1280, 960)) == Zone("a", 20, 40, 200, 400, frame=(1280, 960))
    with pytest.raises(InputError, match="another shape"):
        zone.scale_to_frame((1280, 720))
