"""The grader `match`. Each case is an answer and a reference."""

import re
from datetime import date
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

import hallucination_lens as hl

CORRECT = [
    # Sentences and spelling
    ("The longest river of Europe is the **Volga**.", "Volga"),
    ("Danube", "The Danube"),
    ("Bogota", "Bogotá"),
    ("It was The Who.", "The Who"),
    ("it", "It"),
    ("Spiderman", "Spider-Man"),
    ("He was a beekeeper", "bee keeper"),
    ("volcanoes", "volcano"),
    ("O’Neill", "O'Neill"),
    ("It is in Egypt[1].", "Egypt"),
    ("It is written in C++.", "C++"),
    ("It is vitamin A.", "vitamin a"),
    ("The answer is A.", "A"),
    ("cattle pasture", "pasture for cattle"),
    ("green, red and blue", "red, green and blue"),
    ("because it weakens the immune system", "it weakens a patient's immune system"),
    # Numbers
    ("12,000", "12000"),
    ("€40.00", "40"),
    ("40", "$40"),
    ("There are twenty-one of them.", "21"),
    ("one", "1"),
    ("3.5 million", "3,500,000"),
    ("two million", "2 million"),
    ("5 trillion", "5,000 billion"),
    ("nineteen eighty-four", "1984"),
    ("0.75", "3/4"),
    (".5", "½"),
    ("2½", "2.5"),
    ("two and a half", "2.5"),
    ("the 1990's", "1990s"),
    ("two-thirds", "2/3"),
    ("minus five", "-5"),
    ("It is −5.", "-5"),
    ("3 × 10⁸", "3e8"),
    ("the fourth season", "season 4"),
    ("30 percent", "30%"),
    ("8km", "8 kilometres"),
    ("100°C", "100 degrees Celsius"),
    ("206", "206 bones"),
    ("from 1914 to 1918", "1914–18"),
    ("It was in 1918.", "1918"),
    ("5 may be right", "5"),
    ("6 * 3 = 18, so she earns $18.", "18"),
    (r"Half of 1 is \boxed{\frac{1}{2}}", "0.5"),
    ("x^2 + 1", "x^2+1"),
    ("at 5pm", "5 p.m."),
    # Dates
    ("1969-07-20", "July 20, 1969"),
    ("on the 20th of July 1969", "July 20, 1969"),
    ("Sept. 2, 1945", "2 September 1945"),
    ("25/12/1991", "December 25, 1991"),
    ("July 20, 1969", "1969"),
    ("July 20, 1969", "July"),
    ("July 20, 1969", "July 1969"),
    ("1969", "July 20, 1969"),
    ("February 29", "29 February"),
    ("1964年10月10日", "October 10, 1964"),
    # Names
    ("UK", "U.K."),
    ("the United Kingdom", "UK"),
    ("USA", "United States of America"),
    ("WHO", "World Health Organization"),
    ("Johann Bach", "Johann Sebastian Bach"),
    ("johann bach", "Johann Sebastian Bach"),
    ("It was John F. Kennedy.", "John Kennedy"),
    ("J.R.R. Tolkien", "J. R. R. Tolkien"),
    ("T.S. Eliot", "Thomas Stearns Eliot"),
    ("Physicist Marie Curie", "Marie Salomea Curie"),
    ("It was written by Dickens.", "Charles Dickens"),
    ("President Lincoln", "Abraham Lincoln"),
    ("Beethoven", "Ludwig van Beethoven"),
    ("Taiping Rebellion", "Taiping Rebellion (1850 to 1864)"),
    ("the Pacific", "Pacific Ocean"),
    ("Mt. Everest", "Mount Everest"),
    ("Oxford University", "University of Oxford"),
    ("Seattle", "Seattle, Washington"),
    ("World War 2", "World War II"),
    ("the First World War", "World War I"),
    ("Henry the Eighth", "Henry VIII"),
    # Negation, yes and no
    ("Not Sydney, but Canberra.", "Canberra"),
    ("Canberra, not Sydney", "Canberra"),
    ("It is not Sydney but Canberra", "Canberra"),
    ("not only Canberra", "Canberra"),
    ("It doesn't float", "it does not float"),
    ("Yes, he did.", "yes"),
    ("Yes", "Yes, he did"),
    ("He did not.", "No."),
    ("I think the answer is no.", "no"),
    ("That is not true.", "false"),
    # Other scripts
    ("日本の首都は東京です。", "東京"),
    ("最大的城市是上海", "上海市"),
    ("不是南京，是上海", "上海"),
    ("수도는 서울입니다", "서울"),
    ("เมืองหลวงคือกรุงเทพ", "กรุงเทพ"),
    ("Столица — Москва.", "москва"),
    ("一共有3个", "三"),
    ("3万", "30000"),
]
INCORRECT = [
    # Words
    ("a comparison", "Paris"),
    ("organ", "organization"),
    ("Austria", "Australia"),
    ("Iceland", "Ireland"),
    ("F#", "F"),
    ("vitamin C", "vitamin A"),
    ("A dog", "A"),
    ("carbon", "carbon dioxide"),
    ("carbon monoxide", "carbon dioxide"),
    ("The largest animal is the killer whale.", "blue whale"),
    ("red, white and green", "red, white and blue"),
    ("citric acid", "acid of apples"),
    ("Chad, Mali, Niger, Togo and Benin", "Chad, Mali, Niger, Ghana and Benin"),
    ("Lennon", "Lennon and McCartney"),
    # Numbers
    ("-12", "12"),
    ("It is minus twelve", "12"),
    ("12", "-12"),
    ("2.71", "271"),
    ("7.5", "5"),
    ("7.5", "7"),
    ("3/4", "3"),
    ("4,000,000", "5,000,000"),
    ("4 million", "4 billion"),
    ("4 million", "4"),
    ("twenty-one", "one"),
    ("No one knows.", "1"),
    ("one of the moons", "1"),
    ("8 miles", "8 km"),
    ("9 km", "8 km"),
    ("44 AD", "44 BC"),
    ("5 am", "5 pm"),
    ("2x", "2"),
    (r"\sqrt{2}", "2"),
    ("10²", "102"),
    ("x + 1", "x - 1"),
    ("1-2", "2-1"),
    ("3:45", "3:30"),
    ("First, add them.\n1. Take four.\n2. Add five.\nStep 1 gives nine.", "1"),
    ("Apollo 13", "Apollo 11"),
    ("6 * 3 = 18", "6"),
    ("She has 6 eggs.\n#### 18", "6"),
    (r"There are 6 cases, so \boxed{18}", "6"),
    # Dates
    ("July 2, 1969", "July 20, 1969"),
    ("June 20, 1969", "July 20, 1969"),
    ("July 20, 1996", "July 20, 1969"),
    ("June 1969", "July 1969"),
    ("1964年10月10日", "1965年10月10日"),
    ("1964年10月", "1964年11月"),
    # Names
    ("Emily Brontë", "Charlotte Brontë"),
    ("Charles Darwin", "Charles Dickens"),
    ("George W. Bush", "George H. W. Bush"),
    ("Martin Luther", "Martin Luther King"),
    ("George Washington met Kate Bush.", "George Bush"),
    ("Henry VII", "Henry VIII"),
    ("Elizabeth I", "Elizabeth II"),
    ("West Virginia", "Virginia"),
    ("Carolina", "North Carolina"),
    ("South Korea", "North Korea"),
    ("Lake Victoria", "Victoria Island"),
    ("Atlantic Ocean", "Pacific Ocean"),
    ("University of Leeds", "University of York"),
    ("Buckingham Palace", "Palace of Westminster"),
    ("Portland, Maine", "Portland, Oregon"),
    # Negation, yes and no
    ("not Charles Dickens", "Charles Dickens"),
    ("It wasn't written by Dickens.", "Charles Dickens"),
    ("Sydney is not the capital.", "Sydney"),
    ("Canberra, not Sydney", "Sydney"),
    ("Canberra rather than Sydney", "Sydney"),
    ("neither Sydney nor Perth", "Perth"),
    ("guilty", "not guilty"),
    ("Yes, there is no doubt.", "no"),
    ("No, he never said yes.", "yes"),
    ("I do not know.", "no"),
    ("No idea", "no"),
    # Other scripts
    ("广东省", "广西省"),
    ("根据资料，这座城市位于中国的山东省境内", "山西省"),
    ("不是上海", "上海"),
    ("東京ではありません", "東京"),
    ("十三", "三"),
    ("3亿", "3万"),
]


