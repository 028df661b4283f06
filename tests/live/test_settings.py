import re
from pathlib import Path

import pytest

from edgefsl import InputError, Zone
from edgefsl.live.settings import Settings
from edgefsl.live.slugs import make_slug


@pytest.fixture
def read_settings(tmp_path):
    def parse_text(text, encoding="utf-8"):
        (tmp_path / "edgefsl.toml").write_bytes(text.encode(encoding))
        return Settings.read_file(tmp_path / "edgefsl.toml")

    return parse_text


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n")])
def test_the_documented_example_is_parsed(read_settings, tmp_path, encoding, newline):
    manual = (Path(__file__).parents[2] / "docs" / "run.md").read_text()
    settings = read_settings(re.search(r"```toml\n(.*?)```", manual, re.S)[1].replace("\n", newline), encoding)
    assert settings.cameras["shelf"].zones == [Zone("left", 20, 90, 150, 240), Zone("right", 465, 90, 150, 240)]
    assert (settings.cameras["door"].source, settings.cameras["door"].zones) == ("0", None)
    assert settings.gallery == tmp_path / "gallery.db"
    assert "PASSWORD" not in repr(settings)


def test_changes_are_merged_into_tables(read_settings):
    settings = read_settings('[mqtt]\nurl = "mqtt://a"\ntopic = "t"\n[console]\nport = 1')
    changed = settings.apply_overrides(
        {"mqtt": {"url": "mqtt://b"}, "webhook": {"url": None}, "console": {"port": None}}
    )
    assert (changed.mqtt.url, changed.mqtt.topic, changed.webhook, changed.console.port) == ("mqtt://b", "t", None, 1)


@pytest.mark.parametrize(
    ("text", "expected_text"),
    [
        ("name = ", "not valid TOML"),
        ('name =\u00a0"hunter2"', "no-break spaces"),
        pytest.param("#" * 1_000_001, "over a megabyte", id="huge"),
        ('[cameras.a]\nsorce = "rtsp://me:hunter2@h"', "no setting named cameras.a.sorce"),
        ("[cameras.a]\nsource = 0\nzones = { z = [1, 2, 3] }", "zone 'z' must be"),
        ("[cameras.a]\nsource = 0\nzones = { z = [0.1, 0.2, 0.3, 0.4] }", "whole pixels"),
        ("[cameras.a]\nsource = 0\nzones = { z = [1, 2, 0, 4] }", "1 or more"),
        ("[cameras.a]\nsource = 0\nzones = [[1, 2, 3, 4]]", "write zones ="),
        ('[cameras." "]\nsource = 0', "the name is empty"),
        ("[steady]\nname_after = nan", "steady.name_after"),
        ('[mqtt]\nurl = "me:hunter2@host"', "write mqtt://"),
        ('[mqtt]\nurl = "mqtt://hunter2:123?x@host"', "no path or query"),
        ('[mqtt]\nurl = "mqtt://hunter2:123#x@host"', "no path or query"),
        ('[mqtt]\nurl = "mqtt://h"\ntopic = "a/#"', "no # or +"),
        ('[mqtt]\nurl = "mqtt://me:hunter2@h"\nca_file = "ca.pem"', "mqtts://"),
        ('[webhook]\nurl = "http://h"\nheaders = { Key = "hunter2\\n" }', "webhook.headers.Key"),
    ],
)
def test_an_invalid_file_is_rejected_by_key_without_quoting_secrets(read_settings, text, expected_text):
    with pytest.raises(InputError, match=re.escape(expected_text)) as error_info:
        read_settings(text)
    assert "hunter2" not in str(error_info.value)


def test_slugs_are_ascii_and_distinct():
    names = ["a", "a/#", "a/+", "a b", "a_b", "a-b", "..", "$SYS", "_frame", "左", "右"]
    assert len({make_slug(name) for name in names}) == len(names)
    assert all(re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9_-]*", make_slug(name)) for name in names)
    assert make_slug("left_bin-2") == "left_bin-2"
