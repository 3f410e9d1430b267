"""Contents and writers of label files, for tests of the label readers."""

import json

import numpy as np

SUSTECH_POSITION_AND_SCALE = {"position": {"x": 2, "y": -9, "z": 0.75}, "scale": {"x": 4, "y": 1.8, "z": 1.5}}
SUSTECH_OBJECT = {
    "obj_type": "Car",
    "obj_id": "7",
    "psr": SUSTECH_POSITION_AND_SCALE | {"rotation": {"x": 0, "y": 0, "z": 0.3 - np.pi / 2}},
}
XML_WITH_ENTITIES = '<!DOCTYPE a [<!ENTITY a "aaaa"><!ENTITY b "&a;&a;&a;&a;">]><annotations>&b;</annotations>'
COCO_BBOX = (4, 6, 12, 10)
COCO_BBOX_CORNERS = (3.5, 5.5, 15.5, 15.5)
"""`COCO_BBOX` in the convention of `Box2D`."""


def write_label_file(directory, name, content):
    """Write text, or any other `content` as JSON, below a directory whose name has a space and is not ASCII."""
    path = directory / "标注 1" / name
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(content if isinstance(content, str) else json.dumps(content), encoding="utf-8")
    return path


def make_coco_document(bbox=(10, 20, 40, 20), name="images\\000001.JPG", width=320, **annotation_fields):
    """Return a document with one car in the image `name`, and one crowd annotation in 2.png."""
    return {
        "images": [{"id": 5, "file_name": name, "width": width, "height": 240}, {"id": 6, "file_name": "2.png"}],
        "categories": [{"id": 2, "name": "car"}],
        "annotations": [
            {"image_id": 5, "category_id": 2, "bbox": bbox, **annotation_fields},
            {"image_id": 6, "category_id": 2, "bbox": bbox, "iscrowd": 1},
        ],
    }


def write_named_coco_boxes(path, names, size=(64, 48), bbox=COCO_BBOX):
    """Write one box per image, whose class is the image's name."""
    width, height = size
    document = {"images": [], "categories": [], "annotations": []}
    for index, name in enumerate(names):
        document["images"].append({"id": index, "file_name": name, "width": width, "height": height})
        document["categories"].append({"id": index, "name": name})
        document["annotations"].append({"image_id": index, "category_id": index, "bbox": bbox})
    path.write_text(json.dumps(document))
    return path


def get_class_names(frame_boxes):
    """Return the class of each frame's first box, or None for a frame without boxes."""
    return [boxes[0].class_name if boxes else None for boxes in frame_boxes]
