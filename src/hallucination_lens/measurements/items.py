"""The items that a measurement is computed over, their order, and chunks of them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import pandas as pd

from ..utils.hashing import compute_digest
lazy from .base import Measurement


def shuffle_by_hash(items: Sequence[Any], seed: int) -> list[Any]:
    """Sort by a hash of `seed` and item id. Questions about one passage stay adjacent and in order."""
    return sorted(items, key=lambda item: compute_digest(seed, getattr(item, "group", item.id)))


@dataclass(frozen=True)
class Items:
    """A dataset's items, of which the first `n` are selected. `version` identifies them in result keys."""

    version: str = "none"
    load: Callable[[], Sequence[Any]] = lambda: [None]
    chunk_size: int = 1
    n: int | None = None
    expected_count: int | None = None
    """The documented size of a public dataset, so that counting its items needs no download."""

    @cached_property
    def ordered(self) -> Sequence[Any]:
        return self.load()

    def list_chunks(self, start: int, stop: int) -> range:
        """Return the indices of the chunks that hold items `start` to `stop`."""
        return range(start // self.chunk_size, -(-stop // self.chunk_size))


@dataclass(frozen=True)
class Chunk:
    """Consecutive items from index `start`. A table's `item` column is an index into `Items.ordered`."""

    start: int
    items: Sequence[Any]

    def __getitem__(self, item: int) -> Any:
        return self.items[item - self.start]

    @property
    def indexed_items(self) -> list[tuple[int, Any]]:
        return list(enumerate(self.items, self.start))

    def read_input_rows(self, measurement: Measurement) -> pd.DataFrame:
        """Return the rows of an input measurement for this chunk's items."""
        return measurement.read_rows(self.start, self.start + len(self.items))
