"""No text output confuses a class with the absence of a label, or with the background."""

import pytest
from media import write_images


def list_first_cells(result):
    """Return the first cell of each row of the table that `result` starts with."""
    return [line.split("  ")[0] for line in result.stdout.split("\n\n")[0].splitlines()[1:]]


@pytest.mark.parametrize("name", ["unknown", "None", "UNAVAILABLE", "background"])
def test_a_reserved_name_is_quoted_in_text_and_verbatim_in_json(cli, recognizer, synthetic_frames, tmp_path, name):
    recognizer.enroll_many({name: synthetic_frames["gear"][::2], "zz": synthetic_frames["board"][::2]})
    image_paths = [
        write_images(tmp_path / "data" / directory_name, synthetic_frames[key][1:2])[0]
        for key, directory_name in {"gear": name, "board": "zz", "table": "zzz"}.items()
    ]
    quoted_name = f'"{name}"'
    assert list_first_cells(cli("recognize", *image_paths)) == [quoted_name, "zz", "unknown"]
    assert cli("recognize", image_paths[0]).stdout.splitlines()[1].split()[:2] == [quoted_name] * 2
    for arguments in (("gallery", "list"), ("gallery", "check"), ("evaluate", "--data", tmp_path / "data")):
        assert list_first_cells(cli(*arguments))[:2] == [quoted_name, "zz"]
    assert [record["label"] for record in cli("recognize", *image_paths, "--json").records] == [name, "zz", None]
    assert cli("gallery", "list", "--json").records[0]["name"] == name
