"""Assign a table's columns to the fields that a reader needs."""

import difflib
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from itertools import chain

from ..errors import LensError
from ..utils.table_reader import RawTable, Table, is_blank, normalize_header, read_table
from .cells import select_path


@dataclass(frozen=True)
class Field:
    """A value that a reader needs, and the columns that may hold it.

    Attributes:
        headers: Header synonyms and dotted field paths, in order of precedence.
        is_required: Whether a table must have the field.
        is_numbered: Whether numbered headers ("answer 2") match too.
        is_merged: Whether all matching `headers` are read, and not only the first.
        fallback_headers: Used only if none of `headers` matches.
        keywords: If the field has no column, a header that ends in one of these words is an error.
    """

    headers: tuple[str, ...]
    is_required: bool = False
    is_numbered: bool = False
    is_merged: bool = False
    fallback_headers: tuple[str, ...] = ()
    keywords: tuple[str, ...] = ()

    @property
    def all_headers(self) -> tuple[str, ...]:
        return self.headers + self.fallback_headers

    def find_columns(self, headers: Mapping[str, str]) -> list[str]:
        """Return the matching column names, given each column name's header."""
        digits = "0123456789" if self.is_numbered else ""
        by_header: dict[str, list[str]] = {}
        for name, header in headers.items():
            by_header.setdefault(normalize_header(header).rstrip(digits), []).append(name)
        matches = [by_header.pop(normalize_header(header), []) for header in self.headers]
        if self.is_merged and any(matches):
            return [name for match in matches for name in match]
        matches += [by_header.get(normalize_header(header), []) for header in self.fallback_headers]
        return next(filter(None, matches), [])


type Fields = Mapping[str, Field]


def load_table(table: Table, fields: Fields, columns: Mapping[str, str], encoding: str | None) -> RawTable:
    """Read `table`, and add a column for each field path that has a value in it."""
    if unknown := [name for name in columns if name not in fields]:
        raise LensError(f"columns has the unknown field {unknown[0]!r}. The fields are {', '.join(fields)}.")
    required = [
        (columns[name],) if columns.get(name) else field.headers
        for name, field in fields.items()
        if field.is_required
    ]
    raw = read_table(table, required, encoding)
    for path in chain(columns.values(), *(field.all_headers for field in fields.values())):
        root, *keys = (path or "").split(".")
        if keys and not _find_header(raw, path) and (parents := _find_header(raw, root)):
            cells = [select_path(cell, keys) for cell in raw.columns[parents[0]]]
            if not all(map(is_blank, cells)):
                raw.headers[path], raw.columns[path] = path, cells
    return raw


def assign_columns(table: RawTable, fields: Fields, columns: Mapping[str, str]) -> dict[str, list[str]]:
    """Return each field's column names. `columns` overrides the synonyms; its value "" means no column."""
    assigned = {name: _find_header(table, header) if header else [] for name, header in columns.items()}
    for name, field in fields.items():
        if name not in assigned:
            assigned[name] = field.find_columns(get_unassigned_headers(table, assigned))
        if not assigned[name] and (field.is_required or columns.get(name)):
            raise LensError(
                f"{table.name} has no column {columns.get(name) or name!r} for the {name}. "
                f"Its columns are {list(table.columns)!s:.300}. {_format_hint(name, 'HEADER')}"
            )
        if len(assigned[name]) > 1 and not (field.is_numbered or field.is_merged):
            raise LensError(f"{table.name}: two columns are named {assigned[name][0]!r}. Rename one.")
    ignored = find_ignored_columns(table, assigned)
    for name, field in fields.items():
        if not assigned[name] and name not in columns and field.keywords:
            _check_similar_headers(table.name, name, field, ignored)
    return {name: assigned[name] for name in fields}


def get_unassigned_headers(table: RawTable, assigned: Mapping[str, Iterable[str]]) -> dict[str, str]:
    """Return the header of each column that no field reads."""
    assigned_names = {name for names in assigned.values() for name in names}
    return {name: header for name, header in table.headers.items() if name not in assigned_names}


def find_ignored_columns(table: RawTable, assigned: Mapping[str, Iterable[str]]) -> list[str]:
    """Return the columns that no field reads, whole or through a path."""
    roots = {
        normalize_header(name.split(".")[0]) for names in assigned.values() for name in names if "." in name
    }
    return [name for name in get_unassigned_headers(table, assigned) if normalize_header(name) not in roots]


def find_label_header(headers: Iterable[str]) -> str | None:
    """Return the header of the verdict column: `label`, or else `correct`."""
    header_by_name = {normalize_header(header): header for header in headers}
    return header_by_name.get("label", header_by_name.get("correct"))


def _find_header(table: RawTable, header: str) -> list[str]:
    return [header] if header in table.columns else Field((header,)).find_columns(table.headers)


def _split_words(header: str) -> list[str]:
    spaced = re.sub(r"\(.*\)|(?<=[a-z])(?=[A-Z])", " ", header)
    return re.findall(r"[^\W\d_]+", spaced.casefold())


def _format_hint(field: str, header: str) -> str:
    return f"To name it, pass --column '{field}={header}' (in Python, columns={{{field!r}: {header!r}}})."


def _check_similar_headers(table_name: str, name: str, field: Field, headers: Iterable[str]) -> None:
    """Raise if one of `headers` probably holds the field `name`, which would otherwise be ignored."""
    for header in headers:
        words = _split_words(header)
        if not words or words[0] in ("has", "is", "n", "num"):
            continue
        text = " ".join(words)
        candidates = [
            synonym
            for synonym in field.headers
            if synonym[0] == text[0] and len(synonym.split()) == len(words)
        ]
        if words[-1].removesuffix("s") in field.keywords:
            problem = f"may hold the {name}"
        elif similar := difflib.get_close_matches(text, candidates, n=1, cutoff=0.82):
            problem = f"looks like a misspelling of {similar[0]!r}"
        else:
            continue
        raise LensError(
            f"{table_name}: the column {header!r} {problem}. Rename it. {_format_hint(name, header)} "
            f"If there is no {name}, pass an empty header: --column {name}="
        )
