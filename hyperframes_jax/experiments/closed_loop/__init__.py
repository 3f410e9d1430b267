"""Closed-loop evaluation: simulated robots that drive by camera, forecaster and planner."""
