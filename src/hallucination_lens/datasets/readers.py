"""Read a user's own questions and facts."""

import codecs
import json
import re
from collections.abc import Callable, Container, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import chain, count
from typing import Any

import pandas as pd

from ..errors import LensError
from ..utils.table_reader import DELIMITED_SUFFIXES, RawTable, Table, is_blank, normalize_header
from ..utils.table_writer import serialize_nested, unescape_formula
from .cells import parse_list, parse_object, parse_passage, parse_text
from .choices import parse_options, resolve_keys
from .fields import (
    assign_columns,
    find_ignored_columns,
    find_label_header,
    get_unassigned_headers,
    load_table,
)
from .items import SUBJECT, Fact, Question, assign_occurrence_indices
from .layouts import FACT_FIELDS, QUESTION_FIELDS, select_question_fields
from .templates import get_relation_names, get_templates

type Columns = dict[str, list[Any]]
type Row = dict[str, dict[str, Any]]
"""Each field's cells, by column name."""

_AMBIGUOUS_NUMBER = re.compile(r"[1-9]\d{0,2}[.,]\d{3}")
_GROUPED_INTEGER = re.compile(r"[1-9]\d{0,2}([\s,.'])\d{3}(\1\d{3})*")
_WORKED_SOLUTION = re.compile(r"(?s:.*)\s#### *(\S.*)")


@dataclass(frozen=True)
class QuestionTable:
    """The questions of one table, and the columns that they came from.

    Attributes:
        questions: One question per row, in order.
        headers: The column names of each field that has any.
        was_scored: Whether `score` wrote the table. Its `answer` column is then the response.
        raw: The unparsed table.
    """

    questions: list[Question]
    headers: dict[str, tuple[str, ...]]
    was_scored: bool
    raw: RawTable = field(repr=False)

    def describe(self, reads_labels: bool = False) -> list[str]:
        """Return lines that name each field's columns, the ignored columns, and a legacy encoding."""
        headers = dict(self.headers)
        if reads_labels and (label_header := find_label_header(self.questions[0].extra)):
            headers["label"] = (label_header,)
        fields = "; ".join(f"{name} = {_quote_names(names)}" for name, names in headers.items())
        lines = [f"Columns read: {fields}."]
        if ignored := find_ignored_columns(self.raw, headers):
            lines.append(f"Columns ignored, and copied to the output: {_quote_names(ignored)}.")
        if "options" in self.headers:
            lines.append("The options give each answer key's text. They are not part of the prompt.")
        if (encoding := self.raw.encoding) and not codecs.lookup(encoding).name.startswith("utf"):
            lines.append(f"Encoding: {encoding}. If letters are wrong, name another with --encoding.")
        return lines

    @cached_property
    def input_columns(self) -> pd.DataFrame:
        """The user's columns but the question, named so that the output of `score` reads back the same."""
        columns: Columns = {}
        for name, cells in self.raw.columns.items():
            if normalize_header(name) == "answer" and name in self.headers.get("reference", ()):
                _add_column(columns, "reference", cells, self.raw.columns)
            elif name not in self.headers["question"]:
                is_reserved = normalize_header(name) in ("question", "answer")
                _add_column(columns, f"{name} (input)" if is_reserved else name, cells)
        if not self._is_readable(columns):
            columns = self._add_canonical_columns(columns)
        return pd.DataFrame(columns, index=range(len(self.questions)), dtype=object)

    def _is_readable(self, columns: Columns) -> bool:
        """Return whether an output with `columns`, written as text, gives the same questions."""
        texts = {
            name: ["" if is_blank(cell) else str(serialize_nested(cell)) for cell in cells]
            for name, cells in columns.items()
        }
        placeholders = {"question": "?", "answer": "", "answer_cut_off": ""}
        output = pd.DataFrame(placeholders, range(len(self.questions)))
        try:
            questions = _parse_question_table(output.assign(**texts), {}, None).questions
        except LensError:
            return False
        return all(
            (new.answers, new.incorrect_answers, new.context)
            == (old.answers, old.incorrect_answers, old.context)
            for new, old in zip(questions, self.questions, strict=True)
        )

    def _add_canonical_columns(self, columns: Columns) -> Columns:
        """Return the parsed fields as columns, then `columns`, renamed where a field would read them."""
        canonical = {
            "reference": [_format_cell(q.answers) for q in self.questions],
            "incorrect answers": [_format_cell(q.incorrect_answers) for q in self.questions],
            "context": [_format_passage(q.context or "") for q in self.questions],
        }
        result = {name: cells for name, cells in canonical.items() if any(cells)}
        fields = [*QUESTION_FIELDS.values(), *select_question_fields(self.raw, ["reference"])[0].values()]
        known_headers = {
            normalize_header(part).rstrip("0123456789")
            for header in chain.from_iterable(field.all_headers for field in fields)
            for part in (header, header.split(".")[0])
        }
        for name, cells in columns.items():
            is_known = normalize_header(name).rstrip("0123456789") in known_headers - {"label", "correct"}
            if name not in result or result[name] != [serialize_nested(cell) for cell in cells]:
                _add_column(result, f"{name} (input)" if is_known else name, cells)
        return result


