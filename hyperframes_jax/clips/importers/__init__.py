"""Convert recordings into clips, with one module for each input format."""
