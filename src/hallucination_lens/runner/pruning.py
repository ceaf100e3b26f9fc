"""Finding and deleting the shipped files that are superseded. Files that we did not write are kept."""

from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from ..errors import LensError
from ..store import ChunkDirectory, get_shipped_results_directory
from ..utils.hashing import compute_digest


def find_superseded_tables(keys: Collection[str]) -> Iterator[Path]:
    """Yield the files of the shipped tables that are not in `keys`.

    A table is recognized by a manifest that hashes to its directory's name, and a chunk by its SHA-256.
    """
    for path in sorted(get_shipped_results_directory().glob("*/manifest.json")):
        if path.parent.name in keys or path.parent.is_symlink():
            continue
        with suppress(LensError, KeyError):
            directory = ChunkDirectory(path.parent)
            manifest = directory.read_manifest()
            fields = ("name", "version", "settings", "data", "seed", "chunk", "inputs")
            digest = compute_digest({name: manifest[name] for name in fields})
            if path.parent.name == f"{manifest['name']}-{digest}":
                yield from map(directory.get_chunk_path, directory.read_chunks(map(int, manifest["chunks"])))
                yield path


def delete_files(paths: Iterable[Path]) -> None:
    """Delete `paths`, and each directory that this leaves empty."""
    for path in paths:
        path.unlink()
        if not any(path.parent.iterdir()):
            path.parent.rmdir()
