"""Data generators and fakes that several test modules share."""

from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
"""The repository's root directory."""
