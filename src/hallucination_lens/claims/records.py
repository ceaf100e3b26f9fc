"""Claims, their verdicts, and their storage for the scoreboard."""

import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from math import inf, isnan
from pathlib import Path
from typing import Any

import pandas as pd

from ..errors import LensError
from ..profile.schema import Profile, Run
from ..stats import Estimate
from ..store import get_shipped_results_directory, read_versioned_json, write_versioned_json
from ..utils.files import write_atomically
from ..utils.formatted_estimate import FormattedEstimate
from ..utils.paths import get_cache_directory
from .dependencies import find_stale_files, record_dependencies
from .directories import get_claims_directory, list_claims_directories

NOT_TESTED = "not tested"
"""The value of `Claim.paper` for a claim that the paper does not test."""
LEAD = "lead over "
"""The key prefix of a claim that compares EigenScore's AUROC with another detector's, for `verify`."""
AUROC_MARGIN = 1.0
"""The `Claim.margin` of a difference in AUROC, in points."""
_NUMBER_COLUMNS = ["value", "ci_low", "ci_high"]
_COLUMNS = ["chapter", "claim", "paper", "test", "verdict", "model", "n", "ours", "key"]


@dataclass(frozen=True)
class Claim:
    """A statement that an estimate lies between two bounds.

    Attributes:
        text: The statement.
        paper: The paper's value as text, or `NOT_TESTED`.
        estimate: Our scalar estimate, with its 95% confidence interval.
        n: The number of items behind the estimate.
        above: The exclusive lower bound; none by default.
        below: The exclusive upper bound; none by default.
        style: The estimate's format specification; ".1f" by default.
        key: An identifier by which other pages look up the claim; empty by default.
        margin: The magnitude below which a difference counts as no effect; 0 by default. State it before
            the run. It applies only if `above` or `below` is 0.
        section: The text of the notebook's heading above the evidence, to which the scoreboard links.
            Default: the top of the notebook.

    Raises:
        LensError: If `margin` is negative or not finite.
    """

    text: str
    paper: str
    estimate: Estimate
    n: int
    above: float = -inf
    below: float = inf
    style: str = ".1f"
    key: str = ""
    margin: float = 0
    section: str = ""

    def __post_init__(self) -> None:
        if not 0 <= self.margin < inf:
            raise LensError(f"`margin` must be finite and at least 0, but is {self.margin}.")

    def __str__(self) -> str:
        paper = "" if self.paper == NOT_TESTED else f"; paper: {self.paper}"
        result = f"{self.estimate.unbroken(self.style)} (test: {self.test}; n = {self.n:,}{paper})"
        return f"**Verdict: {self.verdict}.** {self.text}: {result}."

    @property
    def _effective_margin(self) -> float:
        """Under another bound, "no effect" could describe an interval that contains the claimed effect."""
        return self.margin if 0 in (self.above, self.below) else 0

    @property
    def verdict(self) -> str:
        """The first that applies to the 95% interval.

        "holds" if it is within the bounds, "fails" if it is outside them, "no effect" if it is within
        ±`margin`, and otherwise "undecided".
        """
        low, high = self.estimate.interval
        if self.above < low and high < self.below:
            return "holds"
        if high < self.above or self.below < low:
            return "fails"
        return "no effect" if max(-low, high) < self._effective_margin else "undecided"

    @property
    def test(self) -> str:
        """The bounds as text, such as "> 0 and < 5" or "> 0, margin ±1"."""
        bounds = [(">", self.above), ("<", self.below)]
        text = " and ".join(
            f"{sign}\N{NO-BREAK SPACE}{bound:g}" for sign, bound in bounds if abs(bound) < inf
        )
        return f"{text}, margin\N{NO-BREAK SPACE}±{self.margin:g}" if self._effective_margin else text


def _serialize_claim(claim: Claim, model: str) -> dict[str, Any]:
    numbers = [None if isnan(x) else float(x) for x in (claim.estimate.value, *claim.estimate.interval)]
    return {
        "claim": claim.text,
        "paper": claim.paper,
        "test": claim.test,
        "verdict": claim.verdict,
        "model": model,
        "n": int(claim.n),
        "ours": claim.estimate.unbroken(claim.style),
        "key": claim.key,
        "section": claim.section,
        "estimate and interval": numbers,
    }


