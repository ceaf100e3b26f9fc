import datetime
import json

import openpyxl
import pandas as pd
import pytest

from hallucination_lens.datasets.items import Fact, Question
from hallucination_lens.datasets.readers import read_facts, read_questions
from hallucination_lens.datasets.templates import get_templates
from hallucination_lens.errors import LensError

FRAME = pd.DataFrame(
    {
        "question": ["In short, who?", 'Whose "café"?', "Which?", "Which?"],
        "answers": ["007|Bond", "NA", "None", "1945"],
        "passage": ["", "One; two.\nThree.", "", ""],
        "Topic": ["a", "b", "c", "d"],
    }
)
QUESTIONS = [
    Question("In short, who?", ("007", "Bond")),
    Question('Whose "café"?', ("NA",), "One; two.\nThree."),
    Question("Which?", ("None",)),
    Question("Which?", ("1945",), occurrence=1),
]
CSV = FRAME.to_csv(index=False, lineterminator="\n")


@pytest.fixture
def write_file(tmp_path):
    def write(content, name="input.csv"):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return tmp_path / name

    return write


@pytest.fixture
def write_workbook(tmp_path):
    """Save sheets of rows, in which a cell is a value or a (value, number format) pair."""

    def write(*sheets):
        workbook = openpyxl.Workbook()
        for sheet_rows in sheets:
            sheet = workbook.create_sheet()
            for row, cells in enumerate(sheet_rows, 1):
                for column, cell in enumerate(cells, 1):
                    value, number_format = cell if isinstance(cell, tuple) else (cell, "General")
                    sheet.cell(row, column, value).number_format = number_format
        workbook.save(tmp_path / "input.xlsx")
        return tmp_path / "input.xlsx"

    return write


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("clean.csv", CSV),
        ("windows.CSV", "\ufeff" + CSV.replace("\n", "\r\n")),
        ("semicolons.csv", "sep=;\n" + FRAME.to_csv(index=False, sep=";")),
        ("tabs.tsv", FRAME.to_csv(index=False, sep="\t")),
        ("title.csv", "My questions, 2024\n\n" + CSV + ",,,\n\n"),
        ("headers.csv", CSV.replace("question,answers,passage", " QUESTION , Reference_Answers,Context")),
        ("pasted.csv", CSV.replace("In short", " In\N{NO-BREAK SPACE}short")),
        ("fenced.csv", f"```csv\n{CSV}```\n"),
        ("metadata.csv", "Prompt,version 2\n" + CSV),
        ("settings.json", json.dumps({"version": 1, "questions": FRAME.to_dict("records")})),
        ("margin.csv", FRAME.set_axis([""] * 4).to_csv()),
        ("list.json", FRAME.to_json(orient="records", indent=2)),
        ("wrapped.json", json.dumps({"version": 1, "data": FRAME.to_dict("records")})),
        ("lines.jsonl", FRAME.to_json(orient="records", lines=True).replace("}\n", "}\n\n")),
    ],
    ids=lambda value: value[:16],
)
def test_text_files_give_the_same_questions(write_file, name, text):
    questions = read_questions(write_file(text, name))
    assert questions == QUESTIONS
    assert [question.extra for question in questions] == [{"Topic": topic} for topic in "abcd"]


def test_frames_parquet_and_xlsx_give_the_same_questions(tmp_path):
    FRAME.assign(answers=FRAME.answers.str.split("|")).to_parquet(tmp_path / "input.parquet")
    FRAME.to_excel(tmp_path / "input.xlsx", index=False, startrow=2, startcol=1)
    parquet = tmp_path / "input.parquet"
    for table in (
        FRAME,
        FRAME.set_index("question"),
        parquet,
        pd.read_parquet(parquet),
        tmp_path / "input.xlsx",
    ):
        assert read_questions(table) == QUESTIONS


