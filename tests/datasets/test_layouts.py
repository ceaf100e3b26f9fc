"""Question files in the layouts of public data sets and evaluation tools."""

import json

import numpy as np
import pandas as pd
import pytest

from hallucination_lens.datasets import load_text
from hallucination_lens.datasets.items import Question
from hallucination_lens.datasets.readers import read_facts, read_question_table, read_questions
from hallucination_lens.errors import LensError
from hallucination_lens.utils.table_writer import SUFFIXES, write_table

TEXT = "Which river flows through Cairo?"
FIRST, SECOND = "Cairo is in Egypt.", "The Nile crosses it."
JOINED, TITLED = f"{FIRST}\n\n{SECOND}", f"Cairo\n{FIRST}\n\nNile\n{SECOND}"
RIVERS = ["Congo", "Nile", "Niger"]


def build_question(answers=("Nile",), context=None, **fields):
    return Question(TEXT, answers, context, **fields)


LAYOUTS = {
    "ragas 0.1": (
        {"question": TEXT, "contexts": [FIRST, SECOND], "answer": "Congo", "ground_truth": "Nile"},
        build_question(context=JOINED, response="Congo"),
    ),
    "ragas without references": (
        {"question": TEXT, "contexts": [FIRST], "answer": "Congo", "faithfulness": 0.5},
        build_question((), FIRST, response="Congo"),
    ),
    "ragas 0.2": (
        {"user_input": TEXT, "retrieved_contexts": [FIRST, SECOND], "response": "Congo", "reference": "Nile"},
        build_question(context=JOINED, response="Congo"),
    ),
    "deepeval": (
        {"input": TEXT, "actual_output": "Congo", "expected_output": "Nile", "retrieval_context": [FIRST]},
        build_question(context=FIRST, response="Congo"),
    ),
    "langsmith": ({"inputs": {"question": TEXT}, "outputs": {"answer": "Nile"}}, build_question()),
    "numbered passages": (
        {"query": TEXT, "expected": "Nile", "context 1": FIRST, "context 2": SECOND},
        build_question(context=JOINED),
    ),
    "similar headers": (
        {"query": TEXT, "ideal": "Nile", "history": "none", "passage_id": 7, "has_context": False},
        build_question(),
    ),
    "popqa": (
        {"question": TEXT, "s_aliases": '["al-Qahira"]', "possible_answers": '["Nile", "Neilos"]'},
        build_question(("Nile", "Neilos")),
    ),
    "simpleqa": ({"metadata": {"topic": "Rivers"}, "problem": TEXT, "answer": "Nile"}, build_question()),
    "halueval": (
        {"knowledge": FIRST, "question": TEXT, "right_answer": "Nile", "hallucinated_answer": "Congo"},
        build_question(context=FIRST, incorrect_answers=("Congo",)),
    ),
    "squad": (
        {"context": FIRST, "question": TEXT, "answers": {"text": ["Nile"], "answer_start": [4]}},
        build_question(context=FIRST),
    ),
    "triviaqa": (
        {"Question": TEXT, "Answer": {"Aliases": ["Neilos", "Nile"], "Value": "Nile"}},
        build_question(("Nile", "Neilos")),
    ),
    "hotpotqa": (
        {"question": TEXT, "answer": "Nile", "context": [["Cairo", [FIRST]], ["Nile", [SECOND]]]},
        build_question(context=TITLED),
    ),
    "hotpotqa on the hub": (
        {"question": TEXT, "context": {"title": ["Cairo", "Nile"], "sentences": [[FIRST], [SECOND]]}},
        build_question((), TITLED),
    ),
    "dpr": (
        {"question": TEXT, "ctxs": [{"title": "Cairo", "text": FIRST}, {"title": "Nile", "text": SECOND}]},
        build_question((), TITLED),
    ),
    "ms marco": (
        {"query": TEXT, "answers": ["Nile"], "passages": {"passage_text": [FIRST, SECOND], "url": ["", ""]}},
        build_question(context=JOINED),
    ),
    "drop": (
        {"passage": FIRST, "question": TEXT, "answers_spans": {"spans": ["Nile"], "types": ["span"]}},
        build_question(context=FIRST),
    ),
    "gsm8k": ({"question": TEXT, "answer": "3 * 400 = 1,200; so\n#### 1,200"}, build_question(("1,200",))),
    "mmlu": ({"question": TEXT, "choices": RIVERS, "answer": 1}, build_question()),
    "mmlu-pro": ({"question": TEXT, "options": RIVERS, "answer": "B", "answer_index": 1}, build_question()),
    "arc": (
        {"question": TEXT, "choices": {"text": RIVERS, "label": ["1", "2", "3"]}, "answerKey": "2"},
        build_question(),
    ),
    "arc official": (
        {"question": {"stem": TEXT, "choices": [{"label": "B", "text": "Nile"}]}, "answerKey": "B"},
        build_question(),
    ),
    "medqa": ({"question": TEXT, "options": {"A": "Congo", "B": "Nile"}, "answer": "Nile"}, build_question()),
    "lettered columns": ({"question": TEXT, "A": "Congo", "B": "Nile", "answer": "(b)"}, build_question()),
    "numbered options": (
        {"question": TEXT, "option 1": "Nile", "option 2": "Congo", "correct": 1},
        build_question(),
    ),
    "options and key": (
        {"question": TEXT, "answer 1": "Congo", "answer 2": "Nile", "correct answer": "Nile"},
        build_question(),
    ),
    "brackets": ({"question": TEXT, "answer": "P(A|f(B); C)"}, build_question(("P(A|f(B); C)",))),
    "prose": (
        {"question": TEXT, "reference": "It is the Nile, of course; it flows north."},
        build_question(("It is the Nile, of course; it flows north.",)),
    ),
    "quoted separator": ({"question": TEXT, "answers": ["a|b", "-x"]}, build_question(("a|b", "-x"))),
}  # fmt: skip


