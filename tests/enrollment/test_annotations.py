import json
import logging
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from edgefsl import GalleryError, InputError
from edgefsl.enrollment.annotations import read_annotations
from edgefsl.gallery import store
from edgefsl.imaging.decoding import read_image

SIZE, MUG = (200, 100), (20, 10, 60, 40)
YOLO_MUG = "0 0.25 0.3 0.3 0.4\n"
ROBOFLOW_YAML = (
    "train: ../train/images\nval: ../valid/images\ntest: ../test/images\nnames: ['mug']\nroboflow:\n  version: 1"
)
# The operation that turns an upright image into the stored one.
STORAGE_TRANSPOSES = {2: 0, 3: 3, 4: 1, 5: 5, 6: 2, 7: 6, 8: 4}


@pytest.fixture(autouse=True)
def _work_in_data_set_directory(tmp_path, monkeypatch):
    (tmp_path / "data").mkdir()
    monkeypatch.chdir(tmp_path / "data")


def write_files(files):
    """Write text, or for None an image of SIZE, to each path."""
    for name, text in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        if text is None:
            Image.new("RGB", SIZE).save(name)
        else:
            Path(name).write_bytes(text.encode())


def format_coco(file_name="a.jpg", size=SIZE, info=None, **annotation):
    return json.dumps(
        {
            "info": info,
            "images": [{"id": 0, "file_name": file_name, "width": size[0], "height": size[1]}],
            "categories": [{"id": 0, "name": "objects", "supercategory": "none"}, {"id": 1, "name": "mug"}],
            "annotations": [{"id": 0, "image_id": 0, "category_id": 1, "bbox": MUG, "iscrowd": 0} | annotation],
        }
    )


def format_voc(corners=(21, 11, 80, 50), size=SIZE, file_name="a.jpg", extra=""):
    box = "".join(
        f"<{tag}>{value}</{tag}>" for tag, value in zip(("xmin", "ymin", "xmax", "ymax"), corners, strict=True)
    )
    return (
        f"<annotation><filename>{file_name}</filename><size><width>{size[0]}</width><height>{size[1]}</height></size>"
        f"<object><name>mug</name>{extra}<bndbox>{box}</bndbox></object></annotation>"
    )


def read_objects(path, **options):
    """Return the (name, x, y, width, height) of each object, by the image's relative path."""
    return {
        image_path.resolve().relative_to(Path.cwd()).as_posix(): [(name, *box) for name, box in objects]
        for image_path, objects in read_annotations(path, **options)
    }


def write_rotated_image(path, orientation):
    """Write an image whose upright form is white at MUG. Return its stored size, and the stored corners of MUG."""
    image, exif = Image.new("L", SIZE), Image.Exif()
    image.paste(255, (20, 10, 80, 50))
    stored, exif[0x0112] = image.transpose(STORAGE_TRANSPOSES[orientation]), orientation
    stored.save(path, exif=exif)
    assert read_image(path)[12:48, 22:78].min() > 200
    return stored.size, np.array(stored.getbbox(), float).tolist()


