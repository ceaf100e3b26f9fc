"""Split text into the tokens that the grader `match` compares: words, numbers and dates."""

import unicodedata
from datetime import datetime
from fractions import Fraction
from functools import lru_cache
from typing import NamedTuple

import regex
import roman
lazy import Stemmer
lazy from dateutil import parser as date_parser
lazy from text_to_num import alpha2digit

# Scripts that are written without spaces count each character as a word.
UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}"
_LATIN_ACCENTS = regex.compile(r"(?<=\p{Latin})\p{Mn}+")

_STOP_WORDS = frozenset(
    "a an the of in on at to for by with from as into and or is are was were be been being it its he "
    "she his her him they them their that this these those which has have had do does did about around "
    "approximately roughly because".split()
)
_NEGATIONS = frozenset("not no never neither nor cannot nicht pas не".split())
_UNIT_SPELLINGS = (
    "km kilometer kilometre, m meter metre, cm centimeter centimetre, mm millimeter millimetre, mile mi, "
    "ft foot feet, inch inches, yard, kg kilogram kilo, g gram, mg milligram, lb pound, oz ounce, ton tonne, "
    "l liter litre, ml milliliter millilitre, mph, sec, min minute, hr hour, day, week, month, yr year, "
    "century centuries, celsius centigrade, fahrenheit, kelvin, percent, dollar usd, euro eur, cent, "
    "bc bce, ad ce, am, pm, kb kilobyte, mb megabyte, gb gigabyte"
)
_UNITS = {
    spelling + plural: group.split()[0]
    for group in _UNIT_SPELLINGS.split(", ")
    for spelling in group.split()
    for plural in ("", "s")
}
_NUMERALS = {roman.toRoman(number).lower(): Fraction(number) for number in range(1, 90)}
_HAN_DIGITS = "〇一二三四五六七八九十"

_MONTH = (
    r"(?:May|may(?!\ \p{Ll})|MAY|(?i-f:(?:jan|febr?)(?:uary)?|mar(?:ch)?|apr(?:il)?|june?|july?|aug(?:ust)?"
    r"|sept?(?:ember)?|oct(?:ober)?|(?:nov|dec)(?:ember)?))\b\.?"
)
_DAY = r"(?P<day>\d\d?)(?:st|nd|rd|th)?\b"
_YEAR = r"(?:\ ?,\ ?|\ of\ |\ )(?P<year>\d{3,4})(?!\d{3}|\d\d?+(?!\.))"  # a footnote number may follow
_CHARACTER_SCRIPTS = rf"{UNSPACED}\p{{Hangul}}"  # Korean attaches particles to words
_LETTER = rf"[[\p{{L}}\p{{M}}]--[{_CHARACTER_SCRIPTS}]]"
_TOKEN = regex.compile(
    rf"""(?:^|\ )(?P<word>[A-Za-z]++)(?=[ ,.]|$)(?!\.?\ (?:the\ )?\d)  # a fast path for the usual case
    | (?P<date>
        {_DAY}\ (?:of\ )?{_MONTH}(?:{_YEAR})?
        | {_MONTH}(?:\ (?:the\ )?{_DAY}(?:{_YEAR})?|{_YEAR})
        | (?P<year>\d{{4}})[-/.]\d\d?[-/.](?P<day>\d\d?)(?!\d)
        | (?P<day>\d\d?)[-/.]\d\d?[-/.](?P<year>\d{{4}})(?!\d))\d*
    | (?P<word>\d+(?:[:^]\d+)+ | \d+(?:\.\d+){{2,}} | \d*[√π]\d* | [{_HAN_DIGITS}零百千万亿]+)
    | (?P<sign>(?<![{_LETTER}\d)])-[$€£]?|(?<!\d\ )(?i-f:minus|negative)\ )?
        (?:(?P<whole>\d+)\ (?=\d/\d\b))?
        (?P<number>(?>\d+/[1-9]\d* | (?:\d{{1,3}}(?:,\d{{3}})+(?!\d)|\d+)(?:\.\d+)? | (?<![\w.])\.\d+))
        (?:(?:[eE]|\ ?[x×*]\ ?10\^)(?P<exponent>[-+]?\d\d?))?
        (?:\ (?P<scale>10{{2,12}})(?!\d))*
        (?:st|nd|rd|th)?(?:(?!{_LETTER})|(?=\L<units>\b))
    | (?P<word>[{_LETTER}\d]+(?:[+\#]+(?!\w))? | [{_CHARACTER_SCRIPTS}] | [+^<>])
    | (?P<separator>[,;:!?()。、—]|\.(?!\w)|\ -\ )""",
    regex.VERBOSE | regex.V1,
    units=list(_UNITS),
)

