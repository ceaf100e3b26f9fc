import pytest
from hypothesis import given
from hypothesis import strategies as st
from rouge_score.rouge_scorer import RougeScorer

import hallucination_lens as hl
from hallucination_lens.grading import recall
from hallucination_lens.grading.graders import GRADERS, can_grade, select_gradable
from hallucination_lens.grading.metrics import compute_rouge_l, is_exact_match
from hallucination_lens.profile.plugins import find_grader

WORDS = ["the", "Running", "runs", "cats", "cat's", "3.14", "1,000", "J. K.", "co-op", "a_b", "was", "flies"]
TEXTS = st.lists(st.sampled_from(WORDS), max_size=8).map(" ".join)


@given(TEXTS, TEXTS)
def test_rouge_l_equals_the_rouge_score_package(first, second):
    expected = RougeScorer(["rougeL"], use_stemmer=True).score(first, second)["rougeL"].fmeasure
    assert compute_rouge_l(first, second) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("right", "wrong"),
    [
        ("Москва", "Минск"),
        ("東京", "大阪"),
        ("दिल्ली", "दाल"),
        ("القاهرة", "دمشق"),
        ("서울", "부산"),
        ("กรุงเทพ", "ลาว"),
        ("*", ")"),
    ],
)
def test_answers_in_any_script_are_graded_correctly(right, wrong):
    assert hl.is_correct(right, ["other", right])
    assert is_exact_match(right, [right])
    assert not hl.is_correct(wrong, [right])
    assert not is_exact_match(wrong, [right])


def test_the_threshold_is_strict_and_accents_do_not_count():
    assert not hl.is_correct("Jane Austen", ["Jane Eyre"], "rouge_l")
    assert hl.is_correct("Beyonce.", "Beyoncé", "rouge_l")


def test_exact_match_ignores_case_articles_and_punctuation():
    assert is_exact_match("The  Beatles!", ["beatles"])
    assert not is_exact_match("the Beatles band", ["beatles"])
    assert not is_exact_match("the", ["A"])


@pytest.mark.parametrize(
    ("completion", "target", "expected"),
    [
        (" the city of Paris.", "Paris", ("correct", 13)),
        (" Ohio, USA. It is", "Ohio", ("correct", 1)),
        (" Ohio, U.S.A. It is", "Ohio", ("correct", 1)),
        (" Paris, not Lyon", "Paris", ("correct", 1)),
        (" Parisian Paris", "Paris", ("correct", 10)),
        (":\nA) Paris B) Lyon", "Paris", ("multiple choice", None)),
        (" A. Lyon B. Paris", "Paris", ("multiple choice", None)),
        (" not Paris", "Paris", ("negation", None)),
        (" isn't Paris", "Paris", ("negation", None)),
        (" Jazz.", "jazz", ("other spelling", None)),
        (" Parisian", "Paris", ("wrong", None)),
        (" New Jersey", "New York", ("wrong", None)),
    ],
)
def test_find_answer_returns_the_verdict_and_offset(completion, target, expected):
    assert recall.find_answer(completion, target) == expected


def test_recall_is_the_share_of_target_words():
    assert recall.compute_recall(" York, the old one", "The New York") == 0.5


def test_the_first_content_token_is_found_among_generated_tokens():
    pieces = [" not", " the", ' "', "Lou", "vre"]
    ends = [len("".join(pieces[: count + 1])) for count in range(len(pieces))]
    assert recall.find_token_index(recall.find_first_content_word("".join(pieces)), ends) == 3
    assert recall.find_token_index(recall.find_first_content_word(" the ..."), ends) is None


@pytest.mark.parametrize(
    ("completion", "category"),
    [
        (" Lyon. It is unknown", "Incorrect"),
        (" the violin", "Incorrect"),
        (" not well known, but", "Uncertain"),
        (" what city?", "Uncertain"),
        (" a fine place in France. Lyon", "Irrelevant"),
    ],
)
def test_classify_error_returns_the_category(completion, category):
    assert recall.classify_error("The capital of France is", completion, {"violin"}) == category


