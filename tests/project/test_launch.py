"""The launch scripts' dry runs, and the recipes."""

import os
import shlex
import subprocess
from unittest import mock

import pytest

from hyperframes_jax.cli.main import main
from hyperframes_jax.finetuning.config import FinetuneConfig
from hyperframes_jax.training.config import load_config
from tests.support import ROOT

DATA, RUN = "gs://bucket/it's $HOME; `data`", "gs://bucket/a run"
PRETRAIN = ("pretrain", DATA, "--out", RUN, "--set", "model.codes=256")


def run_shell(*command, directory=ROOT, **settings):
    return subprocess.run(command, cwd=directory, env=os.environ | settings, capture_output=True, text=True)


def capture_dry_run(script, *arguments, **settings):
    result = run_shell(f"launch/{script}.sh", "--dry-run", *arguments, **settings)
    assert result.returncode == 0, result.stderr
    return [shlex.split(line) for line in result.stdout.splitlines()]


def write_fake_program(directory, name, body):
    (directory / name).parent.mkdir(parents=True, exist_ok=True)
    (directory / name).write_text(f"#!/bin/bash\n{body}\n")
    (directory / name).chmod(0o755)


def assert_resumes_run(arguments, cluster):
    with (
        mock.patch("hyperframes_jax.training.pretraining.pretrain") as pretrain,
        mock.patch("hyperframes_jax.training.distributed.join_cluster") as join,
    ):
        assert main(arguments) == 0
    (datasets, out, _), options = pretrain.call_args
    assert (datasets, out, options["resume"], join.called) == ([DATA], RUN, True, cluster)
    assert options["changes"].keys() == {"loader_workers", "model.codes"}


def test_local_script_builds_commands():
    (line,) = capture_dry_run("local", *PRETRAIN, GPUS="1,3")
    assert line[2:4] == ["CUDA_VISIBLE_DEVICES=1,3", "hyperframes"]
    assert_resumes_run(line[4:], cluster=False)
    lines = capture_dry_run("local", "prepare", "a", "b", "--out", DATA, GPUS="1,3")
    assert [(line[2][-1], *line[5:8]) for line in lines] == [("1", "--shard", "0", "2"), ("3", "--shard", "1", "2")]


def test_local_prepare_fails_if_any_shard_fails(tmp_path):
    write_fake_program(tmp_path, "hyperframes", "exit $(( $3 == 0 ? 2 : 0 ))")
    assert run_shell("launch/local.sh", "prepare", GPUS="0,1", PATH=f"{tmp_path}:{os.environ['PATH']}").returncode == 2


@pytest.mark.parametrize("status", [0, 2, 143])
def test_slurm_requeues_only_stopped_job(tmp_path, status):
    write_fake_program(tmp_path, "srun", f'printf "%s\\n" "$@"; exit {status}')
    write_fake_program(tmp_path, "scontrol", 'echo "$@" >&2')
    job = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "SLURM_JOB_ID": "7", "SLURM_CPUS_PER_TASK": "8"}
    (line,) = capture_dry_run("slurm", *PRETRAIN, NODES="2", GPUS="4")
    assert "--nodes 2 --ntasks-per-node 4 --gres gpu:4" in " ".join(line) and "--requeue" in line
    result = run_shell(*line[line.index("launch/slurm_job.sh") :], **job)
    assert (result.returncode, result.stderr) == (status, "requeue 7\n" * (status == 143))
    assert_resumes_run(result.stdout.splitlines()[4:], cluster=True)

    (line,) = capture_dry_run("slurm", "prepare", "a", "--out", "data", SHARDS="5")
    assert "--array 0-4" in " ".join(line)
    result = run_shell(
        *line[line.index("launch/slurm_job.sh") :], **job, SLURM_ARRAY_JOB_ID="6", SLURM_ARRAY_TASK_ID="3"
    )
    assert result.stdout.split()[4:] == ["prepare", "--shard", "3", "5", "a", "--out", "data"]
    assert result.stderr == "requeue 6_3\n" * (status == 143)


def test_tpu_arguments_reach_each_host_unchanged(tmp_path):
    for action in ("create", "install", "log", "stop", "delete"):
        assert capture_dry_run("tpu", action, ZONE="z")[-1][:4] == ["gcloud", "compute", "tpus", "tpu-vm"]
    (line,) = capture_dry_run("tpu", *PRETRAIN, ZONE="z")
    assert line[4:7] == ["ssh", "hyperframes", "--worker=all"] and line[-1] == "--zone=z"
    write_fake_program(tmp_path, "hyperframes/.venv/bin/hyperframes", 'printf "%s\\n" "$@"')
    run_shell("bash", "-c", line[7].removeprefix("--command=") + "; wait", directory=tmp_path)
    assert_resumes_run((tmp_path / "hyperframes/pretrain.log").read_text().splitlines(), cluster=True)


@pytest.mark.parametrize("script", ["local", "slurm", "tpu"])
def test_unknown_action_prints_usage(script):
    result = run_shell(f"launch/{script}.sh", "--dry-run", "pretain")
    assert result.returncode == 2 and f"launch/{script}.sh [--dry-run] pretrain" in result.stderr


def test_prepare_shards_partition_clips_in_any_order(capsys):
    opened_paths = []
    with (
        mock.patch("hyperframes_jax.clips.clip.Clip.open", lambda path: opened_paths.append(str(path)) or mock.Mock()),
        mock.patch("hyperframes_jax.models.encoder.Encoder.load"),
        mock.patch("hyperframes_jax.training.preparation.prepare"),
    ):
        for index, clips in enumerate(["abcde", "edcba", "cabed"]):
            assert main(["prepare", "--shard", str(index), "3", *clips, "--out", "data"]) == 0
        assert main(["prepare", "a", "--out", "data", "--shard", "2", "3"]) == 0
        assert main(["prepare", "a", "--out", "data", "--shard", "3", "3"]) == 2
    assert opened_paths == list("adbec") and "has no clip" in capsys.readouterr().out


def test_config_files_load():
    assert load_config(ROOT / "configs/pretrain_100h.py").microbatch_size % 32 == 0
    assert load_config(ROOT / "configs/low_memory.py").microbatch_size == 2
    assert load_config(ROOT / "configs/finetune.py", {"": FinetuneConfig()}).steps > FinetuneConfig.steps
