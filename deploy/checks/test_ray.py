"""Two Ray Serve replicas on loopback, one of which is killed under load."""

import os
import re
import sys
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import openai
import psutil
import pytest
import yaml

from counterpoint.cluster import build
from counterpoint.errors import StartupError
from deploy.checks.process_helpers import REPOSITORY_ROOT, get_free_port, run_process, wait_until
from tests.api.harness import run_server

NUM_CLIENTS, NUM_CHOICES, MAX_TOKENS = 24, 8, 100
METRICS_PORTS = 9400, 9401  # one for each replica


def get_metric(port, name):
    text = httpx.get(f"http://127.0.0.1:{port}/metrics").text
    return float(re.search(rf"^counterpoint_{name} (.*)", text, re.M)[1])


def get_listening_pids(serve_process):
    """Map each TCP address that a descendant of `serve_process` listens on to that process's id."""
    cluster_pids = {process.pid for process in serve_process.children(recursive=True)}
    sockets = psutil.net_connections("tcp")
    return {
        sock.laddr: sock.pid
        for sock in sockets
        if sock.pid in cluster_pids and sock.status == "LISTEN"
    }


@pytest.fixture(scope="module")
def kernel_cache(models):
    """Compile the kernels once, outside the startup timeout, rather than in each replica."""
    with run_server("--expert", models["expert"], "--amateur", models["amateur"]):
        pass


@pytest.fixture
def cluster(models, kernel_cache, request):
    """Run serve.yaml, and yield the `serve run` process and the proxy's URL.

    The cluster requires an API key by default. With indirect parametrization it has no API key, and
    the parameter is merged into the application's `args`.
    """
    anonymous_args = getattr(request, "param", {})
    # Each replica opens a gRPC port on every interface, and Ray has no option to prevent it.
    interfaces = [name for name, state in psutil.net_if_stats().items() if state.isup]
    assert interfaces == ["lo"], (
        "run this in a loopback-only network namespace, as `make test-ray` does"
    )
    config = yaml.safe_load((REPOSITORY_ROOT / "deploy" / "ray" / "serve.yaml").read_text())
    config["http_options"]["port"] = port = get_free_port()
    config["applications"][0]["args"] |= models | {"served_name": "tiny"} | anonymous_args
    with tempfile.TemporaryDirectory() as home:  # a short path, for Ray's Unix sockets
        Path(home, "serve.yaml").write_text(yaml.safe_dump(config))
        # Without this file, Ray queries cloud metadata endpoints even with usage stats disabled.
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        environment = os.environ | {
            "HOME": home,
            "RAY_TMPDIR": home,
            "RAY_ADDRESS": "local",
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_worker_niceness": "0",  # the default of 15 starves replicas on a busy machine
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # sets the node IP to 127.0.0.1 on any OS
            "XDG_CACHE_HOME": os.environ.get("XDG_CACHE_HOME", str(Path.home() / ".cache")),
            "COUNTERPOINT_API_KEY": "" if anonymous_args else "key",
        }
        serve = Path(sys.executable).with_name("serve")
        with run_process(serve, "run", "serve.yaml", cwd=home, env=environment) as process:
            yield process, f"http://127.0.0.1:{port}"


def test_replicas_require_an_api_key_or_allow_anonymous():
    with pytest.raises(StartupError, match="COUNTERPOINT_API_KEY"):
        build({})
    assert build({"allow_anonymous": True})


@pytest.mark.parametrize(
    "cluster", [{"allow_anonymous": True, "allowed_host": ["head.test"]}], indirect=True
)
def test_anonymous_replicas_check_the_host_header_that_the_proxy_received(cluster):
    _, url = cluster
    wait_until(lambda: httpx.get(f"{url}/ready").is_success)
    assert httpx.get(f"{url}/v1/models", headers={"Host": "head.test:8000"}).is_success
    assert httpx.get(f"{url}/v1/models", headers={"Host": "other.test:8000"}).status_code == 403
    assert httpx.get(
        f"http://127.0.0.1:{METRICS_PORTS[0]}/metrics", headers={"Host": "worker.test"}
    ).is_success


def test_a_killed_replica_fails_only_its_own_requests_and_is_restarted(cluster):
    process, url = cluster
    client = openai.OpenAI(base_url=f"{url}/v1", api_key="key", max_retries=0, timeout=120)
    started_streams = threading.Semaphore(0)

    def stream_completion(num_choices=1, max_tokens=4):
        """Return the number of choices that reach `max_tokens`."""
        chunks = client.completions.create(
            model="tiny",
            prompt="a",
            n=num_choices,
            max_tokens=max_tokens,
            stream=True,
            extra_body={"ignore_eos": True},
        )
        started_streams.release()
        return sum(chunk.choices[0].finish_reason == "length" for chunk in chunks)

    def are_all_replicas_serving():
        before = [get_metric(port, "generation_tokens_total") for port in METRICS_PORTS]
        if not httpx.get(f"{url}/ready").is_success:
            return False
        assert [stream_completion() for _ in range(8)] == [1] * 8
        after = [get_metric(port, "generation_tokens_total") for port in METRICS_PORTS]
        return all(new > old for old, new in zip(before, after, strict=True))

    wait_until(are_all_replicas_serving)
    pid_by_address = get_listening_pids(process)
    assert {
        ("127.0.0.1", port) for port in (*METRICS_PORTS, httpx.URL(url).port)
    } <= pid_by_address.keys()
    assert httpx.get(f"{url}/v1/models").status_code == 401
    assert client.models.list(extra_headers={"Host": "head.test:8000"}).data

    started_streams = threading.Semaphore(0)
    with ThreadPoolExecutor(NUM_CLIENTS) as executor:
        futures = [
            executor.submit(stream_completion, NUM_CHOICES, MAX_TOKENS) for _ in range(NUM_CLIENTS)
        ]
        # All streams run concurrently, which exceeds Ray's default max_ongoing_requests.
        assert all(started_streams.acquire(timeout=60) for _ in futures)
        psutil.Process(pid_by_address["127.0.0.1", METRICS_PORTS[0]]).kill()
    errors = [future.exception() for future in futures if future.exception()]
    finished_counts = [future.result() for future in futures if not future.exception()]
    print(f"{len(finished_counts)} finished, {len(errors)} failed: {set(map(repr, errors))}")
    assert errors
    assert not any(
        isinstance(error, openai.APITimeoutError | httpx.TimeoutException) for error in errors
    )
    assert set(finished_counts) == {NUM_CHOICES}
    assert get_metric(METRICS_PORTS[1], 'request_failure_total{reason="abort"}') == 0

    wait_until(are_all_replicas_serving)
    killed_address = "127.0.0.1", METRICS_PORTS[0]
    assert get_listening_pids(process)[killed_address] != pid_by_address[killed_address]
