"""The ROS node, and the writer of ROS 2 bags. A transport carries serialised messages, so the logic needs no ROS."""

import os
from typing import Literal

from hyperframes_jax.core.errors import require_extra
from hyperframes_jax.runtime.ros.options import NodeOptions

NODE_NAME = "hyperframes"


def run_node(options: NodeOptions | None = None, version: Literal[1, 2] | None = None) -> None:
    """Run the node until ROS shuts down or the process is interrupted. `version` defaults to `$ROS_VERSION`, or 1."""
    require_extra("rosbags", "ros")
    from hyperframes_jax.models.loading import SavedModel
    from hyperframes_jax.runtime.ros.node import ForecasterNode
    from hyperframes_jax.runtime.ros.processing import FrameProcessor
    from hyperframes_jax.runtime.ros.transports import Ros1Transport, Ros2Transport

    options = options or NodeOptions()
    model = SavedModel.load(options.model)
    frame_processor = FrameProcessor(options, model, model.load_encoder())
    transport_class = Ros2Transport if str(version or os.environ.get("ROS_VERSION")) == "2" else Ros1Transport
    ForecasterNode(transport_class(NODE_NAME), frame_processor, options).run()
