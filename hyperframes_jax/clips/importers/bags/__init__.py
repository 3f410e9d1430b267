"""Import ROS 1 and ROS 2 bags without ROS. Only the submodules require the `ros` extra."""

from pathlib import Path
from typing import TYPE_CHECKING

from hyperframes_jax.clips.importers.options import BagOptions
from hyperframes_jax.core.errors import require_extra

if TYPE_CHECKING:
    from hyperframes_jax.clips.assembly import Imported


def import_rosbag(source: str | Path, out: str | Path, options: BagOptions | None = None) -> "Imported":
    """Import the ROS bag `source` as a clip in the new directory `out`, or as several clips if its poses jump.

    `source` is a ROS 1 bag, a directory of a split ROS 1 bag's parts, a ROS 2 bag directory, or a .db3 or .mcap file.
    """
    require_extra("rosbags", "ros")
    from hyperframes_jax.clips.importers.bags.importing import import_bag

    return import_bag(Path(source), Path(out), options or BagOptions())
