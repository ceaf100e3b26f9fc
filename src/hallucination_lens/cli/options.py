"""Options that several commands share."""

from pathlib import Path
from typing import Annotated, Any

from typer import Option

lazy from ..profile.loader import load_profile
lazy from ..profile.schema import Profile

ProfileName = Annotated[str | None, Option(help="A shipped profile's name, or a TOML file.")]
Plugins = Annotated[
    list[Path] | None, Option(help="A Python file of detectors, graders and hooks. Repeatable.")
]


def load_selected_profile(name: str | None, plugins: list[Path] | None, **overrides: Any) -> Profile:
    """Load a profile, and append the command line's `plugins` to its own."""
    return load_profile(name, more_plugins=[str(plugin) for plugin in plugins or []], **overrides)