@pytest.mark.parametrize(
    "cell",
    [
        "Ann, Jr.|O'Hara",
        "Ann, Jr.; O'Hara;",
        "Ann, Jr.\nO'Hara",
        '["Ann, Jr.", "O\'Hara"]',
        "['Ann, Jr.', \"O'Hara\"]",
        "['Ann, Jr.' \"O'Hara\"]",
        {"value": "Ann, Jr.", "aliases": ["O'Hara"]},
    ],
)
def test_a_cell_is_split_into_references(cell):
    assert read_questions(pd.DataFrame([{"question": "Who?", "answer": cell}]))[0].answers == (
        "Ann, Jr.",
        "O'Hara",
    )


def test_numbered_reference_columns_are_merged(write_file):
    questions = read_questions(write_file("question,Answer 1,Answer 2\nWho?,Ann,Annie\nWhen?,May\n"))
    assert [question.answers for question in questions] == [("Ann", "Annie"), ("May",)]


def test_a_single_column_keeps_its_commas(write_file):
    assert read_questions(write_file('question\nSo, who?\n"Well, why?"\n')) == [
        Question("So, who?"),
        Question("Well, why?"),
    ]


def test_numbers_are_kept_as_typed(write_file, write_workbook):
    frame = pd.DataFrame({"question": ["When?", "Why?"], "answer": [1945, None]})
    assert [question.answers for question in read_questions(frame)] == [("1945",), ()]
    lines = write_file('{"question": "How much?", "answer": [1.50, 0, "a;b"]}', "input.jsonl")
    assert read_questions(lines)[0].answers == ("1.50", "0", "a;b")
    cells = [1945, (7, "000"), (1.5, "0.00"), (0.05, "0%"), "=x"]
    sheet = write_workbook([["Notes"]], [["question", "answer"], *(["What?", cell] for cell in cells)])
    assert [question.answers[0] for question in read_questions(sheet)] == ["1945", "007", "1.50", "5%", "=x"]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("input.csv", "", "is empty"),
        ("input.json", "[]", "is empty"),
        ("input.csv", "question,answer\n", "no rows"),
        ("input.csv", "qestion,answer\nWho?,Ann\n", "required columns .'question'.*qestion"),
        ("input.csv", "question,anwser\nWho?,Ann\n", "'anwser' looks like a misspelling of 'answer'"),
        ("input.csv", "question,Question\nWho?,Why?\n", "two columns"),
        ("input.csv", "question,answer\nWho?,Ann\n\n,Bob\n", "line 4: the question is empty"),
        ("input.csv", "question,answer\nSo, who?,Ann\n", "line 2: more cells"),
        ("input.csv", 'question,answer\n"Who?,Ann\nWhy?,Rain\n', "line 2: .*quotation mark"),
        ("input.csv", "question,answer\nWho?,Ann\nquestion,answer\n", "line 3: the header is repeated"),
        ("input.csv", "```csv\nquestion\nWho?\n```\nEnjoy!", "line 4: a Markdown code fence"),
        (
            "input.csv",
            "question\n東京はどこの首都ですか?\n".encode("shift_jis"),
            "cannot be decoded.*--encoding",
        ),
        ("input.jsonl", '{"question": "Who?"}\n{"question": \n', "line 3"),
        ("input.jsonl", '{"question": "Who?"}\n"Why?"\n', "line 2: expected an object"),
        ("input.json", '[{"question": ["Who?", "Why?"]}]', "record 1: the question is a list"),
        ("input.xlsx", "question\nWho?\n", "cannot be read"),
        ("input.parquet", "question\nWho?\n", "cannot be read"),
        ("input.doc", "question\nWho?\n", "unknown file type"),
    ],
)
def test_bad_files_name_the_file_row_and_cause(write_file, name, content, message):
    with pytest.raises(LensError, match=f"{name}.*{message}"):
        read_questions(write_file(content, name))