def save_claims(profile: Profile, chapter: str, claims: Mapping[Run, Sequence[Claim]]) -> pd.DataFrame:
    """Save a chapter's claims in the cache, with digests of its notebook and of the tables that it read.

    Args:
        profile: The profile that the claims were computed under.
        chapter: The name to save them under. Earlier claims of that chapter are replaced.
        claims: The claims of each run.

    Returns:
        A row per distinct claim, for its first model, with the columns Claim, Paper, Ours, Test, n and
        Verdict, and Model if the rows have several. The cells of Ours are like those of `report.beside`.

    Raises:
        LensError: If the notebook is malformed or the file cannot be written.
    """
    records = [
        _serialize_claim(claim, run.model) for run, run_claims in claims.items() for claim in run_claims
    ]
    content = {"claims": records, **record_dependencies(profile, chapter)}
    write_versioned_json(get_claims_directory(get_cache_directory(), profile) / f"{chapter}.json", content)
    table = pd.DataFrame(records, columns=["claim", "paper", "ours", "test", "n", "verdict", "model"])
    table["ours"] = [
        FormattedEstimate(record["ours"], *record["estimate and interval"]) for record in records
    ]
    table = table.drop_duplicates("claim", ignore_index=True).rename(columns=str.capitalize)
    table = table.rename(columns={"N": "n"}).assign(Model=[Path(model).name for model in table["Model"]])
    return table if table["Model"].nunique() > 1 else table.drop(columns="Model")


def _select_files(profile: Profile, shipped_only: bool = False) -> dict[str, Path | None]:
    """Return each chapter's current claims file, or None if its files are stale. The cache's file wins.

    A file of the first release records no dependencies, and is used only if the chapter has no other.
    """
    roots = [get_shipped_results_directory(), *([] if shipped_only else [get_cache_directory()])]
    directories = list_claims_directories(roots, profile)
    files = {
        path: read_versioned_json(path) for directory in directories for path in directory.glob("*.json")
    }
    tracked_files = {path: content for path, content in files.items() if "inputs" in content}
    stale = find_stale_files(profile, tracked_files, shipped_only)
    selected: dict[str, Path | None] = {path.stem: path for path in files}
    selected |= {path.stem: None for path in stale}
    selected |= {path.stem: path for path in tracked_files if path not in stale}
    return dict(sorted(selected.items()))


def read_claims(profile: Profile, shipped_only: bool = False) -> pd.DataFrame:
    """Read the saved claims. A chapter's cached claims override its shipped ones.

    A chapter is stale if its notebook's code or a table that it read has changed since it saved its
    claims. Those claims are omitted with a warning.

    Args:
        profile: The profile whose claims to read.
        shipped_only: Whether to ignore the cache; false by default.

    Returns:
        A row per claim and model, with the columns chapter, claim, paper, test, verdict, model, n, ours,
        key, value, ci_low, ci_high and section. `attrs["stale"]` lists the stale chapters.

    Raises:
        LensError: If a claims file is corrupt or has another format version.
    """
    files = _select_files(profile, shipped_only)
    rows = [
        {"chapter": chapter, "section": ""}
        | record
        | dict(zip(_NUMBER_COLUMNS, record["estimate and interval"], strict=True))
        for chapter, path in files.items()
        if path
        for record in read_versioned_json(path)["claims"]
    ]
    table = pd.DataFrame(rows, columns=[*_COLUMNS, *_NUMBER_COLUMNS, "section"])
    table.attrs["stale"] = stale = [chapter for chapter, path in files.items() if not path]
    if stale:
        warnings.warn(
            f"Stale claims are omitted. Run these chapters again: {', '.join(stale)}.", stacklevel=2
        )
    return table


def ship_claims(profile: Profile) -> list[str]:
    """Copy the profile's current claims to the shipped results. Return the stale chapters."""
    files = _select_files(profile)
    for path in filter(None, files.values()):
        write_atomically(
            get_claims_directory(get_shipped_results_directory(), profile) / path.name, path.read_bytes()
        )
    return [chapter for chapter, path in files.items() if not path]


def find_superseded_claims(profile: Profile) -> Iterator[Path]:
    """Yield the shipped claims files of other profiles."""
    current = get_claims_directory(get_shipped_results_directory(), profile)
    for path in sorted(current.parent.glob(f"{'[0-9a-f]' * 16}/*.json")):
        with suppress(LensError):
            if (
                path.parent != current
                and not path.parent.is_symlink()
                and "claims" in read_versioned_json(path)
            ):
                yield path
