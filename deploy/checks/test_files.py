"""Offline validation of the Dockerfile, the Compose files and the Kubernetes manifests."""

import json
import os

import kubernetes_validate
import pytest
import yaml

from counterpoint.config import ServeSettings
from deploy.checks.process_helpers import run_command


def test_the_dockerfile_passes_hadolint():
    run_command("hadolint", "Dockerfile")


@pytest.mark.parametrize("variant", ["cpu", "cuda"])
def test_compose_publishes_on_loopback_pins_its_images_and_passes_hf_token(variant):
    files = ["-f", "docker-compose.yml"]
    if variant == "cuda":
        files += ["-f", "docker-compose.gpu.yml"]
    environment = os.environ | {"HF_TOKEN": "fake-token", "COUNTERPOINT_ALLOWED_HOST": "proxy.test"}
    text = run_command("docker-compose", *files, "config", "--format", "json", env=environment)
    services = json.loads(text)["services"]
    assert services.keys() == {"counterpoint", "prometheus", "grafana"}
    for service in services.values():
        assert [port["host_ip"] for port in service["ports"]] == ["127.0.0.1"]
        assert service["image"].partition(":")[2].lstrip("v")[0].isdigit()
    server = services["counterpoint"]
    assert server["image"].endswith(variant)
    assert server["environment"]["HF_TOKEN"] == "fake-token"
    assert server["environment"]["COUNTERPOINT_ALLOWED_HOST"] == "counterpoint,proxy.test"
    assert "fake-token" not in json.dumps(server["build"])


@pytest.mark.parametrize(("overlay", "variant"), [("base", "cpu"), ("gpu", "cuda")])
def test_the_manifests_match_the_schema_and_the_grace_period_exceeds_the_drain_timeout(
    overlay, variant, monkeypatch
):
    manifests = yaml.safe_load_all(
        run_command("kubectl", "kustomize", f"deploy/kubernetes/{overlay}")
    )
    resources = {resource["kind"]: resource for resource in manifests}
    for resource in resources.values():
        kubernetes_validate.validate(resource, "1.37", strict=True)

    for name, value in resources["ConfigMap"]["data"].items():
        assert name.removeprefix("COUNTERPOINT_").lower() in ServeSettings.model_fields
        monkeypatch.setenv(name, value)
    pod = resources["Deployment"]["spec"]["template"]["spec"]
    [container] = pod["containers"]
    pre_stop_seconds = container["lifecycle"]["preStop"]["sleep"]["seconds"]
    drain_seconds = ServeSettings.from_command_line("serve", []).drain_timeout
    assert pod["terminationGracePeriodSeconds"] > pre_stop_seconds + drain_seconds
    assert container["image"].endswith(variant)
    assert ("nvidia.com/gpu" in container["resources"]["limits"]) == (variant == "cuda")
