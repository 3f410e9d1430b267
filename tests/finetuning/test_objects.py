import shutil
from unittest import mock

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hyperframes_jax.clips.clip import Clip
from hyperframes_jax.clips.labels import write_boxes_2d
from hyperframes_jax.finetuning.objects import LabelledObject, find_objects, select_objects, split_objects
from hyperframes_jax.finetuning.samples import select_frames
from hyperframes_jax.geometry.boxes import Box2D
from tests.support import synthetic


@pytest.mark.slow
def test_find_objects_anchors_on_the_largest_untruncated_2d_box(tiny, tmp_path):
    clip_directory = shutil.copytree(tiny.clip.path, tmp_path / "clip")
    corners_by_frame = [(10, 10, 20, 20), (10, 10, 40, 30), (-0.5, 5, 70, 40)]
    write_boxes_2d(clip_directory / "boxes2d.csv", [[Box2D(7, "cone", corners)] for corners in corners_by_frame])
    (cone,) = find_objects([Clip.open(clip_directory)], synthetic.GRID)
    assert (cone.anchor_frame, cone.class_name) == (1, "cone")


@settings(max_examples=30, deadline=None, derandomize=True)
@given(st.lists(st.tuples(st.sampled_from("abc"), st.integers(0, 1999)), min_size=1, max_size=60), st.integers(1, 40))
def test_object_budget_covers_the_classes_and_frame_budget_is_respected(labels, object_budget):
    clip = mock.Mock(timestamps_ns=np.arange(2000) * 33_333_333)
    objects = [LabelledObject(clip, track, class_name, {}, frame) for track, (class_name, frame) in enumerate(labels)]
    selected = select_objects(objects, object_budget, 0)
    training_objects, validation_objects = split_objects(selected)
    class_count = len({class_name for class_name, _ in labels})
    assert len(training_objects) + len(validation_objects) == min(object_budget, len(labels))
    assert len({labelled.class_name for labelled in training_objects}) == min(object_budget, class_count)
    frames = select_frames(selected, 150)[clip]
    assert len(frames) <= 150
    assert selected[0].anchor_frame in frames
