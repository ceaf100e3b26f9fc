"""The prefix tree, held in arrays. A node is an integer, which is also its slot in the key/value cache."""

from collections.abc import Sequence
from itertools import repeat

import numpy as np

ROOT = 0
NODE = np.dtype(
    [
        ("token", np.int64),
        ("parent", np.int64),
        ("position", np.int64),
        ("edit", np.int64),  # nodes with different edits never merge; 0 is none
        ("is_allocated", bool),
        ("has_run", bool),
        ("ends_prompt", bool),
    ],
    align=True,
)


def _compute_key[T: (int, np.ndarray)](parent: T, token: T, edit: T | int = 0) -> T:
    return parent << 34 | edit << 24 | token


def append_zeros(records: np.ndarray, count: int) -> np.ndarray:
    """Extend a structured array. It is copied as bytes, since NumPy would go field by field."""
    extended = np.zeros(len(records) + count, records.dtype)
    extended[: len(records)].view(np.uint8)[:] = records.view(np.uint8)
    return extended


class PrefixTree:
    """Distinct token sequences, and the queue of nodes that have not run. Parents precede children in it."""

    def __init__(self) -> None:
        self.nodes = np.zeros(1, NODE)
        self.nodes[ROOT] = (0, ROOT, -1, 0, True, True, False)
        self.pending: list[int] = []
        self._node_by_key: dict[int, int] = {}
        self._free_slots = np.empty(0, np.int64)

    @property
    def size(self) -> int:
        return len(self._node_by_key)

    def _allocate_slots(self, count: int) -> np.ndarray:
        if count > len(self._free_slots):
            added_count = max(count, len(self.nodes) // 2, 256)
            self.nodes = append_zeros(self.nodes, added_count)
            self._free_slots = np.flatnonzero(~self.nodes["is_allocated"])
        slots, self._free_slots = self._free_slots[:count], self._free_slots[count:]
        return slots

    def _insert_nodes(self, slots: np.ndarray, records: np.ndarray) -> None:
        self.nodes.put(slots, records)
        self._node_by_key.update(zip(self._list_keys(slots), slots.tolist(), strict=True))
        self.pending += slots.tolist()

    def _list_keys(self, slots: np.ndarray) -> list[int]:
        records = self.nodes.take(slots)
        return list(_compute_key(records["parent"], records["token"], records["edit"]).tolist())

    def add_path(self, tokens: Sequence[int], parent: int = ROOT, edit: int = 0) -> np.ndarray:
        """Return the nodes of `tokens` after `parent`, adding those that are new. `edit` marks the first."""
        path, find_child = [], self._node_by_key.get
        for token in tokens:
            if (child := find_child(_compute_key(parent, token, edit))) is None:
                break
            path.append(child)
            parent, edit = child, 0
        if new_tokens := tokens[len(path) :]:
            slots, records = self._allocate_slots(len(new_tokens)), []
            for position, (slot, token) in enumerate(
                zip(slots.tolist(), new_tokens, strict=True), int(self.nodes["position"][parent]) + 1
            ):
                records.append((token, parent, position, edit, True, False, False))
                path.append(slot)
                parent, edit = slot, 0
            self._insert_nodes(slots, np.array(records, NODE))
        return np.array(path, np.int64)

    def add_children(self, parents: np.ndarray, tokens: np.ndarray) -> np.ndarray:
        """Return the node of each token after its parent, adding those that are new."""
        keys, first, inverse = np.unique(
            _compute_key(parents, tokens), return_index=True, return_inverse=True
        )
        children = np.fromiter(
            map(self._node_by_key.get, keys.tolist(), repeat(ROOT), strict=False), np.int64
        )
        new = first[children == ROOT]
        children[children == ROOT] = slots = self._allocate_slots(len(new))
        records = np.zeros(len(new), NODE)
        records["token"], records["parent"], records["is_allocated"] = tokens[new], parents[new], True
        records["position"] = self.nodes["position"][parents[new]] + 1
        self._insert_nodes(slots, records)
        return children[inverse]

    def pop_pending(self, count: int) -> np.ndarray:
        """Take up to `count` nodes off the queue, and mark them as run."""
        batch, self.pending = np.array(self.pending[:count], np.int64), self.pending[count:]
        self.nodes["has_run"][batch] = True
        return batch

    def _build_ancestor_tables(self) -> tuple[np.ndarray, np.ndarray, list[np.ndarray]]:
        """Return the allocated slots, each slot's index among them, and tables over those indices.

        Table i holds each node's ancestor at distance 2**i, or the root: enough to cover every path.
        """
        slots, indices = np.flatnonzero(self.nodes["is_allocated"]), np.empty(len(self.nodes), np.int64)
        indices[slots] = np.arange(len(slots))
        tables = [indices.take(self.nodes["parent"][slots])]
        while (ancestors := tables[-1].take(tables[-1])).max():
            tables.append(ancestors)
        return slots, indices, tables

    def retain_paths(self, leaves: np.ndarray) -> None:
        """Free every node that is not one of `leaves` or an ancestor of one."""
        slots, indices, tables = self._build_ancestor_tables()
        is_retained = np.zeros(len(slots), bool)
        is_retained[indices[leaves]] = is_retained[ROOT] = True
        for ancestors in tables:
            is_retained[ancestors.compress(is_retained)] = True
        freed = slots[~is_retained]
        for key in self._list_keys(freed):
            del self._node_by_key[key]
        self.nodes["is_allocated"][freed] = False
        self._free_slots = np.flatnonzero(~self.nodes["is_allocated"])

    def compute_row_ranges(self, batch: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
        """Return `batch` in depth-first order, then the slots of its paths with each one's start and end.

        A node's descendants in the batch, itself included, are the rows start <= row < end. Those are the
        rows that attend to it. A batch node's own row is its start.
        """
        slots, indices, tables = self._build_ancestor_tables()
        is_in_batch = np.bincount(indices[batch], minlength=len(slots))
        sizes = is_in_batch.astype(np.float64)
        for ancestors in tables:
            sizes += np.bincount(ancestors, sizes, len(sizes))
        sizes[ROOT] = 0
        members = np.flatnonzero(sizes > 0)
        keys = np.sort(tables[0][members] << 32 | members)  # much faster than a stable argsort
        parents, siblings = keys >> 32, keys & (2**32 - 1)
        preceding = sizes[siblings].cumsum() - sizes[siblings]
        first_sibling_preceding = np.maximum.accumulate(preceding * (np.diff(parents, prepend=-1) > 0))
        # A node's offset within its parent's range, then the sum of those along its path.
        starts = np.zeros(len(sizes), np.int64)
        starts[siblings] = is_in_batch[parents] + preceding - first_sibling_preceding
        for ancestors in tables:
            starts += starts.take(ancestors)
        ordered = np.empty_like(batch)
        ordered[starts[indices[batch]]] = batch
        return ordered, slots[members], starts[members], starts[members] + sizes[members].astype(np.int64)
