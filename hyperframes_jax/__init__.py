"""Label-free bird's-eye-view forecasts and cost maps from one camera and odometry.

`__init__.pyi` lists the public names. Each loads on first use, so a planner's process never imports JAX.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
