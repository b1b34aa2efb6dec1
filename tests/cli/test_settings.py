"""Settings from flags, environment variables and keyword arguments."""

from pathlib import Path

import pytest

from counterpoint.config import ModelSettings, ServeSettings
from counterpoint.engine.config import ModelSource
from counterpoint.errors import StartupError


def parse_settings(*flags):
    return ServeSettings.from_command_line("serve", list(flags))


def test_the_default_is_the_gpt2_pair_on_loopback():
    settings = parse_settings()
    names = {role: source.name for role, source in settings.sources.items()}
    assert names == {"expert": "openai-community/gpt2-large", "amateur": "openai-community/gpt2"}
    assert (settings.host, settings.port) == ("127.0.0.1", 8000)


def test_a_non_default_expert_requires_the_amateur_flag():
    with pytest.raises(StartupError, match=r"--amateur.*`none`"):
        parse_settings("--expert", "other")
    assert parse_settings("--expert", "other", "--amateur", "none").sources.keys() == {"expert"}


def test_flags_override_the_environment(monkeypatch):
    monkeypatch.setenv("COUNTERPOINT_MAX_BATCH", "3")
    monkeypatch.setenv("COUNTERPOINT_PORT", "1234")
    monkeypatch.setenv("COUNTERPOINT_MAX_MODEL_LEN", "")
    settings = parse_settings("--port", "4321")
    assert (settings.max_batch, settings.port, settings.max_model_len) == (3, 4321, None)


def test_each_model_has_its_own_arguments_and_device(monkeypatch):
    monkeypatch.setenv("COUNTERPOINT_AMATEUR_KWARGS", '{"revision": "v2"}')
    kwargs = '{"device_map": {"": 0}, "trust_remote_code": true}'
    sources = parse_settings("--expert-kwargs", kwargs, "--device", "cuda:1").sources
    assert sources["expert"].kwargs == {"device_map": {"": 0}, "trust_remote_code": True}
    assert sources["amateur"] == ModelSource("openai-community/gpt2", {"revision": "v2"}, "cuda:1")
    assert (
        parse_settings("--device", "cuda", "--amateur-device", "cpu").sources["amateur"].device
        == "cpu"
    )


def test_a_repeatable_flag_splits_its_environment_variable_at_commas_or_newlines(monkeypatch):
    assert parse_settings("--api-key", "a", "--api-key", "123").http_config.api_keys == ("a", "123")
    monkeypatch.setenv("COUNTERPOINT_API_KEY", "a, b\r\n\r\nc\n")
    assert parse_settings().http_config.api_keys == ("a", "b", "c")
    sources = parse_settings("--aux", "x=./a=b", "--aux", "y=org/c").sources
    assert (sources["x"].name, sources["y"].name) == ("./a=b", "org/c")


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "a-name"])
def test_a_non_loopback_host_requires_an_api_key_or_allow_anonymous(host):
    with pytest.raises(StartupError, match=r"--api-key.*--allow-anonymous"):
        parse_settings("--host", host)
    assert parse_settings("--host", host, "--api-key", "k").http_config.api_keys == ("k",)
    assert parse_settings("--host", host, "--allow-anonymous").http_config.api_keys == ()


@pytest.mark.parametrize(
    ("flag", "value", "expected_message"),
    [
        ("--alpha", "2", "less than or equal to 1"),
        ("--alpha", "nan", "should be"),
        ("--amateur-weight", "inf", "100"),
        ("--port", "70000", "65535"),
        ("--max-batch", "0", "greater than 0"),
        ("--weights", "fp8", "'fp16'"),
        ("--expert-kwargs", "{revision", "JSON object"),
        ("--aux", "./model", "NAME=ID"),
        ("--aux", "expert=./model", "already in use"),
        ("--api-key", "", "letters"),
        ("--api-key", "two words", "letters"),
        ("--cors-origin", "localhost:3000", "scheme"),
        ("--root-path", "/a?b", "pattern"),
        ("--queue-timeout", "nan", "greater than 0"),
        ("--chat-template", "missing.jinja", "file"),
    ],
)
def test_an_invalid_value_names_its_flag(flag, value, expected_message):
    with pytest.raises(StartupError, match=f"^{flag} .*{expected_message}"):
        parse_settings(flag, value)


def test_an_invalid_environment_variable_is_named(monkeypatch):
    monkeypatch.setenv("COUNTERPOINT_MAX_BATCH", "0")
    with pytest.raises(StartupError, match=r"^COUNTERPOINT_MAX_BATCH .*greater than 0"):
        parse_settings()


def test_a_keyword_is_equivalent_to_its_flag_and_to_its_environment_variable(monkeypatch):
    expected = ModelSettings.from_keywords(
        expert=Path("large"), amateur="none", aux=["a=b", "c=d"], enforce_eager=True, alpha=0.5
    )
    flags = "--expert large --amateur none --aux a=b --aux c=d --enforce-eager --alpha 0.5"
    assert ModelSettings.from_command_line("serve", flags.split()) == expected

    variables = {
        "EXPERT": "large",
        "AMATEUR": "none",
        "AUX": "a=b,c=d",
        "ENFORCE_EAGER": "1",
        "ALPHA": "0.5",
    }
    for name, value in variables.items():
        monkeypatch.setenv(f"COUNTERPOINT_{name}", value)
    assert ModelSettings.from_keywords() == expected
    assert not ModelSettings.from_command_line("serve", ["--no-enforce-eager"]).enforce_eager


@pytest.mark.parametrize(
    ("keywords", "expected_message"),
    [
        ({"max_batch": 0}, "^max_batch is not valid"),
        ({"max_bacth": 1}, "^max_bacth is not a known setting"),
    ],
)
def test_an_invalid_keyword_is_named(keywords, expected_message):
    with pytest.raises(StartupError, match=expected_message):
        ModelSettings.from_keywords(**keywords)


def test_configuration_md_documents_every_public_flag():
    documentation = (Path(__file__).parents[2] / "docs" / "configuration.md").read_text()
    flags = [f"`--{name.replace('_', '-')}`" for name in ServeSettings.model_fields]
    assert [flag for flag in flags if flag not in documentation] == ["`--emulate-gpu`"]
