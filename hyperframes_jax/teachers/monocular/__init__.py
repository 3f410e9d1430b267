"""The stages of the camera teacher. `teachers.camera` runs them in order."""
