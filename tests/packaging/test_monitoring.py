"""The alert rules and the Grafana dashboard in deploy/."""

import json
import re
import subprocess
from pathlib import Path

import yaml
from prometheus_client.parser import text_string_to_metric_families

from tests.support import ROOT
from tests.support.environment import require

ALERTS = ROOT / "deploy/prometheus-alerts.yaml"
CASES = Path(__file__).with_name("alert_cases.yaml")
RULES = yaml.safe_load(ALERTS.read_text())["groups"][0]["rules"]
DASHBOARD = json.loads((ROOT / "deploy/grafana-dashboard.json").read_text())
PANEL_QUERIES = [target["expr"] for panel in DASHBOARD["panels"] for target in panel["targets"]]
VARIABLE_QUERIES = [each["query"] for each in DASHBOARD["templating"]["list"] if each["type"] == "query"]


def promtool(*arguments):
    done = subprocess.run([require("promtool"), *arguments], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def test_the_rules_are_valid():
    promtool("check", "rules", "--lint-fatal", ALERTS)


def test_every_alert_fires_when_it_should():
    checks = [check for case in yaml.safe_load(CASES.read_text())["tests"] for check in case["alert_rule_test"]]
    assert {check["alertname"] for check in checks if "exp_alerts" in check} == {rule["alert"] for rule in RULES}
    promtool("test", "rules", CASES)


def test_the_dashboards_queries_are_valid(tmp_path):
    queries = [re.sub(r"\$__\w+", "5m", query) for query in PANEL_QUERIES]
    rules = [{"record": f"query{index}", "expr": query} for index, query in enumerate(queries)]
    (file := tmp_path / "rules.yaml").write_text(yaml.safe_dump({"groups": [{"name": "panels", "rules": rules}]}))
    promtool("check", "rules", file)


def test_every_query_names_metrics_and_labels_that_exist(proxy):
    families = text_string_to_metric_families(proxy.get("/metrics").text)
    series = [sample for family in families for sample in family.samples]
    for query in [*PANEL_QUERIES, *VARIABLE_QUERIES, *(rule["expr"] for rule in RULES)]:
        selectors = re.findall(r"\b((?:mcp|process)_\w+)(?:\{(.*?)\})?", query)
        assert selectors, query
        for name, matchers in selectors:
            found = [sample.labels | {"job": "", "instance": ""} for sample in series if sample.name == name]
            assert found, query
            for grouped in re.findall(r"by \((.*?)\)", query):
                assert set(grouped.split(", ")) <= found[0].keys(), query
            for label, values in re.findall(r"(\w+)[=!]~?=?['\"](.*?)['\"]", matchers):
                known = {labels[label] for labels in found}
                assert values.startswith("$") or set(values.split("|")) <= known, query
