"""Protecting a user's files: only an unedited output of `score` is replaced without `force`."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from tempfile import NamedTemporaryFile

from ..errors import LensError
from ..utils.files import write_atomically
from ..utils.hashing import compute_digest, compute_sha256
from ..utils.paths import get_cache_directory


@dataclass(frozen=True)
class OutputFile:
    """A destination, and the `option` that named it. The cache records the SHA-256 of each file written."""

    path: Path
    option: str
    force: bool

    def _get_record_path(self) -> Path:
        name = compute_digest(self.option, str(self.path.resolve()))
        return get_cache_directory() / "outputs" / f"{name}.sha256"

    def _hash_content(self) -> bytes:
        return compute_sha256(self.path.read_bytes()).encode()

    def _check_replaceable(self, input_paths: Iterable[Path]) -> None:
        if not self.path.is_file():
            raise LensError(f"Cannot write {self.path}: {self.option} must name a regular file.")
        for input_path in input_paths:
            if input_path.exists() and self.path.samefile(input_path):
                raise LensError(f"{self.option} would overwrite the input {input_path}. Name another file.")
        record = self._get_record_path()
        if self.force or (record.is_file() and record.read_bytes() == self._hash_content()):
            return
        cause = (
            "was edited after `score` wrote it" if record.is_file() else "exists and is not a known output"
        )
        raise LensError(
            f"{self.path} {cause}. Name another file with {self.option}, or add --force to replace it. "
            "Generated answers stay in the cache."
        )

    def check_destination(self, input_paths: Iterable[Path] = ()) -> None:
        """Raise LensError if the path is an input, is not writable, or holds content that would be lost."""
        if self.path.exists():
            self._check_replaceable(input_paths)
        directory = next(parent for parent in self.path.resolve().parents if parent.exists())
        try:
            NamedTemporaryFile(dir=directory, prefix=f".{self.path.name}.", suffix=".partial").close()
        except OSError as error:
            raise LensError(f"Cannot write {self.path} in {directory}: {error.strerror}.") from error

    def write_content(self, write: Callable[[Path], None]) -> None:
        """Check again, because the file may have changed during the run, then call `write` with the path."""
        self.check_destination()
        write(self.path)
        write_atomically(self._get_record_path(), self._hash_content())
