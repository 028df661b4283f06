"""`edgefsl evaluate --gallery`."""

import json
import math
import shutil

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from edgefsl import Match, Recognizer, Zone
from edgefsl.evaluation.gallery_report import advise_tolerance, compute_operating_point
from edgefsl.evaluation.metrics import LabeledPredictions
from export import tiny


def build_predictions(known=(), unknown_scores=()):
    """`known` holds a (nearest class, score) pair for each image of the class "a"."""
    return LabeledPredictions(
        [("a", Match(None, nearest, score, 0)) for nearest, score in known],
        [Match(None, "a", score, 0) for score in unknown_scores],
    )


def test_rates_match_their_definitions():
    predictions = build_predictions([("a", 0.9), ("a", 0.95), ("a", 0.5), ("b", 0.9), ("b", 0.1)], [0.1, 0.92])
    point = compute_operating_point(predictions, 0.15)
    assert (point.named, point.misnamed, point.unknown, point.accepted) == (40, 20, 40, 50)
    assert predictions.compute_error_rate() == 40
    assert predictions.compute_auroc() == 55  # of ten pairs, five are ordered correctly and one is a tie


def test_the_advised_tolerance_is_the_highest_that_meets_the_rate():
    predictions = build_predictions(unknown_scores=[0.952, 0.902, 0.802] + [0.0] * 17)
    assert [advise_tolerance(predictions, rate) for rate in (0, 0.05, 0.1, 0.15)] == [0.047, 0.097, 0.19, 0.5]
    assert advise_tolerance(build_predictions(unknown_scores=[1.0]), 0.5) is None


score_lists = st.lists(st.floats(-5, 25).map(lambda logit: 1 / (1 + math.exp(-logit))), min_size=1, max_size=30)


@settings(derandomize=True, deadline=None)
@given(score_lists, score_lists, st.sampled_from([0, 0.05, 0.3]))
def test_the_advice_meets_the_rate_and_no_threshold_that_does_labels_more(known_scores, unknown_scores, rate):
    predictions = build_predictions([("a", score) for score in known_scores], unknown_scores)
    point = compute_operating_point(predictions, advise_tolerance(predictions, rate))
    assert point.accepted <= 100 * rate + 1e-9
    for threshold in (score - 1e-14 for score in known_scores if score > 0.5 + 1e-14):
        if predictions.compute_false_accept_rate(threshold) <= 100 * rate:
            assert predictions.compute_true_accept_rate(threshold + 1e-14) <= point.named


def test_without_unknown_images_the_advice_keeps_the_false_reject_rate_unless_held_out_classes_forbid_it():
    predictions = build_predictions([("a", 1 - 1e-6 * (rank + 0.5)) for rank in range(39)] + [("b", 0.1)])
    assert advise_tolerance(predictions, 0.05, 0.05) == pytest.approx(37.5e-6, rel=0.003)  # the second lowest of 39
    assert advise_tolerance(predictions, 0.05, 0) == pytest.approx(38.5e-6, rel=0.003)
    assert advise_tolerance(predictions, 0, 0.05, held_out_scores=[1 - 12.2e-6]) == 12e-6
    assert advise_tolerance(build_predictions([("b", 0.9)]), 0.05, 0.05) is None


@pytest.mark.parametrize(("sample_count", "expected"), [(10, 21.3), (1000, 0.27)])
def test_the_upper_bound_with_no_false_accept_depends_on_the_sample_count(sample_count, expected):
    point = compute_operating_point(build_predictions(unknown_scores=[0.0] * sample_count), 0.15)
    assert point.accepted_at_most == pytest.approx(expected, abs=0.01)


@pytest.fixture
def data_directory(tmp_path, small_model):
    """The gallery has thing0 to thing2, with two shots each. One image of thing1 is in the directory of thing0."""
    directory = shutil.copytree(tiny.get_image_directory(), tmp_path / "images")
    with Recognizer.open(tmp_path / "gallery.db", small_model) as recognizer:
        recognizer.enroll_many(
            {f"thing{index}": sorted(directory.glob(f"thing{index}/[01].png")) for index in range(3)}
        )
    (directory / "thing1/5.png").rename(directory / "thing0/mislabeled.png")
    return directory


def test_confusions_are_reported_and_shots_are_excluded_without_torch(run_without_torch, data_directory, tmp_path):
    (data_directory / "thing2/0.png").rename(data_directory / "thing2/renamed-shot.png")
    original_bytes = (tmp_path / "gallery.db").read_bytes()
    process = run_without_torch("evaluate", "--gallery", tmp_path / "gallery.db", "--data", data_directory, "--json")
    assert process.returncode == 0 and "Left out 6" in process.stderr, process.stderr
    report = json.loads(process.stdout)
    assert [report[key] for key in ("taught_photos", "stranger_photos", "enrolled_photos")] == [12, 18, 6]
    first = report["folders"][0]
    assert (first["photos"], first["named"], first["confused_with"]) == (5, 4, {"thing1": 1})
    assert [mistake["source"] for mistake in first["mistakes"]] == [str(data_directory / "thing0/mislabeled.png")]
    assert report["error"] == pytest.approx(100 / 12)
    assert (tmp_path / "gallery.db").read_bytes() == original_bytes