def write_file(directory, name, content):
    (directory / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return directory / name


def assert_output_reads_back(table, directory):
    texts = [question.text for question in table.questions]
    output = pd.DataFrame({"question": texts, "answer": "=1+1", "answer_cut_off": False})
    for suffix in SUFFIXES:
        write_table(output.join(table.input_columns), directory / f"output{suffix}")
        again = read_question_table(directory / f"output{suffix}")
        assert again.was_scored
        assert again.questions == [Question(**vars(q) | {"response": "=1+1"}) for q in table.questions]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_layout_gives_the_same_question_in_every_format_and_reads_back(layout, tmp_path):
    record, expected = LAYOUTS[layout]
    frame = pd.DataFrame([record])
    sources = [frame, write_file(tmp_path, "q.jsonl", json.dumps(record))]
    sources.append(write_file(tmp_path, "repr.csv", frame.to_csv(index=False)))
    if layout != "hotpotqa":  # Parquet has no lists of mixed types
        frame.to_parquet(tmp_path / "q.parquet")
        arrays = pd.read_parquet(tmp_path / "q.parquet")
        sources += [
            tmp_path / "q.parquet",
            arrays,
            write_file(tmp_path, "np.csv", arrays.to_csv(index=False)),
        ]
    for source in sources:
        assert read_questions(source) == [expected]
    for source in (sources[1], sources[-1]):
        assert_output_reads_back(read_question_table(source), tmp_path)


@pytest.mark.parametrize("orient", ["records", "columns", "index", "table"])
def test_every_pandas_json_orientation_is_read(orient, tmp_path):
    frame = pd.DataFrame({"question": ["Who?", "When?"], "answer": ["Ann", "May"]})
    path = write_file(tmp_path, "q.json", frame.to_json(orient=orient))
    assert read_questions(path) == [Question("Who?", ("Ann",)), Question("When?", ("May",))]


def test_nested_records_inherit_their_passage(tmp_path):
    paragraphs = [
        {
            "context": FIRST,
            "qas": [{"question": "Where?", "answers": [{"text": "Egypt"}]}, {"question": "Why?"}],
        },
        {"context": "Unused.", "qas": []},
        {"context": SECOND, "qas": [{"question": "What?", "answers": []}]},
    ]
    document = {"version": 2, "data": [{"title": "Cairo", "paragraphs": paragraphs}]}
    table = read_question_table(write_file(tmp_path, "q.json", json.dumps(document)))
    assert table.questions == [
        Question("Where?", ("Egypt",), FIRST),
        Question("Why?", (), FIRST),
        Question("What?", (), SECOND),
    ]
    assert table.input_columns["title"].tolist() == ["Cairo"] * 3
    assert_output_reads_back(table, tmp_path)


def test_a_json_string_is_one_reference(tmp_path):
    lines = "\n".join(json.dumps({"question": TEXT, "answer": text}) for text in ("a|b; c", "[0, 1]"))
    table = read_question_table(write_file(tmp_path, "q.jsonl", lines))
    assert [question.answers for question in table.questions] == [("a|b; c",), ("[0, 1]",)]
    assert_output_reads_back(table, tmp_path)


def test_columns_name_headers_and_paths(tmp_path):
    record = {"Frage": TEXT, "question": "7", "meta": {"hits": [{"body": FIRST}, {"body": SECOND}]}}
    record |= {"Lösung": "Nile", "context": "unrelated", "answer": "Congo"}
    columns = {"question": "frage", "reference": "Lösung", "passage": "meta.hits.body", "response": ""}
    table = read_question_table(write_file(tmp_path, "q.json", json.dumps([record])), columns)
    assert table.questions == [build_question(context=JOINED)]
    assert table.describe() == [
        "Columns read: question = 'Frage'; reference = 'Lösung'; passage = 'meta.hits.body'.",
        "Columns ignored, and copied to the output: 'question', 'context', 'answer'.",
    ]
    assert_output_reads_back(table, tmp_path)
    facts = pd.DataFrame([{"land": "Peru", "relation": "capital", "stadt": "Lima"}])
    assert read_facts(facts, {"subject": "land", "target": "stadt"})[0].target == "Lima"


@pytest.mark.parametrize(
    ("cells", "columns", "message"),
    [
        ({}, {"referenz": "question"}, "unknown field 'referenz'. The fields are question"),
        ({}, {"reference": "gold"}, "no column 'gold' for the reference"),
        ({}, {"question": "frage"}, "required columns .'frage'"),
        ({"human_answer": "Nile"}, {}, "'human_answer' may hold the reference"),
        ({"goldPassages": FIRST}, {}, "'goldPassages' may hold the passage"),
        ({"answer": "{'city': 'Cairo'}"}, {}, "row 1: expected text"),
        ({"answer": str(np.array(["a"] * 2000))}, {}, "row 1: .* is malformed"),
        ({"context": [{"body": FIRST}]}, {}, "row 1: the passage .* has no 'text'"),
        ({"choices": RIVERS, "answer": "E"}, {}, "do not all name an option"),
        ({"choices": RIVERS, "answer": "AC"}, {}, "do not all name an option"),
        ({"choices": ["1", "2", "3"], "answer": 2}, {}, "as text or as index from 0"),
        ({"A": "Congo", "B": "Nile", "answer": 1}, {}, "as index from 0 or as index from 1"),
    ],
)
def test_ambiguous_columns_are_refused(cells, columns, message):
    with pytest.raises(LensError, match=message):
        read_questions(pd.DataFrame([{"question": TEXT, **cells}]), columns)


def test_one_key_convention_holds_for_all_rows():
    frame = pd.DataFrame({"question": ["x?", "y?"], "choices": [["1", "2", "3"], RIVERS], "answer": [2, 3]})
    assert [question.answers for question in read_questions(frame)] == [("2",), ("Niger",)]
    assert [question.answers for question in read_questions(frame, {"options": ""})] == [("2",), ("3",)]


@pytest.mark.parametrize(
    ("header", "cell", "response", "was_scored"),
    [
        ("answer_cut_off", "False", "Congo", True),
        ("correct", "True", "Congo", True),
        ("label", "wrong", "Congo", False),
        ("label", "geography", None, False),
    ],
)
def test_a_judged_answer_is_no_reference(header, cell, response, was_scored):
    table = read_question_table(pd.DataFrame([{"question": TEXT, "answer": "Congo", header: cell}]))
    assert table.questions == [build_question(() if response else ("Congo",), response=response)]
    assert table.was_scored == was_scored
    assert table.questions[0].id == Question(TEXT).id


def test_reading_undoes_the_formula_escape(tmp_path):
    texts = [
        "-5 + 3 = ?",
        "=A1",
        "@home",
        "'-ing' marks what?",
        "''=x",
        "- the dogs' bowl",
        "'Tis",
        "-5",
        "'-5",
    ]
    table = read_question_table(
        write_file(
            tmp_path, "q.json", json.dumps([{"question": t, "answer": t, "context": t} for t in texts])
        )
    )
    assert table.questions == [Question(text, (text,), text) for text in texts]
    assert_output_reads_back(table, tmp_path)
    trimmed = write_file(tmp_path, "q.csv", "question\n'-5 + 3 = ?\n'-ing' marks what?\n")
    assert [question.text for question in read_questions(trimmed)] == ["-5 + 3 = ?", "'-ing' marks what?"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_excel_encodings_are_detected(encoding, tmp_path):
    path = write_file(tmp_path, "q.txt", "question\tanswer\r\nOù est Nîmes ?\tÀ l’ouest\r\n".encode(encoding))
    table = read_question_table(path)
    assert table.questions == [Question("Où est Nîmes ?", ("À l’ouest",))]
    assert any("cp1252" in line for line in table.describe()) == (encoding == "cp1252")
    assert load_text(path)[1].startswith("Où est Nîmes")


def test_an_explicit_encoding_is_used(tmp_path):
    path = write_file(tmp_path, "q.csv", "question\nGdzie leży Łódź?\n".encode("cp1250"))
    assert read_questions(path, encoding="cp1250") == [Question("Gdzie leży Łódź?")]
    with pytest.raises(LensError, match="unknown encoding: latin-99"):
        read_questions(path, encoding="latin-99")


def test_a_title_that_is_a_synonym_is_not_the_header(tmp_path):
    path = write_file(tmp_path, "q.csv", "Questions\n\nquery;expected\nWho?;Ann\n")
    assert read_questions(path) == [Question("Who?", ("Ann",))]


def test_the_file_is_read_once(tmp_path):
    path = write_file(tmp_path, "q.csv", "question,answer,id\nWho?,Ann,1\nWhen?,May,2\n")
    table = read_question_table(path)
    path.unlink()
    assert table.input_columns.to_dict("list") == {"reference": ["Ann", "May"], "id": ["1", "2"]}


def test_earlier_questions_inside_a_record_are_not_rows(tmp_path):
    lines = [json.dumps({"query": text, "history": [{"question": "Earlier?"}]}) for text in ("Who?", "Why?")]
    path = write_file(tmp_path, "q.jsonl", "\n".join(lines))
    assert read_questions(path) == [Question("Who?"), Question("Why?")]


def test_an_empty_answer_in_an_output_is_a_response(tmp_path):
    path = write_file(tmp_path, "q.csv", "question,answer,answer_cut_off,label\nWho?,,False,wrong\n")
    assert read_questions(path)[0].response == ""


def test_label_column_is_reported_as_read_only_for_the_labels_grader():
    table = read_question_table([{"question": TEXT, "response": "Nile", "Label": "right"}])
    assert table.describe()[1] == "Columns ignored, and copied to the output: 'Label'."
    assert table.describe(reads_labels=True) == [
        "Columns read: question = 'question'; response = 'response'; label = 'Label'."
    ]
