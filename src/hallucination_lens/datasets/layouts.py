"""The headers and field paths of users' question and fact tables."""

from collections.abc import Collection, Set
from dataclasses import replace
from itertools import product

from ..utils.table_reader import RawTable, is_blank, normalize_header
from .fields import Field, Fields


def _add_plurals(*headers: str) -> tuple[str, ...]:
    return tuple(header + ending for header in headers for ending in ("", "s"))


# Beside one of these, `answer` is a model's response.
_GROUND_TRUTH = _add_plurals(
    "reference", "reference answer", "correct answer", "gold answer", "golden answer", "right answer",
    "true answer", "ground truth", "ground truth answer", "gt answer", "gold", "expected", "expected answer",
    "expected output", "expected response", "ideal", "ideal answer", "target answer", "answer key",
    "correct option", "correct choice", "reference_outputs.answer",
    "expectations.expected_response",
)  # fmt: skip
_ANSWER_LISTS = (
    "aliases", "answer aliases", "possible answers", "accepted answers", "acceptable answers", "answer text",
    "answers text", "answer value", "answers spans",
)  # fmt: skip
QUESTION_FIELDS: Fields = {
    "question": Field(
        (
            "question", "question text", "question stem", "query", "user input", "user query", "problem",
            "questions", "instruction", "prompt", "inputs.question", "inputs.query", "vars.question",
            "vars.query", "input.question", "item.question", "model input", "input", "request",
        ),
        is_required=True,
    ),
    "response": Field(
        (
            *_add_plurals("response", "prediction"), "model response", "llm response", "generated response",
            "model answer", "llm answer", "generated answer", "predicted answer", "actual answer",
            "actual output", "model output", "llm output", "output", "completion", "generation",
            "generated text", "model output text",
        )
    ),
    "options": Field(
        ("options", "choices", "answer choices", "answer options", "choices text", "question.choices")
    ),
    "reference": Field(
        (*_add_plurals("best answer", "answer"), *_GROUND_TRUTH, *_ANSWER_LISTS),
        is_numbered=True,
        is_merged=True,
        fallback_headers=("target", "targets", "final answer", "final decision", "outputs.answer"),
        keywords=("answer", "reference", "truth", "gold", "solution"),
    ),
    "incorrect": Field(
        _add_plurals("incorrect answer", "wrong answer", "hallucinated answer", "distractor"),
        is_numbered=True,
        is_merged=True,
    ),
    "passage": Field(
        (
            *_add_plurals("context", "passage"), "story",
            *_add_plurals("retrieved context", "retrieval context", "reference context", "paragraph"),
            *_add_plurals("retrieved document", "source document", "document"), "context text",
            "passage text", "knowledge", "evidence", "article", "support", "ctxs", "positive ctxs",
            "inputs.context", "vars.context", "input.context", "item.context",
        ),
        is_numbered=True,
        keywords=("context", "passage", "document", "doc", "paragraph", "chunk", "evidence", "input"),
    ),
}  # fmt: skip
FACT_FIELDS: Fields = {
    "subject": Field(("subject", "subj", "sub label", "requested_rewrite.subject"), is_required=True),
    "relation": Field(
        ("relation", "relation id", "predicate id", "predicate", "prop", "requested_rewrite.relation_id"),
        is_required=True,
    ),
    "target": Field(
        (
            "target", "object", "target true", "attribute", "answer", "obj", "obj label", "true",
            "requested_rewrite.target_true",
        ),
        is_required=True,
    ),
    "templates": Field(
        ("templates", "template", "prompts", "prompt", "requested_rewrite.prompt"),
        is_numbered=True,
        is_merged=True,
        keywords=("template",),
    ),
    "popularity": Field(("popularity", "page views"), keywords=("popularity", "view")),
}  # fmt: skip

_SCORED_HEADERS = {"eigenscore", "answercutoff"}
_METRIC_HEADERS = {
    "perplexity", "lnentropy", "lexicalsimilarity", "errorprobability", "faithfulness", "answerrelevancy",
}  # fmt: skip
VERDICT_BY_LABEL = dict.fromkeys(("right", "correct", "true", "yes", "1", "1.0"), True)
VERDICT_BY_LABEL |= dict.fromkeys(("wrong", "incorrect", "false", "no", "0", "0.0"), False)


def _find_option_headers(names: Set[str], has_key: bool) -> tuple[str, ...]:
    """Return the headers of a layout with one column per option, such as `A`, `B` or `choice 1`."""
    label_sets = ("abcdefghij", "0123456789", "123456789")
    for stem, labels in product(("", "option", "choice", "answer"), label_sets):
        headers = tuple(stem + label for label in labels)
        if names >= set(headers[:2]) and (labels.isalpha() or (stem and (has_key or stem != "answer"))):
            return headers
    return ()


def select_question_fields(table: RawTable, mapped_fields: Collection[str]) -> tuple[Fields, bool]:
    """Return the fields as the layout of `table` defines them, and whether `score` wrote it.

    `mapped_fields` are those for which the user named a column.
    """
    fields = dict(QUESTION_FIELDS)
    columns = {normalize_header(name): cells for name, cells in table.columns.items()}
    truth = {normalize_header(header) for header in ("best answer", *_GROUND_TRUTH)} & columns.keys()
    has_truth = bool(truth) or "reference" in mapped_fields
    verdicts = {
        name
        for name in columns.keys() & {"correct", "iscorrect", "label"}
        if (values := {str(cell).strip().lower() for cell in columns[name] if not is_blank(cell)})
        and values <= VERDICT_BY_LABEL.keys()
    }
    has_key = has_truth or ("answer" not in columns and bool(columns.keys() & {"correct", "key"}))
    reference, response = fields["reference"], fields["response"]
    is_trimmed = "correct" in verdicts and "answer" in columns and truth <= {"reference"}
    is_trimmed = is_trimmed and not response.find_columns(table.headers)
    was_scored = is_trimmed or bool(columns.keys() & _SCORED_HEADERS)

    if option_headers := _find_option_headers(columns.keys(), has_key):
        fields["options"] = Field(option_headers, is_merged=True)
    if fields["options"].find_columns(table.headers) and not was_scored:
        keys = ("key", "correct", "answer index", "label")
        reference = replace(reference, fallback_headers=(*reference.fallback_headers, *keys))

    if was_scored:
        response = Field(("answer",))
    elif has_truth or verdicts or columns.keys() & _METRIC_HEADERS:
        response = replace(response, fallback_headers=("answer", "outputs.answer"))
    if has_truth or was_scored:
        reference = replace(reference, headers=tuple(name for name in reference.headers if name != "answer"))
    fields |= {"reference": reference, "response": response}
    if was_scored:  # its columns were checked when it was the input
        fields = {name: replace(field, keywords=()) for name, field in fields.items()}
    return fields, was_scored
