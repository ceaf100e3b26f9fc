"""Read a user's file, DataFrame or records into named columns, without converting any value."""

import csv
import io
import json
import os
import re
import zipfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, lru_cache, partial
from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow.parquet as pq
lazy import openpyxl

from ..errors import LensError
from .files import check_file_size, decode_file, resolve_input_file

MAX_ROW_CHARACTERS = 1_000_000
BINARY_SUFFIXES = (".parquet", ".xlsx")
JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
DELIMITED_SUFFIXES = (".csv", ".tsv", ".txt")

type Table = str | os.PathLike[str] | pd.DataFrame | Iterable[Mapping[str, Any]]
type Grid = list[tuple[str, Sequence[Any]]]  # each row's location, for messages, and its cells
type Records = list[tuple[str, Any]]  # each record's location and value
type Required = Sequence[Sequence[str]]  # for each required field, the headers or paths that may name it


@dataclass(frozen=True)
class RawTable:
    """A table whose cells are not yet parsed.

    Attributes:
        name: The file's path, for messages.
        headers: Each column's header, by a unique column name.
        columns: Each column's cells, by that name.
        locations: Each row's line, record or row number, for messages.
        suffix: The file's suffix in lower case, or "" for a table in memory.
        encoding: The encoding of a text file.
        is_typed: Whether the format distinguishes a string from a list.
    """

    name: str
    headers: dict[str, str]
    columns: dict[str, list[Any]]
    locations: list[str]
    suffix: str = ""
    encoding: str | None = None
    is_typed: bool = False


def normalize_header(name: object) -> str:
    """Return `name` without case, spaces or punctuation, so that "Best Answer" equals "best_answer"."""
    return _normalize_name(str(name))


@lru_cache(2**10)  # called for each row of each column
def _normalize_name(name: str) -> str:
    return re.sub(r"[\W_]+", "", name).casefold()


def is_blank(cell: Any) -> bool:
    """Return whether `cell` is missing or only whitespace. The text "NA" is not blank."""
    return not cell.strip() if isinstance(cell, str) else pd.api.types.is_scalar(cell) and pd.isna(cell)


def read_table(table: Table, required: Required, encoding: str | None = None) -> RawTable:
    """Read the rows below the header, which is the first row that names every `required` field."""
    if isinstance(table, str | os.PathLike):
        path = resolve_input_file(table)
        name, suffix = str(table), path.suffix.lower()
        grid, encoding = _read_file_grid(path, required, encoding)
        is_typed = suffix in (*JSON_SUFFIXES, ".parquet")
    else:
        name, suffix, encoding, is_typed = type(table).__name__, "", None, not isinstance(table, pd.DataFrame)
        if isinstance(table, pd.DataFrame):
            grid = _build_frame_grid(table)
        else:
            grid = _build_record_grid(name, _list_records(table), required)
    grid = [(location, cells) for location, cells in grid if not all(map(is_blank, cells))]
    if not grid:
        raise LensError(f"{name} is empty.")
    if (header_row := _find_header_row(grid, required)) is None:
        raise LensError(
            f"{name}: no row names the required columns ({', '.join(repr(h[0]) for h in required)}). "
            f"It starts {grid[0][1]!s:.200}. "
            "Name other headers with --column FIELD=HEADER (in Python, columns=)."
        )
    (_, header_cells), *rows = grid[header_row[1] :]
    header = ["" if is_blank(cell) else str(cell).strip() for cell in header_cells]
    while not header[-1]:
        header.pop()
    if not rows:
        raise LensError(f"{name} has a header but no rows.")
    for location, cells in rows:
        _check_row(f"{name}, {location}", cells, header)
    result = RawTable(name, {}, {}, [location for location, _ in rows], suffix, encoding, is_typed)
    for index, label in enumerate(header):
        column = [cells[index] if index < len(cells) else "" for _, cells in rows]
        if label or not all(map(is_blank, column)):  # skip an empty, unnamed column
            key = label if label and label not in result.columns else f"{label or 'column'} {index + 1}"
            result.headers[key], result.columns[key] = label, column
    return result


def _has_required(cells: Iterable[Any], required: Required) -> bool:
    names = set(map(normalize_header, cells)) - {""}
    return all(names & _get_header_names(tuple(headers)) for headers in required)


@cache
def _get_header_names(headers: tuple[str, ...]) -> frozenset[str]:
    """Return the normalized headers, and the first key of each path among them."""
    return frozenset(normalize_header(name) for header in headers for name in (header, header.split(".")[0]))


def _find_header_row(grid: Grid, required: Required) -> tuple[bool, int] | None:
    """Return whether the header row could be a title, such as "Questions", and its index."""
    candidates, main_header = [], normalize_header(required[0][0])
    # Titles are short, and a large file without a header should be rejected quickly.
    for index, (_, cells) in enumerate(grid[:1000]):
        if _has_required(cells, required):
            filled_indices = [position for position, cell in enumerate(cells) if not is_blank(cell)]
            is_title = len(filled_indices) == 1 and normalize_header(cells[filled_indices[0]]) != main_header
            # A row of metadata is narrower than the header.
            candidates.append((is_title, -filled_indices[-1], index))
    return min(candidates)[::2] if candidates else None


