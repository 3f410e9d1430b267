import shutil
from unittest import mock

import pytest

from hyperframes_jax.cli.main import main
from hyperframes_jax.experiments import curve
from tests.support.labelled_clip import copy_with_labels


def make_scores(value):
    return dict.fromkeys(curve.COLUMNS, value)


@pytest.mark.slow
def test_curve_runs_each_point_once_and_plots_them(tiny, tmp_path, capsys):
    train_directory = copy_with_labels(tiny.clip, tmp_path / "yard").path
    test_directory = shutil.copytree(train_directory, tmp_path / "test")
    output_directory = tmp_path / "curve"
    command = ["curve", "sim", "--train", str(train_directory), "--out", str(output_directory)]
    runner = mock.Mock(run_supervised=lambda *_: make_scores(0.5))
    runner.run_few_shot.side_effect = lambda variant, object_count, *_: make_scores(None if object_count == 0 else 0.25)
    with mock.patch.object(curve, "_CurveRunner", return_value=runner):
        for _ in range(2):
            assert main([*command, "--test", str(test_directory)]) == 0
    assert runner.run_few_shot.call_count == 1 + 3 * 6
    assert "| 2D boxes, 40 objects | 3 | 0.25" in capsys.readouterr().out
    assert (output_directory / "curve.png").stat().st_size > 5000
    assert main([*command, "--test", str(train_directory)]) == 2
