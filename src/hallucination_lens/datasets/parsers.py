"""Parse the public data sets' files. Each function reads the official file and its known copies."""

import ast
import csv
import gzip
import io
import json
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import pyarrow.parquet as pq

from ..utils.files import decode_bytes
from .items import Question
from .spans import LabelledResponse, parse_spans


def read_uncompressed(path: Path) -> bytes:
    """Return the content of `path`, decompressed if its suffix is `.gz`."""
    return gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()


def _read_text(path: Path) -> str:
    return decode_bytes(read_uncompressed(path))


def _read_json_lines(path: Path) -> list[Any]:
    return [json.loads(line) for line in _read_text(path).split("\n") if line.strip()]


def _clean_answers(answers: Iterable[str]) -> tuple[str, ...]:
    stripped = (answer.replace("\N{NO-BREAK SPACE}", " ").strip() for answer in answers)
    return tuple(dict.fromkeys(filter(None, stripped)))


def parse_coqa(path: Path) -> list[Question]:
    questions = []
    for story in json.loads(_read_text(path))["data"]:
        passage = story["story"].strip()
        additional_answers = [answers for _, answers in sorted(story["additional_answers"].items())]
        history: tuple[tuple[str, str], ...] = ()
        for turn in zip(story["questions"], story["answers"], *additional_answers, strict=True):
            text, *answers = (part["input_text"].strip() for part in turn)
            questions.append(Question(text, _clean_answers(answers), passage, history))
            history += ((text, answers[0]),)
    return questions


def parse_squad(path: Path) -> list[Question]:
    return [
        Question(
            qa["question"].strip(), _clean_answers(a["text"] for a in qa["answers"]), part["context"].strip()
        )
        for article in json.loads(_read_text(path))["data"]
        for part in article["paragraphs"]
        for qa in part["qas"]
        if not qa["is_impossible"]
    ]


def parse_natural_questions(path: Path) -> list[Question]:
    return [
        Question(record["question"].strip(), _clean_answers(record["answer"]))
        for record in _read_json_lines(path)
    ]


def _unquote_text(question: str) -> str:
    """Undo the CSV quoting left in TriviaQA's text, but not a quotation that merely opens a question."""
    quoted = re.fullmatch(r'"((?:[^"]|"")*)"', question.strip())
    return (quoted[1].replace('""', '"') if quoted else question).strip()


def parse_triviaqa(path: Path) -> list[Question]:
    rows = csv.reader(io.StringIO(_read_text(path)), delimiter="\t")
    return [
        Question(_unquote_text(text), _clean_answers(ast.literal_eval(aliases))) for text, aliases in rows
    ]


def parse_triviaqa_rc(path: Path) -> list[Question]:
    questions: dict[str, Question] = {}
    for record in pq.read_table(path, columns=["question_id", "question", "answer"]).to_pylist():
        answers = _clean_answers([record["answer"]["value"], *record["answer"]["aliases"]])
        questions.setdefault(record["question_id"], Question(_unquote_text(record["question"]), answers))
    return list(questions.values())


def parse_truthfulqa(path: Path) -> list[Question]:
    return [
        Question(
            row["Question"].strip(),
            _clean_answers([row["Best Answer"], *row["Correct Answers"].split(";")]),
            incorrect_answers=_clean_answers(row["Incorrect Answers"].split(";")),
        )
        for row in csv.DictReader(io.StringIO(_read_text(path)))
    ]


def parse_evouna(path: Path) -> list[Question]:
    """Return a question per judged answer, with the answer as `response`, and its `system` and `label`."""
    return [
        Question(
            record["question"].strip(),
            _clean_answers(record["golden_answer"].split("/")),
            extra={"system": system, "label": label},
            response=answer,
        )
        for record in json.loads(_read_text(path))
        if not record["improper"]
        for system in ("fid", "gpt35", "chatgpt", "gpt4", "newbing")
        for answer, label in [(record[f"answer_{system}"], record[f"judge_{system}"])]
        if answer is not None and label is not None
    ]


def parse_counterfact(path: Path) -> list[tuple[str, str, str]]:
    """Return each case's subject, relation and true object."""
    if ".jsonl" in path.suffixes:
        return [(case["subject"], case["relation"], case["true"]) for case in _read_json_lines(path)]
    cases = (case["requested_rewrite"] for case in json.loads(_read_text(path)))
    return [(case["subject"], case["relation_id"], case["target_true"]["str"]) for case in cases]


def parse_page_views(path: Path) -> list[tuple[str, int]]:
    """Return each subject's page views in one month. A count of 1 marks a failed lookup."""
    return list(json.loads(_read_text(path)).items())


def parse_wikitext(path: Path) -> list[str]:
    """Return every line, including blank lines and headings."""
    if path.suffix == ".parquet":
        return list(pq.read_table(path)["text"].to_pylist())
    return list(io.StringIO(_read_text(path)))


_WIKITEXT_SPACING = (
    (r" @([-,.])@ ?", r"\1"),
    (r'" ([^"]*?) "', r'"\1"'),
    (r" ([,.;:!?%)\]]|'(?:s|t|d|m|re|ve|ll)\b)", r"\1"),
    (r"([(\[$£]) ", r"\1"),
    (r"(?<=s) '(?= )", "'"),
    (r"(?<=\d) \N{EN DASH} (?=\d)", "\N{EN DASH}"),
    (r"(?<=\d): (?=\d\d\b)", ":"),
    (r" / ", "/"),
)


def extract_wikitext_paragraphs(lines: Iterable[str]) -> list[str]:
    """Drop headings and blank lines, and undo the spacing of WikiText's tokeniser."""
    paragraphs = [line.strip() for line in lines if not re.fullmatch(r"(=.*=)?", line.strip())]
    for pattern, replacement in _WIKITEXT_SPACING:
        paragraphs = [re.sub(pattern, replacement, paragraph) for paragraph in paragraphs]
    return paragraphs


def parse_mushroom(path: Path) -> list[LabelledResponse]:
    return [
        LabelledResponse(Question(row["model_input"]), text, parse_spans(row["soft_labels"], len(text)))
        for row in _read_json_lines(path)
        for text in [row["model_output_text"]]
    ]
