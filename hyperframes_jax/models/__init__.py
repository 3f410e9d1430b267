"""Every network: the camera and LiDAR forecasters, the pillar detector, the frustum lifter and the frozen encoders.

`network.CameraNetwork.__call__` is the forward pass of the main model, and `loading.load_model` loads any model.

The attribute names of NNX modules are the keys of stored safetensors files and Orbax checkpoints, so renaming one
breaks saved models. Modules draw their initial weights in construction order.
"""

import logging

from hyperframes_jax.core.errors import append_install_command

logging.getLogger("jax._src.xla_bridge").addFilter(append_install_command)