type _Rewrites = list[tuple[regex.Pattern[str], str]]


def _compile_rewrites(*rewrites: tuple[str, str]) -> _Rewrites:
    return [(regex.compile(pattern), replacement) for pattern, replacement in rewrites]


_SYMBOL_REWRITES = _compile_rewrites(
    (r"(?<=\S ?)\[\^?\d+\^?\]|https?://|\*\*", ""),  # citation marks, URL schemes and Markdown emphasis
    (r"\\[dt]?frac\{([^{}]*)\}\{([^{}]*)\}", r"\1/\2"),
    (r"\\?sqrt[{(](\w+)[})]", r"√\1"),
    (r"\\pi\b", "π"),
    (r"\\times\b", "×"),
    (r"\\(?:text\w*|math\w+|left|right|boxed)\b|\\[,!]|[\\{}]", ""),
    (r"[−–‐]", "-"),
    (r"⁄", "/"),
    (r"(\d{4})年(\d\d?)月(\d\d?)日", r"\1-\2-\3 "),
    (r"(?<=\d)万", " 10000"),
    (r"(?<=\d)[亿億]", " 100000000"),
    (r"\b(1\d|20)(\d\d)[-/](1[3-9]|[2-9]\d)\b(?![-/])", r"\1\2-\1\3"),  # "1939-45"
    (r"n['’]t\b|不是|并非|並非", " not "),
    (r"(?:では|じゃ)(?:ない|ありません)", " is not "),
    (r"(?:^1\.(?=.*; 2\.)|; \d\.(?= \W*\pL)|\bStep \d+|\b(?:First|Second|Third),) ?", "; "),  # enumeration
    (r"(?<=\d)['’]s\b", "s"),
    (r"['’][sS]\b|(?<=\pL)['’](?=\pL)|\b[Nn]o\.(?= ?\d)", ""),
    (r"\.(?<=\b\pL\.)(?:(?=\pL\b)|(?<=\.\pL\.))|\.(?<=\b(?:\p{Lu}|Mrs?|Ms|Dr|St|Mt)\.)(?= \p{Lu})", ""),
    (r"%", " percent "),
    (r"° ?C\b", " celsius"),
    (r"° ?F\b", " fahrenheit"),
    (r"(?<=\d )degrees?\b|-(?<=\pL\pL-)(?=\pL)|(?<=\d)(?=\p{Ll}{3})", " "),
)
_WORD_REWRITES = _compile_rewrites(
    (r"(?<=\p{Ll}{2})([\p{Lu}\d])", r" \1"),  # a missing space, as in "in1969"
    (r"\b(?:USA?|usa|United States of America)\b", "United States"),
    (r"\bMt\b", "Mount"),
    (r" (?:v[ao]n|d[aeiu]|de[lr]|l[ae])(?= \p{Lu})", ""),  # a particle of a name
    (r"\b[Nn]ot (?:only|just|until)\b", ""),
    (r"\b(?:rather than|instead of)\b", ", not"),
    (
        r"[Oo]ne\b(?:(?<=\b(?:[Nn]o|[Tt]h(?:e|is|at)|[Ww]hich) one)"
        r"|(?<!(?:\w|ty |hundred and )...)(?= of\b))",  # the pronoun, not the number
        "someone",
    ),
)
_NUMBER_WORD_REWRITES = _compile_rewrites(
    (r"\b(1\d|20) (\d\d)\b", r"\1\2"),  # "nineteen eighty-four"
    (r"\b(\d) (\d\d?)(?:rd|th)s?\b", r"\1/\2"),  # "two thirds"
    (r"(?<=\d) and a half\b", ".5"),
)
_SUPERSCRIPT_OR_FRACTION = regex.compile(r"(?<=\d)(?:(?P<exponent>[⁻⁰¹²³⁴-⁹]+)|[¼-¾⅐-⅞])")
_PLAIN_TEXT = regex.compile("[A-Za-z ]*")
_CHARACTER = regex.compile(rf"[{_CHARACTER_SCRIPTS}]")
_NEXT_WORD = regex.compile(r" \w")


class Date(NamedTuple):
    year: int | None
    month: int
    day: int | None


