"""Finding a model's files, and naming their revision. Nothing here needs torch."""

import json
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import combinations
from pathlib import Path

lazy import huggingface_hub
lazy from huggingface_hub import errors

from ..errors import LensError
from ..utils.files import write_atomically
from ..utils.hashing import compute_digest, compute_file_digest
from ..utils.paths import get_cache_directory

_MODEL_FILE_NAME = re.compile(
    r"(adapter_|pytorch_)?model.*\.(safetensors|bin)|.*\.index\.json"
    r"|(.*_)?config(_sentence_transformers)?\.json|modules\.json"
    r"|(tokenizer.*|vocab.*|merges|added_tokens|special_tokens_map|chat_template|tekken)\.(json|txt)"
    r"|.*\.(model(\.v\d+)?|spm|bpe|codes|tiktoken|jinja)"
)
_MAX_ADDED_FILES = 10


@contextmanager
def translate_hub_errors(name: str) -> Iterator[None]:
    """Turn the hub's and transformers' loading errors into one message."""
    try:
        yield
    except (OSError, ValueError) as error:
        causes: list[BaseException] = [error]
        while causes[-1].__cause__:
            causes.append(causes[-1].__cause__)
        advice: dict[type | tuple[type, ...], str] = {
            errors.GatedRepoError: "it is gated. Accept its licence on the hub, then run `hf auth login`.",
            errors.RevisionNotFoundError: "the hub does not have that revision.",
            (errors.RepositoryNotFoundError, errors.HFValidationError): (
                "no directory and no hub model has that name. Check its spelling."
            ),
            errors.LocalEntryNotFoundError: (
                "it is not downloaded, and the model hub cannot be reached or does not serve it. "
                "`make html` builds the book from its committed outputs, with no model."
            ),
        }
        messages = (text for kind, text in advice.items() if any(isinstance(cause, kind) for cause in causes))
        raise LensError(f"Cannot load the model {name}: {next(messages, str(error))}") from error


def _hash_files(files: Iterable[Path]) -> str:
    """Digest the files' contents in name order. Each file is read once per process, unless it changes."""
    return compute_digest([compute_file_digest(file.resolve()) for file in sorted(files)])


def _partition_files(directory: Path) -> tuple[list[Path], list[Path]]:
    """Split the top-level files into (weights, config and tokenizer files; all other files)."""
    files = [file for file in directory.glob("[!.]*") if file.is_file()]
    # A shard index or config.json can refer to a weights file of any name.
    indexes = b"".join(
        file.read_bytes() for file in files if file.name.endswith((".index.json", "config.json"))
    )
    model_files = [
        file
        for file in files
        if _MODEL_FILE_NAME.fullmatch(file.name) or json.dumps(file.name).encode() in indexes
    ]
    return model_files, [file for file in files if file not in model_files]


def _list_format_1_revisions(directory: Path) -> Iterator[str]:
    """Format 1 hashed every top-level file. Also try without each subset of the newest non-model files."""
    model_files, other_files = _partition_files(directory)
    newest_files = sorted(other_files, key=lambda file: file.stat().st_mtime_ns)[-_MAX_ADDED_FILES:]
    for count in range(len(newest_files) + 1):
        for added_files in combinations(newest_files, count):
            yield _hash_files({*model_files, *other_files}.difference(added_files))


def matches_revision(name: str, current_revision: str, stored_revision: str) -> bool:
    """Return whether `stored_revision`, which may be of format 1, identifies the model at `current_revision`.

    A format 1 match is recorded in the cache, so it survives later edits to non-model files.
    """
    record = (
        get_cache_directory() / "resolved" / f"{current_revision}-{compute_digest(stored_revision)}.match"
    )
    if stored_revision == current_revision or record.is_file():
        return True
    is_current = Path(name).is_dir() and find_revision(name) == current_revision
    if is_match := is_current and stored_revision in _list_format_1_revisions(Path(name)):
        write_atomically(record, b"")
    return is_match


def find_base_model(name: str) -> tuple[str, str] | None:
    """Return the name and revision of the base model, if `name` is a directory with only a PEFT adapter."""
    path = Path(name) / "adapter_config.json"
    if not path.is_file() or any(
        any(Path(name).glob(p)) for p in ("model*.safetensors", "pytorch_model*.bin")
    ):
        return None
    with translate_hub_errors(name):
        config = json.loads(path.read_bytes())
    base_name = config.get("base_model_name_or_path")
    if not base_name or (Path(base_name) / path.name).is_file():
        raise LensError(f"{path} must name a full model in base_model_name_or_path, but has {base_name!r}.")
    try:
        return base_name, find_revision(base_name, config.get("revision"))
    except LensError as error:
        raise LensError(f"The adapter {name} needs the base_model_name_or_path of {path}. {error}") from error


def find_tokenizer_source(name: str, revision: str) -> tuple[str, str]:
    """Return the name and revision that hold the tokenizer. An adapter without one uses its base's."""
    has_tokenizer = any(Path(name).glob("tokenizer*"))
    return (None if has_tokenizer else find_base_model(name)) or (name, revision)


def find_revision(name: str, revision: str | None = None) -> str:
    """Return a hub model's commit, or a digest of a directory's model files and of an adapter's base."""
    if Path(name).is_dir():
        digest, base = _hash_files(_partition_files(Path(name))[0]), find_base_model(name)
        return compute_digest(digest, base[1]) if base else digest
    with translate_hub_errors(name):
        return Path(huggingface_hub.hf_hub_download(name, "config.json", revision=revision)).parent.name


def download_model(name: str, revision: str) -> None:
    """Fetch the files that loading needs, with the weights in one format only."""
    name, revision = find_base_model(name) or (name, revision)
    if Path(name).is_dir():
        return
    patterns = ["*.json", "*.txt", "*.model", "*.jinja", "model*.safetensors", "[0-9]*/model.safetensors"]
    with translate_hub_errors(name):
        directory = Path(huggingface_hub.snapshot_download(name, revision=revision, allow_patterns=patterns))
        if not any(directory.glob("*.safetensors")):
            huggingface_hub.snapshot_download(name, revision=revision, allow_patterns="*pytorch_model*.bin")
