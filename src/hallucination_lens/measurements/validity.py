"""Which stored chunks are valid: those whose recorded inputs, rules and lens weights are current."""

from ..store import StoredChunk, get_lens_path
from ..utils.hashing import compute_file_digest
from ..utils.source_digest import compute_source_digest
lazy from .base import Measurement


def compute_rule_digest(table: Measurement) -> dict[str, str]:
    return {"rules": compute_source_digest(*table.rules)} if table.rules else {}


def compute_dependency_digests(table: Measurement) -> dict[str, str]:
    """Hash what the key does not cover: the source of `rules`, and the lens weights if they exist."""
    digests = compute_rule_digest(table)
    if "lens" in table.settings and (path := get_lens_path(table.description["settings"]["lens"])).is_file():
        digests["lens"] = compute_file_digest(path)[:16]
    return digests


def load_input_hashes(table: Measurement, index: int) -> dict[str, str]:
    """Return the hashes of the valid input chunks that chunk `index` is computed from."""
    start, stop = index * table.items.chunk_size, (index + 1) * table.items.chunk_size
    return {
        f"{source.key if table.reads_all else source.name}/{source_index}": chunk.record["sha256"][:16]
        for source in table.inputs
        for source_index, chunk in load_valid_chunks(
            source, table.list_input_indices(source, start, stop)
        ).items()
    }


def load_valid_chunks(table: Measurement, indices: range) -> dict[int, StoredChunk]:
    """Return the intact, current chunks among `indices`. A shipped chunk overrides a cached one.

    Shipped chunks come from lens weights that do not ship, so a local lens invalidates a shipped
    chunk only if that chunk was also computed in this cache.
    """
    cached, valid = table.cached_directory.read_chunks(indices), {}
    for index, chunk in [*cached.items(), *table.shipped_directory.read_chunks(indices).items()]:
        digests = compute_dependency_digests(table) if index in cached else compute_rule_digest(table)
        is_current = all(chunk.record.get(name, value) == value for name, value in digests.items())
        if is_current and load_input_hashes(table, index).items() <= chunk.record["inputs"].items():
            valid[index] = chunk
    return valid
