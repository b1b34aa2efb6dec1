"""The file given to `--chat-template` is validated at startup."""

import json

import pytest

from counterpoint.errors import StartupError
from counterpoint.text.template_file import load_chat_template

SOURCE = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}assistant:"


@pytest.mark.parametrize(
    ("content", "expected_cause"),
    [
        (b"", "is empty"),
        (b" \r\n", "is empty"),
        (SOURCE.encode("utf-16"), "as UTF-8"),
        (SOURCE.encode("utf-16-le"), "UTF-16"),
        (json.dumps({"chat_template": SOURCE}).encode(), "is JSON"),
        (json.dumps(SOURCE).encode(), "is JSON"),
        (f'  "chat_template": {json.dumps(SOURCE)},'.encode(), "is JSON"),
        (f'{{\n"chat_template": {json.dumps(SOURCE)},\n}}'.encode(), "is JSON"),
        (f"{json.dumps(SOURCE)},".encode(), "is JSON"),
        (b"{{ messages[0].content }}", "does not render"),
        (b"{{ messages[-1].content }}", "does not render"),
        (SOURCE.replace("messages", "messages if m.role == 'user'").encode(), "does not render"),
        (b"{{ prompt }}", "does not render"),
        (SOURCE.replace("m.content", "m.text").encode(), "does not render"),
        (b"{{ raise_exception('unsupported') }}", "does not render"),
    ],
)
def test_an_unusable_file_is_a_startup_error(load_tokenizer, tmp_path, content, expected_cause):
    path = tmp_path / "chat.jinja"
    path.write_bytes(content)
    with pytest.raises(StartupError, match=expected_cause) as caught:
        load_chat_template(load_tokenizer("sentencepiece"), path)
    assert str(path) in str(caught.value)


@pytest.mark.parametrize(
    "rejected_condition", ["messages | length > 1", "messages[0].role != 'system'"]
)
def test_a_template_may_reject_some_conversations(load_tokenizer, tmp_path, rejected_condition):
    source = "{% if " + rejected_condition + " %}{{ raise_exception('no') }}{% endif %}" + SOURCE
    path = tmp_path / "chat.jinja"
    path.write_text(source)
    assert load_chat_template(load_tokenizer("sentencepiece"), path).source == source


def test_a_file_with_a_byte_order_mark_and_crlf_renders_the_same_prompt(load_tokenizer, tmp_path):
    path = tmp_path / "chat.jinja"
    path.write_text(SOURCE, encoding="utf-8-sig", newline="\r\n")
    template = load_chat_template(load_tokenizer("sentencepiece"), path)
    assert template.render([{"role": "user", "content": "Hi"}]) == "user: Hi\nassistant:"