def _check_row(location: str, cells: Sequence[Any], header: list[str]) -> None:
    texts = [str(cell).strip() for cell in cells]
    if sum(map(len, texts)) > MAX_ROW_CHARACTERS:
        raise LensError(f"{location}: the row is longer than the limit of {MAX_ROW_CHARACTERS:,} characters.")
    if not all(map(is_blank, cells[len(header) :])):
        raise LensError(
            f"{location}: more cells than the header has. Quote any text that holds the separator."
        )
    if texts == ["```"]:
        raise LensError(f"{location}: a Markdown code fence is left in the table. Delete this row.")
    if texts[: len(header)] == header:
        raise LensError(f"{location}: the header is repeated. Delete this row.")


def _read_file_grid(path: Path, required: Required, encoding: str | None) -> tuple[Grid, str | None]:
    suffix = path.suffix.lower()
    try:
        if suffix == ".xlsx":
            return _read_workbook_grid(path, required), None
        if suffix == ".parquet":
            return _build_record_grid(str(path), _read_parquet_records(path), required), None
        if suffix in (*JSON_SUFFIXES, *DELIMITED_SUFFIXES):
            text, encoding = decode_file(path, encoding)
            if fenced := re.fullmatch(r"```\w*(\n.*\n)```\s*", text, re.DOTALL):
                text = fenced[1]  # strip a Markdown code fence
            if suffix in JSON_SUFFIXES:
                return _build_record_grid(str(path), _parse_json_records(text, required), required), encoding
            return _parse_delimited_grid(path, text, required), encoding
    except (OSError, ValueError, KeyError, SyntaxError, RecursionError, zipfile.BadZipFile) as error:
        raise LensError(f"{path} cannot be read as a {suffix} file: {error}") from error
    raise LensError(f"{path}: unknown file type. Use .csv, .tsv, .txt, .json, .jsonl, .parquet or .xlsx.")


def _build_frame_grid(frame: pd.DataFrame) -> Grid:
    if any(frame.index.names):
        frame = frame.reset_index(allow_duplicates=True)
    rows = enumerate(frame.itertuples(index=False, name=None), 1)
    return [("header", list(frame.columns)), *((f"row {number}", cells) for number, cells in rows)]


def _list_records(table: Any) -> Records:
    """Return the rows of a `datasets.Dataset` or of any other iterable of dictionaries."""
    if isinstance(table, Mapping):
        raise LensError(
            f"Expected rows, but got a {type(table).__name__} with the keys {list(table)!s:.200}. "
            "Select one split of a DatasetDict, or pass a dictionary of columns to pandas.DataFrame."
        )
    if not isinstance(table, Iterable):
        raise LensError(f"Expected a path, a DataFrame, a Dataset or a list of dictionaries: {table!r:.80}.")
    if hasattr(table, "with_format") and getattr(table, "format", {}).get("type") != "custom":
        table = table.with_format(None)  # Python values in place of tensors; a transform stays
    rows = (dict(row) if isinstance(row, Mapping) else row for row in table)
    return [(f"row {number}", row) for number, row in enumerate(rows, 1)]


def _build_record_grid(name: str, records: Records, required: Required) -> Grid:
    rows = []
    for location, record in records:
        if not isinstance(record, dict):
            raise LensError(f"{name}, {location}: expected an object with named fields, not {record!r:.80}.")
        rows += _flatten_record(name, location, record, required, is_document=len(records) == 1)
    # A parent with an empty list, such as a paragraph without questions, is not a row.
    rows = [row for row in rows if _has_required(row[1], required) or [] not in row[1].values()] or rows
    header = list(dict.fromkeys(key for _, record in rows for key in record))
    return [("header", header), *((location, list(map(row.get, header))) for location, row in rows)]


def _flatten_record(
    name: str, location: str, record: dict[str, Any], required: Required, is_document: bool = False
) -> Records:
    """Return `record`, or the rows nested in its lists, each with the other fields of its ancestors."""
    keys = [key for key, value in record.items() if _contains_rows(value, required)]
    # A document's `prompt` or `instruction` beside its rows is a setting, not a question.
    record_headers = [headers[:1] for headers in required] if is_document else required
    if not keys or _has_required(record.keys() - keys, record_headers):
        return [(location, record)]
    if len(keys) > 1:
        raise LensError(f"{name}, {location}: {keys} each hold a table. Keep one in a file.")
    inherited = {key: value for key, value in record.items() if key.lower() != "version" and key != keys[0]}
    return [
        (nested_location, inherited | row)
        for number, item in enumerate(record[keys[0]], 1)
        for nested_location, row in _flatten_record(name, f"{location}, {keys[0]} {number}", item, required)
    ]