LAYOUTS = {
    "ultralytics": (
        "config.yaml",
        {"config.yaml": "path: ../datasets/kitchen\ntrain: images/train\nval: images/train\ntest:\nnames:\n  0: mug"},
        {"kitchen/labels/train/a.txt": YOLO_MUG, "kitchen/images/train/a.jpg": None},
    ),
    "windows": (
        "data.yaml",
        {"data.yaml": "\ufefftrain: C:\\Users\\me\\kitchen\\train\\images\r\nnames: [mug]\r\n"},
        {"train/labels/a.b.txt": "\ufeff0\t0.25 0.3 0.3 0.4 \r\n\r\n", "train/images/a.b.JPG": None},
    ),
    "cvat ultralytics": (
        ".",
        {"data.yaml": "path: .\ntrain: train.txt\nnames:\n  0: mug", "train.txt": "data/images/train/a.png\n"},
        {"labels/train/a.txt": YOLO_MUG, "images/train/a.png": None},
    ),
    "cvat darknet": (
        ".",
        {"obj.data": "classes = 1\ntrain = data/train.txt\nnames = data/obj.names\n", "obj.names": "mug\n"},
        {"train.txt": "data/obj_train_data/a.jpg", "obj_train_data/a.txt": YOLO_MUG, "obj_train_data/a.jpg": None},
    ),
    "label studio yolo": (
        "classes.txt",
        {"classes.txt": "mug\n", "notes.json": '{"categories": [{"id": 7, "name": "mug"}]}'},
        {"labels/a.txt": "7 0.25 0.3 0.3 0.4", "images/a.jpg": None},
    ),
    "labelimg yolo": (".", {"classes.txt": "mug\r\n"}, {"a.txt": YOLO_MUG, "a.jpg": None}),
    "cvat coco": (".", {"annotations/instances_default.json": format_coco()}, {"images/default/a.jpg": None}),
    "coco 2017": (
        "annotations/instances_train2017.json",
        {"annotations/instances_train2017.json": "\ufeff" + format_coco(image_id="0")},
        {"train2017/a.jpg": None},
    ),
    "scaled coco": ("a.json", {"a.json": format_coco(size=(400, 200), bbox=[40, 20, 120, 80])}, {"a.jpg": None}),
    "rotated coco box": (
        "a.json",
        {"a.json": format_coco(bbox=[30, 0, 40, 60], attributes={"occluded": False, "rotation": 90.0})},
        {"a.jpg": None},
    ),
    "cvat voc": (
        ".",
        {"Annotations/b/a.xml": format_voc((20.0, 10.0, 80.0, 50.0)), "ImageSets/Main/default.txt": "b/a"},
        {"JPEGImages/b/a.jpg": None},
    ),
    "label studio voc": ("Annotations", {"Annotations/1.xml": format_voc()}, {"images/a.jpg": None}),
    "renamed voc without a size": (".", {"b.xml": format_voc(size=(0, 0)), "a.jpg": None}, {"b.png": None}),
}


@pytest.mark.parametrize(("path", "files", "more_files"), LAYOUTS.values(), ids=LAYOUTS)
def test_every_layout_gives_the_same_box(path, files, more_files):
    write_files(files | more_files)
    assert read_objects(path) == {list(more_files)[-1]: [("mug", *MUG)]}


@pytest.mark.parametrize(
    "file_name",
    [
        "images\\1\\a b.jpg",
        "../../.local/share/label-studio/media/upload/1/a b.jpg",
        "/data/upload/1/a%20b.jpg",
        "/data/local-files/?d=shelf/a%20b.jpg",
        "s3://bucket/a b.jpg",
    ],
)
def test_a_label_studio_path_is_found_in_the_images_directory(file_name):
    write_files({"result.json": format_coco(file_name), "images/a b.jpg": None})
    assert list(read_objects("result.json")) == ["images/a b.jpg"]


@pytest.mark.parametrize("kind", ["yolo", "coco", "voc", "voc lists"])
def test_enrollment_reads_train_and_evaluation_reads_val(kind, caplog):
    for split in "train", "valid", "test":
        files_by_kind = {
            "yolo": {"data.yaml": ROBOFLOW_YAML, f"{split}/images/a.jpg": None, f"{split}/labels/a.txt": YOLO_MUG},
            "coco": {f"{split}/_annotations.coco.json": format_coco(), f"{split}/a.jpg": None},
            "voc": {f"{split}/a.xml": format_voc(), f"{split}/a.jpg": None},
            "voc lists": {
                f"Annotations/{split}_1.xml": format_voc(),
                f"JPEGImages/{split}_1.jpg": None,
                f"ImageSets/Main/{split}.txt": f"{split}_1\n",
            },
        }
        write_files(files_by_kind[kind] | {"../train/images/unrelated.jpg": None})
    with caplog.at_level(logging.INFO):
        for split, options in ("train", {}), ("valid", {"for_evaluation": True}), ("test", {"split": "test"}):
            (path,) = read_objects(".", **options)
            assert split in path
    assert "Reading the train split, and not " in caplog.text


