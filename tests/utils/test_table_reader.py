"""Tables in memory, against the same rows in a file."""

import json

import datasets
import pytest

import hallucination_lens as hl

ROWS = [
    {
        "question": "Why?",
        "context": "So.",
        "answers": {"text": ["007", "a|b"], "answer_start": [0, 1]},
        "n": 1,
    },
    {"question": "How?", "context": "Thus.", "answers": {"text": ["NA"], "answer_start": [2]}, "n": 2},
]


@pytest.mark.parametrize(
    "convert",
    [
        list,
        iter,
        datasets.Dataset.from_list,
        lambda rows: datasets.Dataset.from_list(rows[::-1]).select([1, 0]).with_format("numpy"),
        lambda rows: datasets.Dataset.from_list(rows).to_iterable_dataset(),
    ],
)
def test_records_equal_a_file(convert, tmp_path):
    (tmp_path / "rows.json").write_text(json.dumps(ROWS))
    questions, expected = hl.read_questions(convert(ROWS)), hl.read_questions(tmp_path / "rows.json")
    assert [question.answers for question in questions] == [("007", "a|b"), ("NA",)]
    assert [question.id for question in questions] == [question.id for question in expected]


def test_facts_are_read_from_records():
    rows = [{"subject": "Peru", "relation": "capital", "target": "Lima", "templates": ["Peru has"]}]
    assert hl.read_facts(datasets.Dataset.from_list(rows))[0].target == "Lima"


def test_other_objects_are_rejected():
    splits = datasets.DatasetDict(test=datasets.Dataset.from_list(ROWS))
    for message, table in {
        "one split": splits,
        "is empty": [],
        "row 1": ["Why?"],
        "Expected a path": 3,
    }.items():
        with pytest.raises(hl.LensError, match=message):
            hl.read_questions(table)