def _quote_names(names: Sequence[str]) -> str:
    return ", ".join(map(repr, names))


def _add_column(columns: Columns, name: str, cells: list[Any], reserved: Container[str] = ()) -> None:
    """Add `cells` under `name`, with a numeric suffix if `columns` or `reserved` has that name."""
    candidates = chain([name], (f"{name} {number}" for number in count(2)))
    columns[next(key for key in candidates if key not in columns and key not in reserved)] = cells


def _format_cell(texts: Sequence[str]) -> str:
    """Return `texts` as a cell that parses back to them: one plain text as it is, or else a JSON list."""
    if texts and (len(texts) > 1 or re.search(r"^[\[{']|[|;\n]|####", texts[0])):
        return json.dumps(texts, ensure_ascii=False)
    return "".join(texts)


def _format_passage(passage: str) -> str:
    return json.dumps([passage], ensure_ascii=False) if passage.startswith(("[", "{", "'")) else passage


def read_question_table(
    table: Table, columns: Mapping[str, str] | None = None, encoding: str | None = None
) -> QuestionTable:
    """Read `table` once, as `read_questions` does, and keep its columns with the questions."""
    result = _parse_question_table(table, columns or {}, encoding)
    return replace(result, questions=assign_occurrence_indices(result.questions))


def _parse_question_table(table: Table, columns: Mapping[str, str], encoding: str | None) -> QuestionTable:
    """Parse `table`, without computing the ids that occurrence indices need."""
    raw = load_table(table, QUESTION_FIELDS, columns, encoding)
    fields, was_scored = select_question_fields(raw, [name for name in columns if columns[name]])
    if not raw.is_typed:
        is_escaped = was_scored and raw.suffix in DELIMITED_SUFFIXES
        for cells in raw.columns.values():
            cells[:] = [unescape_formula(cell, is_escaped) for cell in cells]
    headers = assign_columns(raw, fields, columns)
    is_typed = raw.is_typed and not was_scored  # `score` copies cells such as "a|b" into any format
    row_headers = headers | {"extra": list(get_unassigned_headers(raw, headers))}
    questions = _parse_rows(raw, row_headers, lambda row: _parse_question(row, is_typed, was_scored))
    if headers["options"]:
        options = _parse_rows(raw, headers, lambda row: parse_options(row["options"]))
        is_list = len(headers["options"]) == 1
        answers = resolve_keys(raw.name, [q.answers for q in questions], options, is_list)
        questions = [replace(q, answers=texts) for q, texts in zip(questions, answers, strict=True)]
    used_headers = {name: tuple(names) for name, names in headers.items() if names}
    return QuestionTable(questions, used_headers, was_scored, raw)


def read_questions(
    table: Table, columns: Mapping[str, str] | None = None, encoding: str | None = None
) -> list[Question]:
    """Read questions, with optional references, passages and responses.

    Args:
        table: A DataFrame, a `datasets.Dataset`, a list of dictionaries, or the path of a CSV, TSV, text,
            JSON, JSON Lines, Parquet or Excel file.
        columns: The header or dotted path of any field whose column is not recognised, or "" for no column.
            The fields are `question`, `reference`, `passage`, `response`, `incorrect` and `options`.
        encoding: The encoding of a text file. By default UTF-8, UTF-16 and Windows-1252 are detected.

    Returns:
        One `Question` per row, in order.

    Raises:
        LensError: If the file cannot be read, a column is missing or ambiguous, or a row is invalid.
    """
    return read_question_table(table, columns, encoding).questions


def read_facts(
    table: Table, columns: Mapping[str, str] | None = None, encoding: str | None = None
) -> list[Fact]:
    """Read facts, with optional templates and yearly page views.

    Args:
        table: Any table or file that `read_questions` accepts.
        columns: The header or dotted path of any field whose column is not recognised, or "" for no column.
            The fields are `subject`, `relation`, `target`, `templates` and `popularity`.
        encoding: The encoding of a text file. By default UTF-8, UTF-16 and Windows-1252 are detected.

    Returns:
        One `Fact` per row, in order. A row without templates gets those of `get_templates`.

    Raises:
        LensError: If the file cannot be read, a column is missing, or a row is invalid or has no templates.
    """
    raw = load_table(table, FACT_FIELDS, columns or {}, encoding)
    headers = assign_columns(raw, FACT_FIELDS, columns or {})
    has_counts = _has_grouped_counts([cell for name in headers["popularity"] for cell in raw.columns[name]])
    facts = _parse_rows(raw, headers, lambda row: _parse_fact(row, raw.is_typed, has_counts))
    return assign_occurrence_indices(facts)


