"""Resolving and reading users' files, and atomic writes."""

import io
import os
from pathlib import Path

lazy import charset_normalizer

from ..errors import LensError

MAX_FILE_BYTES = 200_000_000


def expand_path(path: str | os.PathLike[str]) -> Path:
    """Expand a leading `~`. A name such as `~$book.xlsx`, which names no user, is left unchanged."""
    return Path(os.path.expanduser(path))


def write_atomically(path: Path, content: bytes) -> None:
    """Write `content` to a temporary file and rename it to `path`, creating parent directories."""
    path = path.resolve() if path.is_symlink() else path  # replace the target, not the link
    temporary_path = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with temporary_path.open("wb") as stream:
                stream.write(content)
                stream.flush()
                os.fsync(stream.fileno())
            temporary_path.replace(path)
        finally:
            temporary_path.unlink(missing_ok=True)
    except OSError as error:
        raise LensError(f"Cannot write {path}: {error.strerror}. Finished work is kept.") from error


def check_file_size(path: Path, size: int) -> None:
    """Raise `LensError` if `size`, the byte count of `path`, exceeds `MAX_FILE_BYTES`."""
    if size > MAX_FILE_BYTES:
        raise LensError(f"{path} holds more than the limit of {MAX_FILE_BYTES // 10**6} MB. Split it.")


def resolve_input_file(name: str | os.PathLike[str]) -> Path:
    """Return the expanded path of `name`. Raise `LensError` if it is not a file or is too large."""
    path = expand_path(name)
    if not path.is_file():
        raise LensError(f"{path}: there is no such file.")
    check_file_size(path, path.stat().st_size)
    return path


def read_text(path: Path, encoding: str | None = None) -> str:
    """Return a file's text. Without `encoding`, it may be UTF-8, UTF-16 or Windows-1252."""
    return decode_file(path, encoding)[0]


def decode_bytes(content: bytes, encoding: str = "utf-8") -> str:
    """Decode `content`, with Unix line ends and no byte-order mark."""
    return io.TextIOWrapper(io.BytesIO(content), encoding).read().removeprefix("\ufeff")


def decode_file(path: Path, encoding: str | None) -> tuple[str, str]:
    """Return the text of `path` and its encoding, which is detected if `encoding` is None."""
    content = path.read_bytes()
    if encoding is None:
        # Listed beside the others, valid UTF-8 that mixes scripts would sometimes be read as Windows-1252.
        candidates = ["utf_16", "cp1252"]
        is_utf8 = content.decode(errors="replace").encode() == content and b"\0" not in content[:2]
        match = None if is_utf8 else charset_normalizer.from_bytes(content, cp_isolation=candidates).best()
        encoding = match.encoding if match else "utf_8"
    try:
        return decode_bytes(content, encoding), encoding
    except (UnicodeError, LookupError) as error:
        raise LensError(
            f"{path} cannot be decoded: {error}. Save it as UTF-8, or name its encoding, "
            "as in --encoding cp1251 (in Python, encoding='cp1251')."
        ) from error
