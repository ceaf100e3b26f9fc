from dataclasses import replace

from hallucination_lens.datasets.items import Fact, Question, assign_occurrence_indices
from hallucination_lens.utils.hashing import compute_digest


def test_ids_are_pinned_because_stored_results_join_on_them():
    assert Question("Why?", context="A story.").id == compute_digest("A story.", "Why?", 0)
    assert Fact("Canada", "P36", "Ottawa").id == compute_digest("Canada", "P36", "Ottawa", 0)


def test_a_questions_id_ignores_its_references_and_other_columns():
    question = Question("Why?")
    assert replace(question, answers=("Because",), extra={"topic": "x"}).id == question.id
    assert len({question, replace(question, extra={"topic": "x"})}) == 1


def test_questions_are_grouped_by_passage():
    assert Question("Who?", context="One.").group == Question("Why?", context="One.").group
    assert Question("Who?", context="One.").group != Question("Who?", context="Two.").group
    assert Question("Who?").group == Question("Who?").id


def test_repeats_are_numbered_within_their_passage():
    questions = assign_occurrence_indices(
        Question("Why?", context=passage) for passage in ["One.", "Two.", "One."]
    )
    assert [question.occurrence for question in questions] == [0, 0, 1]
    assert assign_occurrence_indices(questions) == questions


def test_prompts_fill_every_subject_and_leave_other_braces():
    fact = Fact("{0}", "size", "1", templates=("Is {subject} in {x}? {subject} has",))
    assert fact.prompts == ("Is {0} in {x}? {0} has",)
