"""API keys, CORS and a proxy's path prefix."""

import pytest

from tests.api.harness import COMPLETIONS_PATH, assert_error_response, run_server

ALLOWED_ORIGIN = "http://localhost:3000"
PREFLIGHT_HEADERS = {
    "Origin": ALLOWED_ORIGIN,
    "Access-Control-Request-Method": "POST",
    "Access-Control-Request-Headers": "authorization,content-type",
}


@pytest.fixture(scope="module")
def authenticated_server(shared_expert_only_server):
    model = "--expert", shared_expert_only_server.llm.model.name, "--amateur", "none"
    keys = "--api-key", "first", "--api-key", "second"
    with run_server(
        *model, *keys, "--cors-origin", f"{ALLOWED_ORIGIN}/", "--root-path", "llm/"
    ) as server:
        yield server


def create_auth_header(key):
    return {"Authorization": f"Bearer {key}"}


@pytest.mark.parametrize("prefix", ["", "/llm"])
def test_every_route_needs_a_key_except_probes_metrics_and_the_playground(
    authenticated_server, prefix
):
    paths = {
        *authenticated_server.app.openapi()["paths"],
        "/",
        "/docs",
        "/openapi.json",
        "/playground/a",
    }
    public_paths = {
        path for path in paths if authenticated_server.http.get(prefix + path).status_code != 401
    }
    assert public_paths == {"/", "/health", "/ready", "/metrics", "/playground/a"}
    assert (
        authenticated_server.http.get(
            f"{prefix}/v1/models", headers=create_auth_header("second")
        ).status_code
        == 200
    )


@pytest.mark.parametrize("header", [b"Bearer firs", b"Bearer", b"Basic first", b"Bearer \xff"])
def test_a_wrong_key_is_rejected(authenticated_server, header):
    response = authenticated_server.http.get("/v1/models", headers={"Authorization": header})
    assert assert_error_response(response, 401)["code"] == "invalid_api_key"


def test_a_request_without_a_key_is_rejected_before_its_body_is_read(authenticated_server):
    with authenticated_server.send_raw_request(
        COMPLETIONS_PATH, b"", content_length=100
    ) as connection:
        assert connection.recv(1024).startswith(b"HTTP/1.1 401")


def test_api_keys_do_not_share_the_prefix_cache(authenticated_server):
    def count_cached_tokens(key):
        body = {"prompt": [5] * 40, "max_tokens": 1}
        response = authenticated_server.http.post(
            COMPLETIONS_PATH, json=body, headers=create_auth_header(key)
        ).json()
        return response["usage"]["prompt_tokens_details"]["cached_tokens"]

    # A cache hit covers the two full 16-token blocks of the prompt.
    assert [count_cached_tokens(key) for key in ("first", "first", "second", "second")] == [
        0,
        32,
        0,
        32,
    ]


def test_cors_allows_only_the_configured_origin(authenticated_server, expert_only_server):
    def get_allowed_origin(server, headers):
        response = server.http.options(COMPLETIONS_PATH, headers=headers)
        return response.headers.get("access-control-allow-origin")

    assert get_allowed_origin(authenticated_server, PREFLIGHT_HEADERS) == ALLOWED_ORIGIN
    assert (
        get_allowed_origin(
            authenticated_server, PREFLIGHT_HEADERS | {"Origin": "http://localhost:4000"}
        )
        is None
    )
    assert get_allowed_origin(expert_only_server, PREFLIGHT_HEADERS) is None
    unauthorized_response = authenticated_server.http.get(
        "/v1/models", headers={"Origin": ALLOWED_ORIGIN}
    )
    assert unauthorized_response.headers["access-control-allow-origin"] == ALLOWED_ORIGIN


def test_the_docs_page_links_through_the_root_path(authenticated_server):
    assert (
        "'/llm/openapi.json'"
        in authenticated_server.http.get("/docs", headers=create_auth_header("first")).text
    )
