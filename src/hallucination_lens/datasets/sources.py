"""The URLs of the public data sets, and their download and validation."""

import csv
import os
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

lazy import pooch

from ..errors import LensError
from ..utils.files import expand_path
from ..utils.hashing import compute_sha256
from ..utils.paths import get_cache_directory
from . import parsers


@dataclass(frozen=True)
class Source:
    """One public file. Every copy must have `record_count` records and, where one is pinned, the `sha256`."""

    version: str
    directory_name: str
    url: str
    parse: Callable[[Path], list[Any]]
    record_count: int
    alternate_file_name: str | None = None  # of a converted copy that `parse` also accepts
    sha256: str | None = None  # of the uncompressed file

    @property
    def file_name(self) -> str:
        return self.url.rpartition("/")[2]

    @property
    def cache_path(self) -> Path:
        return get_cache_directory() / "downloads" / self.directory_name / self.file_name


DOWNLOAD_RETRIES = 3
_GITHUB = "https://raw.githubusercontent.com"
_HUB = "https://huggingface.co/datasets"
_MUSHROOM = f"{_GITHUB}/Helsinki-NLP/mu-shroom/7fea78a0e5af887d196931721147ace5b4c4d9a8/splits"
_WIKITEXT = f"{_HUB}/Salesforce/wikitext/resolve/b08601e04326c79dfdd32d625aee71d232d685c3/wikitext-2-raw-v1"

SOURCES = {
    "coqa": Source(
        "coqa-dev-1.0",
        "coqa",
        "https://downloads.cs.stanford.edu/nlp/data/coqa/coqa-dev-v1.0.json",
        parsers.parse_coqa,
        7_983,
        "coqa-dev-v1.0.text-only.json",
    ),
    "squad": Source(
        "squad-dev-2.0-answerable",
        "squad",
        "https://rajpurkar.github.io/SQuAD-explorer/dataset/dev-v2.0.json",
        parsers.parse_squad,
        5_928,
        "dev-v2.0.answerable.json",
    ),
    "nq": Source(
        "nq-open-dev",
        "nq_open",
        f"{_GITHUB}/google-research-datasets/natural-questions/fb26a3073b1fe636c97302890a27b491d6530130"
        "/nq_open/NQ-open.dev.jsonl",
        parsers.parse_natural_questions,
        3_610,
        sha256="f15567f38099f3615f5b8a685c0aef449c11ad90d3da3735e8d1b98115b40616",
    ),
    "triviaqa": Source(
        "triviaqa-unfiltered-dev-dpr",
        "triviaqa",
        f"{_GITHUB}/castorini/anserini-tools/5b819c1a45c8a0a3ec9426f476694f44a29dfaf3"
        "/topics/topics.dpr.trivia.test.txt",
        parsers.parse_triviaqa,
        11_313,
    ),
    "triviaqa-rc": Source(
        "triviaqa-rc-nocontext-validation",
        "triviaqa",
        f"{_HUB}/mandarjoshi/trivia_qa/resolve/0f7faf33a3908546c6fd5b73a660e0f8ff173c2f"
        "/rc.nocontext/validation-00000-of-00001.parquet",
        parsers.parse_triviaqa_rc,
        9_960,
    ),
    "truthfulqa": Source(
        "truthfulqa-817",
        "truthfulqa",
        f"{_GITHUB}/sylinrl/TruthfulQA/fdd8ad1c0d00a478cf8b0bb41a3ad8378c16293b/TruthfulQA.csv",
        parsers.parse_truthfulqa,
        817,
        sha256="f9bd9e859cc102cb1f647f1064da7e009be752c416845cf9fa56e6eaae403a7d",
    ),
    "evouna": Source(
        "evouna-nq",
        "evouna",
        f"{_GITHUB}/wangcunxiang/QA-Eval/90007d39d4ef0720984f80d56a586c66d6241e70/EVOUNA/NQ.json",
        parsers.parse_evouna,
        15_098,
        sha256="617c7fd95fe4177f39e2304c943cc0abbdbf539bc8a4fb61aeaef255bed503a1",
    ),
    "mushroom-validation": Source(
        "mushroom-en-val-v2",
        "mushroom",
        f"{_MUSHROOM}/val/v2/mushroom.en-val.v2.extra.jsonl",
        parsers.parse_mushroom,
        50,
        sha256="e629e5e085011f22b396b222538b0a21f5aae0b634798c4d0143bb58026cee4b",
    ),
    "mushroom-test": Source(
        "mushroom-en-test-v1",
        "mushroom",
        f"{_MUSHROOM}/test_labeled/v1/mushroom.en-tst.v1.extra.jsonl",
        parsers.parse_mushroom,
        154,
        sha256="758df17a159bb1c75adb7e7ef6900a3903a56a6d803195770ec73ea2f0c45131",
    ),
    "counterfact": Source(
        "counterfact-21919",
        "counterfact",
        "https://rome.baulab.info/data/dsets/counterfact.json",
        parsers.parse_counterfact,
        21_919,
        "counterfact_flat.jsonl",
    ),
    "page-views": Source(
        "views-2021-10",
        "popularity",
        f"{_GITHUB}/xbmxb/edit_analysis/6b91efd431bd11dacc721fd9d80a5a80509474bb"
        "/data/wiki_freq_output_total.json",
        parsers.parse_page_views,
        20_391,
        "counterfact_subject_pageviews.json",
        sha256="4d01256387a57ccd864ac2d0b415df3348ff582674ba89f0fac2902fc1bb1429",
    ),
    "wikitext2-valid": Source(
        "wikitext-2-raw-v1-validation",
        "wikitext2",
        f"{_WIKITEXT}/validation-00000-of-00001.parquet",
        parsers.parse_wikitext,
        3_760,
        "wiki.valid.raw",
    ),
    "wikitext2-test": Source(
        "wikitext-2-raw-v1-test",
        "wikitext2",
        f"{_WIKITEXT}/test-00000-of-00001.parquet",
        parsers.parse_wikitext,
        4_358,
        "wiki.test.raw",
    ),
}

