"""The `Clip` type, its directory format, and the import pipeline that creates clips from recordings."""
