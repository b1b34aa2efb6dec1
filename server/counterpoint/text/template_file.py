"""Loads and validates the file given to `--chat-template`."""

import re
from contextlib import suppress
from itertools import product
from pathlib import Path

from counterpoint.errors import RequestError, StartupError
from counterpoint.text.chat_template import ChatTemplate
from counterpoint.text.tokenizer import Tokenizer

# The start of a JSON string, object or array, or the `chat_template` key of tokenizer_config.json.
# A JSON parser would miss fragments, such as one line copied from that file.
_JSON_SYNTAX = re.compile(r"""\A\s*(\[\s*)?(\{\s*)?["']|"chat_template"\s*:""")

# The contents are digits, which a template's case filters and escaping leave unchanged.
_TEST_MESSAGES = [
    {"role": "user", "content": "7402 9158"},
    {"role": "assistant", "content": "3816 5027"},
    {"role": "user", "content": "6293 1745"},
]
_TEST_CONVERSATIONS = _TEST_MESSAGES[:1], _TEST_MESSAGES
# Some templates require a system message.
_SYSTEM_PREFIXES: list[list[dict[str, str]]] = [[], [{"role": "system", "content": "Be brief."}]]


def load_chat_template(tokenizer: Tokenizer, path: Path) -> ChatTemplate:
    """Raise `StartupError` unless `path` is a Jinja template that renders every turn."""
    try:
        source = path.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise StartupError(f"Cannot read the chat template {path} as UTF-8: {error}.") from error
    if not source.strip():
        raise StartupError(f"The chat template {path} is empty.")
    if "\0" in source:
        raise StartupError(f"The chat template {path} has NUL bytes, as in UTF-16; use UTF-8.")
    if _JSON_SYNTAX.search(source):
        raise StartupError(f"The chat template {path} is JSON; save only its Jinja source.")
    template = ChatTemplate(tokenizer, source)
    if not _renders_all_messages(template):
        raise StartupError(
            f"The chat template {path} does not render every user and assistant message; it must "
            "output the `content` string of each item in `messages`."
        )
    return template


def _renders_all_messages(template: ChatTemplate) -> bool:
    """Whether `template` accepts at least one test conversation, and renders all of its messages.

    Each accepted conversation is checked, but only its user and assistant messages.
    """
    completeness_results = []
    for system_messages, messages in product(_SYSTEM_PREFIXES, _TEST_CONVERSATIONS):
        with suppress(RequestError):
            prompt = template.render([*system_messages, *messages])
            completeness_results.append(all(message["content"] in prompt for message in messages))
    return bool(completeness_results) and all(completeness_results)
