"""Paths of the data directory and the cache directory."""

import os
from pathlib import Path

import platformdirs

from .files import expand_path


def get_cache_directory() -> Path:
    """Return the directory of downloads and results: `HALLUCINATION_LENS_CACHE`, or the user's cache."""
    directory = os.environ.get("HALLUCINATION_LENS_CACHE")
    return expand_path(directory or platformdirs.user_cache_dir("hallucination-lens", appauthor=False))


def get_data_directory() -> Path:
    """Return the shipped `data/` directory: inside the package in a wheel, at the root in a checkout."""
    package = Path(__file__).resolve().parents[1]
    return package / "data" if (package / "data").is_dir() else package.parents[1] / "data"
