"""The commands that compute targets and train: `teach`, `depth`, `prepare`, `pretrain` and `finetune`."""

from pathlib import Path
from typing import Annotated, Literal

import tyro

from hyperframes_jax.cli.arguments import SetOption, parse_overrides, show_default
from hyperframes_jax.core.errors import InputError
from hyperframes_jax.core.serialization import apply_overrides
from hyperframes_jax.finetuning.config import FinetuneConfig


def run_teach(
    clips: list[Path],
    /,
    out: Path,
    teacher: Literal["camera", "lidar", "labels"] = "camera",
    depth_model: str | None = None,
) -> None:
    """Write the teacher's targets for clips, as hyperframes and a video.

    Args:
        clips: Clip directories.
        out: A new directory. With several clips it gets one directory a clip.
        teacher: The camera teacher reads images, calibration and odometry alone; the LiDAR teacher, scans and poses.
            `labels` takes the objects from 3D boxes, and the rest from the LiDAR teacher if there are scans.
        depth_model: A saved depth head to start from, instead of the packaged one.
    """
    from hyperframes_jax.clips.clip import Clip

    opened_clips = [Clip.open(clip) for clip in clips]
    from hyperframes_jax.teachers.config import TeacherConfig
    from hyperframes_jax.teachers.teaching import teach_clips

    teach_clips(opened_clips, out, TeacherConfig(depth_model=depth_model, sensor=teacher))
    print(f"The teacher's hyperframes are in {out}")


def run_depth(clips: list[Path], /, out: Path, encoder: str = "facebook/dinov2-small", steps: int = 4000) -> None:
    """Train the teacher's depth head from scratch on unlabelled clips, for use as --depth-model.

    Args:
        clips: Clip directories. The camera must move in most of them.
        out: A new file, such as depth.safetensors.
        encoder: A DINOv2 or SigLIP checkpoint, as a Hugging Face Hub id or a directory.
        steps: Training steps.
    """
    from hyperframes_jax.clips.clip import Clip

    opened_clips = [Clip.open(clip).require() for clip in clips]
    from hyperframes_jax.models.encoder import Encoder
    from hyperframes_jax.teachers.depth_pretraining import train_depth_model

    train_depth_model(opened_clips, out, Encoder.load(encoder), steps)
    print(f"The depth model is in {out}")


def run_prepare(
    clips: list[Path],
    /,
    out: str,
    teacher: Literal["camera", "lidar", "labels"] = "camera",
    encoder: str = "facebook/dinov2-small",
    patches: int = 512,
    views: int = 0,
    check: bool = True,
    depth_model: str | None = None,
    keep: Literal["features", "images"] = "features",
    shard: tuple[int, int] = (0, 1),
    settings: SetOption = (),
) -> None:
    """Encode clips, and store them with the teacher's targets as a dataset. Clips that it already holds are skipped.

    Args:
        clips: Clip directories.
        out: The dataset's directory, new or existing, or a gs:// address.
        teacher: Where the targets come from: images, calibration and odometry alone; scans and poses; or labels too.
        encoder: A DINOv2 or SigLIP checkpoint, as a Hugging Face Hub id or a directory.
        patches: The maximum number of patches that each image is resized to.
        views: How many further views of each clip to store, each with another crop, focal length and light.
        check: Refuse a clip in which `hyperframes check` finds a fault.
        depth_model: A saved depth head for the teacher to start from, instead of the packaged one.
        keep: Images take less space than their features, and are encoded during training.
        shard: INDEX COUNT: take every COUNT-th of the sorted clips, from INDEX, which starts at 0. For a job array.
        settings: Replace any fields of the teacher's config, as in `--set grid.cell_m=0.1 moving_m_s=0.3`.
    """
    from hyperframes_jax.clips.clip import Clip
    from hyperframes_jax.teachers.config import TeacherConfig

    config = apply_overrides(TeacherConfig(depth_model=depth_model, sensor=teacher), parse_overrides(settings))
    index, count = shard
    if not 0 <= index < count:
        raise InputError(f"--shard takes an index from 0 to one less than the count, not {index} of {count}")
    if count > 1:
        clips = sorted(set(clips))[index::count]
    if not clips and index:
        print(f"Shard {index} of {count} has no clip")
        return
    opened_clips = [Clip.open(clip).require(scans=config.sensor == "lidar") for clip in clips]
    from hyperframes_jax.models.encoder import Encoder
    from hyperframes_jax.training.preparation import prepare

    prepare(opened_clips, out, Encoder.load(encoder, patches), config, views, check, keep)
    print(f"The dataset is in {out}")


