from dataclasses import replace

import numpy as np
import pytest

from hyperframes_jax.datatypes.targets import FIRST_MOVER
from hyperframes_jax.evaluation.scoring import score_clip
from hyperframes_jax.teachers.config import TeacherConfig
from hyperframes_jax.teachers.labels import apply_labels, intersect_box, project_box_bounds
from hyperframes_jax.teachers.teaching import to_hyperframe
from tests.support import synthetic
from tests.support.labelled_clip import MOVER_SPEED_MPS, STATIC_BOXES, copy_with_labels, make_true_targets


@pytest.mark.slow
def test_labels_teacher_and_semantic_metric_agree_with_the_labels(tiny, tmp_path):
    clip = copy_with_labels(tiny.clip, tmp_path / "yard")
    no_obstacles = np.zeros(synthetic.GRID.shape, bool)
    base_targets = [
        (frame, replace(make_true_targets(clip, frame, (24, 48)), obstacle=no_obstacles.copy()))
        for frame in range(len(clip))
    ]
    targets_by_frame = dict(apply_labels(clip, base_targets, TeacherConfig(synthetic.GRID)))
    trajectory_m = targets_by_frame[2].movers.xy_yaw[0, :, :2]
    assert np.linalg.norm(trajectory_m[8] - trajectory_m[4]) == pytest.approx(MOVER_SPEED_MPS, abs=0.02)
    assert (targets_by_frame[2].segments == FIRST_MOVER).any()

    hyperframes = []
    for frame, targets in targets_by_frame.items():
        hyperframe = to_hyperframe(clip, frame, targets)
        semantics = np.dstack([hyperframe.obstacle, 1 + hyperframe.obstacle])
        hyperframes.append(replace(hyperframe, classes=np.array(["CRATE", "never labelled"]), semantics=semantics))
    metrics = score_clip(clip, hyperframes).metrics()
    assert metrics["class_iou"]["crate"] > 0.9
    # The mover's class is labelled but never predicted, so it scores 0.
    assert metrics["semantic_miou"] == pytest.approx(metrics["class_iou"]["crate"] / 2)


def test_project_box_bounds_encloses_the_rays_that_intersect_the_box():
    camera = synthetic.make_camera().to_pinhole()
    box = replace(STATIC_BOXES[0], yaw=0.6)
    entry_depth_m, exit_depth_m = intersect_box(box, camera, camera.compute_rays())
    rows, columns = np.nonzero(entry_depth_m < exit_depth_m)
    expected = [columns.min(), rows.min(), columns.max(), rows.max()]
    np.testing.assert_allclose(project_box_bounds(box, camera), expected, atol=1.5)
