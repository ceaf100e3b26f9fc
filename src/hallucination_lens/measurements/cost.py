"""Counting missing work, and rejecting a read that would start a large computation."""

from collections.abc import Iterator

from ..errors import LensError
from ..profile.loader import is_book_profile
lazy from .base import Measurement

MAX_IMPLICIT_ITEMS = 400
"""The most items of one table that `Measurement.read` computes without `allow_large_runs`."""


def count_missing_work(table: Measurement, item_count: int) -> tuple[int, int]:
    """Return the numbers of missing chunks and of missing items, among the first `item_count` items."""
    chunk_size, missing = (
        table.items.chunk_size,
        table.list_missing_chunks(table.items.list_chunks(0, item_count)),
    )
    return len(missing), sum(min(chunk_size, item_count - index * chunk_size) for index in missing)


def _describe_missing_work(table: Measurement, item_limit: int | None = None) -> Iterator[tuple[str, int]]:
    """Yield a description and the missing item count for each table that reading `table` would compute."""
    size = min(filter(None, [table.count_items(), item_limit]), default=0)
    chunk_count, item_count = count_missing_work(table, size)
    if chunk_count:
        for source in table.inputs:
            yield from _describe_missing_work(source, None if table.reads_all else size)
        yield f"{table.key} ({table.label}): {item_count:,} items in {chunk_count:,} chunks", item_count


def check_read_cost(table: Measurement) -> None:
    """Raise a `LensError` that states the cost, if reading `table` requires `allow_large_runs`."""
    work = [] if table.profile.allow_large_runs else list(_describe_missing_work(table))
    if work and (max(count for _, count in work) > MAX_IMPLICIT_ITEMS or is_book_profile(table.profile)):
        costs = "".join(f"\n  {description}" for description, _ in work)
        option = "" if table.ships else " --unshipped"
        raise LensError(
            f"The table {table.key} is missing, damaged or outdated. Reading it would compute:{costs}\n"
            "To compute it here, pass allow_large_runs=True to hl.load_profile; a smaller n costs less. "
            f"`hallucination-lens run --profile {table.profile.name}{option}` computes every missing "
            "table of that profile, without load_profile's keyword arguments."
        )
