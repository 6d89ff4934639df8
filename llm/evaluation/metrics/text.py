"""Exact match, token F1 and numeric match. In all three, numbers compare by value."""

import re
import unicodedata
from collections import Counter
from decimal import Decimal

# 1234, 1,234.5, .5 or 1e3.
_UNSIGNED = r"(?:(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|\.\d+)(?:[eE][-+]?\d{1,4}(?!\d))?"
# A hyphen after a letter or digit, as in 3-5, is not a minus sign.
_NUMBER = rf"(?:(?<![A-Za-z0-9)])-[$€£]?)?{_UNSIGNED}"
# A leading zero marks a code, such as 007, which is text.
_WHOLE_NUMBER = re.compile(rf"(?!-?0\d){_NUMBER}")
_NUMBER_OR_FRACTION = re.compile(rf"({_NUMBER})(?:/(\d+)(?![.,]?\d))?")
_LATEX_FRACTION = re.compile(r"\\[dt]?frac\{(\d+)\}\{(\d+)\}")
# `####` also starts a Markdown heading, such as `#### Step 1` or `#### 2. Add`, with text below.
_HEADING = re.compile(
    r"^ *#{4,} +(?!.*[Aa]nswer\W*\d)[*_]*(\d+[.):] +[*_]*)?[^\W\d_](?=.*\n\s*\S)", re.MULTILINE
)
_FINAL_ANSWER = re.compile(r"####(.*)|\\boxed\{((?:[^{}]|\{[^{}]*\})*)\}")
# The digit of m², cm^2 or CO₂ belongs to the unit.
_UNIT_DIGIT = re.compile(r"(?<=[A-Za-z}])([²³₀-₉]|\^\d|\^\{\d\})")
# A space keeps 1½ from being read as 11/2.
_BEFORE_FRACTION_SIGN = re.compile(r"(?<=\d)(?=[¼-¾⅐-⅞])")
_MIXED_NUMBER = re.compile(r"(?<![\d.,/])(\d{1,9}) ([1-9])/([1-9]\d?)(?![.,/]?\d)")
# Chinese, Japanese and Thai have no spaces between words, so each character is a token.
_UNSPACED = "\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff\uf900-\ufaff"
_TOKEN = re.compile(rf"[{_UNSPACED}]|[^\s{_UNSPACED}]+")
_ARTICLES = {"a", "an", "the"}


def comparable(text: str) -> str | Decimal:
    """What two equal answers have in common: a number's value, or else the stripped text."""
    text = unicodedata.normalize("NFC", text.strip())
    return _value(text) if _WHOLE_NUMBER.fullmatch(text) else text


def exact_match(prediction: str, reference: str) -> bool:
    return comparable(prediction) == comparable(reference)


def token_f1(prediction: str, reference: str) -> float:
    """SQuAD's F1 of shared words, which ignores case, punctuation and English articles."""
    predicted, expected = _tokens(prediction), _tokens(reference)
    if not (predicted and expected):  # such as the answer "A", which is only an article
        return float(exact_match(prediction.lower(), reference.lower()))
    return 2 * (predicted & expected).total() / (predicted.total() + expected.total())


def numeric_match(prediction: str, reference: str) -> bool:
    value = final_number(prediction)
    return value is not None and value == final_number(reference)


def final_number(text: str) -> Decimal | None:
    """The number after `####` or in `\\boxed{}` if the text has one, or else its last number."""
    text = _BEFORE_FRACTION_SIGN.sub(" ", _UNIT_DIGIT.sub("", _HEADING.sub("", text)))
    text = unicodedata.normalize("NFKC", text).replace("\u2212", "-").replace("\u2044", "/")
    text = _LATEX_FRACTION.sub(r"\1/\2", text).replace("{,}", ",")
    text = _MIXED_NUMBER.sub(lambda m: f"{int(m[1]) * int(m[3]) + int(m[2])}/{m[3]}", text)
    marked = ["".join(groups) for groups in _FINAL_ANSWER.findall(text)]
    numbers = _NUMBER_OR_FRACTION.findall(marked[-1])[:1] if marked else []
    numbers = numbers or _NUMBER_OR_FRACTION.findall(text)
    if not numbers:
        return None
    number, denominator = numbers[-1]
    if not denominator:
        return _value(number)
    return _value(number) / Decimal(denominator) if Decimal(denominator) else None


def _value(number: str) -> Decimal:
    return Decimal(re.sub("[,$€£]", "", number))


def _tokens(text: str) -> Counter[str | Decimal]:
    tokens = Counter[str | Decimal]()
    for word in _TOKEN.findall(unicodedata.normalize("NFKC", text).lower()):
        number = comparable(word.lstrip("([\"'$€£").rstrip(")]\"'.,;:!?%"))
        letters = "".join(char for char in word if unicodedata.category(char)[0] not in "PS")
        if isinstance(number, Decimal):
            tokens[number] += 1
        elif letters and letters not in _ARTICLES:
            tokens[letters] += 1
    return tokens
