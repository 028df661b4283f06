import pytest
from gallery.helpers import copy_format_1_gallery, make_shot

from edgefsl import GalleryError, InputError, Zone
from edgefsl.gallery.store import Gallery

SIZE = (96, 48)
LEFT, CENTER = Zone("zone-1", 0, 0, 48, 48, SIZE), Zone("zone-1", 24, 0, 48, 48, SIZE)
LEGACY_ZONE = Zone("right", 48, 0, 48, 48, SIZE)


@pytest.fixture
def gallery(tmp_path):
    with Gallery(tmp_path / "zones.db") as gallery:
        gallery.store_zone(LEFT, "camera 0")
        gallery.store_zone(CENTER, "camera 1")
        yield gallery


@pytest.fixture
def legacy_gallery(tmp_path):
    with Gallery(copy_format_1_gallery(tmp_path)) as gallery:
        yield gallery


def select_zones(gallery, source_id, size=SIZE, **options):
    return gallery.read_snapshot().select_zones(source_id, size, **options)


def test_a_source_gets_only_its_own_zones_scaled_to_its_frame(gallery):
    gallery.store_zone(Zone("still", 1, 1, 9, 9, SIZE))
    assert select_zones(gallery, "camera 0") == [LEFT]
    assert select_zones(gallery, "camera 1", (192, 96)) == [Zone("zone-1", 48, 0, 96, 96, (192, 96))]
    assert select_zones(gallery, "camera 1", (96, 96)) == []
    assert select_zones(gallery, "camera 2") == select_zones(gallery, None) == []


def test_a_name_that_several_sources_use_needs_a_source(gallery):
    snapshot = gallery.read_snapshot()
    assert snapshot.get_zone("zone-1", "camera 1") == CENTER
    with pytest.raises(InputError, match=r"several sources.*camera 1.*camera 0"):
        snapshot.get_zone("zone-1")
    with pytest.raises(InputError, match="no zone named 'zone-2'"):
        snapshot.get_zone("zone-2", "camera 0")


def test_delete_affects_one_source(gallery):
    with pytest.raises(GalleryError, match="several sources"):
        gallery.delete_zone("zone-1")
    gallery.delete_zone("zone-1", "camera 0")
    with pytest.raises(GalleryError, match="no zone named 'zone-1' for camera 0"):
        gallery.delete_zone("zone-1", "camera 0")
    assert gallery.read_snapshot().get_zone("zone-1") == CENTER
    gallery.delete_zone("zone-1")
    assert gallery.read_snapshot().zones == []


def test_applying_a_stored_zone_to_still_images_stores_no_copy(gallery):
    gallery.add_shots([make_shot("mug")], zones=[LEFT.scale_to_frame((192, 96))])
    assert gallery.read_snapshot().zones == [CENTER, LEFT]


def test_a_format_1_zone_applies_to_sources_without_zones_of_their_own(legacy_gallery):
    assert select_zones(legacy_gallery, "camera 0") == [LEGACY_ZONE]
    legacy_gallery.add_shots([make_shot("mug")], zones=[LEFT], source_id="camera 0")
    assert select_zones(legacy_gallery, "camera 0") == [LEFT]
    assert select_zones(legacy_gallery, "camera 1") == [LEGACY_ZONE]
    assert select_zones(legacy_gallery, "camera 1", include_legacy=False) == []
    assert select_zones(legacy_gallery, "camera 1", (96, 96)) == []


def test_editing_the_zones_of_a_camera_keeps_its_format_1_zones(legacy_gallery):
    legacy_gallery.store_zone(LEFT, "camera 0")
    assert select_zones(legacy_gallery, "camera 0") == [LEGACY_ZONE, LEFT]
    legacy_gallery.delete_zone("right", "camera 0")
    assert select_zones(legacy_gallery, "camera 0") == [LEFT]
    assert select_zones(legacy_gallery, "camera 1") == [LEGACY_ZONE]


def test_enrolling_in_one_format_1_zone_keeps_the_others(tmp_path):
    with Gallery(tmp_path / "zones.db") as gallery:
        gallery.add_shots([], zones=[LEFT, LEGACY_ZONE], source_id="*")
        gallery.add_shots([make_shot("mug")], zones=[LEFT], source_id="camera 0")
        assert select_zones(gallery, "camera 0") == [LEGACY_ZONE, LEFT]
