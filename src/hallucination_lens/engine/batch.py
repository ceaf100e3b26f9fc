"""The layout of one forward pass, and the keys and values that each of its nodes attends to.

The nodes are in depth-first order and are cut into equal tiles, which the model takes for the rows of a
batch. A tile attends only to the ancestors of its own nodes. That keeps attention from growing with the
unrelated branches in the cache, and needs no code for any architecture.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers import AttentionInterface, Cache

from .device import copy_to_device
from .model import Model
from .patches import ATTENTION_NAME
from .prefix_tree import PrefixTree


class SlotBuffer:
    """One row for each slot, in a tensor that grows on demand."""

    def __init__(self) -> None:
        self.rows = torch.empty(0)

    def write_rows(self, slots: Tensor, rows: Tensor, capacity: int) -> None:
        if capacity > len(self.rows):
            grown = rows.new_empty(capacity, *rows.shape[1:])
            if len(self.rows):
                grown[: len(self.rows)] = self.rows
            self.rows = grown
        self.rows.index_copy_(0, slots.to(rows.device), rows)


@dataclass
class _Bucket:
    """Tiles with similar key counts, padded to one count, for one attention call."""

    tiles: Tensor
    key_slots: Tensor | slice
    """[tile * key], or a slice if they are consecutive and can be read in place."""
    rows: Tensor
    """[tile, node, 1]: each node's row in the batch."""
    row_ranges: Tensor
    """[2, tile, 1, key]: the start and the end of the rows that attend to each key."""
    query_positions: Tensor
    key_positions: Tensor
    _masks: dict[tuple[Any, ...], Tensor] = field(default_factory=dict)

    def fetch_rows(self, cache: Tensor) -> Tensor:
        """[slot, head, d] -> [tile, head, key, d]"""
        slots = self.key_slots
        rows = cache[slots] if isinstance(slots, slice) else cache.index_select(0, slots.to(cache.device))
        return rows.view(len(self.tiles), -1, *rows.shape[1:]).transpose(1, 2)

    def get_mask(self, window: int | None, dtype: torch.dtype, device: torch.device, repeats: int) -> Tensor:
        """Return the additive mask [tile, 1, repeats * node, key]. Layers of one kind share it."""
        if (key := (window, dtype, device, repeats)) not in self._masks:
            is_visible = (self.row_ranges[0] <= self.rows) & (self.rows < self.row_ranges[1])
            if window:
                is_visible &= self.query_positions - window < self.key_positions
            mask = torch.zeros_like(is_visible, dtype=dtype).masked_fill_(~is_visible, torch.finfo(dtype).min)
            self._masks[key] = mask[:, None].repeat(1, 1, repeats, 1).to(device)
        return self._masks[key]


