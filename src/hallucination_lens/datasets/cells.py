"""Parse a table cell into text, a list of texts or a passage."""

import ast
import datetime
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

import pandas as pd

from ..errors import LensError
from ..utils.table_reader import is_blank, normalize_header

# The keys under which an object holds its text, in the order in which they are read.
_TEXT_KEYS = ("value", "aliases", "text", "str", "spans", "answer", "stem", "content")
_PASSAGE_KEYS = ("text", "pagecontent", "content", "passagetext", "paragraphtext", "sentences", "contexts")
_PASSAGE_SEPARATORS = ("\n\n", "\n", " ")  # by depth: documents, title and body, sentences

# An item's end, with the gap that NumPy leaves in place of a comma; or NumPy's `array(` and `dtype=`.
_REPR_TOKEN = re.compile(
    r"""('(?:\\.|[^'\\])*'|"(?:\\.|[^"\\])*"|[\]}])(\s+(?=['"\[{]))?|\barray(?=\()|,\s*dtype=[^)]*"""
)
_LIST_ITEM = re.compile(r"(?:\((?:[^()]|\([^()]*\))*\)|\[[^\[\]]*\]|\{[^{}]*\}|[^|;\n])+")
_LITERAL = re.compile(r"""\[.*\]|\{\s*['"].*\}""", re.DOTALL)
_OBJECT_START = re.compile(r"[\s\[]*\{")
_QUOTED_LITERAL = re.compile(r"""[\[{]+\s*['"].*[\]}]""", re.DOTALL)


def parse_literal(cell: Any) -> Any:
    """Return the list or dictionary that `cell` spells in JSON or as a Python repr, or else `cell`."""
    if isinstance(cell, str) and _LITERAL.fullmatch(text := cell.strip()):
        with suppress(ValueError, RecursionError):
            return json.loads(text, parse_int=str, parse_float=str)
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            return ast.literal_eval(_REPR_TOKEN.sub(lambda m: (m[1] or "") + ("," if m[2] else ""), text))
    return cell


def select_path(cell: Any, keys: Sequence[str]) -> Any:
    """Return the value under the nested `keys`, or None. A list gives the list of its items' values."""
    if not keys:
        return cell
    if isinstance(value := parse_literal(cell), Mapping):
        return select_path(_normalize_keys(value).get(normalize_header(keys[0])), keys[1:])
    items = value if pd.api.types.is_list_like(value) else ()
    return [selected for item in items if (selected := select_path(item, keys)) is not None] or None


def iterate_texts(value: Any) -> Iterator[str]:
    """Yield every non-empty text in `value`, at any depth."""
    if isinstance(value, str):
        if text := _clean_text(value):
            yield text
    elif isinstance(value, Mapping):
        members = _normalize_keys(value)
        if value and not members.keys() & _TEXT_KEYS:
            raise LensError(f"expected text or a list of texts, not {value!r:.80}. Name a path in `columns`.")
        yield from iterate_texts([members.get(key) for key in _TEXT_KEYS])
    elif pd.api.types.is_list_like(value):
        for item in value:
            yield from iterate_texts(item)
    elif is_blank(value):
        return
    elif isinstance(value, datetime.date | datetime.time | datetime.timedelta):
        raise LensError(f"{value} is stored as a date or time, not as typed. Store it as text.")
    elif isinstance(value, float) and value.is_integer():
        yield str(int(value))  # one missing value makes pandas hold 1945 as 1945.0
    else:
        yield _clean_text(str(value))


def _clean_text(text: str) -> str:
    return text.replace("\r\n", "\n").replace("\N{NO-BREAK SPACE}", " ").strip()


def parse_text(cell: Any, field: str) -> str:
    """Return the one text in `cell`, or "" if it is blank."""
    texts = list(iterate_texts(cell))
    if len(texts) > 1:
        raise LensError(f"the {field} is a list, where one value is expected.")
    return "".join(texts)


def parse_object(cell: Any) -> Any:
    """Return the dictionary or list of dictionaries that `cell` spells, or else `cell`."""
    return parse_literal(cell) if isinstance(cell, str) and _OBJECT_START.match(cell) else cell


def parse_list(cell: Any, header: str, is_typed: bool) -> list[str]:
    """Return the values in `cell`, which is a list, a list literal, or text with separators.

    Under a singular `header`, prose is one value. So is any text if `is_typed`: its format has real lists.
    """
    if not isinstance(cell, str):
        return list(iterate_texts(cell))
    text, is_plural = cell.strip(), normalize_header(header).endswith("s")
    is_single = is_typed and not is_plural
    if is_single and not _QUOTED_LITERAL.fullmatch(text):
        return list(iterate_texts(text))
    if (value := parse_literal(text)) is not text:
        return list(iterate_texts(value))
    if _QUOTED_LITERAL.fullmatch(text):
        raise LensError(f"the list or dictionary {text!r:.80} is malformed. Write it as JSON.")
    items = _LIST_ITEM.findall(text)
    is_prose = "|" not in text and text.endswith((".", "!", "?")) and any(len(i.split()) > 4 for i in items)
    return list(iterate_texts(text if is_prose and not is_plural else items))


def parse_passage(cells: Sequence[Any]) -> str | None:
    """Join the documents in `cells` into one passage."""
    passages = []
    for cell in cells:
        try:
            passages.append(_join_documents(parse_literal(cell), 0))
        except LensError:
            if not isinstance(cell, str):
                raise
            passages.append(_join_documents(cell, 0))  # the passage is itself a JSON document
    return _PASSAGE_SEPARATORS[0].join(filter(None, passages)) or None


def _join_documents(value: Any, depth: int) -> str:
    if isinstance(value, str):
        return _clean_text(value)
    if isinstance(value, Mapping):
        members = _normalize_keys(value)
        if (key := next((key for key in _PASSAGE_KEYS if key in members), None)) is None:
            raise LensError(f"the passage {value!r:.80} has no 'text'. Name a path in `columns`.")
        title, body = members.get("title"), members[key]
        if title is None:
            return _join_documents(body, depth)
        if pd.api.types.is_list_like(title):
            return _join_documents(list(zip(title, body, strict=False)), depth)
        return _join_documents([title, body], max(depth, 1))
    if pd.api.types.is_list_like(value):
        parts = (_join_documents(item, depth + 1) for item in value)
        return _PASSAGE_SEPARATORS[min(depth, 2)].join(filter(None, parts))
    return parse_text(value, "passage")


def _normalize_keys(record: Mapping[Any, Any]) -> dict[str, Any]:
    return {normalize_header(key): value for key, value in record.items()}
