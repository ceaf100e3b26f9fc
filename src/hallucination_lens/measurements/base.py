"""A measurement: a per-item table that is read from the store, or else computed chunk by chunk."""

import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import pandas as pd
from pydantic_core import to_jsonable_python
from tqdm.auto import tqdm

from ..errors import LensError
from ..profile.schema import Profile
from ..store import (
    ChunkDirectory,
    StoredChunk,
    deserialize_chunks,
    get_cached_results_directory,
    get_shipped_results_directory,
    has_equal_values,
    serialize_table,
)
from ..utils.hashing import compute_digest
from ..utils.provenance import collect_provenance
from .cost import check_read_cost
from .items import Chunk, Items
from .validity import compute_dependency_digests, compute_rule_digest, load_input_hashes, load_valid_chunks

_read_hashes: dict[Path, dict[int, str]] = {}
"""The SHA-256 of each chunk that this process has read, by the table's cache directory."""


@dataclass(frozen=True)
class Measurement:
    """A keyed, resumable table. Call `read` to get it as a data frame.

    Attributes:
        profile: Supplies the seed, the device and `allow_large_runs`.
        name: The prefix of the key.
        version: Increment it whenever `compute` would return other values for the same settings.
        settings: Every JSON-serializable setting that affects the values.
        compute: Returns the rows of one chunk.
        items: The dataset and chunk size. The default is a single placeholder item.
        inputs: The measurements that `compute` reads.
        ships: Whether the `ship` command copies the table to the shipped results.
        is_timing: Whether the table holds timings, and so must be computed after all others.
        reads_all: Whether its single chunk is fitted on all items of its inputs. Their n must then be
            in `settings`.
        rules: Functions that a chapter displays with the table. Editing one invalidates its chunks.
    """

    profile: Profile
    name: str
    version: int
    settings: Mapping[str, Any]
    compute: Callable[[Chunk], pd.DataFrame]
    items: Items = field(default_factory=Items)
    inputs: Sequence[Measurement] = ()
    ships: bool = True
    is_timing: bool = False
    reads_all: bool = False
    rules: Sequence[Callable[..., Any]] = ()

    @cached_property
    def description(self) -> dict[str, Any]:
        """Everything that affects the table's values. n is excluded, since chunks are computed in full."""
        return {
            "name": self.name,
            "version": self.version,
            "settings": to_jsonable_python(self.settings),
            "data": self.items.version,
            "seed": self.profile.seed,
            "chunk": self.items.chunk_size,
            "inputs": [measurement.key for measurement in self.inputs],
        }

    @cached_property
    def key(self) -> str:
        """The name of the table's directory: `name`, and a digest of `description`."""
        return f"{self.name}-{compute_digest(self.description)}"

    @property
    def model(self) -> str:
        """The name of the measured model, or an empty string."""
        if self.inputs:
            return self.inputs[0].model
        return getattr(self.settings.get("lens", self.settings).get("model"), "name", "")

    @property
    def label(self) -> str:
        """The model and question set, for display."""
        if self.inputs and not self.reads_all:
            source = self.inputs[0]
            return source.label if source.ships else f"{source.label} ({source.name})"
        return f"{Path(self.model).name} {self.settings.get('set', '')}".strip()

    @property
    def cached_directory(self) -> ChunkDirectory:
        return ChunkDirectory(get_cached_results_directory() / self.key)

    @property
    def shipped_directory(self) -> ChunkDirectory:
        return ChunkDirectory(get_shipped_results_directory() / self.key)

    def count_items(self) -> int:
        """Return the number of selected items. Data loads only if no manifest or `expected_count` has it."""
        total: int = (
            self.cached_directory.read_manifest().get("items")
            or self.shipped_directory.read_manifest().get("items")
            or self.items.expected_count
            or len(self.items.ordered)
        )
        return min(total, self.items.n or total)

    def list_chunk_indices(self) -> range:
        return self.items.list_chunks(0, self.count_items())

    def list_input_indices(self, source: Measurement, start: int, stop: int) -> range:
        """Return the indices of the chunks of the input `source` that items `start` to `stop` depend on."""
        return source.list_chunk_indices() if self.reads_all else source.items.list_chunks(start, stop)

    def list_missing_chunks(self, indices: range | None = None) -> list[int]:
        """Return the indices without a valid chunk, among `indices` or else among all."""
        indices = self.list_chunk_indices() if indices is None else indices
        return sorted(set(indices) - load_valid_chunks(self, indices).keys())

    def _load_chunk_items(self, index: int) -> Chunk:
        start = index * self.items.chunk_size
        return Chunk(start, self.items.ordered[start : start + self.items.chunk_size])

    def list_missing_inputs(self, index: int) -> list[tuple[Measurement, int]]:
        """Return (input, chunk index) for each missing chunk that chunk `index` depends on."""
        chunk = self._load_chunk_items(index)
        start, stop = chunk.start, chunk.start + len(chunk.items)
        return [
            (source, source_index)
            for source in self.inputs
            for source_index in source.list_missing_chunks(self.list_input_indices(source, start, stop))
        ]

    def compute_chunk(self, index: int) -> None:
        """Compute and cache one chunk and its missing inputs, unless a valid chunk exists."""
        with self.cached_directory.create_lock(str(index)):
            if load_valid_chunks(self, range(index, index + 1)):
                return
            chunk = self._load_chunk_items(index)
            if index and not chunk.items:  # the dataset is smaller than its `expected_count`
                return
            for source, source_index in self.list_missing_inputs(index):
                source.compute_chunk(source_index)  # so that their time is not counted here
            digests, start_time = compute_dependency_digests(self), time.perf_counter()
            table = self.compute(chunk)
            seconds = round(time.perf_counter() - start_time, 1)
            record = {**table.attrs, "inputs": load_input_hashes(self, index), "seconds": seconds}
            record |= collect_provenance(self.profile.device)
            record |= compute_dependency_digests(self) | digests  # `compute` may have trained the lens
            if "item" not in table:
                table["item"] = pd.Series(chunk.start, index=table.index, dtype="int64")
            stored = StoredChunk(self._serialize_chunk(index, table), record)
            description = self.description | {"items": len(self.items.ordered)}
            self.cached_directory.write_chunk(index, stored, description)

    def _serialize_chunk(self, index: int, table: pd.DataFrame) -> bytes:
        """Reuse the bytes of an outdated chunk with equal values, so that dependent tables stay valid."""
        content, directories = serialize_table(table), (self.shipped_directory, self.cached_directory)
        previous = [chunk.content for d in directories for chunk in d.read_chunks([index]).values()]
        return next((old for old in previous if has_equal_values(old, content)), content)

    def run(self) -> None:
        """Compute every missing chunk, with a progress bar and no cost limit."""
        # Chunks of earlier releases have no digests. Record the current ones, to detect later changes.
        with suppress(LensError, OSError):  # a read-only cache can still be read
            self.cached_directory.record_digests(compute_dependency_digests(self))
        while missing := self.list_missing_chunks():  # training a new lens invalidates earlier chunks
            for index in tqdm(missing, desc=f"{self.name} {self.label}".strip(), unit="chunk"):
                self.compute_chunk(index)

    def read_rows(self, start: int, stop: int) -> pd.DataFrame:
        """Return the rows of items `start` to `stop`, computing missing chunks."""
        indices = self.items.list_chunks(start, stop)
        if len(chunks := load_valid_chunks(self, indices)) < len(indices):
            for index in indices:
                self.compute_chunk(index)
            chunks = load_valid_chunks(self, indices)
        table = deserialize_chunks([chunks[index].content for index in indices])
        return table[table["item"].between(start, stop - 1)].reset_index(drop=True)

    def get_read_hashes(self) -> dict[int, str]:
        """Return the SHA-256 of each chunk that this process has read, by chunk index."""
        return _read_hashes.setdefault(self.cached_directory.path, {})

    def load_chunk_hashes(self, indices: range, shipped_only: bool = False) -> dict[int, str]:
        """Return the SHA-256 of each valid chunk among `indices`."""
        chunks = (
            self.shipped_directory.read_chunks(indices) if shipped_only else load_valid_chunks(self, indices)
        )
        return {index: chunk.record["sha256"] for index, chunk in chunks.items()}

    def read(self) -> pd.DataFrame:
        """Return the table, computing missing chunks.

        Returns:
            The rows of the selected items. The `item` column indexes `items.ordered`.

        Raises:
            LensError: If the profile lacks `allow_large_runs` and more than 400 items of a table are
                missing, or any item under the `book` profile. The message states the cost.
        """
        check_read_cost(self)
        self.run()
        self.get_read_hashes().update(self.load_chunk_hashes(self.list_chunk_indices()))
        return self.read_rows(0, self.count_items())

    def ship(self) -> None:
        """Copy the valid chunks from the cache to the shipped results."""
        shipped, indices = self.shipped_directory, self.list_chunk_indices()
        shipped_chunks = shipped.read_chunks(indices)
        for index, chunk in load_valid_chunks(self, indices).items():
            if chunk != shipped_chunks.get(index):
                item_count = self.cached_directory.read_manifest()["items"]
                shipped.write_chunk(index, chunk, self.description | {"items": item_count})
        shipped.record_digests(compute_rule_digest(self))
