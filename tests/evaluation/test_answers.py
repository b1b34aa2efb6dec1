"""Tests for matching generated text against the `answer` field of a prompts file."""

import json

import pytest

from counterpoint.evaluation.metrics import compute_text_statistics
from counterpoint.evaluation.prompts import read_prompts
from counterpoint.evaluation.runs import Sample


@pytest.mark.parametrize(
    ("text", "answer", "expected"),
    [
        ("6 x 7 = 42.", "42", True),
        ("42 is too many, so 41", "42", False),
        ("It costs $1,200.00!", "1200", True),
        ("142", "42", False),
        ("It falls to -5", "5", False),
        ("Take 12-5", "5", True),
        ("No idea", "0", False),
        ("It is PARIS, I think.", "Paris", True),
        ("A Parisian", "Paris", False),
        # Scripts that do not delimit words with spaces
        ("中国的首都是北京市。", "北京", True),
        ("中国的首都是上海。", "北京", False),
        ("答案是Paris。", "Paris", True),
        ("答案是Parisian。", "Paris", False),
        ("2008北京2022", "北京", True),
        ("首都は東京です", "東京", True),
        ("수도는 서울입니다", "서울", True),
        ("เมืองหลวงคือกรุงเทพมหานคร", "กรุงเทพ", True),
        ("答案是-5。", -5, True),
        ("答案是-5。", 5, False),
        ("答案是\uff14\uff0e\uff15个", 4.5, True),
        ("先是100\uff0c200", 200, True),
        ("यह भारती है", "भारत", False),  # a combining vowel continues the word
        # Signs
        ("It falls to \u22125", -5, True),
        ("It falls to \u22125", 5, False),
        ("It falls to -5", "\u22125", True),
        ("It falls to \u20135", -5, True),
        ("Pages 10\u201315", 15, True),
        ("The balance is -$5", -5, True),
        ("It is 5", "+5", True),
        # Number formats
        ("It is .5", 0.5, True),
        ("It is .5", 5, False),
        ("It is 0.50", ".5", True),
        ("It is -.5", -0.5, True),
        ("It is...5", 5, True),
        ("Count them.5", 5, True),
        ("It is 0.00001", 0.00001, True),
        ("It is 0.0001", 0.00001, False),
        ("It is 1E\u22125", "0.00001", True),
        ("It is 10,000,000,000,000,000", 1e16, True),
        ("It is 1\u202f200", 1200, True),
        ("\\boxed{1{,}200}", 1200, True),
        ("It is 25 m²", 25, True),
        ("1e" + "9" * 30, 1, False),
        ("\uff11\uff0c\uff10\uff10\uff10", 1000, True),
        # Numbers in phrases
        ("It is 12.5%", "5%", False),
        ("It is -5%", "5%", False),
        ("It is +5%", "5%", True),
        ("It is 12.5%, or 5%.", "5%", True),
        ("It is 3.5 km", "5 km", False),
        ("It is 3,5 km", "5 km", False),
        ("It is 1/5 km", "5 km", False),
        ("It is .5 km", "5 km", False),
        ("It is 3-5 km", "5 km", True),
        ("It is $5.50", "$5", False),
        ("It is $5,000", "$5", False),
        ("It is -$5", "$5", False),
        ("It is $5.00.", "$5", True),
        ("It is $1,000", "$1000", True),
        ("It is $1000", "$1,000", True),
        ("Python 3.10", "Python 3.1", False),
        # Equivalent spellings
        ("It is O\u2019Brien", "O'Brien", True),
        ("It is O'Brien", "O\u2019Brien", True),
        ("He said \u201cno\u201d", '"no"', True),
        ("In 1914\u20131918", "1914-1918", True),
        ("The cafe\u0301", "café", True),
        ("The STRASSE", "Straße", True),
        ("It is İSTANBUL", "Istanbul", True),
        ("In New\u00a0York", "New York", True),
        ("In New\nYork", "New  York", True),
    ],
)
def test_answers_match_by_value_or_as_whole_words(tmp_path, text, answer, expected):
    path = tmp_path / "prompts.jsonl"
    path.write_text(json.dumps({"prompt": "Question", "answer": answer}))
    [prompt] = read_prompts(path, chat=False)
    statistics = compute_text_statistics(Sample(text), prompt.answer, None)
    assert statistics["num_correct"] is expected
