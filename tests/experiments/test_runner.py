import pytest

from hyperframes_jax.core.errors import InputError
from hyperframes_jax.experiments.runner import ExperimentResults, run_jobs, split_into_shards


def test_experiment_results_resume_only_with_the_same_settings(tmp_path):
    ExperimentResults(tmp_path, steps=3).write_scores("first", {"score": 0.5})
    results = ExperimentResults(tmp_path, steps=3)
    assert results.has_scores("first")
    assert not results.has_scores("second")
    table = results.write_table({"a": [results.read_scores("first"), {"score": 0.3}]}, {"score": "Score"})
    assert "| a | 2 | 0.40 (0.30 to 0.50) |" in table
    with pytest.raises(InputError, match="other settings"):
        ExperimentResults(tmp_path, steps=4)


def test_run_jobs_runs_every_shard():
    assert run_jobs(sum, [(shard,) for shard in split_into_shards(range(7), 2)], 2) == [12, 9]
    assert split_into_shards([1], 3) == [[1]]
    with pytest.raises(InputError, match="workers"):
        split_into_shards([1], 0)
