"""A gallery with the one class `good`, on real photos with synthetic stains."""

import cv2
import numpy as np
import pytest
from media import find_field_images

from edgefsl.recognizer.labels import format_score, round_score


def capture_photo(photo, rng, is_stained=False):
    """Return `photo` as a fixed camera would see it again: shifted by a pixel or two, and with noise."""
    image = np.roll(photo, rng.integers(-2, 3, 2), axis=(0, 1)) * rng.uniform(0.97, 1.03)
    if is_stained:
        center = (np.array(photo.shape[1::-1]) * rng.uniform(0.4, 0.6, 2)).astype(int)
        mask = cv2.circle(np.zeros(photo.shape[:2]), center.tolist(), len(photo) // 14, (0.8,), cv2.FILLED)
        alpha = cv2.GaussianBlur(mask, (0, 0), 1.5)[..., None]
        image = image * (1 - alpha) + alpha * (20, 45, 80)
    return (image + rng.normal(0, 1.5, image.shape)).clip(0, 255).astype(np.uint8)


@pytest.mark.parametrize("has_stained_images", [True, False])
def test_the_stored_advice_rejects_stains_that_pass_at_a_threshold_of_099(
    cli, recognizer, test_data, tmp_path, has_stained_images
):
    photo = cv2.imread(str(next(iter(find_field_images(test_data, "grocery", "teach").values()))[0]))
    rng = np.random.default_rng(0)
    recognizer.enroll("good", [capture_photo(photo, rng) for _ in range(10)])
    for name in ("good", "stained") if has_stained_images else ("good",):
        (tmp_path / "data" / name).mkdir(parents=True)
        for index in range(20):
            cv2.imwrite(str(tmp_path / f"data/{name}/{index}.png"), capture_photo(photo, rng, name == "stained"))
    result = cli("evaluate", "--gallery", recognizer.gallery.path, "--data", tmp_path / "data", "--store", "--json")
    assert result.records[0]["advised"]["tolerance"] == recognizer.tolerance < 0.01
    good, stained = (
        recognizer.match_many([capture_photo(photo, rng, is_stained) for _ in range(20)])
        for is_stained in (False, True)
    )
    assert sum(match.score >= 0.99 for match in stained) >= 10
    assert sum(match.label == "good" for match in good) >= 16
    assert sum(match.label == "good" for match in stained) <= 4


def test_printed_scores_resolve_a_threshold_near_1():
    assert [format_score(0.999917, threshold) for threshold in (0.85, 0.99, 0.99995)] == ["1.00", "1.00", "0.999917"]
    assert [round_score(score) for score in (0.123456, 1 - 0.15, 0.99999123456, 1.0)] == [0.1235, 0.85, 0.99999123, 1]