class NodeBatch(Cache):  # type: ignore[misc]
    """One pass's layout, with the interface of the key/value cache that transformers expects."""

    def __init__(
        self, model: Model, tree: PrefixTree, slots: np.ndarray, cache: list[tuple[SlotBuffer, SlotBuffer]]
    ) -> None:
        super().__init__(layers=[])
        self.model, self.cache, self.capacity, self.size = model, cache, len(tree.nodes), len(slots)
        self.layer = 0
        slots, key_slots, starts, ends = tree.compute_row_ranges(slots)
        self.nodes = tree.nodes.take(slots)
        if not model.patches.has_fused_attention:
            # With reversed keys, a model that takes a key's index for its position fails at load.
            key_slots, starts, ends = key_slots[::-1], starts[::-1], ends[::-1]

        tile_counts = sorted({-(-self.size // size) for size in model.settings.tile_sizes})
        tilings = [self._count_tile_keys(-(-self.size // count), starts, ends) for count in tile_counts]
        tile_size, key_counts = min(tilings, key=self._estimate_cost)
        # The last node is repeated to fill the last tile.
        rows = np.arange(len(key_counts) * tile_size).clip(max=self.size - 1).reshape(-1, tile_size)
        columns = np.stack([rows, slots[rows], self.nodes["token"][rows], self.nodes["position"][rows]])
        self.rows, node_slots, self.tokens, self.positions = copy_to_device(columns, model.device)
        self.slots = node_slots.flatten()[: self.size]

        first_tiles = starts // tile_size
        spans = (ends - 1) // tile_size - first_tiles + 1
        tiles = np.arange(spans.sum()) + (first_tiles + spans - spans.cumsum()).repeat(spans)
        keys_by_tile = np.arange(len(spans)).repeat(spans)[tiles.astype(np.uint16).argsort(kind="stable")]
        key_table = np.stack([key_slots, starts, ends, tree.nodes["position"][key_slots]])
        self.buckets = [
            self._build_bucket(tiles, key_counts, keys_by_tile, key_table)
            for tiles in self._group_tiles(key_counts)
        ]

    def _group_tiles(self, key_counts: np.ndarray) -> Iterator[np.ndarray]:
        """Yield the tiles of each attention call. The model's own attention code makes only one."""
        model = self.model
        if not model.patches.has_fused_attention:
            yield np.arange(len(key_counts))
            return
        levels = np.floor(np.log(key_counts.max() / key_counts) / np.log(model.settings.bucket_ratio))
        for level in np.unique(levels):
            tiles = np.flatnonzero(levels == level)
            tile_bytes = key_counts[tiles].max() * model.key_width * model.dtype.itemsize
            tiles_per_call = max(1, model.settings.fetch_bytes // tile_bytes)
            yield from np.array_split(tiles, -(-len(tiles) // tiles_per_call))

    def _count_tile_keys(
        self, tile_size: int, starts: np.ndarray, ends: np.ndarray
    ) -> tuple[int, np.ndarray]:
        length = -(-self.size // tile_size) + 1
        opened, closed = (
            np.bincount(x, minlength=length) for x in (starts // tile_size, -(-ends // tile_size))
        )
        return tile_size, (opened - closed).cumsum()[:-1]

    def _estimate_cost(self, tiling: tuple[int, np.ndarray]) -> int:
        tile_size, key_counts = tiling
        is_fused = self.model.patches.has_fused_attention
        key_count = key_counts.sum() if is_fused else key_counts.max() * len(key_counts)
        linear_cost = self.model.width * tile_size * len(key_counts)  # a filler node costs a whole block
        return int(key_count * (tile_size + self.model.settings.key_fetch_cost) + linear_cost)

    def _build_bucket(
        self, tiles: np.ndarray, key_counts: np.ndarray, keys_by_tile: np.ndarray, key_table: np.ndarray
    ) -> _Bucket:
        counts, offsets = key_counts[tiles, None], (key_counts.cumsum() - key_counts)[tiles, None]
        columns = np.arange(counts.max())
        # Padding repeats a tile's last key, because an unused slot may hold NaN, which no mask hides.
        keys = key_table.take(keys_by_tile[offsets + np.minimum(columns, counts - 1)], axis=1)
        keys[2] *= columns < counts
        device_keys = copy_to_device(keys[:, :, None], self.model.device)
        first, last = keys[0, 0, [0, -1]].tolist()
        is_consecutive = len(tiles) == 1 and last - first == len(columns) - 1
        indices = copy_to_device(tiles, self.model.device)
        return _Bucket(
            tiles=indices,
            key_slots=slice(first, last + 1) if is_consecutive else device_keys[0].flatten(),
            rows=self.rows[indices, :, None],
            row_ranges=device_keys[1:3],
            query_positions=self.positions[indices, :, None],
            key_positions=device_keys[3],
        )

    def get_eager_mask(self, window: int | None = None) -> Tensor | None:
        """Return the mask for the model's own attention code. Fused attention needs none."""
        if self.model.patches.has_fused_attention:
            return None
        return self.buckets[0].get_mask(window, self.model.dtype, self.model.device, repeats=1)

    def update(self, keys: Tensor, values: Tensor, layer_idx: int, *_: Any, **__: Any) -> tuple[Tensor, ...]:
        """Store keys and values [tile, head, node, d]. For eager attention, return [tile, head, key, d]."""
        self.layer = layer_idx
        for buffer, new in zip(self.cache[layer_idx], (keys, values), strict=True):
            buffer.write_rows(self.slots, new.transpose(1, 2).flatten(0, 1)[: self.size], self.capacity)
        if self.model.patches.has_fused_attention:
            return keys, values
        return tuple(self.buckets[0].fetch_rows(buffer.rows) for buffer in self.cache[layer_idx])

    def _attend_bucket(self, bucket: _Bucket, query: Tensor, scaling: float | None) -> Tensor:
        keys, values = (bucket.fetch_rows(buffer.rows) for buffer in self.cache[self.layer])
        # Query heads that share a key head become further rows, so that no key is copied.
        tile_count, head_count, node_count, width = query.shape
        rows, repeats = query.reshape(tile_count, keys.shape[1], -1, width), head_count // keys.shape[1]
        mask = bucket.get_mask(self.model.windows[self.layer], query.dtype, query.device, repeats)
        output = nn.functional.scaled_dot_product_attention(rows, keys, values, mask, scale=scaling)
        return output.reshape(tile_count, head_count, node_count, -1).transpose(1, 2)

    def attend(self, query: Tensor, scaling: float | None) -> Tensor:
        """[tile, head, node, d] -> [tile, node, head, d], over the cache of the layer last updated."""
        if len(self.buckets) == 1:
            return self._attend_bucket(self.buckets[0], query, scaling).contiguous()
        output = query.new_empty(*self.rows.shape, query.shape[1], self.cache[self.layer][1].rows.shape[-1])
        for bucket in self.buckets:
            tiles = bucket.tiles.to(query.device)
            output.index_copy_(0, tiles, self._attend_bucket(bucket, query.index_select(0, tiles), scaling))
        return output


def _attend_fused(
    module: nn.Module, query: Tensor, *_: Any, node_batch: NodeBatch, scaling: float | None = None, **__: Any
) -> tuple[Tensor, None]:
    return node_batch.attend(query, scaling), None


AttentionInterface.register(ATTENTION_NAME, _attend_fused)
