"""A server without API keys validates the `Host` header."""

import pytest
from starlette.testclient import TestClient

from counterpoint.config import ServeSettings
from counterpoint.entrypoints.http.app import create_app
from counterpoint.errors import StartupError
from tests.api.harness import assert_error_response


def get_health_status(server, host, *flags):
    app = create_app(server.llm, ServeSettings.from_command_line("serve", list(flags)).http_config)
    return TestClient(app).get("/health", headers={"Host": host}).status_code


@pytest.mark.parametrize("path", ["/v1/models", "/health", "/metrics", "/", "/docs"])
@pytest.mark.parametrize(
    "host", ["site.example:8000", "localhost.site.example", "127.0.0.1.site.example", "a@127.0.0.1"]
)
def test_a_foreign_host_is_rejected(expert_only_server, path, host):
    error = assert_error_response(expert_only_server.http.get(path, headers={"Host": host}), 403)
    assert error["code"] == "host_not_allowed"
    assert "--allowed-host" in error["message"]


@pytest.mark.parametrize(
    "host", ["localhost", "LocalHost.:80", "app.localhost", "192.0.2.1:80", "[::1]:8000", "[::1]"]
)
def test_loopback_names_and_ip_addresses_are_accepted(expert_only_server, host):
    assert expert_only_server.http.get("/v1/models", headers={"Host": host}).status_code == 200


def test_allowed_hosts_match_on_any_port_and_in_any_case(expert_only_server, monkeypatch):
    monkeypatch.setenv("COUNTERPOINT_ALLOWED_HOST", "server, LLM.example:443")
    hosts = ["server:8000", "llm.example", "other.example"]
    assert [get_health_status(expert_only_server, host) for host in hosts] == [200, 200, 403]


@pytest.mark.parametrize(
    "flags",
    [
        ["--allowed-host", "other.example", "--allowed-host", "llm.example"],
        ["--allowed-host", "*"],
        ["--api-key", "secret"],
        ["--host", "llm.example", "--allow-anonymous"],
    ],
)
def test_a_foreign_host_is_accepted_when_the_flags_allow_it(expert_only_server, flags):
    assert get_health_status(expert_only_server, "llm.example", *flags) == 200


@pytest.mark.parametrize("host", ["https://llm.example", "*.example"])
def test_an_allowed_host_that_cannot_match_is_a_startup_error(host):
    with pytest.raises(StartupError, match="--allowed-host"):
        ServeSettings.from_command_line("serve", ["--allowed-host", host])