def _contains_rows(value: Any, required: Required) -> bool:
    """Return whether `value` is a list of objects that have the `required` fields, at any depth."""
    return (
        isinstance(value, list)
        and all(isinstance(item, dict) for item in value)
        and any(
            _has_required(item, required) or any(_contains_rows(inner, required) for inner in item.values())
            for item in value
        )
    )


def _read_parquet_records(path: Path) -> Records:
    with pq.ParquetFile(path) as file:
        sizes = (file.metadata.row_group(index).total_byte_size for index in range(file.num_row_groups))
        check_file_size(path, sum(sizes))
        return [(f"row {number}", record) for number, record in enumerate(file.read().to_pylist(), 1)]


def _parse_json_records(text: str, required: Required) -> Records:
    """Parse JSON Lines, or one document: a list of records, or an object of records or of columns."""
    decoder = json.JSONDecoder(parse_int=str, parse_float=str)  # 1.50 stays "1.50"
    non_whitespace = re.compile(r"\S")
    records: Records = []
    start, end, line = 0, 0, 1
    while match := non_whitespace.search(text, end):
        line += text.count("\n", start, match.start())
        start = match.start()
        value, end = decoder.raw_decode(text, start)
        records.append((f"line {line}", value))
    document = records[0][1] if len(records) == 1 else None
    if isinstance(document, dict) and document:
        values = list(document.values())
        if not _has_required(document, required):
            document = values if _contains_rows(values, required) else None
        elif all(isinstance(value, dict) and all(map(str.isdigit, value)) for value in values):
            document = [{key: document[key].get(row) for key in document} for row in values[0]]
        elif all(isinstance(value, list) and not _contains_rows(value, required) for value in values):
            document = [dict(zip(document, row, strict=True)) for row in zip(*values, strict=True)]
    if isinstance(document, list):
        return [(f"record {number}", record) for number, record in enumerate(document, 1)]
    return records


def _parse_delimited_grid(path: Path, text: str, required: Required) -> Grid:
    """Split at the separator that gives the earliest and widest header."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARACTERS))
    candidates = []
    # The first separator never occurs in text: in a file of one column, a comma is not a separator.
    for separator in "\x1f,;\t|":
        first_rows = list(_split_rows(path, text[:100_000], separator, strict=False))
        if header_row := _find_header_row(first_rows, required):
            candidates.append((header_row, -len(first_rows[header_row[1]][1]), separator))
    best_separator = min(candidates, key=lambda choice: choice[:2])[2] if candidates else ","
    return list(_split_rows(path, text, best_separator, strict=bool(candidates)))


def _split_rows(path: Path, text: str, separator: str, strict: bool) -> Iterator[tuple[str, Sequence[Any]]]:
    reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True, strict=strict)
    line = 1
    try:
        for cells in reader:
            yield f"line {line}", cells
            line = reader.line_num + 1
    except csv.Error as error:
        raise LensError(
            f"{path}, line {line}: {error}. A cell that opens with a quotation mark must end with one, with "
            f"those inside it doubled, and a row's limit is {MAX_ROW_CHARACTERS:,} characters."
        ) from error


def _read_workbook_grid(path: Path, required: Required) -> Grid:
    with zipfile.ZipFile(path) as archive:
        check_file_size(path, sum(member.file_size for member in archive.infolist()))
    sheets: dict[str, Grid] = {}
    with path.open("rb") as file:
        load_workbook = partial(openpyxl.load_workbook, file, read_only=True)
        for sheet, formulas in zip(load_workbook(data_only=True), load_workbook(), strict=True):
            sheet.reset_dimensions()  # some programs record a wrong size, which would truncate the sheet
            formulas.reset_dimensions()
            sheets[sheet.title] = [
                (f"sheet {sheet.title!r}, row {number}", list(map(_format_cell, *pair, strict=False)))
                for number, pair in enumerate(zip(sheet.rows, formulas.values, strict=True), 1)
            ]
    ranks = {title: row[0] for title, grid in sheets.items() if (row := _find_header_row(grid, required))}
    tables = [title for title, rank in ranks.items() if rank == min(ranks.values())]
    if len(tables) > 1:
        raise LensError(f"{path}: the sheets {tables} each hold a table. Keep one in a file.")
    return sheets[tables[0]] if tables else next(iter(sheets.values()), [])


def _format_cell(cell: Any, formula: Any) -> Any:
    """Return the displayed value of `cell`: a workbook stores 007, 1.50 and 5% as formatted numbers."""
    if cell.value is None and cell.data_type == "n" and isinstance(formula, str):
        return formula  # never calculated: text that starts with "=", as pandas saves it
    if type(cell.value) in (int, float) and (match := re.fullmatch(r"(0+)\.?(0*)(%?)", cell.number_format)):
        integer_digits, decimals, percent = match.groups()
        width = len(cell.number_format)
        if percent or len(integer_digits) > 1 or round(cell.value, len(decimals)) == cell.value:
            return format(cell.value, f"0{width}.{len(decimals)}{percent or 'f'}")
    return "" if cell.value is None else cell.value
