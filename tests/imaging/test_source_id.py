import pytest

from edgefsl.imaging.source_spec import get_source_id

# {0} is a password, and {1} a channel.
TEMPLATES = [
    "rtsp://admin:{0}@recorder:554/Streaming/Channels/{1}01",
    "rtsp://admin:{0}@10.0.0.2/cam/realmonitor?channel={1}&subtype=0",
    "rtsp://recorder/user=admin&password={0}&channel={1}&stream=0.sdp",
    "rtsp://recorder/user=admin_password={0}_channel={1}_stream=0.sdp",
    "http://recorder/snapshot.cgi?loginuse=admin&loginpas={0}&chn={1}",
    "http://recorder/token={0}/{1}.mjpg",
    "https://recorder/live?access_token={0}&src={1}",
    "rtspsrc location=rtsp://recorder/{1} user-id=admin user-pw={0} ! decodebin ! appsink",
    "rtspsrc location=rtsp://admin:{0}@recorder/{1} ! decodebin ! appsink",
]


@pytest.mark.parametrize("template", TEMPLATES)
def test_an_id_depends_on_the_channel_but_not_on_the_password(template):
    source_id = get_source_id(template.format("hunter2", 1))
    assert source_id == get_source_id(template.format("other@pass", 1)) == get_source_id(source_id)
    assert source_id != get_source_id(template.format("hunter2", 2))
    assert "hunter2" not in source_id
    assert "admin" not in source_id


@pytest.mark.parametrize("password", ["a/b", "a?b", "a#b", "a@b=c"])
def test_an_unescaped_password_does_not_change_the_id(password):
    assert get_source_id(f"rtsp://admin:{password}@camera/1") == get_source_id("rtsp://camera/1")


@pytest.mark.parametrize("url", ["rtsps://camera/secret", "rtsp://u:p@secret/x@camera/1", "rtsp://secret:12/x@camera"])
def test_an_id_shows_no_unlabeled_secret(url):
    assert "secret" not in get_source_id(url)


def test_a_camera_has_one_id_for_its_index_and_device_path():
    assert {get_source_id(spec) for spec in (0, "0", "/dev/video0", "camera 0")} == {"camera 0"}
    assert len({get_source_id(spec) for spec in (0, 1, "csi://0", "/dev/v4l/by-id/usb-camera")}) == 4


def test_a_file_has_one_id_for_all_of_its_paths(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    path = tmp_path / "wow!.mp4"
    path.touch()
    (tmp_path / "link.mp4").symlink_to(path)
    assert {get_source_id(spec) for spec in (path, "wow!.mp4", "link.mp4", f"file://{path}")} == {str(path)}
    assert get_source_id("\udce9\n.mp4") == rf"{tmp_path}/\udce9\n.mp4"
