"""Tests for reading valid and malformed input files."""

import os
import re
from pathlib import Path

import pytest

from counterpoint.errors import InputError
from counterpoint.records import InputFile


def read_prompts(path, content):
    path.write_bytes(content)
    return [record.get_string("prompt") for record in InputFile(path).read_records("prompt")]


@pytest.mark.parametrize("line_ending", ["\n", "\r\n", "\r", " \n \n\n"])
@pytest.mark.parametrize("bom", ["", "\ufeff"])
@pytest.mark.parametrize(
    ("name", "lines"),
    [
        ("a.txt", ["Café", "one\u2028line"]),
        ("a.jsonl", ['{"prompt": "Café"}', '{"prompt": "one\u2028line", "id": 7}']),
        ("A.JSONL", ['{"Prompt": "Café"}', ' {"PROMPT": "one\u2028line"} ']),
    ],
)
def test_records_do_not_depend_on_bom_or_line_endings(tmp_path, name, lines, bom, line_ending):
    content = bom + line_ending.join(lines)
    assert read_prompts(tmp_path / name, content.encode()) == ["Café", "one\u2028line"]


@pytest.mark.parametrize(
    ("line", "expected_message"),
    [
        (b'{"prompt": "a",}', "one JSON object on each line"),
        (b'["a"]', "expected a JSON object, not list"),
        (b'{"text": "a"}', 'a string in "prompt"'),
        (b'{"prompt": 3}', 'a string in "prompt"'),
        (b'{"prompt": "a\\ud83d"}', "surrogate"),
        ('{"prompt": "é"}'.encode("latin-1"), "UTF-8"),
        ('{"prompt": "a"}'.encode("utf-16-le"), "UTF-8"),
        pytest.param(b"[" * 100_000, "nested", id="deep"),
    ],
)
def test_an_invalid_line_is_reported_with_its_line_number(tmp_path, line, expected_message):
    with pytest.raises(InputError, match=rf"a\.jsonl, line 3: .*{re.escape(expected_message)}"):
        read_prompts(tmp_path / "a.jsonl", b'{"prompt": "valid"}\r\n\r\n' + line)


def test_a_csv_file_is_rejected(tmp_path):
    with pytest.raises(InputError, match="is a table"):
        read_prompts(tmp_path / "a.csv", b"id,prompt\n1,Hello\n")


def test_the_error_for_a_missing_file_names_it(tmp_path):
    with pytest.raises(InputError, match=r"Cannot read .*missing\.txt: No such file"):
        list(InputFile(tmp_path / "missing.txt").read_records("prompt"))


@pytest.mark.parametrize("name", ["a.jsonl.txt", "a.json", "a.txt", "a"])
@pytest.mark.parametrize(
    "content",
    [
        '{"prompt": "one"}\n{"prompt": "two"}\n',
        '\ufeff\r\n { "prompt": "one"}\r\n{"prompt": "two"}',
        '[{"prompt": "one"}, {"Prompt": "two"}]',
        '[\n\n  {\n    "prompt": "one"\n  },\n  {\n    "prompt": "two"\n  }\n]\n',
        '[\n  "one",\n  "two"\n]',
    ],
)
def test_json_is_read_as_records_under_any_file_name(tmp_path, name, content):
    assert read_prompts(tmp_path / name, content.encode()) == ["one", "two"]


@pytest.mark.parametrize(
    "line", ["[1] A citation", "[[Link]]", "{name} is a placeholder", '"Quoted"', "42"]
)
def test_plain_text_may_start_with_json_punctuation(tmp_path, line):
    assert read_prompts(tmp_path / "a.txt", f"{line}\ntwo".encode()) == [line, "two"]


@pytest.mark.parametrize(
    ("name", "content", "expected_message"),
    [
        ("a.jsonl.txt", 'My prompts\n{"prompt": "a"}', "line 1: expected one JSON object"),
        ("a.txt", '```json\n{"prompt": "a"}\n```', "line 1: expected one JSON object"),
        ("a.txt", "{'prompt': 'a'}", "line 1: expected one JSON object"),
        ("a.txt", '{\n "data": [{"prompt": "a"}]\n}', "line 1: expected one JSON object"),
        ("a.txt", '\n[{"prompt": "a"},\n{"prompt" "b"}]', "line 3: expected a JSON array"),
        ("a.json", '[{"prompt": "a"}, 3]', "item 2: expected a JSON object"),
        ("a.json", '[{"prompt": "a"}, {"text": "b"}]', 'item 2: expected a string in "prompt"'),
        ("a.json", '["a", "\\ud83d"]', "item 2: a string contains an unpaired surrogate"),
        ("a.txt", '[[{"role": "user"}]]', "item 1: expected a JSON object, not list"),
        ("a.txt", '[\n [\n  {\n   "role": "user"}]]', "item 1: expected a JSON object, not list"),
        ("a.txt", '[["a", "b"]]', "item 1: expected a JSON object, not list"),
        ("a.txt", "[[1, 2], [3]]", "item 1: expected a JSON object, not list"),
        ("a.csv.txt", "id,prompt\n1,Hello", "is a table"),
    ],
)
def test_malformed_records_are_not_read_as_plain_text(tmp_path, name, content, expected_message):
    with pytest.raises(InputError, match=re.escape(expected_message)):
        read_prompts(tmp_path / name, content.encode())


def test_a_pipe_is_read_once():
    read_descriptor, write_descriptor = os.pipe()
    os.write(write_descriptor, b'{"prompt": "one"}\n{"prompt": "two"}\n')
    os.close(write_descriptor)
    records = list(InputFile(Path(f"/dev/fd/{read_descriptor}")).read_records("prompt"))
    os.close(read_descriptor)
    assert [record.fields for record in records] == [{"prompt": "one"}, {"prompt": "two"}]
