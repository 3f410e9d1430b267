"""The `hyperframes` command. A command's module is imported only when it is called, so that help is quick."""

import sys
from collections.abc import Sequence
from importlib import import_module
from typing import NamedTuple

from hyperframes_jax.cli.process import tune_process
from hyperframes_jax.core.errors import InputError

INPUT_ERROR_STATUS = 2
INTERRUPTED_STATUS = 130


class Command(NamedTuple):
    """A command, implemented by the function `run_NAME` of a module in this package."""

    module: str
    summary: str
    has_subcommands: bool = False
    """If true, the function takes the unparsed arguments. Otherwise its parameters are the command's options."""


COMMANDS = {
    "demo": Command("experiments", "Simulate a robot, train on its drive without labels, and report on an unseen one."),
    "simulate": Command("clips", "Render a simulated drive as a clip."),
    "import": Command("importing", "Convert images, video, a ROS bag or a public dataset to a clip.", True),
    "check": Command("clips", "Find faults in a clip's calibration, odometry or clocks, and draw them on a page."),
    "teach": Command("training", "Write the teacher's targets for clips as hyperframes and video."),
    "depth": Command("training", "Train the teacher's depth head on your own unlabelled clips."),
    "prepare": Command("training", "Encode clips, and store them with the teacher's targets as a training dataset."),
    "pretrain": Command("training", "Train a forecaster on datasets, without labels."),
    "finetune": Command("training", "Teach a model your own class names, from a few labelled objects."),
    "predict": Command("inference", "Forecast every frame of a clip."),
    "evaluate": Command("inference", "Score a model or saved hyperframes against labels and LiDAR."),
    "curve": Command("experiments", "Plot semantic mIoU against the number of labelled objects."),
    "ablate": Command("experiments", "Pretrain once for each config file, and tabulate the scores."),
    "plan": Command("inference", "Plan a path at every frame of a clip, and draw it."),
    "drive": Command("experiments", "Drive simulated robots by camera, forecaster and planner, and count collisions."),
    "export": Command("inference", "Write a model's complete step as StableHLO or ONNX."),
    "ros": Command("inference", "Run the forecaster and planner as a ROS node."),
    "lidar": Command("lidar", "Fuse scans, estimate poses from them, detect objects, or train a LiDAR network.", True),
}
USAGE = "usage: hyperframes COMMAND [--help] ...\n\n" + "\n".join(
    f"  {name:10}{command.summary}" for name, command in COMMANDS.items()
)


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command and return its exit status, which is 2 for bad input or for a fault that `check` finds."""
    name, *arguments = (sys.argv[1:] if argv is None else argv) or ["--help"]
    if name in ("-h", "--help"):
        print(USAGE)
        return 0
    if name not in COMMANDS:
        print(f"hyperframes: no command {name!r}\n\n{USAGE}", file=sys.stderr)
        return INPUT_ERROR_STATUS
    tune_process()
    try:
        _run_command(name, arguments)
    except (InputError, OSError) as error:
        print(f"hyperframes {name}: {error}", file=sys.stderr)
        return INPUT_ERROR_STATUS
    except KeyboardInterrupt:
        return INTERRUPTED_STATUS
    return 0


def _run_command(name: str, arguments: Sequence[str]) -> None:
    from hyperframes_jax.cli.arguments import parse_arguments

    command = COMMANDS[name]
    function = getattr(import_module(f"hyperframes_jax.cli.{command.module}"), f"run_{name}")
    if command.has_subcommands:
        function(arguments)
    else:
        parse_arguments(function, arguments, name)
