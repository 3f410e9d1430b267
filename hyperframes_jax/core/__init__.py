"""Errors, storage, serialisation, timestamps, progress and process settings."""
