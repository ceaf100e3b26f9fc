"""Load a data set by name: a public one, the starter set, or the path of a user's file."""

from collections.abc import Collection
from dataclasses import replace
from pathlib import Path

from ..errors import LensError
from ..utils.files import expand_path, read_text, resolve_input_file
from ..utils.hashing import compute_digest, compute_sha256
from ..utils.paths import get_data_directory
from ..utils.table_reader import BINARY_SUFFIXES
from .items import Fact, Question, assign_occurrence_indices
from .parsers import extract_wikitext_paragraphs
from .readers import read_facts, read_questions
from .sources import SOURCES, locate_file, read_records
from .spans import LabelledResponse, load_synthetic_responses
from .templates import get_templates

_STARTER_QUESTIONS = ("starter-closed-book", "starter-passages", "starter-truthful")
QUESTION_SETS = ("coqa", "squad", "nq", "triviaqa", "triviaqa-rc", "truthfulqa", *_STARTER_QUESTIONS)
FACT_SETS = ("counterfact", "starter-facts")
TEXT_SETS = ("wikitext2-valid", "wikitext2-test")
ALL_SETS = (*QUESTION_SETS, *FACT_SETS, *TEXT_SETS)
SYNTHETIC_WEIGHT = 0.25  # planted errors are more blatant than real ones


def load_questions(name: str | Path) -> list[Question]:
    """Load questions in the source's order. A public data set is downloaded on first use.

    Args:
        name: `coqa`, `squad`, `nq`, `triviaqa`, `triviaqa-rc`, `truthfulqa`, `starter-closed-book`,
            `starter-passages`, `starter-truthful`, or the path of a file that `read_questions` accepts.

    Raises:
        LensError: If `name` is unknown, the download fails, or the file is invalid.
    """
    if name in QUESTION_SETS and name in SOURCES:
        return assign_occurrence_indices(read_records(SOURCES[str(name)]))
    return read_questions(_resolve_dataset_file(name, QUESTION_SETS))


def load_facts(name: str | Path) -> list[Fact]:
    """Load facts in the source's order. A public data set is downloaded on first use.

    Args:
        name: `counterfact`, `starter-facts`, or the path of a file that `read_facts` accepts.

    Raises:
        LensError: If `name` is unknown, the download fails, or the file is invalid.
    """
    if name != "counterfact":
        return read_facts(_resolve_dataset_file(name, FACT_SETS))
    page_views = read_records(SOURCES["page-views"])
    yearly_views = {subject: 12.0 * views for subject, views in page_views if views != 1}
    return [
        Fact(subject, relation, target, get_templates(relation), yearly_views.get(subject))
        for subject, relation, target in dict.fromkeys(read_records(SOURCES["counterfact"]))
    ]


def load_text(name: str | Path) -> list[str]:
    """Load a list of paragraphs. A public data set is downloaded on first use.

    Args:
        name: `wikitext2-valid`, `wikitext2-test`, or the path of a text file with one paragraph per line.

    Raises:
        LensError: If `name` is unknown, the download fails, or the file is empty.
    """
    if name in TEXT_SETS:
        return extract_wikitext_paragraphs(read_records(SOURCES[str(name)]))
    lines = read_text(_resolve_dataset_file(name, TEXT_SETS)).split("\n")
    if not (paragraphs := [line.strip() for line in lines if line.strip()]):
        raise LensError(f"{name} is empty.")
    return paragraphs


def load_span_training_set() -> list[LabelledResponse]:
    """Load the shipped span probe's training set: Mu-SHROOM's validation set, then our synthetic one."""
    synthetic = [replace(item, weight=SYNTHETIC_WEIGHT) for item in load_synthetic_responses()]
    return [*read_records(SOURCES["mushroom-validation"]), *synthetic]


def get_dataset_version(name: str | Path) -> str:
    """Return a string that changes whenever the data does. A public data set needs no download."""
    templates = _compute_content_digest(get_data_directory() / "templates.csv")
    if name == "counterfact":
        return f"{SOURCES['counterfact'].version}+{SOURCES['page-views'].version}+{templates}"
    if name in SOURCES:
        return SOURCES[str(name)].version
    content = _compute_content_digest(_resolve_dataset_file(name, ALL_SETS))
    # Any other file may contain facts that use the project's templates.
    return content if name in _STARTER_QUESTIONS else compute_digest(content, templates)


def get_record_count(name: str | Path) -> int | None:
    """Return the record count of a public data set without downloading it, or None for any other."""
    return SOURCES[str(name)].record_count if name in SOURCES else None


def fetch(name: str | Path) -> None:
    """Download a data set unless it is cached, so that it later loads offline.

    Args:
        name: Any name or path that `load_questions`, `load_facts` or `load_text` accepts.

    Raises:
        LensError: If `name` is unknown or the download fails.
    """
    if name == "counterfact":
        locate_file(SOURCES["page-views"])
    if name in SOURCES:
        locate_file(SOURCES[str(name)])
    else:
        _resolve_dataset_file(name, ALL_SETS)


def _resolve_dataset_file(name: str | Path, names: Collection[str]) -> Path:
    if name in names:
        stem = str(name).removeprefix("starter-").replace("-", "_")
        return get_data_directory() / "starter" / f"{stem}.csv"
    if not Path(name).suffix and not expand_path(name).is_file():
        raise LensError(f"{str(name)!r} is neither a file nor one of these data sets: {', '.join(names)}.")
    return resolve_input_file(name)


def _compute_content_digest(path: Path) -> str:
    content = path.read_bytes()
    if path.suffix.lower() not in BINARY_SUFFIXES:
        content = content.replace(b"\r\n", b"\n")  # git may change line ends at checkout
    return compute_sha256(content)[:16]