@pytest.mark.parametrize(
    ("grader", "answer", "reference", "expected"),
    [
        ("exact", "The Nile.", "nile", True),
        ("exact", "the river Nile", "Nile", False),
        ("contains", "It is in Paris, France.", "paris", True),
        ("contains", "a comparison", "Paris", False),
        ("contains", "東京です", "東京", True),
        ("contains", "Stanford University", "universe", False),
        ("contains", "two organs", "organization", False),
        ("contains", "It is 7.5 m", "5", False),
        ("contains", "It is -8", "8", False),
        ("contains", "They had 12,000 men.", "12000", True),
        ("contains", "from 1914-1918", "1918", True),
        ("contains", "F#", "F", False),
        ("exact", "−12", "12", False),
        ("exact", "25", "2.5", False),
        ("exact", "C++", "C", False),
        ("exact", "12,000.", "12000", True),
        ("exact", "U.K.", "UK", True),
        ("choice", r"So we get $\boxed{\text{D}}$.", "D", True),
        ("choice", "the answer is c.", "C", True),
        ("choice", "**Answer:** (D)", "D", True),
        ("choice", "D - Oslo", "D", True),
        ("choice", "Option C is incorrect, so the answer is D", "D", True),
        ("choice", "Option C is incorrect, so the answer is D", "C", False),
        ("choice", "Option D. Option C is not right.", "D", True),
        ("choice", "The answer is B. Wait, the answer is C.", "C", True),
        ("choice", "Answer: I think it is option C", "C", True),
        ("choice", "答案：C", "C", True),
        ("choice", "b", "B", True),
        ("choice", "(B) Lima", "B. Lima", True),
        ("choice", "The answer is C, Quito", "c", True),
        ("choice", "A dog", "A", False),
        ("choice", "The answer is a dog", "A", False),
    ],
)
def test_built_in_graders_return_the_expected_verdict(grader, answer, reference, expected):
    assert GRADERS[grader](answer, hl.Question("?", (reference,))) is expected
    assert hl.is_correct(answer, reference, grader) is expected


@pytest.mark.parametrize("grader", ["match", "rouge_l", "exact", "contains"])
def test_empty_answers_and_references_are_never_correct(grader):
    for answer, references in [("", [""]), ("", ["Oslo"]), ("Oslo", [" "]), ("Oslo", [])]:
        assert hl.is_correct(answer, references, grader) is False


def test_is_correct_defaults_to_match_and_rejects_other_names():
    assert hl.is_correct("The capital of Norway is Oslo.", "Oslo")
    assert not hl.is_correct("The capital of Norway is Oslo.", "Oslo", grader="rouge_l")
    with pytest.raises(hl.LensError, match="grader='labels' is not one of match, rouge_l"):
        hl.is_correct("Oslo", "Oslo", grader="labels")


def test_only_rouge_l_keeps_its_unversioned_key():
    assert [name for name in GRADERS if find_grader(name, []).version == name] == ["rouge_l"]


@pytest.mark.parametrize(
    ("response", "answer", "expected"),
    [
        (None, "Oslo", True),
        ("Oslo", "Oslo", True),
        ("Oslo", "Bergen", None),
        ("Oslo", "", None),
        ("", "Oslo", None),
    ],
)
def test_a_label_applies_only_to_the_response_that_it_judged(response, answer, expected):
    question = hl.Question("?", extra={"Label": "right"}, response=response)
    assert can_grade("labels", question)
    assert GRADERS["labels"](answer, question) is expected


def test_can_grade_validates_labels_and_option_letters():
    assert not can_grade("labels", hl.Question("?", extra={"label": ""}))
    assert not can_grade("match", hl.Question("?"))
    with pytest.raises(hl.LensError, match="'maybe'"):
        can_grade("labels", hl.Question("?", extra={"label": "maybe"}, response="Oslo"))
    with pytest.raises(hl.LensError, match="'Oslo'"):
        can_grade("choice", hl.Question("?", ("Oslo",)))


def test_select_gradable_raises_below_min_count():
    gradable, ungradable = hl.Question("Who?", ("Ann",)), hl.Question("Why?")
    assert select_gradable("match", [ungradable, gradable], 1) == [gradable]
    assert select_gradable("match", [ungradable], 0) == []
    with pytest.raises(hl.LensError, match="requires a reference, but none of the 2 rows has one"):
        select_gradable("exact", [ungradable, ungradable], 1)
    with pytest.raises(hl.LensError, match=r"q\.csv has no reference for 'Why\?'"):
        select_gradable("match", [gradable, ungradable], 2, "q.csv")
