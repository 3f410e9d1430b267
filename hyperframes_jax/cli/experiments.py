"""The commands that run experiments: `demo`, `curve`, `ablate` and `drive`."""

from itertools import count
from pathlib import Path
from typing import Literal

from hyperframes_jax.cli.arguments import SetOption, parse_overrides
from hyperframes_jax.finetuning.config import FinetuneConfig


def run_demo(
    out: Path | None = None,
    platform: Literal["car", "rover", "quadruped", "drone"] = "car",
    seed: int = 2000,
    seconds: float = 8.0,
    steps: int = 60,
    drive_seconds: float = 7.0,
    objects: int = 10,
) -> None:
    """Simulate a robot's drive, train on it without labels, forecast an unseen one, drive by it, and report.

    Args:
        out: A new directory. By default hyperframes-demo, with a number if that is taken.
        platform: The robot.
        seed: The world to learn from; the next seed is the unseen one.
        seconds: The duration of each drive.
        steps: Training steps.
        drive_seconds: The time limit of the closed-loop episode.
        objects: How many labelled objects to learn class names from afterwards; 0 for none.
    """
    from hyperframes_jax.experiments import demo

    names = (Path(f"hyperframes-demo-{number}" if number > 1 else "hyperframes-demo") for number in count(1))
    out = out or next(name for name in names if not name.exists())
    report = demo.run_demo(out, platform, seed, seconds, steps, drive_seconds, objects)
    print(f"Open {report.resolve()}")


def run_curve(
    model: str,
    /,
    train: list[Path],
    test: list[Path],
    out: Path,
    objects: tuple[int, ...] = (10, 40),
    seeds: int = 3,
    supervised_steps: int = 1500,
    frames: int = FinetuneConfig.frames,
    steps: int = FinetuneConfig.steps,
    workers: int = 1,
) -> None:
    """Plot semantic mIoU against the number of labelled objects. A second call resumes.

    Args:
        model: A pretrained model.
        train: Clips in which every object has 3D boxes.
        test: Other such clips, to score on.
        out: The experiment's directory.
        objects: The label budgets, besides zero and all objects.
        seeds: The number of runs for each point.
        supervised_steps: How long the fully supervised model trains on all labels; 0 leaves it out.
        frames: About how many training frames to encode and label.
        steps: The maximum steps of each fine-tuning run.
        workers: Processes that run in parallel. They may share one GPU.
    """
    from hyperframes_jax.clips.clip import Clip

    train_clips = [Clip.open(path) for path in train]
    test_clips = [Clip.open(path) for path in test]
    config = FinetuneConfig(frames=frames, steps=steps)
    from hyperframes_jax.experiments.curve import run_label_curve

    print(run_label_curve(model, train_clips, test_clips, out, objects, seeds, supervised_steps, config, workers))
    print(f"The curve is in {out / 'curve.png'}")


def run_ablate(
    configs: list[Path],
    /,
    train: list[Path],
    test: list[Path],
    out: Path,
    steps: int | None = None,
    settings: SetOption = (),
    workers: int = 1,
) -> None:
    """Pretrain once for each config file, and tabulate the scores. A second call resumes.

    Args:
        configs: Python files that define `config`, and may name an `encoder`.
        train: Clips to train on, without their labels.
        test: Clips with labels or scans, to score on.
        out: The experiment's directory.
        steps: The training steps of every run, instead of the configs'.
        settings: Replace any fields of every config, as in `--set batch_size=2`.
        workers: Processes that run in parallel. They may share one GPU.
    """
    from hyperframes_jax.clips.clip import Clip
    from hyperframes_jax.experiments.ablations import run_ablations

    overrides = parse_overrides(settings, steps=steps)
    print(run_ablations(configs, [*map(Clip.open, train)], [*map(Clip.open, test)], out, overrides, workers))


ScenarioName = Literal["crossing", "cut-in", "braking", "oncoming", "kerb", "drop-off", "stop-then-turn", "reversing"]


def run_drive(
    out: Path,
    model: str = "sim",
    episodes: int = 100,
    seed: int = 6000,
    scenario: ScenarioName | None = None,
    fps: float = 5.0,
    delay_s: float = 0.15,
    seconds: float = 7.0,
    videos: int = 0,
    resume: bool = False,
) -> None:
    """Drive simulated robots by the model's forecast, by its present frozen in place, and by the true future.

    Args:
        out: A new directory.
        model: A run directory, a checkpoint directory, a Hugging Face Hub id, or `sim`.
        episodes: The number of episodes. Their seeds are consecutive.
        seed: The first episode's seed.
        scenario: Run only this scenario. By default each seed chooses one.
        fps: The camera's frames a second.
        delay_s: The latency from an image to the plan made from it.
        seconds: The time allowed for arriving.
        videos: Record a video of this many episodes, with the three policies side by side.
        resume: Keep the episodes that the directory holds, and drive the rest.
    """
    from hyperframes_jax.experiments.closed_loop.episode import ClosedLoopConfig
    from hyperframes_jax.experiments.closed_loop.runs import drive, format_tables

    loop = ClosedLoopConfig(fps, delay_s, seconds)
    print(format_tables(drive(model, out, episodes, seed, loop=loop, scenario=scenario, videos=videos, resume=resume)))