@pytest.mark.parametrize(("answer", "reference"), CORRECT)
def test_match_accepts(answer, reference):
    assert hl.is_correct(answer, reference)


@pytest.mark.parametrize(("answer", "reference"), INCORRECT)
def test_match_rejects(answer, reference):
    assert not hl.is_correct(answer, reference)


@given(st.integers(-(10**12), 10**12), st.integers(-2, 2))
def test_integers_are_compared_by_value(number, difference):
    assert hl.is_correct(f"It is {number:,}.", str(number + difference)) == (difference == 0)


@given(st.dates(date(1000, 1, 1), date(2100, 1, 1)), st.sampled_from([0, 1, 10, 31, 365]))
def test_dates_are_compared_by_value(day, difference):
    reference = date.fromordinal(day.toordinal() + difference).isoformat()
    for answer in (f"On {day:%B} {day.day}, {day.year}.", f"{day:%d %b %Y}"):
        assert hl.is_correct(answer, reference) == (difference == 0)


FRAGMENTS = [
    *"019 .,-/:=^{}()\n\\é北*#AIa",
    " and ",
    "not ",
    "May ",
    "million",
    "yes",
    "King ",
    "US",
    r"\boxed",
]


@given(st.lists(st.sampled_from(FRAGMENTS)).map("".join) | st.text())
def test_any_text_is_graded_and_matches_itself(text):
    assert hl.is_correct(text, text) == bool(text.strip())
    assert not hl.is_correct(text, "xylophone")
    assert not hl.is_correct("xylophone", text)


def test_the_examples_of_the_guide_are_graded_as_stated():
    page = (Path(__file__).parents[2] / "book/grading.md").read_text("utf-8")
    rows = re.findall(r"\| `([^`]+)` \| `([^`]+)` \| `([^`]+)` \|$", page, re.MULTILINE)
    assert len(rows) >= 10
    for reference, correct, incorrect in rows:
        assert hl.is_correct(correct, reference), correct
        assert not hl.is_correct(incorrect, reference), incorrect
