"""The Compose file and the Kubernetes manifests allow the Host headers that their clients send."""

import subprocess
from pathlib import Path

import pytest
import yaml

from tests.api.harness import run_server

ROOT = Path(__file__).parents[2]
KUBERNETES_DIRECTORY = "deploy/kubernetes/base"


def read_yaml(relative_path):
    return yaml.safe_load((ROOT / relative_path).read_text())


def interpolate_value(template, variables):
    """Expand `${NAME:-default}`, whose syntax Compose shares with the shell."""
    return subprocess.check_output(
        ["sh", "-c", f'printf %s "{template}"'], env=variables, text=True
    )


def get_status(server, path, host, **headers):
    return server.http.get(path, headers={"Host": host, **headers}).status_code


@pytest.fixture
def model_flags(models_directory, oracle):
    return "--expert", models_directory / "expert", "--amateur", "none", "--kv-cache-tokens", 96


@pytest.mark.parametrize("user_variables", [{}, {"COUNTERPOINT_ALLOWED_HOST": "a.test,b.test"}])
def test_compose_accepts_prometheus_and_the_users_hosts(user_variables, model_flags, monkeypatch):
    service = read_yaml("docker-compose.yml")["services"]["counterpoint"]
    for name, template in service["environment"].items():
        if template is not None:
            monkeypatch.setenv(name, interpolate_value(template, user_variables))
    [scrape_config] = read_yaml("deploy/prometheus/prometheus.yml")["scrape_configs"]
    [scrape_target] = scrape_config["static_configs"][0]["targets"]

    with run_server(*model_flags) as server:
        assert get_status(server, "/metrics", scrape_target) == 200
        assert get_status(server, "/v1/models", scrape_target) == 200
        assert get_status(server, "/v1/models", "localhost:8000") == 200
        assert (get_status(server, "/v1/models", "b.test") == 200) == bool(user_variables)
        assert get_status(server, "/v1/models", "other.test:8000") == 403


def test_kubernetes_accepts_probes_scrapes_and_service_names(model_flags, monkeypatch):
    [config_map] = read_yaml(f"{KUBERNETES_DIRECTORY}/kustomization.yaml")["configMapGenerator"]
    for literal in config_map["literals"]:
        monkeypatch.setenv(*literal.split("=", 1))
    pod = read_yaml(f"{KUBERNETES_DIRECTORY}/deployment.yaml")["spec"]["template"]["spec"]
    [container] = pod["containers"]
    for variable in container["env"]:
        if not variable["valueFrom"]["secretKeyRef"].get("optional"):
            monkeypatch.setenv(variable["name"], "key")
    probes = [container[f"{kind}Probe"] for kind in ("startup", "readiness", "liveness")]
    service_name = read_yaml(f"{KUBERNETES_DIRECTORY}/service.yaml")["metadata"]["name"]

    with run_server(*model_flags) as server:
        for path in "/metrics", *(probe["httpGet"]["path"] for probe in probes):
            for pod_address in "192.0.2.7:8000", "[2001:db8::7]:8000":
                assert get_status(server, path, pod_address) == 200
        for host in f"{service_name}:8000", f"{service_name}.default.svc.cluster.local:8000":
            assert get_status(server, "/v1/models", host, Authorization="Bearer key") == 200
