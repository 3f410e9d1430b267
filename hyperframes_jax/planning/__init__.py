"""Cost maps and the planner. This package reads hyperframes, and imports neither JAX nor a model."""