def test_evaluation_falls_back_to_the_only_split():
    write_files({"data.yaml": ROBOFLOW_YAML, "train/images/a.jpg": None, "train/labels/a.txt": YOLO_MUG})
    assert list(read_objects(".", for_evaluation=True)) == ["train/images/a.jpg"]
    with pytest.raises(InputError, match="no val split"):
        read_annotations(".", split="val")


@pytest.mark.parametrize(
    ("config", "line"),
    [
        ("", "1 0.1 0.1 0.4 0.2 0.3 0.5"),
        ("", "1 0.2 0.1 0.4 0.2 0.3 0.5 0.1 0.4"),
        ("", "1 0.2 0.1 0.4 0.2 0.3 0.5 0.1 0.4 12"),
        ("", "1.0 0.25 0.3 0.3 0.4 12"),
        ("kpt_shape: [2, 3]", "1 0.25 0.3 0.3 0.4 0.2 0.2 2 0.9 0.9 2"),
    ],
    ids=["polygon", "oriented box", "tracked polygon", "tracked box", "pose"],
)
def test_every_kind_of_yolo_line_gives_its_bounds(config, line):
    write_files({"data.yaml": f"train: .\nnames: [no, 007]\n{config}", "a.jpg": None, "a.txt": f"{YOLO_MUG}{line}"})
    assert read_objects(".") == {"a.jpg": [("no", *MUG), ("007", *MUG)]}


@pytest.mark.parametrize("has_config", [False, True])
def test_an_image_without_a_label_file_is_background_only_under_a_training_configuration(has_config):
    write_files({"data.yaml": "train: .\nnames: [mug]"} if has_config else {"classes.txt": "mug"})
    write_files({"a.jpg": None, "a.txt": YOLO_MUG, "empty.jpg": None, "empty.txt": "", "missing.jpg": None})
    background = {path for path, objects in read_objects(".").items() if not objects}
    assert background == ({"empty.jpg", "missing.jpg"} if has_config else {"empty.jpg"})


def test_crowds_and_difficult_objects_are_ignored_regions_and_empty_boxes_are_dropped():
    dataset = json.loads(format_coco())
    dataset["annotations"] += [
        dataset["annotations"][0] | change for change in ({"iscrowd": 1}, {"bbox": [5, 5, 0, 9]})
    ]
    write_files({"a.json": json.dumps(dataset), "a.jpg": None, "b.jpg": None, "c.jpg": None})
    (image,) = read_annotations("a.json")
    assert (len(image.objects), list(map(tuple, image.ignored_boxes))) == (1, [MUG])
    write_files({"a.xml": format_voc(), "b.xml": format_voc(extra="<difficult>1</difficult>")})
    write_files({"c.xml": format_voc((5, 5, 5, 5))})
    assert [(len(image.objects), len(image.ignored_boxes)) for image in read_annotations(".")] == [(1, 0), (0, 1)]


@pytest.mark.parametrize("is_upright", [False, True])
def test_every_exif_orientation_gives_upright_boxes(is_upright, caplog):
    for orientation in STORAGE_TRANSPOSES:
        stored_size, corners = write_rotated_image(f"{orientation}.jpg", orientation)
        text = format_voc((20.0, 10, 80, 50)) if is_upright else format_voc(corners, stored_size)
        write_files({f"{orientation}.xml": text})
    assert list(read_objects(".").values()) == [[("mug", *MUG)]] * len(STORAGE_TRANSPOSES)
    assert not caplog.records


@pytest.mark.parametrize("suffix", ["jpg", "png", "tif", "webp"])
def test_yolo_coordinates_refer_to_the_upright_image(suffix):
    write_rotated_image(f"a.{suffix}", 6)
    write_files({"classes.txt": "mug", "a.txt": YOLO_MUG})
    assert read_objects(".") == {f"a.{suffix}": [("mug", *MUG)]}


@pytest.mark.parametrize(
    ("contributor", "annotation", "expected"),
    [
        ("Label Studio", {"segmentation": []}, MUG),
        ("Label Studio", {"segmentation": [[10, 20, 40, 20, 40, 100]], "bbox": [10, 20, 30, 80]}, MUG),
        ("", {"bbox": [120, 10, 60, 40]}, (120, 10, 60, 40)),
    ],
)
def test_upright_coordinates_with_the_stored_size_are_recognized(contributor, annotation, expected):
    stored_size, _ = write_rotated_image("a.jpg", 6)
    write_files({"result.json": format_coco(size=stored_size, info={"contributor": contributor}, **annotation)})
    assert read_objects(".") == {"a.jpg": [("mug", *expected)]}


