"""The alerts and the dashboard, against a real Prometheus."""

import json
import math
import re
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import yaml

from deploy.checks.process_helpers import (
    REPOSITORY_ROOT,
    get_free_port,
    run_command,
    run_process,
    wait_until,
)
from tests.api.harness import COMPLETIONS_PATH, run_server

PROMETHEUS_DIRECTORY = REPOSITORY_ROOT / "deploy" / "prometheus"
DASHBOARD_PATH = REPOSITORY_ROOT / "deploy" / "grafana" / "dashboards" / "counterpoint.json"


def test_each_alert_fires_only_on_its_condition():
    run_command("promtool", "check", "config", PROMETHEUS_DIRECTORY / "prometheus.yml")
    run_command("promtool", "test", "rules", "deploy/checks/alerts.yml")


def test_every_dashboard_query_has_data_from_a_server_under_load(models, tmp_path):
    address = f"127.0.0.1:{get_free_port()}"
    flags = f"--web.listen-address={address}", f"--storage.tsdb.path={tmp_path}"

    def query_prometheus(expression):
        expression = expression.replace("$instance", ".*").replace("$__rate_interval", "1m")
        response = httpx.get(f"http://{address}/api/v1/query", params={"query": expression})
        results = response.json()["data"]["result"] if response.is_success else []
        return [float(series["value"][1]) for series in results]

    with run_server("--expert", models["expert"], "--amateur", models["amateur"]) as server:
        config = yaml.safe_load((PROMETHEUS_DIRECTORY / "prometheus.yml").read_text())
        config["global"]["scrape_interval"] = "1s"
        config["rule_files"] = [str(PROMETHEUS_DIRECTORY / name) for name in config["rule_files"]]
        config["scrape_configs"][0]["static_configs"] = [{"targets": [server.url[7:]]}]
        (tmp_path / "config.yml").write_text(yaml.safe_dump(config))

        def send_requests(_):
            while time.monotonic() < deadline:
                server.post(
                    COMPLETIONS_PATH, prompt="and the end", max_tokens=32
                ).raise_for_status()

        with run_process("prometheus", f"--config.file={tmp_path / 'config.yml'}", *flags):
            wait_until(lambda: query_prometheus("up") == [1])
            deadline = time.monotonic() + 6
            with ThreadPoolExecutor(8) as executor:
                list(executor.map(send_requests, range(8)))

            assert query_prometheus("min_over_time(up[1m])") == [1]
            panels = json.loads(DASHBOARD_PATH.read_text())["panels"]
            expressions = [
                target["expr"] for panel in panels for target in panel.get("targets", [])
            ]
            values_by_expression = {
                expression: query_prometheus(expression) for expression in expressions
            }
            empty_expressions = [
                expression
                for expression, values in values_by_expression.items()
                if not any(map(math.isfinite, values))
            ]
            assert values_by_expression
            assert empty_expressions == []
            metric_names = re.findall(
                r"counterpoint_\w+", (PROMETHEUS_DIRECTORY / "alerts.yml").read_text()
            )
            assert [name for name in metric_names if not query_prometheus(name)] == []
