import numpy as np
import pytest

from hyperframes_jax.experiments.curve import replace_with_2d_box
from hyperframes_jax.finetuning.objects import find_objects
from hyperframes_jax.finetuning.tracking import track_object
from tests.support import synthetic


@pytest.mark.slow
def test_track_object_recovers_static_and_moving_boxes_from_one_2d_box(labelled_clip, frame_samples):
    for true_object in find_objects([labelled_clip], synthetic.GRID):
        object_2d = replace_with_2d_box(true_object, {(labelled_clip, 6)})
        assert (object_2d.anchor_frame, object_2d.boxes) == (6, {})
        boxes = track_object(object_2d, frame_samples).boxes
        assert len(boxes) == len(labelled_clip)
        errors_m = [np.subtract(box.centre_m, true_object.boxes[frame].centre_m)[:2] for frame, box in boxes.items()]
        assert np.abs(errors_m).max() < 0.5
        assert np.ptp(errors_m, axis=0).max() < 0.2
