"""The history, shapes and targets of training examples."""

from dataclasses import replace

import jax
import numpy as np
import pytest

from hyperframes_jax.datatypes.targets import Movers
from hyperframes_jax.models.observation import select_flow_frame, select_history_frames
from hyperframes_jax.training.examples import make_example
from tests.support.model_world import TIMES_NS, TINY_CONFIG, AnalyticWorld


@pytest.mark.parametrize("fps", [5, 10, 60])
def test_select_history_frames_spans_one_second_at_any_frame_rate(fps):
    times_ns = TIMES_NS[0] + np.arange(200) * 10**9 // fps
    indices, valid = select_history_frames(times_ns, 8)
    assert indices[0] == 199
    assert valid.sum() == min(8, fps + 1)
    assert (np.diff(indices[valid]) < 0).all()
    assert (times_ns[-1] - times_ns[indices[-1]]) / 1e9 == pytest.approx(1)
    assert 199 - select_flow_frame(times_ns) == max(fps // 10, 1)


def test_select_history_frames_excludes_frames_before_a_long_gap():
    times_ns = [0, 10**8, 5 * 10**9]
    assert select_flow_frame(times_ns) == 2
    assert select_history_frames(times_ns, 3)[1].tolist() == [True, False, False]


@pytest.mark.parametrize("frame_count", [1, 3, 8])
def test_make_example_has_fixed_shapes(frame_count):
    config = replace(TINY_CONFIG, frames=frame_count)
    examples = [
        AnalyticWorld().make_example(0, config),
        AnalyticWorld().make_example(15, config, seed=1),
        AnalyticWorld(movers=0).make_example(1, config),
    ]
    signatures = {str(jax.tree.map(lambda leaf: (leaf.shape, leaf.dtype), example)) for example in examples}
    assert len(signatures) == 1


def test_make_example_reads_full_records_only_for_the_pair():
    world = AnalyticWorld()
    record_reads = []
    history_reads = []

    def read_record(index):
        record_reads.append(index)
        return world.read_record(index)

    def read_history(index):
        history_reads.append(index)
        return world.read_record(index).world_from_base, world.features

    rng = np.random.default_rng(0)
    make_example(TIMES_NS, read_record, 18, [world.camera], TINY_CONFIG, rng, read_history=read_history)
    assert record_reads == [18, 13]
    assert history_reads == [3, 8]


def test_make_supervision_rasterises_the_teachers_footprints():
    world = AnalyticWorld()
    rng = np.random.default_rng(0)
    movers = Movers(rng.uniform(-10, 20, (9, 13, 3)), np.ones((9, 13), bool), rng.uniform(1.5, 6, (9, 2)))
    world.targets = replace(world.targets, movers=movers)
    supervision = world.make_example().supervision
    expected = np.stack([movers.rasterise(TINY_CONFIG.grid, step) for step in range(4, 13)])
    np.testing.assert_array_equal(supervision.occupancy[0], expected >= 0)
    assert supervision.mover_weights[0].sum() == pytest.approx(len(np.unique(expected[0])) - 1)
