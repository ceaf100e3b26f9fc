"""Stable digests of values and files."""

import hashlib
import json
from functools import cache
from pathlib import Path

_CANONICAL_ENCODER = json.JSONEncoder(sort_keys=True, separators=(",", ":"))


def compute_sha256(content: bytes) -> str:
    """Hash `content` to 64 hex digits."""
    return hashlib.sha256(content).hexdigest()


def compute_digest(*parts: object) -> str:
    """Hash JSON-serialisable values to 16 hex digits, the same in every process and on every machine."""
    return compute_sha256(_CANONICAL_ENCODER.encode(parts).encode())[:16]


@cache
def _hash_file(path: Path, *cache_key: int) -> str:
    with path.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


def compute_file_digest(path: Path) -> str:
    """Hash a file's content, once for each inode, size and modification time."""
    status = path.stat()
    return _hash_file(path, status.st_ino, status.st_size, status.st_mtime_ns)