def _parse_rows[T](raw: RawTable, headers: Mapping[str, list[str]], parse: Callable[[Row], T]) -> list[T]:
    """Call `parse` on each row, and add the row's location to its error."""
    results = []
    for index, location in enumerate(raw.locations):
        row = {key: {name: raw.columns[name][index] for name in names} for key, names in headers.items()}
        try:
            results.append(parse(row))
        except LensError as error:
            raise LensError(f"{raw.name}, {location}: {error}") from error
    return results


def _parse_question(row: Row, is_typed: bool, was_scored: bool) -> Question:
    for name, cell in row["reference"].items():
        if isinstance(cell, str) and (solution := _WORKED_SOLUTION.fullmatch(cell.strip())):
            row["reference"][name] = [solution[1]]
    cell = next(iter(row["response"].values()), None)
    # A response keeps its no-break spaces, so that it equals the answer that a label judged.
    response = cell.strip() if isinstance(cell, str) else parse_text(cell, "response")
    return Question(
        text=_parse_required_field(row, "question"),
        answers=_parse_list_field(row, "reference", is_typed),
        context=parse_passage(list(row["passage"].values())),
        incorrect_answers=_parse_list_field(row, "incorrect", is_typed),
        extra=row["extra"],
        response=response or ("" if was_scored and row["response"] else None),  # a model can answer nothing
    )


def _parse_fact(row: Row, is_typed: bool, has_counts: bool) -> Fact:
    subject, relation, target = (
        _parse_required_field(row, name) for name in ("subject", "relation", "target")
    )
    prompts = _parse_list_field(row, "templates", is_typed)
    templates = tuple(dict.fromkeys(_parse_template(p, subject) for p in prompts)) or get_templates(relation)
    if not templates:
        raise LensError(
            f"the relation {relation!r} has no templates. Add a 'templates' column, or use one "
            f"of these or its Wikidata id: {', '.join(get_relation_names().values())}."
        )
    popularity = _parse_popularity(next(iter(row["popularity"].values()), None), has_counts)
    return Fact(subject, relation, target, templates, popularity)


def _parse_template(prompt: str, subject: str) -> str:
    """Replace the subject in `prompt`, or COUNTERFACT's placeholder `{}`, with `SUBJECT`."""
    for placeholder in (SUBJECT, "{}", subject):
        if placeholder in prompt:
            return prompt.replace(placeholder, SUBJECT)
    raise LensError(f"the template {prompt!r} holds neither {SUBJECT} nor {subject!r}.")


def _has_grouped_counts(cells: Sequence[Any]) -> bool:
    """Return whether the column shows that "52,000" is an integer: it has a certain one, and no fraction."""
    numbers = [cell.strip() for cell in cells if isinstance(cell, str) and re.search(r"\d", cell)]
    unambiguous = [number for number in numbers if not _AMBIGUOUS_NUMBER.fullmatch(number)]
    return bool(unambiguous) and all(
        _GROUPED_INTEGER.fullmatch(n) or re.fullmatch(r"\d{1,3}", n) for n in unambiguous
    )


def _parse_popularity(cell: Any, has_counts: bool) -> float | None:
    text, is_text = parse_text(cell, "popularity"), isinstance(cell, str)
    if text.casefold() in ("", "-", "na", "n/a", "#n/a", "nan", "none", "null"):
        return None
    if is_text and not has_counts and _AMBIGUOUS_NUMBER.fullmatch(text):
        raise LensError(f"the popularity {text!r} can be read two ways. Write only digits.")
    grouped = _GROUPED_INTEGER.fullmatch(text) if is_text else None
    with suppress(ValueError):
        if 0 <= (views := float(text.replace(grouped[1], "") if grouped else text)) < float("inf"):
            return views
    raise LensError(f"the popularity {text!r} is not a count of yearly page views, like 52000.")


def _parse_required_field(row: Row, name: str) -> str:
    if not (text := parse_text(list(map(parse_object, row[name].values())), name)):
        raise LensError(f"the {name} is empty. Fill it in or delete the row.")
    return text


def _parse_list_field(row: Row, name: str, is_typed: bool) -> tuple[str, ...]:
    if not row[name]:
        return ()
    lists = (parse_list(cell, header, is_typed) for header, cell in row[name].items())
    return tuple(dict.fromkeys(chain.from_iterable(lists)))
