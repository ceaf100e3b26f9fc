"""The project's own prompt templates for COUNTERFACT's relations."""

import csv
import io
from functools import cache

from ..utils.files import read_text
from ..utils.paths import get_data_directory
from ..utils.table_reader import normalize_header


@cache
def _read_template_rows() -> list[dict[str, str]]:
    return list(csv.DictReader(io.StringIO(read_text(get_data_directory() / "templates.csv"))))


def get_relation_names() -> dict[str, str]:
    """Return each relation's name by its Wikidata id, such as "capital" for "P36"."""
    return {row["relation"]: row["name"] for row in _read_template_rows()}


def resolve_relation(relation: str) -> str:
    """Return the Wikidata id of a built-in relation, given its id or name, and any other unchanged."""
    ids = {
        normalize_header(alias): key for key, name in get_relation_names().items() for alias in (key, name)
    }
    return ids.get(normalize_header(relation), relation)


@cache
def get_templates(relation: str) -> tuple[str, ...]:
    """Return the built-in prompt templates of a relation, or an empty tuple if it has none.

    Args:
        relation: A Wikidata property id such as "P36", or a name such as "capital".
    """
    relation = resolve_relation(relation)
    return tuple(row["template"] for row in _read_template_rows() if row["relation"] == relation)
