"""The result store: a directory per key, with a manifest and Parquet chunks.

A chunk is complete once the manifest lists it and its SHA-256 matches. An interrupted run or a corrupt
file therefore loses only that chunk.
"""

import json
import os
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
from filelock import FileLock

from .errors import LensError
from .utils.files import expand_path, write_atomically
from .utils.hashing import compute_digest, compute_sha256
from .utils.paths import get_cache_directory, get_data_directory

FORMAT = 1


def get_shipped_results_directory() -> Path:
    return expand_path(os.environ.get("HALLUCINATION_LENS_RESULTS") or get_data_directory() / "results")


def get_cached_results_directory() -> Path:
    return get_cache_directory() / "results"


def get_lens_path(settings: dict[str, Any]) -> Path:
    return get_cache_directory() / "lenses" / f"{compute_digest(settings)}.safetensors"


def read_versioned_json(path: Path) -> dict[str, Any]:
    """Read a JSON file that `write_versioned_json` wrote, and check its format version."""
    try:
        content: dict[str, Any] = json.loads(path.read_bytes())
        version = content["format"]
    except (ValueError, TypeError, KeyError) as error:
        raise LensError(f"{path} is damaged. Restore it, or delete it.") from error
    if version != FORMAT:
        raise LensError(f"{path} has format {version}, but this release reads format {FORMAT}.")
    return content


def write_versioned_json(path: Path, content: dict[str, Any]) -> None:
    write_atomically(path, f"{json.dumps(content | {'format': FORMAT}, indent=1)}\n".encode())


def serialize_table(table: pd.DataFrame) -> bytes:
    columns, numeric_paths = pa.Table.from_pandas(table, preserve_index=False), []
    for column in columns.schema:
        path, value_type = column.name, column.type
        while pa.types.is_list(value_type):
            path, value_type = f"{path}.list.element", value_type.value_type
        if pa.types.is_floating(value_type) or pa.types.is_integer(value_type):
            numeric_paths.append(path)
    # Grouping the numbers' bytes by significance makes a chunk about a third smaller.
    encoding = {"use_byte_stream_split": numeric_paths, "use_dictionary": False, "compression_level": 12}
    sink = pa.BufferOutputStream()
    pq.write_table(columns, sink, compression="zstd", write_statistics=False, store_schema=False, **encoding)
    return bytes(sink.getvalue())


def deserialize_chunks(chunks: list[bytes]) -> pd.DataFrame:
    tables = [pq.ParquetFile(pa.BufferReader(chunk)).read(use_threads=False) for chunk in chunks]
    tables = [table for table in tables if len(table)] or tables[:1]  # an empty chunk's types are unreliable
    return pa.concat_tables(tables, promote_options="permissive").to_pandas()


def has_equal_values(first: bytes, second: bytes) -> bool:
    """Compare two Parquet files by value: their bytes also depend on the pyarrow version."""
    return serialize_table(deserialize_chunks([first])) == serialize_table(deserialize_chunks([second]))


class StoredChunk(NamedTuple):
    """A chunk's file, and its record in the manifest."""

    content: bytes
    record: dict[str, Any]


@dataclass(frozen=True)
class ChunkDirectory:
    """The manifest and chunk files of one measurement, in the cache or the shipped results."""

    path: Path

    def get_chunk_path(self, index: int) -> Path:
        return self.path / f"{index:05}.parquet"

    def read_manifest(self) -> dict[str, Any]:
        try:
            return read_versioned_json(self.path / "manifest.json")
        except FileNotFoundError:
            return {"chunks": {}}

    def read_chunks(self, indices: Iterable[int]) -> dict[int, StoredChunk]:
        """Return the chunks among `indices` that the manifest lists and whose SHA-256 matches."""
        records, chunks = self.read_manifest()["chunks"], {}
        for index in indices:
            if str(index) in records and self.get_chunk_path(index).is_file():
                content = self.get_chunk_path(index).read_bytes()
                if compute_sha256(content) == records[str(index)]["sha256"]:
                    chunks[index] = StoredChunk(content, records[str(index)])
        return chunks

    def create_lock(self, name: str) -> FileLock:
        return FileLock(get_cache_directory() / "locks" / f"{self.path.name}-{name}.lock")

    def write_chunk(self, index: int, chunk: StoredChunk, description: dict[str, Any]) -> None:
        record = chunk.record | {"sha256": compute_sha256(chunk.content)}
        with self.create_lock("manifest"):
            chunks = self.read_manifest()["chunks"] | {str(index): record}
            sorted_chunks = {name: chunks[name] for name in sorted(chunks, key=int)}
            write_atomically(self.get_chunk_path(index), chunk.content)
            write_versioned_json(
                self.path / "manifest.json", description | {"format": FORMAT, "chunks": sorted_chunks}
            )

    def record_digests(self, digests: dict[str, str], overwrite: bool = False) -> None:
        """Add `digests` to every chunk's record. Recorded values are kept unless `overwrite` is true."""
        chunks = self.read_manifest()["chunks"]
        if overwrite or any(digests.keys() - record.keys() for record in chunks.values()):
            with self.create_lock("manifest"):
                manifest = self.read_manifest()
                for record in manifest["chunks"].values():
                    record |= {
                        name: value for name, value in digests.items() if overwrite or name not in record
                    }
                write_versioned_json(self.path / "manifest.json", manifest)