class Token(NamedTuple):
    """A content word, a number or a date. Stop words and punctuation only set other tokens' fields."""

    text: str
    stem: str
    value: Fraction | Date | None = None
    is_capitalized: bool = False
    is_acronym: bool = False
    is_character: bool = False
    """Whether it is one character of a script whose words are not delimited."""
    is_unit: bool = False
    is_adjacent: bool = False
    """Whether it directly follows the previous token, with no stop word or separator between them."""
    clause_index: int = 0


def normalize_text(text: str) -> str:
    """Return `text` in lower case, without Latin accents. In other scripts a mark can be a vowel."""
    return unicodedata.normalize(
        "NFC", _LATIN_ACCENTS.sub("", unicodedata.normalize("NFKD", text).casefold())
    )


def _apply_rewrites(text: str, rewrites: _Rewrites) -> str:
    for pattern, replacement in rewrites:
        if pattern.search(text):  # faster than a substitution that finds nothing
            text = pattern.sub(replacement, text)
    return text


def _unify_notation(text: str) -> str:
    """Reduce equivalent notations to one, and convert English number words to digits."""
    if not _PLAIN_TEXT.fullmatch(text):
        text = _SUPERSCRIPT_OR_FRACTION.sub(
            lambda match: ("^" if match["exponent"] else " ") + match[0], text
        )
        text = _apply_rewrites(unicodedata.normalize("NFKC", text).replace("\n", " ; "), _SYMBOL_REWRITES)
    text = " ".join(_apply_rewrites(text, _WORD_REWRITES).split())
    with_digits = alpha2digit(text, "en", 0).replace(" trillion", f" {10**12}")
    return text if with_digits == text else _apply_rewrites(with_digits, _NUMBER_WORD_REWRITES)


@lru_cache(2**16)
def _parse_word(word: str) -> Token:
    text = normalize_text(word)
    if _CHARACTER.match(word):
        digit = Fraction(_HAN_DIGITS.index(word)) if len(word) == 1 and word in _HAN_DIGITS else None
        return Token(text, text, digit, is_character=True)
    stem = "not" if text in _NEGATIONS else Stemmer.Stemmer("english", 0).stemWord(text)
    value = _NUMERALS.get(text) if len(word) > 1 and not word.istitle() else None
    return Token(text, stem, value, word[0].isupper(), word.isupper() and len(word) > 1)


def _parse_value(match: regex.Match[str]) -> Fraction | Date | None:
    """Return the number or date that `found` matched, or None if it is invalid, such as "31 June"."""
    try:
        if match["date"]:
            date = date_parser.parse(match["date"], default=datetime(2000, 1, 1))  # a leap year
            return Date(date.year if match["year"] else None, date.month, date.day if match["day"] else None)
        number = Fraction(match["number"].replace(",", "")) + int(match["whole"] or 0)
    except ValueError, OverflowError:
        return None
    exponent = int(match["exponent"] or 0) + sum(len(scale) - 1 for scale in match.captures("scale"))
    number = number * Fraction(10) ** exponent if exponent else number
    return -number if match["sign"] else number


@lru_cache(2**12)
def tokenize_text(text: str) -> tuple[Token, ...]:
    """Return the tokens of `text`, without stop words."""
    tokens: list[Token] = []
    clause_index, is_adjacent = 0, False
    text = _unify_notation(text)
    for match in _TOKEN.finditer(text):
        if word := match["word"]:
            token = _parse_word(word)
            is_stop_word = token.text in _STOP_WORDS and not (token.is_acronym and not text.isupper())
            if len(word) == 1:
                ends_phrase = not _NEXT_WORD.match(text, match.end())
                if ends_phrase or (is_adjacent and token.is_capitalized):  # "vitamin A", not the article
                    is_stop_word = False
                if is_adjacent and (ends_phrase or tokens[-1].is_capitalized):  # "Charles I", not the pronoun
                    token = token._replace(value=_NUMERALS.get(token.text, token.value))
            if is_adjacent and token.text in _UNITS and tokens[-1].value is not None:
                token = token._replace(stem=_UNITS[token.text], is_unit=True)
            elif is_stop_word:
                is_adjacent = False
                continue
        elif match["separator"]:
            clause_index, is_adjacent = clause_index + 1, False
            continue
        else:
            token = Token(match[0].lower(), f"<{match[0]}>", _parse_value(match))
        tokens.append(Token._make((*token[:-2], is_adjacent, clause_index)))
        is_adjacent = True
    return tuple(tokens)