def run_pretrain(
    datasets: list[str],
    /,
    out: str,
    held_out: list[str] | None = None,
    config: str | None = None,
    init: str | None = None,
    steps: Annotated[int | None, show_default("the config's; 3000 for lite")] = None,
    checkpoint_every: Annotated[int | None, show_default("the config's; 500 for lite")] = None,
    weights: list[float] | None = None,
    settings: SetOption = (),
    resume: tyro.conf.FlagCreatePairsOff[bool] = False,
    distributed: tyro.conf.FlagCreatePairsOff[bool] = False,
    coordinator: str | None = None,
    process: tuple[int, int] | None = None,
) -> None:
    """Train a forecaster on prepared datasets, without labels.

    Args:
        datasets: Directories that `hyperframes prepare` wrote, or gs:// addresses.
        out: The run's directory, or a gs:// address.
        held_out: Datasets to score each checkpoint on, against their teacher. The best is kept, and is the run's model.
        config: `lite`, `base`, or a Python file that defines `config`. By default `lite`; with --init, that model's
            architecture and a learning rate of 2e-4; with --resume, the run's own config.
        init: A model to start from: a run, a checkpoint, a Hugging Face Hub id, or `sim`.
        steps: Train up to this step.
        checkpoint_every: Steps between checkpoints.
        weights: Each dataset's fraction of the examples, instead of the config's.
        settings: Replace any fields of the config, as in `--set model.codes=256 learning_rate=1e-3`.
        resume: Continue the run from its newest checkpoint, or start it if it is new.
        distributed: Be one process of a run on several hosts. On Slurm and TPU VMs this needs nothing more.
        coordinator: HOST:PORT of process 0, for a distributed run elsewhere.
        process: INDEX COUNT of this process, for a distributed run elsewhere.
    """
    from hyperframes_jax.training.distributed import join_cluster
    from hyperframes_jax.training.pretraining import pretrain

    overrides = parse_overrides(settings, steps=steps, checkpoint_every=checkpoint_every, weights=weights)
    if distributed or coordinator or process:
        join_cluster(coordinator, process)
    pretrain(datasets, out, config, held_out=held_out or (), init=init, resume=resume, changes=overrides)
    print(f"The model is in {out}")


def run_finetune(
    model: str,
    clips: list[Path],
    /,
    out: Path,
    objects: Annotated[int | None, show_default("all")] = None,
    boxes: Literal["3d", "2d"] | None = None,
    complete: tyro.conf.FlagCreatePairsOff[bool] = False,
    frames: Annotated[int | None, show_default(FinetuneConfig.frames)] = None,
    steps: Annotated[int | None, show_default(FinetuneConfig.steps)] = None,
    learning_rate: Annotated[float | None, show_default(FinetuneConfig.learning_rate)] = None,
    seed: Annotated[int | None, show_default(FinetuneConfig.seed)] = None,
    config: str = "default",
    settings: SetOption = (),
) -> None:
    """Teach a pretrained model your own class names, from a few labelled objects.

    Args:
        model: A run directory, a checkpoint directory, a Hugging Face Hub id, or `sim`.
        clips: Clip directories with 3D boxes, or with one 2D box an object.
        out: The new run's directory.
        objects: How many labelled objects to use, the held-out ones included.
        boxes: Which labels to read; by default a clip's 3D boxes, or its 2D boxes if it has none.
        complete: Every object of these classes has 3D boxes, so all else is background.
        frames: About how many frames to encode and label, around the objects. This sets the time and the memory.
        steps: The maximum number of steps; the held-out objects may stop it sooner.
        learning_rate: The learning rate of the pretrained weights.
        seed: Chooses the objects, the held-out ones and the batches.
        config: A Python file that defines `config`, a FinetuneConfig. The options above replace its fields.
        settings: Replace any fields of the config, as in `--set frames=600`.
    """
    from hyperframes_jax.finetuning.fitting import finetune
    from hyperframes_jax.training.config import load_config

    schedule = {"frames": frames, "steps": steps, "learning_rate": learning_rate, "seed": seed}
    overrides = parse_overrides(settings, objects=objects, boxes=boxes, complete=complete or None, **schedule)
    finetune_config = apply_overrides(load_config(config, {"default": FinetuneConfig()}), overrides)
    finetune(model, clips, out, **vars(finetune_config))
    print(f"The model is in {out}")
