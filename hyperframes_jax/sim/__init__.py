"""A simulator that renders procedural worlds as clips with exact ground truth."""
