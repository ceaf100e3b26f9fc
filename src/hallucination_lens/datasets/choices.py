"""Replace the answer key of a multiple-choice question by the text of its option."""

import re
from collections.abc import Mapping, Sequence
from string import ascii_uppercase
from typing import Any

import pandas as pd

from ..errors import LensError
from .cells import parse_list, parse_literal, parse_text, select_path

_KEY = re.compile(
    r"(?i:(?:option|choice|answer)[\s_]*)?\(?([a-z]|[A-Z](?:[\s,]*[A-J])*|\d{1,2})(?:\.0|[.):])?"
)

type Options = list[tuple[str, str]]
"""Each option's label and text."""


def parse_options(cells: Mapping[str, Any]) -> Options:
    """Parse one row's option columns, given by header: a column per option, or one that holds them all."""
    labels: Any = None
    if len(cells) > 1:
        labels, values = [header[-1] for header in cells], list(cells.values())
    elif isinstance(value := parse_literal(next(iter(cells.values()), None)), Mapping):
        labels, values = select_path(value, ["label"]), select_path(value, ["text"])
        if values is None:
            labels = [key for key in value if len(str(key)) == 1]
            values = [value[key] for key in labels]
    elif pd.api.types.is_list_like(value):
        labels, values = select_path(value, ["label"]), list(value)
    else:
        values = parse_list(value, "options", is_typed=False)
    options = []
    for label, option in zip(ascii_uppercase if labels is None else labels, values, strict=False):
        text = re.sub(rf"^\(?{re.escape(str(label))}\)\s+", "", parse_text(option, "option"))
        options.append((str(label).upper(), text))
    return options if any(text for _, text in options) else []


def resolve_keys(
    table_name: str, references: Sequence[tuple[str, ...]], options: Sequence[Options], is_list: bool
) -> list[tuple[str, ...]]:
    """Return each row's references as option texts, under the one key convention that fits every row.

    `is_list` says that the options are in one column, whose indices start at 0 unless a key rules that out.
    """
    candidates = {}
    for convention in ("text", "label", "letter", "index from 0", "index from 1"):
        if "label" in candidates or (is_list and "index from 0" in candidates):
            break
        rows = [
            tuple(_resolve_key(key, row_options, convention) for key in keys)
            for keys, row_options in zip(references, options, strict=True)
        ]
        if all(map(all, rows)):
            candidates[convention] = [tuple(dict.fromkeys(row)) for row in rows]
    results = list(candidates.values())
    if not results or any(result != results[0] for result in results):
        problem = f"can be read as {' or as '.join(candidates)}" if results else "do not all name an option"
        raise LensError(
            f"{table_name}: the answer keys {problem}. Write each key as its option's letter, "
            "or pass --column options= (in Python, columns={'options': ''}) to keep the keys as typed."
        )
    return results[0]


def _resolve_key(key: str, options: Options, convention: str) -> str:
    """Return the option text that `key` names under `convention`, or "" if it names none."""
    texts = [text for _, text in options]
    if not options or not (match := _KEY.fullmatch(key)):
        return key
    by_key = {
        "text": {match[1].upper(): key} if key in texts else {},
        "label": dict(options),
        "letter": dict(zip(ascii_uppercase, texts, strict=False)),
        "index from 0": {str(index): text for index, text in enumerate(texts)},
        "index from 1": {str(index): text for index, text in enumerate(texts, 1)},
    }
    return by_key[convention].get(match[1].upper(), "")
