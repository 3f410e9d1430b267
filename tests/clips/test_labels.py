"""The CSV tables of labels, 2D boxes and detections are read back as they were written."""

import csv
from dataclasses import replace

import numpy as np
from hypothesis import example, given, settings
from hypothesis import strategies as st

from hyperframes_jax.cli.main import main
from hyperframes_jax.clips.clip import Clip, Frame, Recorded
from hyperframes_jax.clips.labels import (
    BOXES_2D_FILE_NAME,
    read_boxes_2d,
    read_detections,
    read_labels,
    write_boxes_2d,
    write_detections,
    write_labels,
)
from hyperframes_jax.experiments.runner import ExperimentResults
from hyperframes_jax.geometry.boxes import Box, Box2D
from tests.support.label_files import get_class_names

CAR = Box(3, 'car, "red"', (10.0, 1.0, 0.75), (4.0, 1.8, 1.5), 0.3, score=0.9, velocity_mps=(2.0, -0.5))
CONE = Box(-1, "cone", (150.0, 1.0, 0.3), (0.4, 0.4, 0.6), 0.0, score=0.2)


def run_import_labels(clip_path, labels_path, *flags):
    return main(["import", "labels", str(clip_path), "--labels", str(labels_path), *flags])


def test_detections_are_read_back_and_imported_as_model_labelled(tmp_path, capsys):
    write_detections(tmp_path, [[CAR, CONE, CONE], None, []], "pillars")
    assert (tmp_path / "boxes.csv").read_text().startswith("frame,track,class,x,y,z,length,width,height,yaw,score")
    assert read_detections(tmp_path, 3) == [[CAR, replace(CONE, track=4), replace(CONE, track=5)], None, []]

    recording = (Recorded(Frame([], np.eye(4), time_ns), np.ones((1, 4))) for time_ns in range(3))
    clip_path = Clip.write(tmp_path / "clip", [], recording).path
    assert run_import_labels(clip_path, tmp_path / "boxes.csv", "--min-score", "0.5") == 0
    assert "1 model-labelled tracks" in capsys.readouterr().out
    clip = Clip.open(clip_path)
    assert clip.labels == [[replace(CAR, score=1, velocity_mps=None)], [], []]
    assert clip.labelled.tolist() == [True, False, True]
    assert clip.labelled_by == "pillars"

    (clip_path / "labels.csv").rename(tmp_path / "corrected.csv")
    assert run_import_labels(clip_path, tmp_path / "corrected.csv") == 0
    assert Clip.open(clip_path).labelled_by is None

    (clip_path / "labels.csv").unlink()
    (clip_path / "labels.json").write_text('{"images": []}')
    assert run_import_labels(clip_path, tmp_path) == 2
    assert run_import_labels(clip_path, tmp_path / "corrected.csv") == 0
    assert (clip_path / "labels.json").read_text() == '{"images": []}'


@settings(max_examples=150, derandomize=True, deadline=None, database=None)
@given(st.text('a1 ,;\t\n"#%车', min_size=1, max_size=12).map(str.strip).filter(bool))
def test_read_boxes_2d_preserves_any_class_name(tmp_path_factory, class_name):
    frame_boxes = [[Box2D(2**60 + 1, f"x{class_name}", (-0.5, 1 / 3, 7.0, 8.0), 1, 2)], [], None]
    path = tmp_path_factory.getbasetemp() / BOXES_2D_FILE_NAME
    write_boxes_2d(path, frame_boxes)
    assert read_boxes_2d(path, 3) == frame_boxes
    with path.open(encoding="utf-8", newline="") as file:
        rows = list(csv.reader(file))
    with path.open("w", encoding="utf-8", newline="") as file:
        csv.writer(file, lineterminator="\r\n").writerows(rows)
    assert read_boxes_2d(path, 3) == frame_boxes


@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(st.text("=+-@';a1 ,\t", min_size=1, max_size=6).map(str.rstrip).filter(lambda name: name and name[0] != " "))
@example("=1+1")
@example("\t=1+1")
def test_csv_writers_escape_formulas_in_class_names(tmp_path_factory, class_name):
    directory = tmp_path_factory.getbasetemp()
    boxes_3d = [[Box(0, class_name, (1.0, 2.0, 3.0), (1.0, 1.0, 1.0), 0.0)]]
    boxes_2d = [[Box2D(0, class_name, (1.0, 2.0, 3.0, 4.0))]]
    write_labels(directory / "labels.csv", boxes_3d)
    write_boxes_2d(directory / "boxes2d.csv", boxes_2d)
    write_detections(directory, boxes_3d, "sim")
    for file_name in ("labels.csv", "boxes2d.csv", "boxes.csv"):
        _, row = csv.reader((directory / file_name).read_text().splitlines())
        assert not row[2].startswith("\t")
        assert not any(cell.lstrip().startswith(tuple("=+-@")) for cell in row[2].split(";"))
    assert read_labels(directory / "labels.csv", 1) == read_detections(directory, 1) == boxes_3d
    assert read_boxes_2d(directory / "boxes2d.csv", 1) == boxes_2d


def test_read_detections_preserves_a_class_name_with_a_decimal_comma(tmp_path):
    write_detections(tmp_path, [[Box(0, "1,1", (1.0, 2.0, 3.0), (1.0, 1.0, 1.0), 0.0)]], "sim")
    assert get_class_names(read_detections(tmp_path, 1)) == ["1,1"]


def test_read_boxes_2d_preserves_unescaped_class_names(tmp_path):
    (tmp_path / "a.csv").write_text("frame,class,left,top,right,bottom\n0,=1+1,1,1,2,2\n1,'s cart,1,1,2,2\n")
    assert get_class_names(read_boxes_2d(tmp_path / "a.csv", 2)) == ["=1+1", "'s cart"]


def test_experiment_table_escapes_markdown(tmp_path):
    table = ExperimentResults(tmp_path / "experiment").write_table({"a|<b>": [{"iou": 0.5}]}, {"iou": "IoU"})
    assert table.splitlines()[-1] == r"| a\|\<b\> | 1 | 0.50 |"
