"""Matches generated text against a prompt's expected answer."""

import unicodedata
from decimal import Decimal

import regex

# In these scripts a word boundary needs no space. Hangul is included because Korean attaches
# particles to the preceding word.
_UNSPACED_SCRIPTS = "Han Hiragana Katakana Hangul Thai Lao Khmer Myanmar Tibetan"
_UNSPACED_CHARACTER = regex.compile(
    # U+30FC, the Japanese long vowel mark, belongs to none of these scripts in Unicode.
    "[" + "".join(rf"\p{{sc={script}}}" for script in _UNSPACED_SCRIPTS.split()) + "\u30fc]"
)
_WORD_CHARACTER = rf"[\w--{_UNSPACED_CHARACTER.pattern}]"

_NUMBER = regex.compile(
    rf"""
    (?: (?<! {_WORD_CHARACTER} | \) ) (?P<sign> [-+] ) \p{{Sc}}? )?  # not the operator in "12-5"
    (?P<magnitude>
        (?:
            (?: \d{{1,3}} (?: (?: [,\u00a0\u2009\u202f] | \{{,\}} ) \d{{3}} )+ (?!\d) | \d+ )
            (?: \.\d+ )?
        |
            (?<! {_WORD_CHARACTER} | [.)] ) \.\d+  # not a sentence's period, or an ellipsis
        )
        (?: [eE] [-+]? \d{{1,3}} (?! {_WORD_CHARACTER} ) )?
    )
    """,
    regex.VERBOSE | regex.VERSION1,
)

# Matches text such as "3,5", "1/5" or "1.2.5", in which `_NUMBER` finds more than one number.
_COMPOUND_NUMBER = regex.compile(r"\d+(?:[.,/]\d+)+")
# A fullwidth comma between fullwidth digits. Between ASCII digits, it is sentence punctuation.
_FULLWIDTH_THOUSANDS_SEPARATOR = regex.compile("(?<=[\uff10-\uff19])\uff0c(?=[\uff10-\uff19]{3})")

_ASCII_PUNCTUATION = str.maketrans(
    dict.fromkeys("\u2010\u2011\u2012\u2013\u2212\ufe63\uff0d", "-")  # hyphens, en dash, minus
    | dict.fromkeys("\u2018\u2019\u201a\u02bc\u2032\u00b4", "'")
    | dict.fromkeys("\u201c\u201d\u201e", '"')
    | {"\uff0e": "."}
)


def is_correct(text: str, answer: str) -> bool:
    """Return whether `text` matches the expected `answer`.

    A numeric answer must equal the last number in `text`. Any other answer must occur in `text`
    between word boundaries, ignoring case, whitespace and typographic variants, and must not start
    or end inside a number.
    """
    text, answer = _normalize_punctuation(text), _normalize_punctuation(answer)
    # Numbers are matched before NFKC normalization, which would turn "25 m²" into "25 m2".
    if expected_number := _NUMBER.fullmatch(answer):
        numbers = list(_NUMBER.finditer(text))
        return bool(numbers) and _parse_number(numbers[-1]) == _parse_number(expected_number)
    return _contains_phrase(_normalize_text(text), _normalize_text(answer))


def _normalize_punctuation(text: str) -> str:
    return _FULLWIDTH_THOUSANDS_SEPARATOR.sub(",", text).translate(_ASCII_PUNCTUATION)


def _parse_number(match: regex.Match[str]) -> Decimal:
    return Decimal((match["sign"] or "") + _remove_separators(match["magnitude"]))


def _remove_separators(number: str) -> str:
    return regex.sub(r"[\s,{}]", "", number)


def _normalize_number(match: regex.Match[str]) -> str:
    """Turn "1,000.00" into "1000". Other trailing zeros stay: version 3.10 is not 3.1."""
    return regex.sub(r"(?<=\d)\.0+$", "", _remove_separators(match[0]))


def _normalize_text(text: str) -> str:
    text = _NUMBER.sub(_normalize_number, text)
    folded = unicodedata.normalize("NFKC", text).casefold()
    return " ".join(folded.replace("i\u0307", "i").split())  # U+0130 folds to "i" and a dot


def _contains_phrase(text: str, phrase: str) -> bool:
    pattern = regex.escape(phrase)
    if not _UNSPACED_CHARACTER.match(phrase[:1]):
        pattern = f"(?<!{_WORD_CHARACTER}){pattern}"
    if not _UNSPACED_CHARACTER.match(phrase[-1:]):
        pattern = f"{pattern}(?!{_WORD_CHARACTER})"
    interior_offsets = _find_offsets_inside_numbers(text)
    matches = regex.finditer(pattern, text, regex.VERSION1, overlapped=True)
    return any(interior_offsets.isdisjoint(match.span()) for match in matches)


def _find_offsets_inside_numbers(text: str) -> set[int]:
    """Return the offsets at which splitting `text` would change a number's value."""
    spans = [match.span() for match in _COMPOUND_NUMBER.finditer(text)]
    for match in _NUMBER.finditer(text):
        spans.append(match.span() if match["sign"] == "-" else match.span("magnitude"))
    return {offset for start, end in spans for offset in range(start + 1, end)}