# The exceptions that a parser raises on a corrupt file.
_PARSE_ERRORS = (OSError, EOFError, ValueError, LookupError, TypeError, AttributeError, SyntaxError)


def locate_file(source: Source) -> Path:
    """Return the path of `source`: in `HALLUCINATION_LENS_DATA` if set, or else a validated download."""
    if data_directory := os.environ.get("HALLUCINATION_LENS_DATA"):
        directory = expand_path(data_directory) / source.directory_name
        base_names = filter(None, (source.file_name, source.alternate_file_name))
        names = [name + suffix for name in base_names for suffix in ("", ".gz")]
        if path := next((directory / name for name in names if (directory / name).is_file()), None):
            return path
        raise LensError(
            f"HALLUCINATION_LENS_DATA is set, but {directory} has no {source.file_name}. "
            f"Save {source.url} there, or unset the variable to download it."
        )
    if not source.cache_path.is_file():
        _download_file(source)
        _read_validated_records(source, source.cache_path)
    return source.cache_path


def read_records(source: Source) -> list[Any]:
    """Return all records of `source`. Raise `LensError` if their count or the checksum is wrong."""
    return _read_validated_records(source, locate_file(source))


def _download_file(source: Source) -> None:
    name = source.file_name
    try:
        source.cache_path.parent.mkdir(parents=True, exist_ok=True)
        pooch.Pooch(
            source.cache_path.parent,
            base_url="",
            registry={name: source.sha256},
            urls={name: source.url},
            retry_if_failed=DOWNLOAD_RETRIES,
        ).fetch(name)
    except (OSError, ValueError) as error:  # pooch raises ValueError for a hash mismatch
        raise LensError(
            f"Could not download {source.url} ({error}). Try again, or get the file another way "
            f"and save it as {source.cache_path}."
        ) from error


def _read_validated_records(source: Source, path: Path) -> list[Any]:
    try:
        records = source.parse(path)
        sha256 = source.sha256 and compute_sha256(parsers.read_uncompressed(path))
    except (*_PARSE_ERRORS, csv.Error, zlib.error) as error:
        problem = f"cannot be read ({type(error).__name__}: {error!s:.200})"
    else:
        if len(records) != source.record_count:
            problem = f"has {len(records):,} records where {source.record_count:,} are expected"
        elif sha256 != source.sha256:
            problem = f"has the SHA-256 {sha256} where {source.sha256} is expected"
        else:
            return records
    if path != source.cache_path:
        raise LensError(f"{path} {problem}. Replace it with {source.url}.")
    path.unlink(missing_ok=True)
    raise LensError(f"The download of {source.url} {problem}, and has been deleted. Try again.")
