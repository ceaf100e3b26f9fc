"""What saved claims depend on: their notebook's code, and the tables that it read."""

import ast
import json
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any

from ..errors import LensError
from ..measurements.base import Measurement
from ..profile.schema import Profile
from ..runner.planning import pin_unreachable_models
from ..studies.catalogue import list_measurements
from ..utils.hashing import compute_digest
from ..utils.paths import get_data_directory
from ..utils.source_digest import parse_source


def _normalize_cell(source: str) -> list[str]:
    """Return a cell's statements, except the choice of profile: claims are stored by profile."""
    try:
        statements = [ast.unparse(statement) for statement in parse_source(source).body]
    except SyntaxError:  # such as IPython magics
        return [source.replace('"', "'")]
    return [statement for statement in statements if not statement.startswith("profile = ")]


def _read_statements(notebook: Path) -> list[str]:
    try:
        cells = json.loads(notebook.read_bytes())["cells"]
    except (ValueError, KeyError) as error:
        raise LensError(f"{notebook} is not a valid notebook: {error}") from error
    sources = ["".join(cell["source"]) for cell in cells if cell["cell_type"] == "code"]
    return [statement for source in sources for statement in _normalize_cell(source)]


def _find_notebooks(chapter: str) -> list[Path]:
    """Return the notebooks that save `chapter`: those in the working directory, or else the book's."""
    for directory in (Path.cwd(), get_data_directory().parent / "notebooks"):
        candidates = [
            path for path in sorted(directory.glob("*.ipynb")) if b"save_claims" in path.read_bytes()
        ]
        if notebooks := [path for path in candidates if repr(chapter) in "".join(_read_statements(path))]:
            return notebooks
    return []


def _list_tables(profile: Profile) -> list[Measurement]:
    """List the profile's tables, even if the model of an unrelated study is unavailable."""
    return list_measurements(pin_unreachable_models(profile)[0])


def record_dependencies(profile: Profile, chapter: str) -> dict[str, Any]:
    """Return digests of the chapter's notebook, and of the profile's chunks that this process has read."""
    root = get_data_directory().parent
    sources = {
        (path.relative_to(root) if path.is_relative_to(root) else path).as_posix(): compute_digest(
            _read_statements(path)
        )
        for path in _find_notebooks(chapter)
    }
    inputs = {
        table.key: [len(hashes), compute_digest(sorted(hashes.items()))]
        for table in _list_tables(profile)
        if (hashes := table.get_read_hashes()) and table.ships
    }
    return {"sources": sources, "inputs": inputs}


def _is_source_current(notebook: Path, expected_digest: str) -> bool:
    if not notebook.parent.is_dir():  # an installed package has no notebooks
        return True
    return notebook.is_file() and compute_digest(_read_statements(notebook)) == expected_digest


def find_stale_files(profile: Profile, files: Mapping[Path, Any], shipped_only: bool) -> list[Path]:
    """Return the paths in `files` whose content has other digests than `record_dependencies` finds now."""
    tables = {table.key: table for table in _list_tables(profile)} if files else {}
    root = get_data_directory().parent

    @cache
    def compute_table_digest(key: str, chunk_count: int) -> str | None:
        if key not in tables:
            return None
        return compute_digest(sorted(tables[key].load_chunk_hashes(range(chunk_count), shipped_only).items()))

    return [
        path
        for path, saved in files.items()
        if not all(_is_source_current(root / name, expected) for name, expected in saved["sources"].items())
        or any(
            compute_table_digest(key, count) != expected for key, (count, expected) in saved["inputs"].items()
        )
    ]