def test_the_advised_tolerance_gives_the_stated_false_accept_rate(cli, data_directory):
    command = "evaluate", "--data", data_directory
    report = cli(*command, "--false-accept", 0.4, "--json").records[0]
    advised = report["advised"]
    assert f"--tolerance {advised['tolerance']:g}" in cli(*command, "--false-accept", 0.4).stdout
    unknown_directories = [data_directory / f"thing{index}" for index in (3, 4, 5)]
    records = cli("recognize", *unknown_directories, "--tolerance", advised["tolerance"], "--json").records
    assert 100 * sum(record["label"] is not None for record in records) / 18 == advised["accepted"] <= 40
    assert cli(*command, "--tolerance", advised["tolerance"], "--json").records[0]["now"] == advised
    assert cli(*command, "--json").records[0]["now"] == report["now"] != advised


def test_an_unreadable_image_is_reported_and_the_others_are_evaluated(cli, data_directory):
    (data_directory / "thing0/corrupt.jpg").write_bytes(b"not an image")
    result = cli("evaluate", "--data", data_directory)
    assert result.exit_code == 1 and "corrupt.jpg" in result.stderr and "Of 12 " in result.stdout


def test_a_directory_that_differs_from_a_class_only_in_case_is_reported(cli, data_directory):
    (data_directory / "thing2").rename(data_directory / "Thing2")
    result = cli("evaluate", "--data", data_directory)
    assert "'Thing2' counts as unknown classes" in result.stderr and "Thing2 (" in result.stdout


@pytest.mark.parametrize("class_name", ["unknown", "None"])
def test_a_class_named_unknown_is_distinct_from_no_label(cli, data_directory, tmp_path, class_name):
    with Recognizer.open(tmp_path / "gallery.db") as recognizer:
        recognizer.rename("thing1", class_name)
    (data_directory / "thing1").rename(data_directory / class_name)
    result = cli("evaluate", "--data", data_directory)
    assert f"the directory '{class_name}' counts as that class, not as unknown classes" in result.stderr
    assert f'"{class_name}" (1)' in result.stdout  # the mislabeled image
    directories = cli("evaluate", "--data", data_directory, "--json").records[0]["folders"]
    (directory,) = (directory for directory in directories if directory["name"] == class_name)
    assert (directory["taught"], directory["named"], directory["unknown"]) == (True, 3, 0)


def test_without_unknown_classes_the_advice_uses_held_out_classes(cli, data_directory, tmp_path):
    for index in (3, 4, 5):
        shutil.rmtree(data_directory / f"thing{index}")
    assert "To measure false accepts, add" in cli("evaluate", "--data", data_directory).stdout
    command = "evaluate", "--data", data_directory, "--json"
    loose = cli(*command, "--false-accept", 1, "--false-reject", 0).records[0]["advised"]
    strict = cli(*command, "--false-accept", 0, "--false-reject", 0).records[0]["advised"]
    assert loose["named"] == pytest.approx(100 * 11 / 12) and loose["accepted"] is None
    assert loose["held_out_accepted"] > strict["held_out_accepted"] == 0  # the mislabeled image has its class
    assert strict["tolerance"] < loose["tolerance"]


def test_store_writes_the_advised_tolerance_with_the_evaluated_matcher(cli, data_directory):
    result = cli("evaluate", "--data", data_directory, "--matcher", "prototype", "--store", "--json")
    stored, advised = cli("gallery", "set", "--json").records[0], result.records[0]["advised"]
    assert (stored["matcher"], stored["tolerance"]) == ("prototype", advised["tolerance"])
    assert cli("evaluate", "--data", data_directory, "--json").records[0]["now"] == advised != result.records[0]["now"]


def test_store_without_advice_fails_and_changes_nothing(cli, data_directory, tmp_path):
    with Recognizer.open(tmp_path / "gallery.db") as recognizer:
        recognizer.delete("thing2")
    shutil.copytree(data_directory / "thing1", tmp_path / "swapped/thing0")
    result = cli("evaluate", "--data", tmp_path / "swapped", "--store")
    assert result.exit_code == 1 and "nothing was stored" in result.stderr
    assert cli("gallery", "set", "--json").records[0]["tolerance"] == 0.15


def test_a_stored_zone_applies_only_when_named(cli, data_directory, tmp_path):
    def get_true_accept_rate(*options):
        return cli("evaluate", "--data", data_directory, "--json", *options).records[0]["now"]["named"]

    with Recognizer.open(tmp_path / "gallery.db") as recognizer:
        recognizer.enroll_background(data_directory / "thing5/0.png", zone=Zone("corner", 0, 0, 16, 16))
    assert get_true_accept_rate() == get_true_accept_rate("--whole-frame") == pytest.approx(100 * 11 / 12)
    assert get_true_accept_rate("--zone", "corner") == get_true_accept_rate("--zone", "other=0,0,16,16") < 50


def test_a_missing_gallery_is_not_created(cli, data_directory, tmp_path):
    assert cli("evaluate", "--gallery", tmp_path / "absent.db", "--data", data_directory).exit_code == 1
    assert not (tmp_path / "absent.db").exists()


def test_a_name_that_stdout_cannot_encode_is_escaped(run_without_torch, data_directory, monkeypatch):
    (data_directory / "thing5").rename(data_directory / "Küche")
    monkeypatch.setenv("PYTHONIOENCODING", "ascii")
    process = run_without_torch("evaluate", "--data", data_directory)
    assert process.returncode == 0 and r"K\xfcche (" in process.stdout, process.stderr