def test_ambiguous_workbooks_are_refused(write_workbook):
    table = [["question", "answer"], ["What share?", (datetime.date(2024, 1, 2), "d-mmm")]]
    with pytest.raises(LensError, match=r"row 2: .*stored as a date"):
        read_questions(write_workbook(table))
    with pytest.raises(LensError, match="each hold a table"):
        read_questions(write_workbook(table, table))


def test_oversized_and_missing_files_raise(write_file, monkeypatch, tmp_path):
    assert len(read_questions(write_file("question\n" + "x" * 500_000))[0].text) == 500_000
    with pytest.raises(LensError, match=r"line 2: .*1,000,000 characters"):
        read_questions(write_file("question\n" + "x" * 1_000_001))
    with pytest.raises(LensError, match="no such file"):
        read_questions(tmp_path / "absent.csv")
    monkeypatch.setattr("hallucination_lens.utils.files.MAX_FILE_BYTES", 10)
    with pytest.raises(LensError, match="more than the limit"):
        read_questions(write_file(CSV))


def test_facts_get_the_projects_templates_unless_they_have_their_own(write_file):
    text = "Subject;Relation;Object;Templates\nPeru;p36;Lima;\nPeru;p36;Lima;\nMali;Capital;Bamako;\n"
    assert read_facts(write_file(text + "Emma;author;Austen;{subject} is by|The author of {} is\n")) == [
        Fact("Peru", "p36", "Lima", get_templates("P36")),
        Fact("Peru", "p36", "Lima", get_templates("P36"), occurrence=1),
        Fact("Mali", "Capital", "Bamako", get_templates("P36")),
        Fact("Emma", "author", "Austen", ("{subject} is by", "The author of {subject} is")),
    ]


def test_facts_are_read_in_the_formats_of_jiang_et_al_and_counterfact(write_file):
    triple = {"relation_id": "P36", "subject": "Peru"}
    authors = {"case_id": 1, **triple, "target": "Lima", "prompts": ["Peru is run from"]}
    rewrite = {
        **triple,
        "prompt": "{} is run from",
        "target_true": {"str": "Lima"},
        "target_new": {"str": "Oslo"},
    }
    for record in (authors, {"case_id": 1, "requested_rewrite": rewrite}):
        facts = read_facts(write_file(json.dumps([record]), "input.json"))
        assert facts == [Fact("Peru", "P36", "Lima", ("{subject} is run from",))]


def read_peru_fact(**cells):
    return read_facts(pd.DataFrame([{"subject": "Peru", "relation": "P36", "target": "Lima", **cells}]))[0]


@pytest.mark.parametrize(
    ("typed", "views"),
    [
        (0, 0),
        (1.234, 1.234),
        ("0.125", 0.125),
        ("5e4", 50_000),
        ("1,200,000", 1_200_000),
        ("52 000", 52_000),
        ("n/a", None),
    ],
)
def test_popularity_is_parsed_as_a_count(typed, views):
    assert read_peru_fact(popularity=typed).popularity == views


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        ({"relation": "author"}, "'author' has no templates"),
        ({"templates": "Its capital is"}, "holds neither"),
        ({"target": None}, "target is empty"),
        ({"popularity": "1.234"}, "two ways"),
        ({"popularity": "many"}, "not a count"),
        ({"popularity": -1}, "not a count"),
    ],
)
def test_invalid_facts_raise_with_their_row(cells, message):
    with pytest.raises(LensError, match=f"row 1: .*{message}"):
        read_peru_fact(**cells)


def test_other_counts_decide_a_thousands_separator(write_file):
    def read_popularities(*cells):
        lines = "".join(f"Peru;P36;Lima;{cell}\n" for cell in cells)
        return [
            fact.popularity for fact in read_facts(write_file("subject;relation;target;popularity\n" + lines))
        ]

    assert read_popularities("52,000", "310", "") == [52_000, 310, None]
    assert read_popularities("52.000", "1.200.000") == [52_000, 1_200_000]
    with pytest.raises(LensError, match="two ways"):
        read_popularities("1.234", "7", "0.5")
