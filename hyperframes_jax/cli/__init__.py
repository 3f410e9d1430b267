"""The commands. Each parses its options and calls the library."""