def test_an_ambiguous_orientation_is_reported(caplog):
    write_rotated_image("3.jpg", 3)
    write_files({"3.xml": format_voc()})
    assert read_objects(".") == {"3.jpg": [("mug", *MUG)]}
    assert "3.jpg has an EXIF orientation" in caplog.text
    write_rotated_image("6.jpg", 6)
    stored_size, corners = write_rotated_image("8.jpg", 8)
    write_files({"6.xml": format_voc(), "8.xml": format_voc(corners, stored_size)})
    with pytest.raises(InputError, match="some were labeled upright and some as stored"):
        read_annotations(".")


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({}, "has no annotations"),
        ({"data.yaml": "names: [mug"}, "not valid YAML"),
        ({"data.yaml": "- mug"}, "got none"),
        ({"data.yaml": "train: .\nnc: 1"}, "expected `names`"),
        ({"data.yaml": "train: ../train/images\nnames: [mug]", "images/b.jpg": None}, "train/images', is not in"),
        ({"data.yaml": "train: .\nnames: [mug]"}, "no image has a label file"),
        ({"data.yaml": "train: list.txt\nnames: [mug]", "list.txt": "b.jpg"}, "'b.jpg', which is missing"),
        ({"classes.txt": "mug", "b/classes.txt": "cup"}, "different classes"),
        ({"classes.txt": "mug", "a.txt": ""}, "expected labeled boxes"),
        ({"classes.txt": "mug", "a.txt": "\n1 0.5 0.5 0.1 0.1"}, "a.txt, line 2: expected the index of one of the 1"),
        ({"classes.txt": "mug", "a.txt": "0 50 50 10 10"}, "fractions"),
        ({"classes.txt": "mug", "a.txt": "0 0.5 0.5 nan 0.1"}, "expected numbers"),
        ({"classes.txt": "mug", "a.txt": "0 0.5 0.5"}, "x_center"),
        ({"a.json": "[]"}, "expected COCO JSON"),
        ({"a.json": format_coco(), "b.json": format_coco()}, "one COCO file"),
        ({"a.json": format_coco(bbox=[])}, "annotations.0.bbox"),
        ({"a.json": format_coco(category_id=5)}, "category_id 5"),
        ({"a.json": format_coco("b.jpg")}, "'b.jpg' is missing"),
        ({"a.json": format_coco("b.jpg"), "b.jpg": "text"}, "not a photo"),
        ({"a.json": format_coco(size=SIZE[::-1])}, "lost its EXIF orientation"),
        ({"a.json": format_coco(size=(100, 100))}, "cropped or replaced"),
        ({"a.xml": "<annotation>"}, "not readable as XML"),
        ({"a.xml": "<annotations/>"}, "Export it as Pascal VOC"),
        ({"a.xml": format_voc((1, "", 2, 3))}, "number in bndbox/ymin"),
        ({"b.xml": format_voc(file_name="b.jpg")}, "'b.jpg' is missing"),
    ],
)
def test_an_invalid_data_set_is_refused_with_its_cause(files, message):
    write_files({"a.jpg": None} | files)
    with pytest.raises(InputError, match=message):
        read_annotations(".")


def test_two_file_names_never_lead_to_one_image():
    dataset = json.loads(format_coco("monday/a.jpg"))
    dataset["images"].append({"id": 1, "file_name": "tuesday/a.jpg"})
    write_files({"a.json": json.dumps(dataset), "a.jpg": None})
    with pytest.raises(InputError, match="both lead to"):
        read_annotations("a.json")


def test_a_limit_is_refused_before_images_are_searched_for(monkeypatch):
    monkeypatch.setattr(store, "MAX_SHOTS", 0)
    write_files({"a.json": format_coco("missing.jpg")})
    with pytest.raises(GalleryError, match="0 shots at most"):
        read_annotations("a.json")
